"""A wrapper that learns statistics is refused, and no other."""

import collections
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import parl_algos
from parl_algos.collect import Collector
from parl_algos.env import check_env, make_env
from parl_algos.env.mujoco_wrappers import wrap_rms
from parl_algos.errors import InputError
from tests.tasks import train

SHORT = {"steps": 20, "num_envs": 2, "hidden_sizes": 4}
pole = functools.partial(gymnasium.make, "CartPole-v1")


class Left:
    def predict(self, obs):
        return 0


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.a, self.b = 0.0, 0

    def observation(self, obs):
        self.b += 1
        self.a += (obs - self.a) / self.b
        return (obs - self.a) / 2


class Peak(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.largest = 1e-8

    def reward(self, reward):
        self.largest = max(self.largest, abs(reward))
        return reward / self.largest


class PeakInClass(gymnasium.RewardWrapper):
    largest = 1e-8
    reward = Peak.reward


class LateNormalizer(Centred):
    def observation(self, obs):
        centred = super().observation(obs)
        return centred if self.b > 1000 else obs


class Tracker:
    def __init__(self):
        self.mu = 0.0

    def __call__(self, value):
        self.mu = 0.99 * self.mu + 0.01 * value
        return value - self.mu


class Tracked(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.tracker = Tracker()

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, self.tracker(reward), *rest


class Holder(gymnasium.Env):
    """No wrapper, but it has one inside."""

    def __init__(self, env):
        self.env = wrappers.NormalizeReward(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space


@pytest.mark.parametrize(
    ("wrapper", "setting"),
    [
        (wrappers.NormalizeObservation, "normalize_obs"),
        (wrappers.NormalizeReward, "normalize_reward"),
        (Centred, "normalize_obs"),
        (Peak, "normalize_reward"),
        (PeakInClass, "normalize_reward"),
        (LateNormalizer, "normalize_obs"),
        (Tracked, "normalize_reward"),
        (Holder, "normalize_reward"),
        (lambda env: wrappers.TransformObservation(env, Tracker(), None), "normalize_obs"),
        (lambda env: wrap_rms(env, 0.99), "normalize_obs"),
    ],
)
def test_a_wrapper_that_learns_is_refused_before_anything_is_written(tmp_path, wrapper, setting):
    with pytest.raises(InputError, match=f"learns statistics.* {setting}=True"):
        train("a2c", "CartPole-v1", tmp_path / "run", wrappers=[wrapper], **SHORT)
    assert not (tmp_path / "run").exists()


def test_it_is_refused_on_every_path(tmp_path):
    def normalized():
        return wrappers.TimeLimit(wrappers.NormalizeObservation(pole()), 9)

    gymnasium.register("Normalized-v0", normalized)
    attempts = [
        lambda: train("a2c", normalized, tmp_path, collectors=2, **SHORT),
        lambda: train("a2c", "Normalized-v0", tmp_path, subprocesses=True, **SHORT),
        lambda: train("a2c", pole, tmp_path, eval_env=normalized, eval_every=10, **SHORT),
        lambda: parl_algos.evaluate(Left(), normalized),
        lambda: parl_algos.evaluate(Left(), SyncVectorEnv([normalized])),
        lambda: parl_algos.evaluate(
            Left(), wrappers.vector.NormalizeObservation(SyncVectorEnv([pole]))
        ),
        lambda: Collector(wrappers.vector.NormalizeReward(SyncVectorEnv([pole])), None),
        lambda: make_env(normalized),
        lambda: check_env(normalized),
    ]
    try:
        for attempt in attempts:
            with pytest.raises(InputError, match=r"Normalize\w+ learns statistics"):
                attempt()
    finally:
        del gymnasium.registry["Normalized-v0"]
    assert not list(tmp_path.iterdir())


def test_a_vector_wrapper_of_ones_own_is_tried_too():
    class Centring(gymnasium.vector.VectorRewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.rewards = Tracker()

        def rewards(self, rewards):
            raise NotImplementedError

    with pytest.raises(InputError, match="Centring learns statistics of the rewards"):
        parl_algos.evaluate(Left(), Centring(SyncVectorEnv([pole] * 2)))


@pytest.mark.slow
def test_copies_in_a_users_own_processes_are_looked_at():
    vector = AsyncVectorEnv([lambda: wrappers.NormalizeReward(pole())])
    with pytest.raises(InputError, match="normalize_reward"):
        parl_algos.evaluate(Left(), vector)
    vector.close()


def frozen(env):
    env = wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


class FixedStatistics(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.std, self.count = 0.0, 2.0, 0

    def observation(self, obs):
        self.count += 1
        return (obs - self.mean) / self.std


class LogsMean(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.running_mean, self.count = 0.0, 0

    def step(self, action):
        obs, reward, *flags, info = self.env.step(action)
        self.count += 1
        self.running_mean += (reward - self.running_mean) / self.count
        return obs, reward - 0.1, *flags, {**info, "mean": self.running_mean}


class SmoothsEachEpisode(Centred):
    def reset(self, **options):
        self.a, self.b = 0.0, 0
        return super().reset(**options)


class Noisy(gymnasium.ObservationWrapper):
    shared = np.random.default_rng(0)

    def __init__(self, env):
        super().__init__(env)
        self.std = 0.01

    def observation(self, obs):
        return obs + np.random.normal(0, self.std) + self.shared.normal(0, self.std)


class Delayed(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.queue = collections.deque([0.0] * 3)

    def reward(self, reward):
        self.queue.append(reward)
        return self.queue.popleft()


class Annealed(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.scale = 1.0

    def reward(self, reward):
        self.scale *= 0.999
        return reward + self.scale * self.env.unwrapped.gravity


@pytest.mark.parametrize(
    "wrapper",
    [
        *(frozen, FixedStatistics, LogsMean, SmoothsEachEpisode, Noisy, Delayed, Annealed),
        *(wrappers.RecordEpisodeStatistics, lambda env: wrap_rms(env, 0.99, test=True)),
    ],
)
def test_an_innocent_wrapper_is_accepted_and_left_as_it_was(wrapper):
    env = wrapper(pole())
    make_env(lambda: env)
    assert env.unwrapped.state is None  # The environment itself was never reset.
    assert not vars(env).get("count")
