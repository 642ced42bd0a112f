"""A run trains on what the user meant, or says why it cannot."""

import time
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_equal

import parl_algos
from parl_algos.env import make_env
from parl_algos.errors import InputError
from tests.env.toys import Spoilable


@pytest.fixture
def train(tmp_path):
    options = {"steps": 40, "eval_every": 0, "hidden_sizes": (4,), "threads": 1}

    def train(env, algo="a2c", **settings):
        settings = {"run_dir": tmp_path / "run", **options, **settings}
        return parl_algos.train(algo, env, progress=False, **settings)

    return train


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("env", "successor"),
    [
        ("HalfCheetah-v2", "HalfCheetah-v5"),
        ("Ant-v1", "Ant-v5"),
        ("Pusher-v4", "Pusher-v5"),
        ("LunarLander-v2", "LunarLander-v3"),
    ],
)
def test_a_retired_id_names_the_one_to_use(train, env, successor):
    with pytest.raises(InputError, match=f"is retired.*'{successor}'"):
        train(env)


def test_samples_of_the_observation_space_repeat():
    class Sampling(Spoilable):
        def observe(self):
            return self.observation_space.sample()

    assert_equal(*(make_env(Sampling, 2, seed=1).reset()[0] for _ in range(2)))


def test_a_long_episode_takes_little_more_memory_than_its_actions():
    env = make_env("MountainCarContinuous-v0", env_kwargs={"max_episode_steps": -1})
    env.reset(seed=0)
    steps, action = 2000, np.zeros((1, 1), np.float32)
    tracemalloc.start()
    try:
        for step in range(2 * steps):
            if step == steps:  # By now Python's lists of free objects are full.
                before, _ = tracemalloc.get_traced_memory()
            env.step(action)
        grown = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
    assert grown < 3 * action.nbytes * steps
    assert env.load_state_dict(env.state_dict()) is not None


def test_a_journal_keeps_actions_whose_dtype_changes():
    env = make_env("Pendulum-v1", seed=0)
    env.reset()
    for action in ([[1]], np.float32([[0.5]]), [[0.1]]):
        env.step(action)
    assert env.state_dict()["copies"][0]["actions"].tolist() == [[1], [0.5], [0.1]]


def nested(depth, width=1):
    space = spaces.Discrete(2)
    for _ in range(depth):
        space = spaces.Tuple([space] * width)
    return space


def with_space(name, space):
    env = Spoilable()
    setattr(env, name, space)
    return env


@pytest.mark.parametrize(
    ("name", "space", "words"),
    [
        ("observation_space", lambda: nested(33), "nested deeper than the limit of 32"),
        ("action_space", lambda: nested(5000), "nested deeper than the limit of 32"),
        ("observation_space", lambda: nested(30, 2), "more parts than the limit of 10,000"),
        ("observation_space", lambda: spaces.MultiBinary([10**5] * 2), "limit is 67,108,864"),
        ("observation_space", lambda: spaces.Discrete(10**9), "limit is 16,777,216"),
        ("action_space", lambda: spaces.MultiDiscrete([2**62] * 4), "limit is 16,777,216"),
    ],
)
def test_a_space_beyond_the_limits_is_refused_at_once(train, tmp_path, name, space, words):
    started = time.process_time()
    with pytest.raises(InputError, match=f"^{name} .*{words}"):
        train(lambda: with_space(name, space()))
    assert time.process_time() - started < 3
    assert not (tmp_path / "run").exists()


def test_spaces_at_the_limit_of_nesting_train_and_resume(train, caplog):
    def deepest():
        env = Spoilable(nested(32))
        env.action_space = nested(32)
        return env

    train(deepest, steps=5, num_envs=1)
    agent = train(deepest, steps=10, num_envs=1, resume=True)
    assert parl_algos.load(agent.run_dir).action_space == nested(32) and not caplog.records
