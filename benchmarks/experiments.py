"""What two seeds gain side by side, and what a plot of a long run costs."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from benchmarks.timing import TRAIN, run

EPISODES = 2_000_000
SEEDS = (0, 1)


def _timed(command: list[object]) -> tuple[float, float]:
    start = time.perf_counter()
    _, peak_mb = run(command)
    return time.perf_counter() - start, peak_mb


def _last_arrays(folder: Path) -> dict[str, bytes]:
    newest = max(folder.glob("checkpoints/step-*"))
    return {name: array.tobytes() for name, array in load_file(newest).items()}


def _seeds(folder: Path) -> dict[str, float]:
    command = [*TRAIN, "ppo", "CartPole-v1", "--steps", 300_000, "--run-dir"]
    alone = [_timed([*command, folder / str(s), "--seed", s, "--threads", 1])[0] for s in SEEDS]
    together, _ = _timed([*command, folder / "both", "--seeds", "0,1", "--jobs", 2])
    pairs = [(folder / str(seed), folder / "both" / f"seed-{seed}") for seed in SEEDS]
    are_same = all(_last_arrays(first) == _last_arrays(second) for first, second in pairs)
    return {"in_turn": sum(alone), "together": together, "same_weights": are_same}


def _plot(folder: Path) -> dict[str, float]:
    (folder / "config.json").write_text(json.dumps({"algo": "ppo", "env": "Long-v0"}))
    returns = np.random.default_rng(0).normal(100, 30, EPISODES).tolist()
    with (folder / "metrics.csv").open("w") as file:
        file.write("step,seconds,episode_return,episode_length\n")
        file.writelines(f"{9 * i},{i / 100},{value},9\n" for i, value in enumerate(returns, 1))
    command = [sys.executable, "-m", "parl_algos", "plot", folder, "--out", folder / "curves.png"]
    seconds, peak_mb = _timed(command)
    return {"plot_seconds": seconds, "plot_mb": peak_mb}


def measure() -> dict[str, float]:
    """Time whole commands, once each."""
    with tempfile.TemporaryDirectory() as seeds, tempfile.TemporaryDirectory() as long_run:
        return {**_seeds(Path(seeds)), **_plot(Path(long_run))}


def report(result: dict[str, float]) -> str:
    """Return a line for each."""
    in_turn, together = result["in_turn"], result["together"]
    weights = "the same" if result["same_weights"] else "OTHER"
    return (
        f"Two seeds take {together:.0f} s side by side and {in_turn:.0f} s in turn, or "
        f"{together / in_turn:.2f}, and give {weights} weights.\n"
        f"A plot of {EPISODES:,} episodes takes {result['plot_seconds']:.1f} s and "
        f"{result['plot_mb']:.0f} MB."
    )
