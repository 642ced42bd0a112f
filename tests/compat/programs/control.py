"""What the three off-policy programs share: a tiny task, an agent and the loop."""

import gym
import numpy as np
import paddle
import parl
from gym.spaces import Box
from parl.utils import ReplayMemory, logger, summary


class Steer(gym.Env):
    """Steer a point to 1. The action 5 holds still, which scores about -5."""

    observation_space = Box(-2.0, 2.0, (1,))
    action_space = Box(0.0, 10.0, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.3, 0.9, 1)
        return np.float32(self.at), {}

    def step(self, action):
        self.at = np.clip(self.at + (action - 5) / 5, -2, 2)
        return np.float32(self.at), -abs(self.at.item() - 1), False, False, {}


gym.register("Steer-v0", entry_point=Steer, max_episode_steps=5)
SETTINGS = {"gamma": 0.5, "tau": 0.05, "actor_lr": 3e-3, "critic_lr": 1e-2}
np.random.seed(0)
paddle.seed(0)


class ControlAgent(parl.Agent):
    def __init__(self, algorithm):
        super().__init__(algorithm)
        self.alg.sync_target(decay=0)

    def predict(self, obs):
        return self.alg.predict(paddle.to_tensor(obs.reshape(1, -1))).cpu().numpy()[0]

    def sample(self, obs):
        return (self.predict(obs) + np.random.normal(0, 0.3, size=1)).clip(-1, 1)

    def learn(self, obs, action, reward, next_obs, terminal):
        batch = obs, action, reward[:, None], next_obs, terminal[:, None]
        return self.alg.learn(*(paddle.to_tensor(column, dtype="float32") for column in batch))


def score(agent, env):
    total = 0
    for _ in range(20):
        obs, done = env.reset(), False
        while not done:
            obs, reward, done, _ = env.step(agent.predict(obs))
            total += reward
    return total / 20


def train(agent, env):
    memory = ReplayMemory(max_size=1e4, obs_dim=env.observation_space.shape[0], act_dim=1)
    logger.info(f"before: {score(agent, env)}")
    while memory.size() < 1300:
        obs, done, steps = env.reset(), False, 0
        while not done:
            warm = memory.size() >= 400
            action = agent.sample(obs) if warm else np.random.uniform(-1, 1, size=1)
            next_obs, reward, done, _ = env.step(action)
            steps += 1
            memory.append(obs, action, reward, next_obs, done and steps < env._max_episode_steps)
            obs = next_obs
            if warm:
                agent.learn(*memory.sample_batch(64))
        summary.add_scalar("train/last_reward", reward, memory.size())
    agent.save("./model.ckpt")
    agent.restore("./model.ckpt")
    logger.info(f"after: {score(agent, env)}")
