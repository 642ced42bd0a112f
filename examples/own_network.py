"""TD3 with your own environment and your own network of ordinary Paddle layers.

    python examples/own_network.py [--steps 4000]

From this folder, the command line takes the same two classes:

    parl-algos train td3 own_network:Reach --model own_network:Networks
"""

import argparse

import gymnasium
import numpy as np
import paddle
from gymnasium.spaces import Box, Dict
from paddle import nn

import parl_algos
from parl_algos.core import pure


class Reach(gymnasium.Env):
    """Move a point to a goal in 20 steps. Standing still scores about -20, the best about -2."""

    observation_space = Dict(position=Box(-5, 5, (2,)), goal=Box(-1, 1, (2,)))
    action_space = Box(-0.2, 0.2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # Drawing only from self.np_random lets a run resume exactly.
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype("float32")
        self.steps = 0
        return {"position": self.position, "goal": self.goal}, {}

    def step(self, action):
        self.position, self.steps = self.position + action, self.steps + 1
        reward = -float(np.linalg.norm(self.goal - self.position))
        return {"position": self.position, "goal": self.goal}, reward, False, self.steps == 20, {}


def dense(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


@pure  # It keeps no state in Python, so it may be traced, which is faster.
class Networks(parl_algos.Model):
    """What TD3 asks of a model. The policy acts in [-1, 1]; the agent scales that to the bounds."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        seen, actions = observation_space["goal"].shape[0], action_space.shape[0]
        self.actor = dense(seen, actions)
        self.critics = nn.LayerList([dense(seen + actions, 1), dense(seen + actions, 1)])

    def policy(self, obs):
        return paddle.tanh(self.actor(obs["goal"] - obs["position"]))

    def value(self, obs, action):
        inputs = paddle.concat([obs["goal"] - obs["position"], action], axis=1)
        return [critic(inputs) for critic in self.critics]

    def Q1(self, obs, action):
        return self.value(obs, action)[0]

    def get_actor_params(self):
        return self.actor.parameters()

    def get_critic_params(self):
        return self.critics.parameters()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", default=4000)
    steps = parser.parse_args().steps
    agent = parl_algos.train("td3", Reach, model=Networks, steps=steps, gamma=0.9, batch_size=64)
    print(f"mean return {parl_algos.evaluate(agent, Reach)['mean_return']:.1f}")
