"""DDPG on Pendulum, with each layer built by hand and the loop in plain sight.

python examples/ddpg_pendulum.py [--steps 20000] [--seed 0]
"""

import argparse

import parl_algos
from parl_algos.agents import GaussianNoise, OffPolicyAgent
from parl_algos.algorithms import DDPG
from parl_algos.collect import Collector
from parl_algos.env import make_env
from parl_algos.models import ActorQCritic


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=float, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    with make_env("Pendulum-v1", seed=flags.seed) as env:
        spaces = env.single_observation_space, env.single_action_space
        model = ActorQCritic(*spaces, critics=1, seed=flags.seed)
        algorithm = DDPG(model, gamma=0.99, tau=0.005, actor_lr=1e-3, critic_lr=1e-3)
        agent = OffPolicyAgent(algorithm, *spaces, noise=GaussianNoise(0.1), seed=flags.seed)
        agent.create_memory(100_000, seed=flags.seed)

        collector = Collector(env, agent)
        while collector.steps < flags.steps:
            step, episodes = collector.step()
            agent.observe(step)  # Into the replay memory.
            agent.update()  # After the warm-up, one update for each step.
            for episode in episodes:
                print(f"step {episode.step:>6}  return {episode.episode_return:8.1f}")

    print(f"mean return {parl_algos.evaluate(agent, 'Pendulum-v1')['mean_return']:.1f}")


if __name__ == "__main__":
    main()
