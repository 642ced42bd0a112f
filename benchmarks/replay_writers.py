"""Kill one of four writers while they fill a shared memory and a reader samples it.

    python benchmarks/replay_writers.py [--rows 1000000] [--start-method spawn]

Every field of a row follows from its writer and step, so a torn row cannot pass for a whole one.
A row is acknowledged once ``append`` has returned.
"""

import argparse
import multiprocessing
import sys
import time
from typing import Any

import numpy as np

from parl_algos.memory import ReplayMemory

WRITERS, EPISODE, OBS, ACT = 4, 97, 17, 6


def expected(writer: Any, step: Any) -> tuple[Any, ...]:
    """Return ``(obs, action, reward, next_obs, terminal)`` for one step or for arrays of them."""
    code = np.asarray(step * WRITERS + writer, np.float32)
    terminal = step % EPISODE == EPISODE - 1
    next_code = np.where(terminal, -code, code + WRITERS)
    obs, next_obs = (np.repeat(part[..., None], OBS, axis=-1) for part in (code, next_code))
    return obs, obs[..., :ACT] + 0.5, code, next_obs, terminal


def count_torn(batch: tuple[np.ndarray, ...]) -> int:
    """Count the rows with a field that does not match their reward."""
    step, writer = np.divmod(batch[2].astype(np.int64), WRITERS)
    pairs = zip(batch, expected(writer, step), strict=True)
    wrong = [(found != right).reshape(len(step), -1).any(axis=1) for found, right in pairs]
    return int(np.any(wrong, axis=0).sum())


def write(memory: ReplayMemory, writer: int, rows: int, acknowledged: Any) -> None:
    """Append a writer's steps, and count each one that was taken."""
    for step in range(rows):
        memory.append(*expected(writer, step), writer=writer)
        acknowledged[writer] = step + 1


def run(rows: int, start_method: str = "spawn", lane_size: int | None = None) -> dict[str, Any]:
    """Append at least ``rows`` rows in all. A ``lane_size`` makes the ring wrap."""
    # The other three have enough to do to reach the total, however early the victim dies.
    share = -(-rows // (WRITERS - 1))
    lane_size = lane_size or share
    memory = ReplayMemory(
        lane_size * WRITERS, OBS, ACT, shared=True, num_writers=WRITERS, min_size=1
    )
    context: Any = multiprocessing.get_context(start_method)
    acknowledged = context.RawArray("q", WRITERS)
    writers = [
        context.Process(target=write, args=(memory, index, share, acknowledged), daemon=True)
        for index in range(WRITERS)
    ]
    start, sampled, torn = time.perf_counter(), 0, 0
    for process in writers:
        process.start()
    while any(process.is_alive() for process in writers):
        if acknowledged[0] > share // 10 and writers[0].is_alive():
            writers[0].kill()
        batch = memory.sample_batch(256)
        sampled, torn = sampled + len(batch[2]), torn + count_torn(batch)
        time.sleep(0.001)
    seconds = time.perf_counter() - start

    held = memory.sample_batch_by_index(np.arange(len(memory)))
    steps, lanes = np.divmod(held[2].astype(np.int64), WRITERS)
    lost = 0
    for index, count in enumerate(acknowledged):
        # The victim may have added one more row, and died before it could count it.
        end = count + int(count in steps[lanes == index])
        due = np.arange(max(end - lane_size, 0), count)
        lost += len(np.setdiff1d(due, steps[lanes == index]))
    return {
        "acknowledged": list(acknowledged),
        "exit_codes": [process.exitcode for process in writers],
        "sampled": sampled,
        "held": len(memory),
        "torn": torn + count_torn(held),
        "lost": lost,
        "seconds": round(seconds, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--start-method", choices=["fork", "spawn"], default="spawn")
    args = parser.parse_args()
    result = run(args.rows, args.start_method)
    for name, value in result.items():
        print(f"{name}: {value}")
    sys.exit(bool(result["torn"] or result["lost"] or any(result["exit_codes"][1:])))
