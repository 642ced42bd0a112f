"""Acting on Pong with the games split between two cores: ``python -m benchmarks.split_games``.

``train`` steps all games, and then runs the policy on all their frames, each on every core. This
times that beside two ways to keep the cores from waiting for each other.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
from ale_py import AtariVectorEnv
from gymnasium import spaces

from parl_algos.core import use_kernels
from parl_algos.env.atari import silence_ale
from parl_algos.models import ActorCritic
from parl_algos.ops import Categorical
from parl_algos.ops.backend import paddle
from parl_algos.ops.private_api import to_tensor

GAMES, ROLLOUT_STEPS, ROLLOUTS, ROUNDS = 16, 5, 10, 15


class Group:
    """Some games, on a stepper of their own."""

    def __init__(self, model: ActorCritic, games: int, threads: int) -> None:
        self.model, self.rng = model, np.random.default_rng(0)
        self.stepper = AtariVectorEnv("pong", games, num_threads=threads)
        self.obs = self.stepper.reset(seed=0)[0]

    def act(self) -> None:
        """Choose actions, and set the games going."""
        with paddle.no_grad():
            logits = self.model.policy(to_tensor(self.obs, paddle.CPUPlace()))
        self.stepper.send(Categorical(logits).sample(self.rng))

    def wait(self) -> None:
        """Wait for the games' next frames."""
        self.obs = self.stepper.recv()[0]

    def play(self) -> None:
        """Play a rollout."""
        for _ in range(ROLLOUT_STEPS):
            self.act()
            self.wait()


def play_in_turn(first: Group, second: Group) -> None:
    """Play a rollout, in which one group steps while the other's actions are chosen."""
    first.act()
    for step in range(1, ROLLOUT_STEPS + 1):
        second.act()
        first.wait()
        if step < ROLLOUT_STEPS:
            first.act()
        second.wait()


def milliseconds(play: Callable[[], object]) -> float:
    """Return the mean time of a rollout."""
    start = time.perf_counter()
    for _ in range(ROLLOUTS):
        play()
    return (time.perf_counter() - start) / ROLLOUTS * 1e3


def main() -> None:
    """Print a Markdown table."""
    silence_ale()
    frames = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    model = ActorCritic(frames, spaces.Discrete(6), seed=0)
    whole = Group(model, GAMES, threads=2)
    halves = [Group(model, GAMES // 2, threads=1) for _ in range(2)]
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(2))
        ways = {
            "all games together, as in `train`": (2, whole.play),
            "a thread for each half": (1, lambda: list(pool.map(Group.play, halves))),
            "one half steps while the other acts": (1, lambda: play_in_turn(*halves)),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, (threads, play) in ways.items():
                with use_kernels(model, threads):
                    times[name].append(milliseconds(play))

    print("| acting | ms for a rollout |\n|---|---|")
    for name, each in times.items():
        print(f"| {name} | {median(each):.1f} ({min(each):.1f} to {max(each):.1f}) |")


if __name__ == "__main__":
    main()
