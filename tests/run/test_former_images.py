"""Weights that were stored under the former rule for images load, act and learn as they did.

The expected actions are those of the release that wrote the files.
"""

import shutil

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import parl_algos
from parl_algos.agents import ReplayAgent, RolloutAgent
from parl_algos.algorithms import DQN, PPO, TD3
from parl_algos.core import Model
from parl_algos.errors import InputError
from parl_algos.models import ActorCritic, ActorQCritic, ObservationEncoder
from parl_algos.run import export
from tests.run.test_images import has_cnn
from tests.run.test_stored_runs import FIXTURES
from tests.tasks import Pictures, train

STORED = FIXTURES / "former-images"
GREY = Pictures(high=1.0).observation_space
ACTIONS = Pictures.action_space


def small(observation_space, action_space):
    return ActorCritic(observation_space, action_space, (1,), seed=0)


def act(agent):
    space = agent.observation_space
    return agent.predict(np.random.default_rng(0).uniform(0, space.high).astype(space.dtype))


@pytest.mark.parametrize(
    ("name", "env_kwargs", "model", "stored", "resumed"),
    [
        ("own-model", {"high": 1.0}, small, -0.00769629, -0.00886997),
        ("depth", {"shape": (1, 36, 36), "high": 8.0}, None, -0.0076984, -0.00886393),
    ],
)
def test_a_stored_run_acts_and_resumes(tmp_path, name, env_kwargs, model, stored, resumed):
    run_dir = shutil.copytree(STORED / name, tmp_path / "run")
    assert_allclose(act(parl_algos.load(run_dir, model)), [stored], rtol=1e-4)
    (policy_file,) = export(parl_algos.load(run_dir, model), tmp_path / "policy.safetensors")
    assert_allclose(act(parl_algos.load(policy_file, model)), [stored], rtol=1e-4)
    train("a2c", Pictures, run_dir, env_kwargs=env_kwargs, model=model, resume=True, steps=20)
    assert_allclose(act(parl_algos.load(run_dir, model)), [resumed], rtol=1e-3)
    options = {"env_kwargs": env_kwargs, "model": model, "init_from": run_dir, "steps": 1}
    assert not has_cnn(train("a2c", Pictures, tmp_path / "next", **options))


def test_a_stored_run_takes_a_network_that_is_built_already():
    agent = parl_algos.load(STORED / "own-model", small(GREY, ACTIONS))
    assert_allclose(act(agent), [-0.00769629], rtol=1e-4)


def test_a_stored_agent_is_restored_into_one_built_by_hand(tmp_path):
    def restored(path):
        agent = RolloutAgent(PPO(small(GREY, ACTIONS)), GREY, ACTIONS, normalize_obs=True)
        assert has_cnn(agent)
        agent.restore(path)
        return agent

    restored(STORED / "agent.safetensors").save(tmp_path / "again")
    assert_allclose(act(restored(tmp_path / "again")), [-0.00747984], rtol=1e-4)


def test_a_file_that_fits_neither_rule_changes_nothing():
    model = ActorCritic(GREY, ACTIONS, (2,), seed=0)
    agent = RolloutAgent(PPO(model), GREY, ACTIONS, normalize_obs=True)
    before = act(agent)
    with pytest.raises(InputError, match="another architecture"):
        agent.restore(STORED / "agent.safetensors")
    assert has_cnn(agent)
    assert_array_equal(act(agent), before)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 255, (36, 36), np.uint8), spaces.Box(0, 10, (1, 36, 36), np.uint8)]
)
def test_the_restored_agent_learns_as_the_stored_one_would(tmp_path, space):
    """``any_image_layout=False`` builds what the default did."""

    def build(**options):
        model = ActorQCritic(space, ACTIONS, (4,), **options)
        model.actor.set_activation("tanh")
        agent = ReplayAgent(TD3(model, policy_freq=1), space, ACTIONS)
        agent.create_memory(4)
        return agent

    space.seed(0)
    obs = np.stack([space.sample(), space.sample()])
    batch = obs, np.zeros((2, 1)), np.ones(2), obs[::-1], np.zeros(2)
    stored = build(any_image_layout=False)
    stored.learn(*batch)
    stored.save(tmp_path / "agent")
    agent = build()
    memory = agent.memory
    agent.restore(tmp_path / "agent")
    assert agent.memory is memory
    for _ in range(2):
        assert agent.learn(*batch) == stored.learn(*batch)
    assert_array_equal(act(agent), act(stored))


def test_weights_alone_fit_a_network_of_ones_own_around_the_encoder(tmp_path):
    class Own(Model):
        def __init__(self, encoder):
            super().__init__()
            self.encoder = encoder
            self.head = paddle.nn.Linear(encoder.size, 3)

        def forward(self, obs):
            return self.head(self.encoder(obs))

    stored = Own(ObservationEncoder(GREY, any_image_layout=False))
    agent = ReplayAgent(DQN(Own(ObservationEncoder(GREY))), GREY, spaces.Discrete(3))
    agent.save(tmp_path / "weights", stored)
    agent.restore(tmp_path / "weights")
    image = paddle.rand([1, 36, 36])
    assert_array_equal(agent.alg.target_model(image), stored(image))
