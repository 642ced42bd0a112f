"""Train what the results page lacks, one run after another, each to its budget.

python -m benchmarks.long_runs [NAME ...] [--jobs N] [--list]

Ctrl-C saves the runs under way, and the same command goes on with them. A run that has ended is
copied into docs/results. It is trained again once a default that it used has changed.
"""

import argparse
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from benchmarks import offline, results
from benchmarks.timing import ROOT, TRAIN
from parl_algos.run.plan import plan_new_run
from parl_algos.run.request import Request
from parl_algos.run.store.config import Config
from parl_algos.run.store.folder import RunFolder

UNFINISHED = ROOT / "runs" / "long"
CHEETAH = "HalfCheetah-v5"
SPEAKER = "mpe2.simple_speaker_listener_v4"
SPREAD = "mpe2.simple_spread_v4"
MIXED = "runs/mixed.npz"
"""A data set, which is recorded if it is missing. The path is relative since a config keeps it."""


class Row(NamedTuple):
    """A row of the results page. Without ``steps``, the recipe's are the budget."""

    name: str
    env: str
    seeds: int
    steps: int | None = None
    needs_all_cores: bool = False
    settings: tuple[tuple[str, object], ...] = ()
    env_kwargs: tuple[tuple[str, object], ...] = ()

    @property
    def algo(self) -> str:
        """The name begins with it."""
        return self.name.partition("-")[0]


ROWS = [
    Row("a2c-breakout", "breakout", 1, 10_000_000, needs_all_cores=True),
    Row("a2c-pong", "pong", 3, 3_000_000),
    Row("td3-halfcheetah", CHEETAH, 3, 1_000_000),
    Row("ddpg-halfcheetah", CHEETAH, 1, 1_000_000),
    *(Row(f"{algo}-halfcheetah", CHEETAH, 3, 100_000) for algo in ("sac", "tqc", "crossq")),
    Row("td7-halfcheetah", CHEETAH, 1, 100_000),
    Row("dqn-pong", "pong", 1, 1_500_000, needs_all_cores=True),
    Row("ppo-halfcheetah", CHEETAH, 3, 1_000_000),
    Row("ppo-hopper", "Hopper-v5", 3, 1_000_000),
    Row("ppo-walker2d", "Walker2d-v5", 3, 1_000_000),
    Row("oac-halfcheetah", CHEETAH, 1, 100_000),
    *(Row(f"{algo}-halfcheetah", CHEETAH, 1, 1_000_000) for algo in ("a2c", "impala", "reinforce")),
    *(Row(f"{algo}-cartpole", "CartPole-v1", 3) for algo in ("qrdqn", "sac")),
    *(Row(f"{algo}-lunarlander", "LunarLander-v3", 3) for algo in ("qrdqn", "sac", "a2c")),
    Row("dqn-cartpole", "CartPole-v1", 5),
    Row("ppo-cartpole", "CartPole-v1", 5),
    Row("a2c-cartpole", "CartPole-v1", 10),
    Row("reinforce-cartpole", "CartPole-v1", 3),
    Row("impala-cartpole", "CartPole-v1", 3, settings=(("collectors", 2),)),
    *(Row(f"{algo}-lunarlander", "LunarLander-v3", 3) for algo in ("ppo", "dqn")),
    *(Row(f"{algo}-pendulum", "Pendulum-v1", 5) for algo in ("ddpg", "td3")),
    Row("sac-pendulum", "Pendulum-v1", 3),
    *(Row(f"{algo}-pendulum", "Pendulum-v1", 1) for algo in ("oac", "td7")),
    *(
        Row(f"{algo}-mixed", "Pendulum-v1", 3, settings=(("dataset", MIXED),))
        for algo in ("bc", "td3", "iql", "cql")
    ),
    *(Row(f"{algo}-speaker", SPEAKER, 3) for algo in ("maddpg", "mappo")),
    *(
        Row(f"{algo}-spread", SPREAD, 3, env_kwargs=(("local_ratio", 0),))
        for algo in ("maddpg", "mappo", "qmix")
    ),
    Row("ppo-tictactoe", "classic/tictactoe-v3", 3),
    Row("ppo-connectfour", "classic/connect_four-v3", 3),
]


class Job(NamedTuple):
    """One seed of a row."""

    row: Row
    seed: int

    @property
    def name(self) -> str:
        """That of its folder."""
        return f"{self.row.name}-{self.seed}"

    @property
    def settings(self) -> dict[str, Any]:
        """All that it does not leave to the recipe."""
        budget = {"steps": self.row.steps} if self.row.steps else {}
        return {"seed": self.seed, **budget, **dict(self.row.settings)}


