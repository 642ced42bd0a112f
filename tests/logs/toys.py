"""A small plant in raw units, and logs of it."""

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_algos.data import read_table

SMALL = {"hidden_sizes": 16, "batch_size": 32}


class Dial(gymnasium.Env):
    """Shows a demand from 100 to 200, and pays minus the setting's distance from it.

    A discrete setting is 1, 2 or 3, for 100, 150 or 200. An episode is cut after five steps.
    """

    observation_space = spaces.Box(0, 1000, (1,))

    def __init__(self, discrete=False):
        self.discrete = discrete
        self.action_space = spaces.Discrete(3, start=1) if discrete else spaces.Box(100, 200, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def step(self, action):
        self.steps += 1
        reward = payment(self.demand, np.ravel(action)[0], self.discrete)
        return self.draw(), float(reward), False, self.steps == 5, {}

    def draw(self):
        self.demand = self.np_random.uniform(100, 200)
        return np.float32([self.demand])


def payment(demand, action, discrete):
    return -abs((50 + 50 * action if discrete else action) - demand)


def dial_log(discrete=False, rows=1000, slips=0.0, reward="reward", seed=0):
    """Log a controller that follows the demand, but for a share of evenly drawn ``slips``."""
    rng = np.random.default_rng(seed)
    demand = rng.uniform(100, 200, rows)
    action = np.where(rng.random(rows) < slips, rng.uniform(100, 200, rows), demand)
    if discrete:
        action = np.rint((action - 50) / 50)
    table = {
        "demand": demand,
        "action": action,
        "reward": payment(demand, action, discrete),
        "episode": np.arange(rows) // 5,
    }
    return read_table(table, "demand", "action", reward, "episode")
