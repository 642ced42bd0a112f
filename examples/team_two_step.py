"""Train two agents on an environment of your own: the two-step game of the QMIX paper.

The first agent's first action chooses a game. In one, any pair of actions pays 7. In the other,
the pair (1, 1) pays 8, and the rest pay 0 or 1. Agents that learn apart settle for the 7.
"""

import argparse

import numpy as np
from gymnasium import spaces

import parl_algos

PAYOFFS = {1: [[7, 7], [7, 7]], 2: [[0, 1], [1, 8]]}


class TwoStepGame:
    """It follows PettingZoo's parallel interface, and needs no package for that."""

    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.game = list(self.possible_agents), 0
        return self.for_each(self.game), self.for_each({})

    def step(self, actions):
        is_over, reward = self.game != 0, 0
        if is_over:
            reward = PAYOFFS[self.game][actions["first"]][actions["second"]]
            self.agents = []
        else:
            self.game = 1 + actions["first"]
        return tuple(map(self.for_each, (self.game, reward, is_over, False, {})))

    def state(self):
        return np.eye(3, dtype=np.float32)[self.game]

    def for_each(self, value):
        return dict.fromkeys(self.possible_agents, value)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--run-dir")
    # As in the paper, the agents explore all the time.
    settings = {"epsilon_end": 1.0, "updates_per_step": 0.1, "target_every": 20, "gamma": 0.99}
    settings |= {"hidden_sizes": (16,), "lr": 3e-3}
    agent = parl_algos.train("qmix", TwoStepGame, **settings, **vars(parser.parse_args()))

    env, state = TwoStepGame(), None
    obs, _ = env.reset()
    while env.agents:
        actions, state = agent.predict(obs, state)
        obs, rewards, *_ = env.step(actions)
        print({name: int(action) for name, action in actions.items()}, "pays", rewards["first"])


if __name__ == "__main__":
    main()
