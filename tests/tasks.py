"""Small environments and helpers that many tests share."""

import copy
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.testing import assert_array_equal

import parl_algos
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


class Jobs(gymnasium.Env):
    """Schedule five jobs, each once: early ones pay their weight. An illegal action raises.

    ``offer`` says where the mask is: in ``info``, in ``obs``, from a ``method``, or nowhere.
    """

    action_space = spaces.Discrete(5)

    def __init__(self, offer="info", limit=5):
        self.offer, self.limit = offer, limit
        self.observation_space = spaces.Box(0, 1, (5,))
        if offer == "obs":
            parts = {"weights": self.observation_space, "action_mask": spaces.MultiBinary(5)}
            self.observation_space = spaces.Dict(parts)
        if offer == "method":
            self.action_masks = lambda: list(self.waiting)

    def _observe(self):
        weights, mask = self.weights.copy(), self.waiting.astype(np.int8)
        obs = {"weights": weights, "action_mask": mask} if self.offer == "obs" else weights
        return obs, {"action_mask": mask} if self.offer == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weights, self.waiting = self.np_random.random(5, np.float32), np.ones(5, bool)
        return self._observe()

    def step(self, action):
        if not self.waiting[action]:
            raise ValueError(f"job {action} is done already")
        self.waiting[action] = False
        left = int(self.waiting.sum())
        obs, info = self._observe()
        truncated = left > 0 and 5 - left == self.limit
        return obs, float(self.weights[action]) * left, left == 0, truncated, info


class Match(gymnasium.Env):
    """One step, which pays for each part of the action that is near a fixed target.

    With ``masked``, a random option of each discrete choice is illegal, and raises.
    """

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, action_space, masked=False):
        self.action_space, self.masked = action_space, masked
        wanted = copy.deepcopy(action_space)
        wanted.seed(0)
        self.target = spaces.flatten(action_space, wanted.sample())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        sizes = [len(flags) for flags in one_hot(self.action_space, self.action_space.sample())]
        banned = [np.arange(size) == self.np_random.integers(size) for size in sizes]
        self.banned = np.concatenate([[], *banned]).astype(bool)
        return np.ones(1, np.float32), {"action_mask": ~self.banned} if self.masked else {}

    def step(self, action):
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is outside the action space")
        if self.masked and np.concatenate(one_hot(self.action_space, action))[self.banned].any():
            raise ValueError(f"{action!r} is illegal")
        distance = np.abs(spaces.flatten(self.action_space, action) - self.target).sum()
        return np.ones(1, np.float32), -float(distance), True, False, {}


def one_hot(space, action):
    """Return a one-hot array for each discrete choice of an action, in the space's order."""
    if isinstance(space, spaces.Dict):
        return [flags for key in space for flags in one_hot(space[key], action[key])]
    if isinstance(space, spaces.Tuple):
        return [flags for pair in zip(space, action, strict=True) for flags in one_hot(*pair)]
    if isinstance(space, spaces.MultiBinary):
        return [np.arange(2) == bit for bit in np.ravel(action)]
    if isinstance(space, spaces.Box):
        return []
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    pairs = zip(np.ravel(sizes), np.ravel(action - space.start), strict=True)
    return [np.arange(size) == index for size, index in pairs]


ACTION_SPACES = {
    "int32": spaces.Discrete(3, start=-1, dtype=np.int32),
    "multi": spaces.MultiDiscrete([[2, 4], [3, 2]], start=[[0, 1], [-5, 0]]),
    "bits": spaces.MultiBinary([2, 2]),
    "tuple": spaces.Tuple([spaces.Box(0, 2, (2,)), spaces.Discrete(3), spaces.Box(-1, 0, (1,))]),
    # Not in alphabetical order, which nests have and masks do not.
    "dict": spaces.Dict(
        [
            ("move", spaces.MultiDiscrete([3, 2])),
            ("aim", spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-1, 1, (1,))])),
        ]
    ),
}


def train(algo, env, run_dir, **settings):
    """Train quietly, and without evaluations unless they are asked for."""
    settings = {"eval_every": 0, "progress": False, **settings}
    return parl_algos.train(algo, env, run_dir=run_dir, **settings)


class Crash(Exception):
    pass


def crash_at(step):
    def callback(run):
        if run.step >= step:
            raise Crash

    return callback


class Pictures(gymnasium.Env):
    """Random images: bytes or, if ``high`` is a float, floats. Episodes have three steps."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, shape=(36, 36), high=255):
        dtype = np.uint8 if isinstance(high, int) else np.float32
        self.observation_space = spaces.Box(0, high, shape, dtype)

    def _observe(self):
        space = self.observation_space
        return self.np_random.uniform(0, space.high).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        return self._observe(), float(action[0]), self.steps == 3, False, {}


class Reach(gymnasium.Env):
    """A goal environment: move a point to within 0.2 of a goal, in at most ten steps."""

    observation_space = spaces.Dict(
        {key: spaces.Box(-9, 9, (2,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-0.5, 0.5, (2,))

    def _observe(self):
        return {"observation": self.point, "achieved_goal": self.point, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.point, self.steps = self.point + action, self.steps + 1
        reward = float(self.compute_reward(self.point, self.goal, {}))
        return self._observe(), reward, False, self.steps == 10, {}

    def compute_reward(self, achieved, desired, info):
        return (np.linalg.norm(achieved - desired, axis=-1) < 0.2) - 1.0
