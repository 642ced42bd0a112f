"""Record Pendulum data that is half random and half good: ``python -m benchmarks.offline OUT``."""

import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import parl_algos
from parl_algos._base.nest import join_rows
from parl_algos.data import load_dataset, save_dataset

TEACHER = Path(__file__).parent.parent / "examples" / "pendulum"
EPISODES = 50


class RandomPlay:
    """Draws each action evenly."""

    def __init__(self) -> None:
        self._space = gymnasium.make("Pendulum-v1").action_space
        self._space.seed(0)

    def predict(self, obs: np.ndarray) -> np.ndarray:
        """Ignore the observation."""
        return self._space.sample()


def main(out: str) -> None:
    """Write both halves into one data set, and print the mean return of each."""
    halves = []
    with tempfile.TemporaryDirectory() as folder:
        for seed, player in enumerate([RandomPlay(), parl_algos.load(TEACHER)]):
            path = Path(folder, f"{seed}.npz")
            scores = parl_algos.evaluate(player, "Pendulum-v1", EPISODES, seed, record=path)
            print(f"{scores['mean_return']:.0f}")
            halves.append(load_dataset(path))
    save_dataset(out, join_rows(halves))


if __name__ == "__main__":
    main(sys.argv[1])
