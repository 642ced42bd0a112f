"""Draw each algorithm's score on HalfCheetah against its CPU time.

python -m benchmarks.cpu_time [--rounds N]

The runs of the results page were made on several machines, so their own clocks cannot be compared.
This turns their steps into time by rates that were measured together. --rounds measures those anew.
"""

import argparse
import csv
from pathlib import Path
from statistics import median

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from benchmarks import results, timing
from benchmarks.long_runs import CHEETAH, ROWS
from parl_algos.run.recipes.registry import recipes
from parl_algos.run.recipes.replay import ReplayRecipe
from parl_algos.run.store.config import read_json
from parl_algos.run.store.tables import read_curve

RATES = results.RUNS / "halfcheetah-rates.csv"
PICTURE = results.RUNS / "halfcheetah-by-time.png"
ALGORITHMS = [row.algo for row in ROWS if row.env == CHEETAH]


def measure_rate(algo: str) -> float:
    """Return the steps a second on one core, after the warm-up and the first, slower updates."""
    if issubclass(recipes()[algo], ReplayRecipe):
        return timing.train(algo, CHEETAH, 1000, 2000, "--warmup-steps", 800, cores=1).rate
    return timing.train(algo, CHEETAH, 16_000, 64_000, cores=1).rate


def write_rates(rounds: int) -> None:
    """Keep each algorithm's median rate. They take turns, so that a slow minute hits them alike."""
    samples: dict[str, list[float]] = {algo: [] for algo in ALGORITHMS}
    for _ in range(rounds):
        for algo in ALGORITHMS:
            samples[algo].append(measure_rate(algo))
    with RATES.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["algo", "steps_per_second"])
        table.writerows([algo, round(median(rates), 1)] for algo, rates in samples.items())


def read_rates() -> dict[str, float]:
    """Return the steps a second of each algorithm."""
    with RATES.open(newline="") as file:
        return {row["algo"]: float(row["steps_per_second"]) for row in csv.DictReader(file)}


def score_by_time(runs: list[Path], rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the minutes and the runs' median score, at each evaluation after the warm-up.

    The warm-up counts as free: it makes no update, and takes a second or two.
    """
    curves = [read_curve(run / "evaluations.csv", "mean_return") for run in runs]
    scores = np.median([returns for _, returns in curves], axis=0)
    warmup_steps = read_json(runs[0] / "config.json").get("warmup_steps", 0)
    learning_steps = curves[0][0] - warmup_steps
    has_learned = learning_steps > 0
    return learning_steps[has_learned] / rate / 60, scores[has_learned]


def draw(rates: dict[str, float]) -> Figure:
    """Give a curve to each algorithm that has runs. Their costs call for a logarithmic axis."""
    figure = Figure((6.5, 4.2), layout="constrained")
    axes = figure.add_subplot()
    for number, algo in enumerate(ALGORITHMS):
        if runs := results.seeds_of(f"{algo}-halfcheetah"):
            minutes, scores = score_by_time(runs, rates[algo])
            color = colormaps["tab10"](number % 10)
            dashes = "-" if number < 10 else "--"
            axes.plot(minutes, scores, dashes, color=color, label=algo, marker="o", markevery=[-1])
    axes.set(title=CHEETAH, xscale="log", xlabel="minutes on one core", ylabel="median return")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.grid(alpha=0.25, which="both")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main() -> None:
    """Measure the rates if asked to, and write the picture."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_time", description=__doc__)
    parser.add_argument("--rounds", type=int, default=0, help="Of measuring; each takes minutes.")
    if rounds := parser.parse_args().rounds:
        write_rates(rounds)
    draw(read_rates()).savefig(PICTURE, dpi=130)


if __name__ == "__main__":
    main()
