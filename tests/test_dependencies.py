"""A short tour that uses every core dependency, and no optional one.

``make test-lowest`` runs it on the lowest versions that pyproject.toml allows.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle import inference
from PIL import Image

import parl_algos
from parl_algos.data import load_dataset
from parl_algos.run import export, plot
from tests.tasks import train

SMALL = {"num_envs": 2, "hidden_sizes": (8,), "eval_episodes": 2}
ROLLOUT = {**SMALL, "rollout_steps": 8}
REPLAY = {**SMALL, "warmup_steps": 8, "batch_size": 4, "memory_size": 100}


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("a2c", "CartPole-v1", ROLLOUT),
        ("ppo", "Pendulum-v1", {**ROLLOUT, "epochs": 1, "recurrent": True}),
        ("dqn", "FrozenLake-v1", {**REPLAY, "n_step": 2, "priority_exponent": 0.6}),
        ("sac", "Pendulum-v1", REPLAY),
    ],
)
def test_a_run_trains_resumes_and_is_evaluated(tmp_path, algo, env, settings):
    first = train(algo, env, tmp_path, steps=32, progress=True, **settings).get_weights()
    agent = train(algo, env, tmp_path, steps=64, resume=True)
    assert any((first[name] != weight).any() for name, weight in agent.get_weights().items())
    scores = parl_algos.evaluate(agent, env, 2)
    assert parl_algos.evaluate(parl_algos.load(tmp_path), env, 2) == scores


def test_seeds_are_compared_and_plotted(tmp_path):
    for seed in range(3):
        train("a2c", "CartPole-v1", tmp_path / str(seed), steps=32, eval_every=16, seed=seed)
    (group,) = parl_algos.compare(tmp_path)
    assert group["runs"] == 3
    assert group["ci_low"] <= group["mean"] <= group["ci_high"]
    with Image.open(plot(tmp_path, tmp_path / "curves.png")) as picture:
        assert np.ptp(np.asarray(picture)) > 0


def test_a_policy_is_exported(tmp_path):
    agent = train("td3", "Pendulum-v1", tmp_path / "run", steps=16, **REPLAY)
    obs = np.array([[1, 0, 0.5], [0, -1, 2]], np.float32)
    (policy_file,) = export(agent, tmp_path / "policy.safetensors")
    assert_array_equal(parl_algos.load(policy_file).predict(obs), agent.predict(obs))

    predictor = inference.create_predictor(
        inference.Config(*map(str, export(agent, tmp_path / "p")))
    )
    predictor.get_input_handle("obs").copy_from_cpu(obs)
    predictor.run()
    action = predictor.get_output_handle("action").copy_to_cpu()
    assert_allclose(action, agent.predict(obs), atol=1e-5)


def test_atari_is_trained_on_filmed_and_recorded(tmp_path):
    agent = train("a2c", "pong", tmp_path / "run", steps=5, num_envs=1)
    files = {"video": tmp_path / "game.gif", "record": tmp_path / "game.npz"}
    short = {"max_num_frames_per_episode": 120}
    scores = parl_algos.evaluate(agent, "pong", 1, env_kwargs=short, **files)
    assert len(load_dataset(files["record"]).reward) == scores["lengths"][0]
    with Image.open(files["video"]) as film:
        assert film.n_frames > 1


@pytest.mark.slow
def test_copies_in_subprocesses_give_the_same_run(tmp_path):
    here = train("a2c", "CartPole-v1", tmp_path / "here", steps=32, **ROLLOUT)
    apart = train("a2c", "CartPole-v1", tmp_path / "apart", steps=32, subprocesses=True, **ROLLOUT)
    for name, weight in here.get_weights().items():
        assert_array_equal(apart.get_weights()[name], weight)
