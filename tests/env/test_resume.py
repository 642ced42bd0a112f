from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal, assert_equal

from parl_algos._base.state_files import load_state, save_state
from parl_algos.env import journal as _journal
from parl_algos.env import make_env
from parl_algos.errors import InputError, InputTypeError
from tests.env.toys import Counter, Walk


def play(env, steps):
    return [env.step(env.action_space.sample())[:4] for _ in range(steps)]


@pytest.mark.parametrize(
    ("name", "limit", "steps", "subprocesses"),
    [
        ("CartPole-v1", 15, 0, False),
        ("CartPole-v1", 15, 70, False),
        ("Pendulum-v1", 20, 7, False),
        ("Pendulum-v1", 20, 40, False),
        ("Acrobot-v1", 20, 27, False),
        ("FrozenLake-v1", 20, 27, False),
        ("HalfCheetah-v5", 40, 70, False),
        ("Ant-v5", 30, 50, False),
        ("Hopper-v5", 25, 70, True),
        (Walk, None, 13, False),
    ],
)
def test_a_restored_environment_goes_on_bit_for_bit(tmp_path, name, limit, steps, subprocesses):
    env_kwargs = {"max_episode_steps": limit} if limit else {}
    with make_env(name, 2, seed=1, env_kwargs=env_kwargs, subprocesses=subprocesses) as env:
        obs, *_ = [env.reset(), *play(env, steps)][-1]
        save_state(tmp_path / "state", env.state_dict(), kind="env", version=1)
        future = play(env, 60), env.reset()[0]
    assert any(truncated.any() or terminated.any() for *_, terminated, truncated in future[0])
    with make_env(name, 2, seed=2, env_kwargs=env_kwargs, subprocesses=subprocesses) as env:
        assert_equal(
            env.load_state_dict(load_state(tmp_path / "state", kind="env", version=1)), obs
        )
        again = env.state_dict()  # A resumed run is saved in its turn.
        assert_equal((play(env, 60), env.reset()[0]), future)
    with make_env(name, 2, env_kwargs=env_kwargs) as env:
        assert_equal(env.load_state_dict(again), obs)


def test_actions_are_kept_as_given_though_the_caller_reuses_a_float64_buffer():
    env, buffer = make_env("Pendulum-v1", seed=0), np.zeros((1, 1))
    env.reset()
    for t in range(20):
        buffer[:] = np.sin(t)
        env.step(buffer)
    other = make_env("Pendulum-v1")
    assert other.load_state_dict(env.state_dict()) is not None
    assert_array_equal(other.get_attr("state"), env.get_attr("state"))


def test_a_replay_that_leads_elsewhere_gives_none_and_reset_still_works():
    env = make_env(Counter)  # Its count of episodes outlives a reset.
    env.reset(), env.step([1])
    other = make_env(Counter)
    assert other.load_state_dict(env.state_dict()) is None
    assert other.reset(seed=0)[0][0, 1] == 0

    env = make_env("Pendulum-v1", seed=0)
    env.reset(), play(env, 5)
    assert make_env("Pendulum-v1", env_kwargs={"g": 9.9}).load_state_dict(env.state_dict()) is None


def test_an_episode_too_long_to_keep_is_forgotten_and_the_next_is_kept(monkeypatch):
    monkeypatch.setattr(_journal, "MAX_STEPS", 10)
    env = make_env("Pendulum-v1", seed=0, env_kwargs={"max_episode_steps": 15})
    other = make_env("Pendulum-v1")
    assert other.load_state_dict(env.state_dict()) is None  # Not yet reset.
    env.reset()
    restored = []
    for _ in range(16):
        play(env, 1)
        restored.append(other.load_state_dict(env.state_dict()) is not None)
    assert restored == [True] * 10 + [False] * 4 + [True] * 2


def test_a_state_that_does_not_fit_is_refused():
    env = make_env("CartPole-v1", 2)
    env.reset()
    state = env.state_dict()
    with pytest.raises(InputError, match="num_envs=2"):
        make_env("CartPole-v1", 3).load_state_dict(state)
    with pytest.raises(InputError, match="upgrade"):
        env.load_state_dict({**state, "version": 3})
    with pytest.raises(InputTypeError, match="state_dict"):
        env.load_state_dict({})


def test_version_1_opens():
    path = Path(__file__).parents[1] / "fixtures" / "parl-algos-env-v1.safetensors"
    obs = make_env("CartPole-v1", 2).load_state_dict(load_state(path, kind="env", version=1))
    np.testing.assert_allclose(obs[:, 1], [0.6044136, 0.0122133], rtol=1e-5)


def test_a_journal_stores_actions_in_the_spaces_own_key_order():
    class Unsorted(Counter):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Dict([("z", spaces.Discrete(9)), ("a", spaces.Discrete(9))])

        def step(self, action):
            return super().step(0)

    env = make_env(Unsorted)
    env.reset()
    env.step({"a": [1], "z": [7]})
    assert [column.tolist() for column in env.state_dict()["copies"][0]["actions"]] == [[7], [1]]
