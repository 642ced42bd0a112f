"""Small environments whose every value can be foretold."""

import copy
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes (episode, step) in one reused buffer. Action 1 terminates; the limit truncates."""

    def __init__(self, limit=3):
        self.observation_space = spaces.Box(0, np.inf, (2,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.limit, self.obs = limit, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = self.obs[0] + 1, 0
        return self.obs, {}

    def step(self, action):
        self.obs[1] += 1
        return self.obs, 7.5, bool(action), bool(self.obs[1] >= self.limit), {}


class Walk(gymnasium.Env):
    """A noisy walk with nested observations and actions."""

    def __init__(self):
        line = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = spaces.Dict(at=line, rest=spaces.Tuple([spaces.Discrete(9)]))
        self.action_space = spaces.Dict(
            push=spaces.Box(-1, 1, (1,)), more=spaces.Tuple([spaces.Discrete(3)])
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.t = self.np_random.normal(size=1), 0
        return {"at": self.at, "rest": (0,)}, {}

    def step(self, action):
        self.at = self.at + action["push"] * action["more"][0] + self.np_random.normal()
        action["push"][:] = 0  # Some environments clip in place.
        self.t += 1
        return {"at": self.at, "rest": (self.t,)}, 0.0, False, self.t == 5, {}


class Spoilable(gymnasium.Env):
    """Observes random samples. At step ``at`` of each episode, ``value`` replaces a result."""

    action_space = spaces.Discrete(2)
    length = 4

    def __init__(self, space=None, field=None, value=None, at=None):
        self.observation_space = copy.deepcopy(space or spaces.Box(-1, 1, (3,)))
        self.field, self.value, self.at, self.episodes = field, value, at, 0

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.steps = self.episodes + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        result = [self.observe(), 1.0, self.steps == self.length, False, {}]
        if self.steps == self.at:
            result[self.field] = self.value
        return tuple(result)


class TwoPartError(Exception):
    """Pickles, and then cannot be rebuilt."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Faulty(Counter):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        if action and self.fault == "exit":
            os._exit(7)
        if action and self.fault == "hang":
            print("hanging", flush=True)
            time.sleep(600)
        if action:
            raise KeyError("gear") if self.fault == "raise" else TwoPartError("this", "that")
        return super().step(action)
