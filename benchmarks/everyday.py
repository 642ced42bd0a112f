"""Five everyday tasks with no setting given: our defaults, a plain rule, and Stable-Baselines3's.

``python -m benchmarks.everyday`` trains what ``docs/results/everyday.csv`` lacks and adds it there,
so it can be stopped and started again. It then draws the table in ``docs/comparisons.md``.
"""

import argparse
import csv
import itertools
import tempfile
from collections import defaultdict
from statistics import median

import parl_algos
from benchmarks.everyday_tasks import TASKS, algorithms_for, score
from benchmarks.timing import ROOT, run

SCORES = ROOT / "docs" / "results" / "everyday.csv"
PAGE = ROOT / "docs" / "comparisons.md"
SEEDS = (0, 1, 2)
OURS, SB3 = "parl-algos", "SB3"
HEADER = "| task | algorithm | median | each seed | the rule | SB3 |"

Scores = dict[tuple[str, str, str], dict[int, float]]
"""By task, algorithm and library, and then by seed."""


def read_scores() -> Scores:
    """Return the scores that were measured so far."""
    scores: Scores = defaultdict(dict)
    with SCORES.open(newline="") as file:
        for row in csv.DictReader(file):
            scores[row["task"], row["algo"], row["library"]][int(row["seed"])] = float(row["score"])
    return scores


def our_score(name: str, algo: str, seed: int) -> float:
    """Train with the default recipe, and score the last policy."""
    task = TASKS[name]
    with tempfile.TemporaryDirectory() as folder:
        agent = parl_algos.train(algo, task, seed=seed, run_dir=folder, threads=1, progress=False)
    return score(task, agent.predict)


def peers_score(name: str, algo: str, seed: int, peer_python: str) -> float:
    """Do the same with Stable-Baselines3, in its own venv."""
    printed, _ = run([peer_python, "-m", "benchmarks.peer_everyday", name, algo, seed])
    return float(printed)


def table() -> list[str]:
    """Return the lines of a Markdown table."""
    scores = read_scores()
    lines = [HEADER, "|---|---|---|---|---|---|"]
    for name, task in TASKS.items():
        rule = score(task, task.rule)
        for algo in algorithms_for(task):
            ours = [value for _, value in sorted(scores[name, algo, OURS].items())]
            theirs = [value for _, value in sorted(scores[name, algo, SB3].items())]
            cells = [
                name,
                algo.upper(),
                f"**{_spell(median(ours))}**",
                "; ".join(map(_spell, ours)),
                _spell(rule),
                "; ".join(map(_spell, theirs)),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return lines


def with_fresh_table(page: str) -> str:
    """Return the page with that table in the place of the one that it has."""
    lines = page.splitlines()
    fresh = table()
    start = lines.index(HEADER)
    lines[start : start + len(fresh)] = fresh
    return "\n".join(lines) + "\n"


def _spell(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


def main() -> None:
    """Measure each score that the file lacks, and bring the page up to date."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=(OURS, SB3), default=OURS)
    parser.add_argument("--peer-python", default=".venv-peers/bin/python")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    for seed, name in itertools.product(SEEDS, args.tasks):
        for algo in algorithms_for(TASKS[name]):
            if seed in read_scores()[name, algo, args.library]:
                continue
            if args.library == OURS:
                result = our_score(name, algo, seed)
            else:
                result = peers_score(name, algo, seed, args.peer_python)
            row = [name, algo, args.library, seed, result]
            with SCORES.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(row)
            print(*row, flush=True)
    PAGE.write_text(with_fresh_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
