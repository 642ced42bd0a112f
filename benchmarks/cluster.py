"""Time collectors in local processes and on Ray.

    python -m benchmarks.cluster

Ray runs only in a network namespace that has no route out, which this script enters by itself.
Where none can be made, or Ray is absent, only local processes are timed.
"""

import argparse
import functools
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from typing import Any

import gymnasium

WAIT, COUNTS = 0.010, (1, 2, 4, 8)
# Raises the loopback device (SIOCSIFFLAGS, IFF_UP), and then becomes the command.
_LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys; "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1)); "
    "os.execvp(sys.argv[1], sys.argv[1:])"
)


@functools.cache
def isolation() -> tuple[list[str], str]:
    """Return the words that put a command in a new network namespace, or none and the reason."""
    reason = ""
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, sys.executable, "-c", _LOOPBACK_UP]
        try:
            trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
        except OSError as error:
            return [], f"no network namespace can be made here ({error})"
        if trial.returncode == 0:
            return prefix, ""
        reason = trial.stderr.strip().rpartition("\n")[2]
    return [], f"no network namespace can be made here ({reason})"


def why_not_ray() -> str:
    """Return why Ray cannot be run here, or an empty string."""
    return isolation()[1] if importlib.util.find_spec("ray") else "Ray is not installed"


class Waiting(gymnasium.Wrapper):
    """A simulator that takes its time somewhere else."""

    def step(self, action: Any) -> Any:
        """Wait, and then step."""
        time.sleep(WAIT)
        return super().step(action)


class Uneven(gymnasium.Wrapper):
    """A simulator whose steps take from 1 to 40 ms."""

    def step(self, action: Any) -> Any:
        """Wait, and then step."""
        time.sleep(random.Random().uniform(0.001, 0.04))
        return super().step(action)


def _time(algo: str, env: Any, window: tuple[int, int], **settings: Any) -> dict[str, float]:
    """Train until each copy has taken ``window[1]`` steps, and time those after ``window[0]``."""
    from parl_algos import train

    marks = []
    if algo == "a2c":  # The same work as in the benchmark of speed.
        settings.update(normalize_obs=False, normalize_reward=False)
    settings.update(eval_every=0, checkpoint_every=0, progress=False, threads=1)
    with tempfile.TemporaryDirectory() as folder:
        began, copies = time.perf_counter(), settings["num_envs"]
        mark = [lambda run: marks.append((run.step, time.perf_counter()))]
        train(algo, env, steps=window[1] * copies, run_dir=folder, callbacks=mark, **settings)
    first, last = next(m for m in marks if m[0] >= window[0] * copies), marks[-1]
    rate = (last[0] - first[0]) / (last[1] - first[1])
    return {"steps_per_second": rate, "start_seconds": marks[0][1] - began}


def _scale(algo: str, name: str, **settings: Any) -> dict[str, float]:
    def env() -> gymnasium.Env:
        return Waiting(gymnasium.make(name))

    # The window holds a whole number of an off-policy collector's chunks.
    runs = {n: _time(algo, env, (64, 256), num_envs=n, collectors=n, **settings) for n in COUNTS}
    return {str(n): run["steps_per_second"] for n, run in runs.items()}


def _uneven(algo: str) -> float:
    def env() -> gymnasium.Env:
        return Uneven(gymnasium.make("CartPole-v1"))

    return _time(algo, env, (64, 704), num_envs=8, collectors=8)["steps_per_second"]


def _measure_here(with_ray: bool) -> dict[str, Any]:
    quick = functools.partial(_time, "a2c", "CartPole-v1", (100, 1100), num_envs=8)
    cost = {"one process": quick(), "local processes": quick(collectors=2)}
    scaling = {"A2C, local processes": _scale("a2c", "CartPole-v1")}
    alone = _time("td3", "Pendulum-v1", (10, 50), num_envs=8, warmup_steps=0)
    if with_ray:
        from parl_algos.cluster import connect, disconnect

        began = time.perf_counter()
        connect("local")
        started = time.perf_counter() - began
        cost["Ray"] = quick(collectors=2, cluster="local")
        cost["Ray"]["start_seconds"] += started
        scaling["A2C, Ray"] = _scale("a2c", "CartPole-v1", cluster="local")
        # At one update a step, the learner would be the limit long before 8 collectors.
        scaling["TD3 at 0.25 updates a step, Ray"] = _scale(
            "td3", "Pendulum-v1", cluster="local", warmup_steps=0, updates_per_step=0.25
        )
        disconnect()
    return {
        "cost": cost,
        "scaling": scaling,
        "td3_step_ms": 1000 / alone["steps_per_second"],
        "uneven": {algo: _uneven(algo) for algo in ("a2c", "impala")},
    }


def measure() -> dict[str, Any]:
    """Return steps a second by host and by number of collectors, as JSON values."""
    reason = why_not_ray()
    command = [sys.executable, __file__, "--here", "processes" if reason else "ray"]
    done = subprocess.run(
        command if reason else [*isolation()[0], *command],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return {**json.loads(done.stdout.splitlines()[-1]), "wait_ms": WAIT * 1000, "no_ray": reason}


def report(result: dict[str, Any]) -> str:
    """Return two Markdown tables: what a host costs, and what collectors gain."""
    lines = [
        "Collectors: A2C on 8 copies of CartPole, in 2 collectors. This shows only the cost.",
        "",
        "| host | steps a second | ms for a step of all copies | seconds to the first update |",
        "|---|---|---|---|",
    ]
    for host, run in result["cost"].items():
        rate = run["steps_per_second"]
        lines.append(f"| {host} | {rate:,.0f} | {8000 / rate:.2f} | {run['start_seconds']:.1f} |")
    lines += [
        "",
        f"One copy for each collector, waiting {result['wait_ms']:g} ms a step: steps a second "
        "(speed-up).",
        "",
        f"| collectors | {' | '.join(map(str, COUNTS))} |",
        "|---" * (len(COUNTS) + 1) + "|",
    ]
    for name, rates in result["scaling"].items():
        cells = (f"{rate:.0f} ({rate / rates['1']:.1f}×)" for rate in rates.values())
        lines.append(f"| {name} | {' | '.join(cells)} |")
    lines += [
        "",
        f"At one update a step, TD3's learner takes {result['td3_step_ms']:.1f} ms a step.",
        f"With 8 collectors that wait 1 to 40 ms, A2C takes {result['uneven']['a2c']:.0f} steps a "
        f"second and IMPALA {result['uneven']['impala']:.0f}.",
    ]
    if result["no_ray"]:
        lines.append(f"Ray was not timed: {result['no_ray']}.")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true", help="print the raw measurements")
    parser.add_argument("--here", choices=["processes", "ray"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        print(json.dumps(_measure_here(args.here == "ray")))
    else:
        measured = measure()
        print(json.dumps(measured) if args.json else report(measured))