def why_not_done(job: Job, run: Path) -> str | None:
    """Say why a folder does not hold the job's whole run, under today's defaults."""
    folder = RunFolder(run)
    if not folder.config.is_file():
        return "not run"
    if changed := _changed_settings(job, folder):
        return f"was run with another {', '.join(changed)}"
    budget = Config.read(folder.config).recipe.steps
    steps = results.last_evaluation(run)
    return None if steps >= budget else f"stopped at {steps:,} of {budget:,} steps"


def _changed_settings(job: Job, folder: RunFolder) -> list[str]:
    env_kwargs = dict(job.row.env_kwargs)
    request = Request.of(job.row.algo, job.row.env, env_kwargs, None, None, None, job.settings)
    today, then = (
        {**config.fixed_settings(), "steps": config.recipe.steps}
        for config in (plan_new_run(request).config, Config.read(folder.config))
    )
    # Before it had a default, strict_rows was off. It only ever refuses data.
    return [name for name in today if today[name] != then[name] and name != "strict_rows"]


def train(job: Job, threads: int, stopped: Event) -> None:
    """Start the job or go on with it, and keep its curves once it has ended."""
    if stopped.is_set():
        return
    run = UNFINISHED / job.name
    if RunFolder(run).config.is_file() and _changed_settings(job, RunFolder(run)):
        print(f"{job.name} starts anew, since its defaults have changed", flush=True)
        shutil.rmtree(run)
    flags = [f"--{name}={value}" for name, value in job.settings.items()]
    flags += [f"--env-kwargs={json.dumps(dict(job.row.env_kwargs))}"]
    flags += [f"--threads={threads}", f"--run-dir={run}", "--resume-if-exists"]
    UNFINISHED.mkdir(parents=True, exist_ok=True)
    with (UNFINISHED / f"{job.name}.log").open("a") as log:
        command = [*TRAIN, job.row.algo, job.row.env, *flags]
        code = subprocess.run(command, stdout=log, stderr=log, check=False).returncode
    if code:
        print(f"{job.name} stopped with the exit code {code}; see {log.name}", flush=True)
        return
    (results.RUNS / job.name).mkdir(exist_ok=True)
    # The returns of self-play say nothing, and take megabytes. A data set has no episodes.
    has_returns = not job.row.env.startswith("classic/") and "dataset" not in job.settings
    curves = ["metrics.csv"] if has_returns else []
    for file in ("config.json", "evaluations.csv", *curves):
        shutil.copyfile(run / file, results.RUNS / job.name / file)
    print(f"{job.name} scored {results.outcome_of(run).score:,.1f}", flush=True)


def work_through(jobs: list[Job], cores: int) -> None:
    """Give each job a core of its own; or all of them, with no other beside it."""
    stopped = Event()
    with ThreadPoolExecutor(cores) as pool:
        try:
            under_way = []
            for job in jobs:
                if not job.row.needs_all_cores:
                    under_way.append(pool.submit(train, job, 1, stopped))
                    continue
                for each in under_way:
                    each.result()
                pool.submit(train, job, cores, stopped).result()
            for each in under_way:
                each.result()
        finally:
            stopped.set()  # Ctrl-C reaches the runs too. They save, and no other starts.


def main(arguments: list[str] | None = None) -> None:
    """Train, or list, the runs that are not done."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_runs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Rows; by default all, in order.")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="Cores to use.")
    parser.add_argument("--list", action="store_true", help="Only say what is left, and why.")
    flags = parser.parse_args(arguments)
    rows = {row.name: row for row in ROWS}
    for name in set(flags.names) - rows.keys():
        parser.error(f"there is no row {name}, only {', '.join(rows)}")
    jobs = [
        Job(rows[name], seed) for name in flags.names or rows for seed in range(rows[name].seeds)
    ]
    left = {job: why for job in jobs if (why := why_not_done(job, results.RUNS / job.name))}
    for job, why in left.items():
        print(f"{job.name}: {why}", flush=True)
    if flags.list:
        return
    if any("dataset" in job.settings for job in left) and not Path(MIXED).exists():
        offline.main(MIXED)
    try:
        work_through(list(left), flags.jobs)
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The same command goes on from here.\n")


if __name__ == "__main__":
    main()
