"""From the logs of a mediocre, noisy controller: clone it, improve it, estimate it, go on online.

``python -m benchmarks.logs`` prints every measurement on logs, one line at a time. Scores in
percent are on the scale from random play, at 0, to the best known policy, at 100.
"""

import argparse
import functools
import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

import parl_algos
from benchmarks.everyday_tasks import TASKS, Policy, Task, score
from parl_algos.agents import PolicyAgent
from parl_algos.data import Experience, read_table
from parl_algos.data.logs import episode_returns

BEST_KNOWN = {"battery": 5.536, "stock": 23_612}
"""The highest scores of online training, in docs/results/everyday.csv."""
LOGGED_EPISODES = 300
NOISE = 1000.0
"""The deviation of the battery's controller, in watts."""
SLIPS = 0.2
"""The share of the shop's orders that are drawn at random."""

GAMMA = 0.99
"""For the estimates. Episodes are played on for ``LONG_EPISODE`` steps to find the true values."""
LONG_EPISODE = 600
GOALS = (0.25, 0.75)
"""An online run's goals: these shares of the way from the logs' return to the best known."""
FIRST_EPISODES = 16
ONLINE = {
    "battery": {"ppo": 200_000, "a2c": 1_000_000, "sac": 20_000, "td3": 20_000},
    "stock": {"ppo": 200_000, "a2c": 300_000, "dqn": 100_000},
}
"""Each run's budget of steps, in which it evaluates 40 times. It ends at its higher goal."""


def noisy_controller(task: type[Task], seed: int) -> Policy:
    """Return the task's rule of thumb, with noise on its actions."""
    rng = np.random.default_rng(seed)
    space = task.action_space

    def act(obs: np.ndarray) -> Any:
        if isinstance(space, spaces.Box):
            return np.clip(task.rule(obs) + rng.normal(0, NOISE, 1), space.low, space.high)
        return rng.integers(space.n) if rng.random() < SLIPS else task.rule(obs)

    return act


@functools.cache
def logs_of(name: str, seed: int) -> Experience:
    """Write the controller's episodes into a CSV file, and read that."""
    env = TASKS[name]()
    controller = noisy_controller(TASKS[name], seed)
    rows = []
    for episode in range(LOGGED_EPISODES):
        obs, _ = env.reset(seed=10_000 * (seed + 1) + episode)
        for _ in range(env.horizon):
            action = controller(obs)
            next_obs, reward, *_ = env.step(action)
            rows.append([episode, *obs, *np.ravel(action), reward])
            obs = next_obs
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        pd.DataFrame(rows, columns=["episode", "a", "b", "c", "action", "reward"]).to_csv(path)
        return read_table(path, "a,b,c", "action", "reward", "episode")


@functools.cache
def random_return(name: str) -> float:
    """Return the score of evenly drawn actions."""
    space = TASKS[name].action_space
    space.seed(0)
    return score(TASKS[name], lambda obs: space.sample())


def percent(name: str, mean_return: float) -> float:
    """Return a score on the scale from random play to the best known."""
    return 100 * (mean_return - random_return(name)) / (BEST_KNOWN[name] - random_return(name))


def train(algo: str, env: object = None, **settings: Any) -> PolicyAgent:
    """Train quietly on one core, and keep no files."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"run_dir": folder, "threads": 1, "progress": False, "checkpoint_every": 0}
        return parl_algos.train(algo, env, **options, **settings)


@functools.cache
def trained_offline(algo: str, name: str, seed: int) -> PolicyAgent:
    """Train with no environment, and with no setting but the seed."""
    return train(algo, dataset=logs_of(name, seed), seed=seed)


def measure_offline(name: str, seed: int) -> Iterator[str]:
    """Compare the clone's best action with the rule, and its draws with the noisy controller."""
    task = TASKS[name]
    clone = trained_offline("bc", name, seed)
    policies = {
        "controller": noisy_controller(task, seed),
        "bc's draws": clone.sample,
        "rule": task.rule,
        "bc": clone.predict,
        "iql": trained_offline("iql", name, seed).predict,
    }
    for label, policy in policies.items():
        mean = score(task, policy)
        yield f"{label}: {mean:.5g}, or {percent(name, mean):.1f}%"


def true_value(task: type[Task], policy: Policy) -> float:
    """Return the mean discounted return of 300 episodes that no time limit ends."""
    env = task()
    total = 0.0
    for seed in range(300):
        obs, _ = env.reset(seed=seed)
        for step in range(LONG_EPISODE):
            obs, reward, *_ = env.step(policy(obs))
            total += GAMMA**step * reward
    return total / 300


