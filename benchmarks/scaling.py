"""How our cost grows with cores, copies, batches and the memory. One run of each."""

import json
from typing import Any

from benchmarks.speed import PROBE, RANDOM_STEPS
from benchmarks.timing import Sample, run, train
from parl_algos.run.recipes.replay import OffPolicyRecipe


def _pong(copies: int = 16, cores: int | None = None) -> Sample:
    return train("a2c", "pong", 1000, 5000, "--num-envs", copies, cores=cores)


def _td3(batch: int = 256, cores: int | None = None) -> Sample:
    flags = "--warmup-steps", RANDOM_STEPS, "--batch-size", batch
    return train("td3", "HalfCheetah-v5", 1000, 2000, *flags, cores=cores)


def _probe(*arguments: Any) -> tuple[Any, float]:
    out, peak = run([*PROBE, *arguments])
    return json.loads(out.splitlines()[-1]), peak


def measure() -> dict[str, Any]:
    """Return rates and peak memory by setting, the cost of checkpoints, and memory over time."""
    rows = {"A2C, Pong, one core": _pong(cores=1)}
    rows |= {f"A2C, Pong, {copies} copies": _pong(copies) for copies in (8, 16, 32, 128)}
    rows["TD3, one core"] = _td3(cores=1)
    rows |= {f"TD3, batch {batch}": _td3(batch) for batch in (64, 256, 1024)}
    checkpoints = {}
    for size in (1_000_000, 10_000_000):
        checkpoints[size], peak = _probe("full_memory", size)
        rows[f"TD3, a full memory of {size:,} rows"] = Sample(checkpoints[size]["rate"], peak)
    long_runs = [
        ("a2c", "pong", 50_000),
        ("a2c", "CartPole-v1", 500_000),
        ("td3", "Pendulum-v1", 10_000),
    ]
    resident = {", ".join(map(str, each)): _probe("resident", *each)[0] for each in long_runs}
    return {"rows": rows, "checkpoints": checkpoints, "resident_mb": resident}


def report(result: dict[str, Any]) -> str:
    """Return a Markdown table, and a line for each other measurement."""
    lines = ["| work | steps per second | peak MB |", "|---|---|---|"]
    lines += [
        f"| {name} | {rate:,.0f} | {peak:,.0f} |" for name, (rate, peak) in result["rows"].items()
    ]
    lines.append("")
    every = OffPolicyRecipe.defaults["mujoco"]["checkpoint_every"]
    for size, found in result["checkpoints"].items():
        seconds = found["checkpoint_seconds"]
        lines.append(
            f"A checkpoint with {int(size):,} rows is {found['checkpoint_mb']:,.0f} MB and takes "
            f"{seconds:.2f} s: {seconds * found['rate'] / every:.1%} of {every:,} steps."
        )
    for name, sizes in result["resident_mb"].items():
        lines.append(
            f"Resident MB at each fifth of {name} steps: {', '.join(f'{s:.0f}' for s in sizes)}."
        )
    return "\n".join(lines)
