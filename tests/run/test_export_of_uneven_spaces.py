"""Uneven choices and scaled images come out of an export as they do from ``predict``."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from parl_algos.agents import RolloutAgent
from parl_algos.algorithms import PPO
from parl_algos.models import ActorCritic
from parl_algos.run import export
from tests.ops.test_many_options import UNEVEN
from tests.run.test_export import needs_onnx


@needs_onnx
@pytest.mark.slow
def test_onnxruntime_matches_predict(tmp_path):
    import onnxruntime

    images = spaces.Dict(
        heat=spaces.Box(280, 310, (1, 36, 36)), tiles=spaces.Box(0, 9, (36, 36), np.uint8)
    )
    images.seed(0)
    actions = spaces.Dict(choices=spaces.MultiDiscrete(UNEVEN), force=spaces.Box(-1, 1, (2,)))
    agent = RolloutAgent(PPO(ActorCritic(images, actions, seed=0)), images, actions)
    agent.trained_with_masks = True
    obs = {key: np.stack([part.sample(), part.sample()]) for key, part in images.items()}
    mask = np.random.default_rng(0).random((2, sum(UNEVEN))) < 0.5
    mask[:, np.cumsum(UNEVEN) - 1] = True

    (path,) = export(agent, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = {"obs.heat": obs["heat"], "obs.tiles": obs["tiles"], "action_mask": mask}
    choices, force = session.run(["action.choices", "action.force"], inputs)
    expected = agent.predict(obs, action_mask=mask)
    assert_allclose(choices, expected["choices"])
    assert_allclose(force, expected["force"], atol=1e-5)
