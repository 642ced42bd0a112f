"""Checks of one real release of gym. test_legacy_gym.py runs this file in that release's venv."""

import sys

import gym
import gymnasium
import numpy as np
from numpy.testing import assert_array_equal, assert_equal

import parl_algos
from parl_algos.env import ActionMappingWrapper, CompatWrapper, check_env, make_env


class SeedMethod(gym.Env):
    """Written as before gym 0.22: a seed method, a bare reset and four values."""

    observation_space = gym.spaces.Dict(
        {
            "x": gym.spaces.Box(0, 1, (1,), np.float64),
            "rest": gym.spaces.Tuple([gym.spaces.MultiDiscrete([2]), gym.spaces.MultiBinary(1)]),
        }
    )
    action_space = gym.spaces.Discrete(2)
    rng = np.random.RandomState()

    def seed(self, seed=None):
        self.rng = np.random.RandomState(seed)

    def reset(self):
        return {"x": self.rng.rand(1), "rest": (np.zeros(1, np.int64), np.ones(1, np.int8))}

    def step(self, action):
        return self.reset(), 1.0, bool(action), {}


class NoSeedMethod(SeedMethod):
    seed = None

    @property
    def rng(self):
        return self

    def rand(self, size):
        return self.np_random.uniform(size=size)


def play(env, steps):
    return [env.step(env.action_space.sample())[:4] for _ in range(steps)]


def time_limits_truncate_and_falls_terminate():
    env = make_env(lambda: gym.make("Pendulum-v1"), seed=0)
    assert isinstance(env.single_action_space, gymnasium.spaces.Box)
    env.reset()
    *_, terminated, truncated = zip(*play(env, 400), strict=True)
    assert np.flatnonzero(truncated).tolist() == [199, 399] and not np.any(terminated)

    def fall(limit):
        env = make_env(lambda: gym.wrappers.TimeLimit(gym.make("CartPole-v1"), limit), seed=0)
        env.reset()
        for t in range(1, 99):
            _, _, terminated, truncated, info = env.step([1])
            if terminated[0] or truncated[0]:
                return t, terminated[0], abs(info["final_obs"][0][2]) > 0.2

    length, *ending = fall(100)
    assert ending == [True, True]
    assert fall(length) == (length, True, True), "a fall on the last allowed step terminates"
    assert fall(3) == (3, False, False)


def seeds_repeat_and_later_resets_differ():
    for env in ("gym:CartPole-v1", lambda: gym.make("Acrobot-v1"), SeedMethod, NoSeedMethod):
        runs = []
        for _ in range(2):
            vector = make_env(env, 2, seed=7)
            assert isinstance(vector.envs[0].unwrapped.legacy, gym.Env)
            runs.append([vector.reset()[0], vector.reset()[0], play(vector, 30)])
        assert_equal(*runs)
        starts = [obs["x"] if isinstance(obs, dict) else obs for obs in runs[0][:2]]
        assert len(np.unique(np.concatenate(starts), axis=0)) == 4
        assert check_env(env, episodes=1) > 0


def an_id_that_only_gym_knows_resumes_in_a_subprocess():
    env = make_env("tests.env.legacy_checks:OnlyInGym-v0", seed=0)
    env.reset()
    obs = play(env, 17)[-1][0]
    with make_env("tests.env.legacy_checks:OnlyInGym-v0", subprocesses=True) as other:
        assert_array_equal(other.load_state_dict(env.state_dict()), obs)
        assert_equal(play(other, 30), play(env, 30))
    gym.register("Late-v0", entry_point="gym.envs.classic_control:CartPoleEnv", max_episode_steps=2)
    with make_env(lambda: gym.make("Late-v0"), subprocesses=True) as late:
        late.reset()
        assert [late.step([0])[3][0] for _ in range(2)] == [False, True]


def frames_are_drawn():
    for source in ("gym:CartPole-v1", lambda: gym.make("CartPole-v1")):
        with make_env(source, render=True) as env:
            env.reset()
            assert env.render()[0].shape == (400, 600, 3) and env.metadata["render_fps"] == 50


def parls_wrappers_fit():
    env = ActionMappingWrapper(CompatWrapper(gym.make("Pendulum-v1")))
    env.seed(1)
    start = env.reset()
    dones = [env.step(np.ones(1))[2] for _ in range(env._max_episode_steps)]
    assert dones == [False] * 199 + [True] and env.unwrapped.last_u == 2
    assert not np.array_equal(env.reset(), start)
    env.seed(1)
    assert_array_equal(env.reset(), start)


def a2c_trains():
    options = {"steps": 400, "num_envs": 2, "eval_every": 0, "progress": False}
    agent = parl_algos.train("a2c", lambda: gym.make("CartPole-v1"), **options)
    episodes = np.loadtxt(agent.run_dir / "metrics.csv", delimiter=",", skiprows=1)
    assert len(episodes) > 3 and (episodes[:, 2] == episodes[:, 3]).all()


if __name__ == "__main__":
    assert gym.__version__ == sys.argv[1]
    time_limits_truncate_and_falls_terminate()
    seeds_repeat_and_later_resets_differ()
    an_id_that_only_gym_knows_resumes_in_a_subprocess()
    frames_are_drawn()
    parls_wrappers_fit()
    a2c_trains()
    print("checked")
else:
    gym.register(
        "OnlyInGym-v0", entry_point="gym.envs.classic_control:PendulumEnv", max_episode_steps=10
    )
