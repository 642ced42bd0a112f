"""Stable-Baselines3's side of a race: ``python -m benchmarks.peer_race ALGO SEED``.

Runs in the peers' venv. The settings and the steps are RL Baselines3 Zoo's, at its commit 22e3ff2.
"""

import sys

import numpy as np
import torch
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.referee import RACES, Referee

STEPS = {"ppo": 1_000_000, "td3": 20_000}
NO_RENDERING = {"render_mode": None}
"""``make_vec_env`` would choose a mode, in which LunarLander simulates its exhaust, and crawls."""


def build(algo: str, seed: int) -> BaseAlgorithm:
    """Return the Zoo's model for this algorithm's race."""
    if algo == "ppo":
        return PPO(
            "MlpPolicy",
            make_vec_env(RACES[algo].env, 16, seed, env_kwargs=NO_RENDERING),
            n_steps=1024,
            batch_size=64,
            n_epochs=4,
            gamma=0.999,
            gae_lambda=0.98,
            ent_coef=0.01,
            seed=seed,
            device="cpu",
        )
    return TD3(
        "MlpPolicy",
        make_vec_env(RACES[algo].env, 1, seed, env_kwargs=NO_RENDERING),
        learning_rate=1e-3,
        gamma=0.98,
        buffer_size=200_000,
        learning_starts=10_000,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        policy_kwargs={"net_arch": [400, 300]},
        seed=seed,
        device="cpu",
    )


class StopOnArrival(BaseCallback):
    """Asks the referee after each update, which is when the next rollout starts."""

    def __init__(self, referee: Referee) -> None:
        super().__init__()
        self.referee = referee
        self.arrived = False

    def _on_rollout_start(self) -> None:
        self.arrived = self.referee.has_arrived(self.model.num_timesteps, self._best_actions)

    _on_training_end = _on_rollout_start

    def _on_step(self) -> bool:
        return not self.arrived

    def _best_actions(self, obs: np.ndarray) -> np.ndarray:
        return self.model.predict(obs, deterministic=True)[0]


def main() -> None:
    """Train until the goal or the last step, and print the referee's verdict."""
    algo, seed = sys.argv[1], int(sys.argv[2])
    torch.set_num_threads(1)
    build(algo, seed)  # The first optimiser imports much of PyTorch, which is not training.
    referee = Referee(RACES[algo])
    build(algo, seed).learn(STEPS[algo], callback=StopOnArrival(referee))
    print(referee.verdict())


if __name__ == "__main__":
    main()