def poor_rule(name: str) -> Policy:
    """Return a rule that is worse than the controller's."""
    if name == "battery":
        return lambda obs: [0.3 * TASKS[name].rule(obs)[0]]
    return lambda obs: min(TASKS[name].rule(obs), 2)


def measure_estimates(name: str, seed: int) -> Iterator[str]:
    """Estimate a poor rule, the clone and IQL's policy."""
    agents = {
        "poor rule": SimpleNamespace(predict=poor_rule(name)),
        "bc": trained_offline("bc", name, seed),
        "iql": trained_offline("iql", name, seed),
    }
    for label, agent in agents.items():
        found = parl_algos.estimate(agent, logs_of(name, seed), GAMMA, seed=seed)
        truth = true_value(TASKS[name], agent.predict)
        yield (
            f"{label}: {found['value']:.5g} for {truth:.5g} ({found['value'] / truth - 1:+.1%}), "
            f"unsupported {found['unsupported']:.1%}, logged {found['logged_value']:.5g}"
        )


def online_run(algo: str, name: str, seed: int, **settings: Any) -> tuple[float, str]:
    """Return the mean return of a run's first episodes, and the steps that it took to each goal."""
    logged = episode_returns(logs_of(name, seed)).mean()
    budget = ONLINE[name][algo]
    returns: list[float] = []
    reached: dict[float, int] = {}

    def watch(run: parl_algos.run.Run) -> bool:
        returns.extend(episode.episode_return for episode in run.episodes)
        if run.passed_multiple_of(budget // 40):
            mean = parl_algos.evaluate(run.agent, TASKS[name], 50, seed=1_000_000)["mean_return"]
            for share in GOALS:
                if mean >= logged + share * (BEST_KNOWN[name] - logged):
                    reached.setdefault(share, run.step)
        return len(reached) < len(GOALS) or len(returns) < FIRST_EPISODES

    train(algo, TASKS[name], steps=budget, seed=seed, eval_every=0, callbacks=watch, **settings)
    steps = [f"{reached[share]:,}" if share in reached else "never" for share in GOALS]
    return statistics.fmean(returns[:FIRST_EPISODES]), " and ".join(steps)


def measure_demos(name: str, seed: int) -> Iterator[str]:
    """Train each online algorithm with the logs, and without."""
    logs = logs_of(name, seed)
    logged = percent(name, episode_returns(logs).mean())
    for algo in ONLINE[name]:
        first, with_demos = online_run(algo, name, seed, demos=logs)
        _, without = online_run(algo, name, seed)
        yield (
            f"{algo}: first episodes {percent(name, first):.1f}%, logs {logged:.1f}%; "
            f"steps to the goals {with_demos}, without demos {without}"
        )


def measure_reading() -> Iterator[str]:
    """Time the ``dataset`` command on interleaved episodes, with a column of dates."""
    rng = np.random.default_rng(0)
    block = pd.DataFrame(rng.normal(0, 100, (100_000, 5)), columns=list("abcur"))
    block = block.assign(time="2026-01-01 00:00:00", e=np.arange(len(block)) % 1000)
    header, text = block.to_csv(index=False, sep=";", decimal=",", float_format="%.4f").split(
        "\n", 1
    )
    with tempfile.TemporaryDirectory() as folder:
        for blocks in (10, 100):
            with Path(folder, "log.csv").open("w") as file:
                file.writelines([f"{header}\n", *[text] * blocks])
            flags = ["--obs", "a,b,c", "--action", "u", "--reward", "r", "--episode", "e"]
            paths = [f"{folder}/log.csv", f"{folder}/log.npz"]
            command = [sys.executable, "-m", "parl_algos", "dataset", *paths, *flags]
            started = time.monotonic()
            subprocess.run(command, check=True, capture_output=True)
            seconds = time.monotonic() - started
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
            yield f"{blocks * len(block):,} rows: {seconds:.1f} s, {peak:,.0f} MB"


PARTS: dict[str, Callable[[str, int], Iterator[str]]] = {
    "offline": measure_offline,
    "estimates": measure_estimates,
    "demos": measure_demos,
}


def main() -> None:
    """Print the measurements that were asked for."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.logs", description=__doc__)
    everything = ["reading", *PARTS]
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--tasks", nargs="+", choices=BEST_KNOWN, default=list(BEST_KNOWN))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    flags = parser.parse_args()
    for part in flags.only:
        if part == "reading":
            print(*measure_reading(), sep="\n", flush=True)
        else:
            for name, seed in itertools.product(flags.tasks, flags.seeds):
                for line in PARTS[part](name, seed):
                    print(f"{name}, seed {seed}: {line}", flush=True)


if __name__ == "__main__":
    main()
