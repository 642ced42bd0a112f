"""Time the replay memory beside the buffers of Stable-Baselines3 and cpprb, and weigh Atari rows.

    python benchmarks/replay.py --peer-python PEERS/bin/python

Each side lives in a process of its own, with a full buffer of a million HalfCheetah-sized rows.
They take turns, and times are CPU time. The peers' Python needs neither Paddle nor parl-algos.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

ROWS, OBS, ACT, BATCH = 1_000_000, 17, 6, 256
EPISODE, CALLS, RUNS = 1000, 2000, 5
ATARI_STEPS, ATARI_EPISODE = 100_000, 200
# What is timed, and whose buffer it is compared with.
CASES = {
    "append": "Stable-Baselines3",
    "sample": "Stable-Baselines3",
    "prioritised append": "cpprb",
    "prioritised sample": "cpprb",
    "prioritised append, sample and update": "cpprb",
}

Calls = dict[str, Callable[[int], Any]]


def _steps() -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    seen = rng.standard_normal((ROWS + 1, OBS), np.float32)
    action = rng.standard_normal((ROWS, ACT), np.float32)
    done = np.arange(1, ROWS + 1) % EPISODE == 0
    return seen[:-1], action, rng.random(ROWS, np.float32), seen[1:], done, rng.random(ROWS) + 0.01


def _our_calls() -> Calls:
    from parl_algos.data import Experience
    from parl_algos.memory import ReplayMemory

    obs, action, reward, next_obs, done, errors = _steps()
    uniform, ranked = (ReplayMemory(ROWS, OBS, ACT, seed=0, priority_exponent=e) for e in (0, 0.6))
    for memory in (uniform, ranked):
        memory.extend(Experience(obs, action, reward, 1.0 - done, next_obs, done))
    ranked.update_priorities(np.arange(ROWS), errors)

    def append(memory: ReplayMemory, i: int) -> None:
        memory.append(obs[i], action[i], reward[i], next_obs[i], done[i])

    def cycle(i: int) -> None:
        append(ranked, i)
        batch = ranked.sample(BATCH, importance_exponent=0.4)
        ranked.update_priorities(batch.extras["index"], errors[i : i + BATCH])

    calls = [
        lambda i: append(uniform, i),
        lambda _: uniform.sample(BATCH),
        lambda i: append(ranked, i),
        lambda _: ranked.sample(BATCH, importance_exponent=0.4),
        cycle,
    ]
    return dict(zip(CASES, calls, strict=True))


def _peer_calls() -> Calls:
    from cpprb import PrioritizedReplayBuffer
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    obs, action, reward, next_obs, done, errors = _steps()
    uniform = ReplayBuffer(ROWS, Box(-np.inf, np.inf, (OBS,)), Box(-1, 1, (ACT,)), device="cpu")
    # It has no call that adds many rows, and a million single ones would take too long.
    uniform.observations[:, 0], uniform.next_observations[:, 0] = obs, next_obs
    uniform.actions[:, 0], uniform.rewards[:, 0], uniform.dones[:, 0] = action, reward, done
    uniform.timeouts[:], uniform.full = 0, True
    shapes = {"obs": OBS, "act": ACT, "rew": 1, "next_obs": OBS, "done": 1}
    ranked = PrioritizedReplayBuffer(ROWS, {k: {"shape": n} for k, n in shapes.items()}, alpha=0.6)
    ranked.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=done, priorities=errors)

    def add(i: int) -> None:
        ranked.add(obs=obs[i], act=action[i], rew=reward[i], next_obs=next_obs[i], done=done[i])

    def cycle(i: int) -> None:
        add(i)
        batch = ranked.sample(BATCH, beta=0.4)
        ranked.update_priorities(batch["indexes"], errors[i : i + BATCH])

    calls = [
        lambda i: uniform.add(obs[i], next_obs[i], action[i], reward[i], done[i], [{}]),
        lambda _: uniform.sample(BATCH),
        add,
        lambda _: ranked.sample(BATCH, beta=0.4),
        cycle,
    ]
    return dict(zip(CASES, calls, strict=True))


def _serve(calls: Calls) -> None:
    """Answer each case named on standard input with its microseconds a call."""
    print("ready", flush=True)
    for line in sys.stdin:
        call = calls[line.strip()]
        for i in range(100):
            call(i)
        start = time.process_time()
        for i in range(100, 100 + CALLS):
            call(i)
        print((time.process_time() - start) / CALLS * 1e6, flush=True)


def _atari_bytes() -> int:
    """Return the growth in resident memory from a memory that is filled one and a half times."""
    from parl_algos.data import ArraySpec
    from parl_algos.memory import ReplayMemory

    frames = np.random.default_rng(0).integers(256, size=(1024, 84, 84), dtype=np.uint8)
    before = psutil.Process().memory_info().rss
    memory = ReplayMemory(ATARI_STEPS, ArraySpec((4, 84, 84), np.uint8), 0)
    for step in range(ATARI_STEPS * 3 // 2):
        episode, t = divmod(step, ATARI_EPISODE)
        start = episode * 7 % 800 + t
        obs, next_obs = frames[start : start + 4], frames[start + 1 : start + 5]
        memory.append(obs, 0, 0.0, next_obs, t == ATARI_EPISODE - 1)
    return psutil.Process().memory_info().rss - before


def _start(python: str, role: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [python, __file__, "--role", role],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
    )


def _ask(worker: Any, case: str | None = None) -> str:
    if case is not None:
        print(case, file=worker.stdin, flush=True)
    if answer := worker.stdout.readline():
        return answer
    raise RuntimeError(f"{' '.join(worker.args)} ended early; its error is above")


def measure(peer_python: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the microseconds of each run of each case, and the bytes of the Atari memory."""
    cases: dict[str, Any] = {
        case: {"peer": peer, "ours_us": [], "peer_us": []} for case, peer in CASES.items()
    }
    with contextlib.ExitStack() as stack:
        workers = {
            "ours_us": stack.enter_context(_start(sys.executable, "ours")),
            "peer_us": stack.enter_context(_start(os.fspath(peer_python), "peers")),
        }
        for worker in workers.values():
            _ask(worker)
        for case in list(CASES) * RUNS:
            for side, worker in workers.items():
                cases[case][side].append(float(_ask(worker, case)))
    with _start(sys.executable, "atari") as worker:
        atari = {"steps": ATARI_STEPS, "rss_bytes": int(_ask(worker))}
    return {"rows": ROWS, "batch_size": BATCH, "cases": cases, "atari": atari}


