"""Small environments and helpers that many tests share."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.testing import assert_array_equal

from parl_algos._base.nest import named_leaves


class Counter(gymnasium.Env):
    """Observes ``(episode, step)`` and pays 1 a step. Episodes cycle through ``lengths``."""

    observation_space = spaces.Box(0, 1e6, (2,))

    def __init__(self, lengths=(3,), truncate=False, action_space=None, nan_at=None, nan_in=""):
        self.action_space = action_space or spaces.Discrete(2)
        self.lengths, self.truncate, self.nan = lengths, truncate, (nan_at, nan_in)
        self.episode, self.total, self.actions = -1, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        self.steps, self.total = self.steps + 1, self.total + 1
        self.actions.append(action)
        over = self.steps == self.lengths[self.episode % len(self.lengths)]
        obs = np.array([self.episode, self.steps], np.float32)
        obs[1] *= np.nan if self.nan == (self.total, "observation") else 1
        reward = np.nan if self.nan == (self.total, "reward") else 1.0
        return obs, reward, over and not self.truncate, over and self.truncate, {}


class Cue(gymnasium.Env):
    """The first observation shows which action pays 1 on the last of six steps."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == 6
        obs = np.array([0, self.steps == 5], np.float32)
        return obs, float(over and action == self.cue), over, False, {}


class Nested(gymnasium.Env):
    """Random observations of every supported kind, and actions with bounds of their own."""

    metadata: ClassVar = {"render_modes": []}
    observation_space = spaces.Dict(
        goal=spaces.Box(-1, 1, (2,), np.float64),
        parts=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Box(np.float32([0, -4]), np.float32([10, -2]))

    def _observe(self):
        rng = self.np_random
        parts = rng.integers(1, 4), rng.integers(0, 2, 2).astype(np.int8)
        return {"goal": rng.uniform(-1, 1, 2), "parts": parts}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is outside the action space")
        self.steps += 1
        return self._observe(), -abs(float(action[0]) - 3), False, self.steps == 7, {}


def _flat(state):
    def tuples(node):
        if isinstance(node, dict):
            return {key: tuples(value) for key, value in node.items()}
        return tuple(map(tuples, node)) if isinstance(node, list | tuple) else node

    return dict(named_leaves(tuples(state)))


def assert_same_state(first, second):
    """Require the same bits in two trees of arrays and JSON values."""
    first, second = _flat(first), _flat(second)
    assert first.keys() == second.keys()
    for name in first:
        assert_array_equal(first[name], second[name], err_msg=name)


def same_weights(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)
