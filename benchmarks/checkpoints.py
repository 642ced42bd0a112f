"""Measure what checkpoints and a resume cost DQN on Pong, once its replay memory is full.

    python -m benchmarks.checkpoints [--rows 300000] [--intervals 2] [--threads N]

The warm-up fills the memory. The run then learns for some intervals, each ending in a checkpoint,
and a second process resumes it. The run is kept under ``TMPDIR``, which must be on a real disk.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import parl_algos
from benchmarks import timing
from parl_algos.memory import ReplayMemory
from parl_algos.run import Callback, Run

INTERVAL = 50_000
STEPS_AFTER_RESUME = 2000


def file_sizes(folder: Path) -> dict[Path, int]:
    """Return the bytes of each file under ``folder``."""
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def memory_bytes(memory: ReplayMemory) -> int:
    """Return the bytes of the memory's frames and columns."""

    def count(node: object) -> int:
        if isinstance(node, dict | list):
            return sum(map(count, node.values() if isinstance(node, dict) else node))
        return getattr(node, "nbytes", 0)

    return count(memory.state_dict())


class Stopwatch(Callback):
    """Times checkpoints. A user's callback comes just before each, and again one update later.

    Attributes:
        checkpoints: For each after the warm-up: its seconds, with that update, and those of
            the training before it.
        before_last: The files just before the latest of them.
    """

    def __init__(self) -> None:
        self.checkpoints: list[tuple[float, float]] = []
        self.before_last: dict[Path, int] = {}
        self._saving_since: float | None = None

    def on_start(self, run: Run) -> None:
        """Note when the first update begins."""
        self.started = self._training_since = time.perf_counter()

    def on_update(self, run: Run) -> None:
        """Stop the clock of a checkpoint that has ended, and start that of one that is due."""
        now = time.perf_counter()
        if self._saving_since is not None:
            if run.step > run.settings.warmup_steps + INTERVAL:
                training = self._saving_since - self._training_since
                self.checkpoints.append((now - self._saving_since, training))
            self._saving_since, self._training_since = None, now
        if run.passed_multiple_of(INTERVAL):
            self.before_last = file_sizes(run.run_dir)
            self._saving_since = time.perf_counter()


def train(folder: Path, rows: int, intervals: int, threads: int | None) -> dict[str, Any]:
    """Fill the memory and learn. The sizes are taken one update after the last timed checkpoint."""
    watch, found = Stopwatch(), {}

    def finish(run: Run) -> None:
        if len(watch.checkpoints) < intervals:
            return
        files = file_sizes(folder)
        found["checkpoints"] = watch.checkpoints
        found["memory"] = memory_bytes(run.agent.memory)
        found["files"] = len(files)
        found["folder"] = sum(files.values())
        found["fullest"] = sum({**watch.before_last, **files}.values())
        run.stop()

    settings = {"memory_size": rows, "warmup_steps": rows, "checkpoint_every": INTERVAL}
    steps = rows + (intervals + 1) * INTERVAL
    _train(
        folder, steps=steps, callbacks=[watch, finish], eval_every=0, threads=threads, **settings
    )
    return found


def resume(folder: Path, rows: int, intervals: int, threads: int | None) -> dict[str, Any]:
    """Resume, learn a little, and write the last checkpoint."""
    watch, began = Stopwatch(), time.perf_counter()
    steps = rows + intervals * INTERVAL + STEPS_AFTER_RESUME
    _train(folder, resume=True, steps=steps, callbacks=[watch], threads=threads)
    return {"seconds": watch.started - began}


def _train(folder: Path, **settings: Any) -> None:
    parl_algos.train("dqn", "pong", run_dir=folder, progress=False, **settings)


def measure() -> None:
    """Run both stages, each in a process of its own, and print the figures."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.checkpoints", "--folder", folder]
        command += sys.argv[1:]
        output, training_peak = timing.run([*command, "--stage", "train"])
        trained = json.loads(output)
        output, resume_peak = timing.run([*command, "--stage", "resume"])
        resumed = json.loads(output)
    for saving, training in trained["checkpoints"]:
        print(f"checkpoint: {saving:.2f} s after {training:.1f} s, or {saving / training:.2%}")
    print(f"memory: {trained['memory'] / 1e6:,.0f} MB")
    labels = {"folder": f"folder, in {trained['files']} files", "fullest": "folder, before pruning"}
    for key, label in labels.items():
        print(f"{label}: {trained[key] / 1e6:,.0f} MB, or {trained[key] / trained['memory']:.2f}x")
    print(f"peak of training: {training_peak:,.0f} MB")
    print(f"peak of the resume: {resume_peak:,.0f} MB, or {resume_peak / training_peak:.2f}x")
    print(f"resume, until the first update: {resumed['seconds']:.1f} s")


if __name__ == "__main__":
    stages = {"train": train, "resume": resume}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=300_000, help=f"a multiple of {INTERVAL}")
    parser.add_argument("--intervals", type=int, default=2, help="how many to time")
    parser.add_argument("--threads", type=int, help="Paddle's; by default one for each core")
    parser.add_argument("--stage", choices=stages, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rows % INTERVAL or min(args.rows, args.intervals) < 1:
        parser.error(f"--rows must be a multiple of {INTERVAL}, and --intervals at least 1")
    if args.stage:
        print(json.dumps(stages[args.stage](args.folder, args.rows, args.intervals, args.threads)))
    else:
        measure()
