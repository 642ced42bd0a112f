"""Draw the results page anew from the runs' own files: ``python -m benchmarks.results``.

In a table whose first column is ``runs``, that cell names the folders ``NAME-SEED``, and the next
three cells are measured. The picture ``TASK.png`` is the plot of that table's runs ``ALGO-TASK``.
"""

import re
from pathlib import Path
from statistics import median, median_low
from typing import NamedTuple

from benchmarks.timing import ROOT
from parl_algos.run import compare, plot
from parl_algos.run.store.config import read_json
from parl_algos.run.store.tables import read_curve

PAGE = ROOT / "docs" / "results.md"
RUNS = ROOT / "docs" / "results"
ATARI_GAMES = 100
"""The field scores an Atari run by this many of its last training games."""

_ROW = re.compile(r"\| `(?P<name>[a-z0-9-]+)` \|")
_GAME = re.compile(r"\| [a-z -]+ \| `(?P<folder>[a-z0-9-]+)` \|")
_PICTURE = re.compile(r"!\[.*\]\(results/(?P<task>\w+)\.png\)")


class Outcome(NamedTuple):
    """Of one run."""

    steps: int
    score: float


def seeds_of(name: str) -> list[Path]:
    """Return the folders ``name-0``, ``name-1`` and so on."""
    return sorted(RUNS.glob(f"{name}-[0-9]"))


def last_evaluation(run: Path) -> int:
    """Return the step of a run's last evaluation, which a run that has ended makes at its end."""
    table = run / "evaluations.csv"
    return int(max(read_curve(table, "mean_return")[0], default=0)) if table.is_file() else 0


def outcome_of(run: Path) -> Outcome:
    """Return where the run stood at its last evaluation or, on Atari, at its last game."""
    if read_json(run / "config.json")["atari"]:
        steps, returns = read_curve(run / "metrics.csv", "episode_return")
        return Outcome(int(steps[-1]), returns[-ATARI_GAMES:].mean())
    (group,) = compare(run)
    return Outcome(group["steps"], group["mean"])


def measured_cells(name: str) -> list[str]:
    """Return the median score, each seed's, and the steps."""
    outcomes = [outcome_of(run) for run in seeds_of(name)]
    scores = [outcome.score for outcome in outcomes]
    decimals = 1 if max(map(abs, scores)) < 100 else 0
    return [
        f"**{median(scores):,.{decimals}f}**",
        "; ".join(f"{score:,.{decimals}f}" for score in scores),
        f"{round(median_low(outcome.steps for outcome in outcomes), -4):,}",
    ]


def with_fresh_tables(page: str) -> str:
    """Return the page with the measured cells of each row filled in."""
    lines = page.splitlines()
    for i, line in enumerate(lines):
        if row := _ROW.match(line):
            measured = measured_cells(row["name"])
            cells = [cell.strip() for cell in line.split("|")[1:-1]]
            cells[1 : 1 + len(measured)] = measured
            lines[i] = f"| {' | '.join(cells)} |"
    return "\n".join(lines) + "\n"


def draw_curves(page: str) -> None:
    """Write each of the page's pictures, from the runs of the table above it."""
    runs: list[Path] = []
    for line in page.splitlines():
        if line.startswith(("| runs |", "| game |")):
            runs = []
            quantity = "elo" if line.startswith("| game |") else None
        elif row := _ROW.match(line):
            runs += seeds_of(row["name"])
        elif game := _GAME.match(line):
            runs.append(RUNS / game["folder"])
        elif picture := _PICTURE.match(line):
            # One panel in each picture, so that a narrow window can show it.
            task = picture["task"]
            plot([run for run in runs if f"-{task}-" in run.name], RUNS / f"{task}.png", y=quantity)


if __name__ == "__main__":
    written = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(with_fresh_tables(written), encoding="utf-8")
    draw_curves(written)