def report(result: dict[str, Any]) -> str:
    """Return a Markdown table of medians and ranges, and a line on Atari."""

    def spell(times: list[float]) -> str:
        return f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})"

    lines = [
        f"Replay: {result['rows']:,} rows, batches of {result['batch_size']}; "
        "microseconds a call, median (range).",
        "",
        "| call | parl-algos | peer | peer's time | ours / peer's |",
        "|---|---|---|---|---|",
    ]
    for name, case in result["cases"].items():
        ours, theirs = case["ours_us"], case["peer_us"]
        ratio = statistics.median(ours) / statistics.median(theirs)
        lines.append(f"| {name} | {spell(ours)} | {case['peer']} | {spell(theirs)} | {ratio:.2f} |")
    steps, size = result["atari"]["steps"], result["atari"]["rss_bytes"]
    atari = (
        f"{steps:,} Atari steps take {size / 1e6:.0f} MB: {size / steps / 1e3:.2f} GB a million."
    )
    return "\n".join([*lines, "", atari])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer-python", help="a Python that has stable-baselines3 and cpprb")
    parser.add_argument("--json", action="store_true", help="print the raw measurements")
    parser.add_argument("--role", choices=["ours", "peers", "atari"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role == "atari":
        print(_atari_bytes())
    elif args.role:
        _serve(_our_calls() if args.role == "ours" else _peer_calls())
    elif not args.peer_python:
        parser.error("--peer-python is required")
    else:
        measured = measure(args.peer_python)
        print(json.dumps(measured) if args.json else report(measured))
