"""Run one contender in a process of its own, and return its rate and its peak memory."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from parl_algos.run.store.metrics import read_events

ROOT = Path(__file__).parent.parent
TRAIN = (sys.executable, "-m", "parl_algos", "train")


class Sample(NamedTuple):
    """One run."""

    rate: float
    """Steps, or calls, per second."""
    peak_mb: float
    """The largest resident size of any one process."""


def run(command: Sequence[Any], cores: int | None = None) -> tuple[str, float]:
    """Run a command on ``cores`` cores, or all; return its output and its peak memory in MB."""
    environment = {name: v for name, v in os.environ.items() if name != "OMP_NUM_THREADS"}
    pin = cores and (lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores]))
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        options: dict[str, Any] = {"cwd": ROOT, "env": environment, "preexec_fn": pin}
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, **options)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{err.read()[-2000:]}")
        return out.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def printed_rate(command: Sequence[Any]) -> Sample:
    """Run a command whose last word is its rate."""
    out, peak = run(command)
    return Sample(float(out.split()[-1]), peak)


def train(
    algo: str, env: str, untimed: int, steps: int, *flags: Any, cores: int | None = None
) -> Sample:
    """Run ``parl-algos train``, and read the rate after ``untimed`` steps from its own curves."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*TRAIN, algo, env, "--run-dir", folder]
        _, peak = run([*command, "--steps", steps, "--eval-every", 0, *flags], cores)
        data = next(Path(folder).glob("events.*")).read_bytes()
    first, *_, last = (event for event, _ in read_events(data) if event.step >= untimed)
    return Sample((last.step - first.step) / (last.wall_time - first.wall_time), peak)
