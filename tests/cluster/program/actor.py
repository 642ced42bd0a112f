"""The remote half of a distributed A2C, as PARL users write it."""

import gym
import numpy as np
import paddle
import parl
from parl.algorithms import A2C
from parl.env import CompatWrapper
from parl.utils.rl_utils import calc_gae

from tests.compat.programs.networks import ActorCritic


class CartAgent(parl.Agent):
    def __init__(self):
        super().__init__(A2C(ActorCritic(4, 2), vf_loss_coeff=0.5))

    def sample(self, obs):
        chances, value = self.alg.prob_and_value(paddle.to_tensor(obs[None], dtype="float32"))
        return np.random.choice(2, p=chances.numpy()[0]), value.numpy()[0]

    def learn(self, *columns):
        kinds = "float32", "int64", "float32", "float32"
        self.alg.learn(*map(paddle.to_tensor, columns, kinds), 0.02, -0.01)


@parl.remote_class(wait=False)
class Actor:
    def __init__(self, seed):
        np.random.seed(seed)
        self.env, self.agent = CompatWrapper(gym.make("CartPole-v1")), CartAgent()
        self.env.seed(seed)

    def set_weights(self, weights):
        self.agent.set_weights(weights)

    def sample(self):
        obs, rows, done = self.env.reset(), [], False
        while not done:
            action, value = self.agent.sample(obs)
            next_obs, reward, done, _ = self.env.step(action)
            rows.append((obs, action, reward, value))
            obs = next_obs
        seen, taken, earned, expected = map(np.array, zip(*rows, strict=True))
        advantages = calc_gae(earned, expected, 0, 0.95, 1.0)
        return seen, taken, advantages, advantages + expected
