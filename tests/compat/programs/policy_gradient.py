import gym
import numpy as np
import paddle
import parl
from networks import Softmax
from parl.env import CompatWrapper
from parl.utils import calc_discount_sum_rewards, logger


class PoleAgent(parl.Agent):
    def sample(self, obs):
        chances = self.alg.predict(paddle.to_tensor(obs, dtype="float32")).numpy()
        return np.random.choice(len(chances), 1, p=chances)[0]

    def predict(self, obs):
        return self.alg.predict(paddle.to_tensor(obs, dtype="float32")).argmax().numpy()[0]

    def learn(self, obs, action, reward):
        loss = self.alg.learn(
            paddle.to_tensor(obs, dtype="float32"),
            paddle.to_tensor(action[:, None], dtype="int32"),
            paddle.to_tensor(reward[:, None], dtype="float32"),
        )
        return loss.numpy()[0]


def episode(env, choose):
    rows, obs, done = [], env.reset(), False
    while not done:
        action = choose(obs)
        next_obs, reward, done, _ = env.step(action)
        rows.append((obs, action, reward))
        obs = next_obs
    return [np.array(column) for column in zip(*rows, strict=True)]


if __name__ == "__main__":
    np.random.seed(0)
    paddle.seed(0)
    env = CompatWrapper(gym.make("CartPole-v0"))
    env.seed(0)
    agent = PoleAgent(parl.algorithms.PolicyGradient(Softmax(4, 2), lr=1e-2))
    logger.info(f"before: {np.mean([episode(env, agent.sample)[2].sum() for _ in range(10)])}")
    for _ in range(80):
        obs, actions, rewards = episode(env, agent.sample)
        returns = calc_discount_sum_rewards(rewards, 0.99)
        agent.learn(obs, actions, (returns - returns.mean()) / returns.std())
    logger.info(f"after: {np.mean([episode(env, agent.predict)[2].sum() for _ in range(10)])}")
