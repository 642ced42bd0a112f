"""Small turn-based games."""

from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces

AECEnv = pytest.importorskip("pettingzoo").AECEnv


class Base(AECEnv):
    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 2}
    possible_agents: ClassVar = ["b", "a"]
    render_mode = None

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = self.agents[0]
        self.moves = 0
        self.begin(np.random.default_rng(seed))

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self._cumulative_rewards[mover] = 0
        self._clear_rewards()
        self.moves += 1
        self.move(mover, action)
        return self._accumulate_rewards()

    def begin(self, rng):
        pass

    def render(self):
        return np.full((16, 16, 3), 20 * self.moves, np.uint8)


class Sticks(Base):
    """Take one to three sticks, and no more than there are. Whoever takes the last one wins."""

    def observation_space(self, agent):
        return spaces.Discrete(12)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def begin(self, rng):
        self.sticks = int(rng.integers(5, 12))

    def observe(self, agent):
        return self.sticks

    def action_mask(self, agent):
        return np.arange(1, 4) <= self.sticks

    def move(self, mover, taken):
        assert 1 <= taken <= min(3, self.sticks)
        self.sticks -= taken
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
        if not self.sticks:
            self.rewards = {agent: 1 if agent == mover else -1 for agent in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)


def best_take(sticks, action_mask):
    return sticks % 4 or 1


class Script(Base):
    """The turns and rewards are as given, whatever is played. It shows the move and the viewer."""

    def __init__(
        self, turns="bbaba", pay_b=(1, 2, 4, 8, 16), pay_a=(-1, 0, 100, 200, 400), cut=False
    ):
        self.turns, self.pay, self.cut = turns, {"b": pay_b, "a": pay_a}, cut

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def begin(self, rng):
        self.agent_selection = self.turns[0]

    def observe(self, agent):
        return np.float32([self.moves, agent == "a"])

    def move(self, mover, action):
        self.rewards = {agent: self.pay[agent][self.moves - 1] for agent in self.agents}
        if self.moves < len(self.turns):
            self.agent_selection = self.turns[self.moves]
        elif self.cut:
            self.truncations = dict.fromkeys(self.agents, True)
        else:
            self.terminations = dict.fromkeys(self.agents, True)


class KnockOut(Sticks):
    """Three players, of whom ``c`` is out after its first move."""

    possible_agents: ClassVar = ["a", "b", "c"]

    def move(self, mover, taken):
        super().move(mover, taken)
        if mover == "c":
            self.terminations["c"] = True
            self._deads_step_first()
