"""Stable-Baselines3's defaults on one task: ``python -m benchmarks.peer_everyday TASK ALGO SEED``.

Runs in the peers' venv, and prints the last policy's score.
"""

import sys

import torch
from stable_baselines3 import DQN, PPO, SAC

from benchmarks.everyday_tasks import STEPS, TASKS, score

ALGORITHMS = {"ppo": PPO, "dqn": DQN, "sac": SAC}


def main() -> None:
    """Train with no setting but the seed, and print the score."""
    name, algo, seed = sys.argv[1:]
    torch.set_num_threads(1)
    task = TASKS[name]
    model = ALGORITHMS[algo]("MlpPolicy", task(), seed=int(seed), device="cpu")
    model.learn(STEPS[algo])
    print(score(task, lambda obs: model.predict(obs, deterministic=True)[0]))


if __name__ == "__main__":
    main()
