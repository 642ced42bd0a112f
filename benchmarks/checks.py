"""What the checks on an environment's results cost A2C on CartPole, the quickest work."""

import time
from statistics import median

import gymnasium

from benchmarks.speed import FLAGS, WORK
from benchmarks.timing import train
from parl_algos.env.boundary import Inspector

CALLS = 100_000


def _seconds_of_one_check(env_id: str) -> float:
    with gymnasium.make(env_id) as env:
        inspector = Inspector(env.observation_space, copy=0)
        inspector.begin_episode(*env.reset(seed=0))
        result = env.step(0)
    start = time.perf_counter()
    for _ in range(CALLS):
        inspector.take_step(result)
    return (time.perf_counter() - start) / CALLS


def measure(runs: int) -> dict[str, list[float]]:
    """Time a step's checks alone and a whole step of training, in turn."""
    work = WORK["a2c-cartpole"]
    seconds: dict[str, list[float]] = {"checks": [], "step": []}
    for _ in range(runs):
        seconds["checks"].append(_seconds_of_one_check(work.env))
        flags = ["--num-envs", work.num_envs, *FLAGS[work.algo].split()]
        training = train(work.algo, work.env, *work.ours, *flags)
        seconds["step"].append(1 / training.rate)
    return seconds


def report(seconds: dict[str, list[float]]) -> str:
    """Return one sentence."""
    checks, step = median(seconds["checks"]), median(seconds["step"])
    return (
        f"The checks take {checks * 1e6:.2f} of the {step * 1e6:.1f} microseconds of a step of A2C "
        f"on CartPole: {checks / step:.1%}."
    )
