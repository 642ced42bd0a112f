"""An actor that samples a vector of environments, and a learner that sends it weights."""

import sys
from collections import defaultdict

import gym
import numpy as np
import paddle
import parl
from networks import ActorCritic
from parl.algorithms import A2C
from parl.env import CompatWrapper
from parl.env.atari_wrappers import MonitorEnv, get_wrapper_by_cls, wrap_deepmind
from parl.env.vector_env import VectorEnv
from parl.utils import logger, machine_info, summary
from parl.utils.rl_utils import calc_gae
from parl.utils.scheduler import LinearDecayScheduler, PiecewiseScheduler
from parl.utils.time_stat import TimeStat
from parl.utils.window_stat import WindowStat

NAME, COPIES, STEPS, ROLLOUT = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), 20


class A2CAgent(parl.Agent):
    def __init__(self, env):
        model = ActorCritic(int(np.prod(env.observation_space.shape)), env.action_space.n)
        super().__init__(A2C(model, vf_loss_coeff=0.5))
        self.rate = LinearDecayScheduler(2e-2, STEPS)
        self.entropy = PiecewiseScheduler([(0, -0.01)])

    def sample(self, obs):
        chances, values = self.alg.prob_and_value(paddle.to_tensor(obs, dtype="float32"))
        return [np.random.choice(len(row), p=row) for row in chances.numpy()], values.numpy()

    def value(self, obs):
        return self.alg.value(paddle.to_tensor(obs, dtype="float32")).numpy()

    def learn(self, obs, actions, advantages, targets):
        losses = self.alg.learn(
            paddle.to_tensor(obs, dtype="float32"),
            paddle.to_tensor(actions, dtype="int64"),
            paddle.to_tensor(advantages, dtype="float32"),
            paddle.to_tensor(targets, dtype="float32"),
            self.rate.step(step_num=obs.shape[0]),
            self.entropy.step(),
        )
        return [loss.cpu().numpy()[0] for loss in losses]


def make(seed):
    env = gym.make(NAME)
    if "NoFrameskip" in NAME:
        env = wrap_deepmind(env, dim=42, obs_format="NCHW")
    else:
        env = MonitorEnv(CompatWrapper(env))
    env.seed(seed)
    return env


class Actor:
    def __init__(self):
        self.envs = [make(seed) for seed in range(COPIES)]
        self.vector, self.agent = VectorEnv(self.envs), A2CAgent(self.envs[0])
        self.obs = self.vector.reset()

    def sample(self):
        batch, open_rows = [], defaultdict(list)
        for t in range(ROLLOUT):
            actions, values = self.agent.sample(np.stack(self.obs))
            next_obs, rewards, dones, _ = self.vector.step(actions)
            for i in range(COPIES):
                open_rows[i].append((self.obs[i], actions[i], rewards[i], values[i]))
                if dones[i] or t == ROLLOUT - 1:
                    last = 0 if dones[i] else self.agent.value(next_obs[i][None])
                    seen, taken, earned, expected = zip(*open_rows.pop(i), strict=True)
                    advantages = calc_gae(earned, expected, last, 0.95, 1.0)
                    batch += zip(seen, taken, advantages, advantages + expected, strict=True)
            self.obs = next_obs
        return [np.stack(column) for column in zip(*batch, strict=True)]


if __name__ == "__main__":
    np.random.seed(0)
    paddle.seed(0)
    logger.info(f"GPU: {machine_info.is_gpu_available()}")
    actor, scores, timer = Actor(), WindowStat(16), TimeStat(100)
    learner = A2CAgent(actor.envs[0])
    for step in range(0, STEPS, COPIES * ROLLOUT):
        actor.agent.set_weights(learner.get_weights())
        with timer:
            summary.add_scalar("total_loss", learner.learn(*actor.sample())[0], step)
        for env in actor.envs:
            for score, _ in get_wrapper_by_cls(env, MonitorEnv).next_episode_results():
                scores.add(score)
                if scores.count == 10:
                    logger.info(f"before: {scores.mean}")
    logger.info(f"after: {scores.mean} ({timer.mean:.3f} s for an update)")
