"""Time to a score: our default recipes beside Stable-Baselines3 with its Zoo's settings.

``python -m benchmarks.races ALGO SEED`` is our side of one race.
"""

import json
import math
import sys
import tempfile
from statistics import median

import parl_algos
from benchmarks.referee import RACES, Referee
from benchmarks.timing import run

SEEDS = (0, 1, 2)
OURS, SB3 = "parl-algos", "SB3"

Verdict = dict[str, float]


def race(algo: str, seed: int) -> str:
    """Train by the default recipe until the goal or its last step; return the referee's verdict."""
    env = RACES[algo].env
    options = {"seed": seed, "threads": 1, "eval_every": 0, "progress": False}
    with tempfile.TemporaryDirectory() as folder:  # A first run imports Paddle and builds kernels.
        parl_algos.train(algo, env, steps=1, run_dir=folder, **options)
    referee = Referee(RACES[algo])

    def stop_on_arrival(training: parl_algos.run.Run) -> None:
        if referee.has_arrived(training.step, training.agent.predict):
            training.stop()

    with tempfile.TemporaryDirectory() as folder:
        parl_algos.train(algo, env, run_dir=folder, callbacks=[stop_on_arrival], **options)
    return referee.verdict()


def measure(peer_python: str) -> dict[str, dict[str, list[Verdict]]]:
    """Run both sides in turn on one core, for each race and seed."""
    commands = {
        OURS: (sys.executable, "-m", "benchmarks.races"),
        SB3: (peer_python, "-m", "benchmarks.peer_race"),
    }
    result: dict[str, dict[str, list[Verdict]]] = {}
    for algo in RACES:
        result[algo] = {who: [] for who in commands}
        for seed in SEEDS:
            for who, command in commands.items():
                printed, _ = run([*command, algo, seed], cores=1)
                print(f"{algo}, seed {seed}, {who}: {printed}", end="", file=sys.stderr, flush=True)
                result[algo][who].append(json.loads(printed))
    return result


def report(result: dict[str, dict[str, list[Verdict]]]) -> str:
    """Return a Markdown table. A run that never arrives counts as endless in the median."""
    lines = [
        "| race | contender | steps, by seed | seconds, by seed | median | theirs / ours |",
        "|---|---|---|---|---|---|",
    ]
    for algo, sides in result.items():
        env, goal, _ = RACES[algo]
        times = {
            who: [each["seconds"] if each["score"] >= goal else math.inf for each in verdicts]
            for who, verdicts in sides.items()
        }
        for who, verdicts in sides.items():
            cells = [
                f"{algo.upper()} to {goal} on {env}",
                who,
                "; ".join(f"{each['step']:,}" for each in verdicts),
                "; ".join(_seconds(time) for time in times[who]),
                _seconds(median(times[who])),
                "" if who == OURS else f"{median(times[who]) / median(times[OURS]):.1f}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _seconds(time: float) -> str:
    return f"{time:.0f}" if math.isfinite(time) else "not reached"


if __name__ == "__main__":
    print(race(sys.argv[1], int(sys.argv[2])))
