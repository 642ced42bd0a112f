"""Small environments of several agents."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces


class Relay:
    """Unequal agents. ``early`` terminates at step 2, ``late`` joins then, and step 5 is the limit.

    Each earns its own fixed reward for a turn. Option 0 of a discrete action is never legal.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    possible_agents = ("steady", "early", "late")  # Not in alphabetical order.
    PAY: ClassVar = {"steady": 1.0, "early": 2.0, "late": -3.0}

    def __init__(self, continuous=False, masked=True, max_episode_steps=5, render_mode=None):
        self.continuous, self.masked, self.limit = continuous, masked, max_episode_steps

    def observation_space(self, agent):
        return spaces.Box(1, 3, (4,) if agent == "late" else (2,))

    def action_space(self, agent):
        if agent == "late":
            return spaces.Box(0, 5, (2,)) if self.continuous else spaces.Discrete(4, start=1)
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng, self.steps, self.agents = np.random.default_rng(seed), 0, ["steady", "early"]
        return self._observe(self.agents)

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        for agent, action in actions.items():
            space = self.action_space(agent)
            assert action in space
            assert not (
                self.masked and isinstance(space, spaces.Discrete) and action == space.start
            )
        self.steps += 1
        seen = [*self.agents, "late"] if self.steps == 2 else self.agents
        rewards = {agent: self.PAY[agent] * (agent in actions) for agent in seen}
        terminations = {agent: agent == "early" and self.steps == 2 for agent in seen}
        truncations = dict.fromkeys(seen, self.steps == self.limit)
        self.agents = [agent for agent in seen if not (terminations[agent] or truncations[agent])]
        obs, infos = self._observe(seen)
        return obs, rewards, terminations, truncations, infos

    def render(self):
        return np.full((16, 16, 3), 40 * self.steps, np.uint8)

    def _observe(self, agents):
        obs, infos = {}, {}
        for agent in agents:
            shape, space = self.observation_space(agent).shape, self.action_space(agent)
            obs[agent], infos[agent] = self.rng.uniform(1, 3, shape).astype(np.float32), {}
            if self.masked and isinstance(space, spaces.Discrete):
                infos[agent]["action_mask"] = np.arange(space.n) > 0
        return obs, infos


class RelayWithState(Relay):
    def state(self):
        return np.float32([self.steps, 1])
