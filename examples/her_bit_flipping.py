"""Flip bits until they match a goal: too sparse a reward for DQN, and easy with hindsight.

python examples/her_bit_flipping.py                  # solves nearly every goal
python examples/her_bit_flipping.py --her-goals 0    # solves next to none
"""

import argparse

import gymnasium
import numpy as np
from gymnasium import spaces

import parl_algos


class BitFlipping(gymnasium.Env):
    """An action flips one bit. Each step costs 1, but for the one that reaches the goal."""

    def __init__(self, bits=15):
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(0, 2, (2, self.action_space.n), np.int8)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        solved = bool(self.compute_terminated(self.state, self.goal, {}))
        out_of_time = self.steps == self.action_space.n
        return self._observe(), reward, solved, out_of_time, {"is_success": solved}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def _observe(self):
        state, goal = self.state.copy(), self.goal.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": goal}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--her-goals", type=int, default=4)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--run-dir")
    agent = parl_algos.train("dqn", BitFlipping, **vars(parser.parse_args()))
    scores = parl_algos.evaluate(agent, BitFlipping, episodes=200)
    # Only the step that reaches the goal is free.
    solved = np.array(scores["returns"]) > -np.array(scores["lengths"])
    print(f"solved {solved.mean():.0%} of {len(solved)} goals")
