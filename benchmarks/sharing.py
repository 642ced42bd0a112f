"""What two runs lose by sharing the cores, each with its default threads."""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.speed import FLAGS, WORK
from benchmarks.timing import train

# The steps before the timing starts, and in all. Long, so that the two timings mostly overlap.
STEPS = {"td3": (1000, 3000), "a2c-pong": (1000, 9000)}


def _rate(name: str) -> float:
    work = WORK[name]
    flags = "--num-envs", work.num_envs, *FLAGS[work.algo].split()
    return train(work.algo, work.env, *STEPS[name], *flags).rate


def measure(runs: int) -> dict[str, dict[str, list[float]]]:
    """Time one run alone and two together, in turn; the rate of two is the sum of theirs."""
    result: dict[str, dict[str, list[float]]] = {}
    for name in STEPS:
        rates = result[name] = {"alone": [], "together": []}
        for _ in range(runs):
            rates["alone"].append(_rate(name))
            with ThreadPoolExecutor(2) as pool:
                rates["together"].append(sum(pool.map(_rate, [name, name])))
    return result


def report(result: dict[str, dict[str, list[float]]]) -> str:
    """Return a Markdown table."""
    lines = [
        "| work | one run, steps a second | two runs, summed | ratio (range) |",
        "|---|---|---|---|",
    ]
    for name, rates in result.items():
        alone, together = median(rates["alone"]), median(rates["together"])
        ratios = [b / a for a, b in zip(rates["alone"], rates["together"], strict=True)]
        ratio = f"{together / alone:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        lines.append(f"| {name} | {alone:,.0f} | {together:,.0f} | {ratio} |")
    return "\n".join(lines)
