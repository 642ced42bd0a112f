"""Training and ``predict`` beside Stable-Baselines3 (SB3), SBX and RLtools, on the same work."""

import functools
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

from benchmarks.timing import ROOT, TRAIN, Sample, printed_rate, run, train
from parl_algos._base.machine import cpu_name, default_threads
from parl_algos.run.store.config import versions

OURS, PLAIN, SB3, SBX = "parl-algos", "parl-algos, paddle.nn layers", "SB3", "SBX"
PROBE = (sys.executable, "-m", "benchmarks.probes")


class Work(NamedTuple):
    """What every contender does. Each pair is the steps before the timing starts, and in all."""

    algo: str
    env: str
    num_envs: int
    ours: tuple[int, int]
    peers: tuple[int, int]
    mflop: float = 0.0
    """Matrix products for each environment step."""
    plain: str = ""
    """The same network of ordinary layers, in plain.py."""
    sbx: bool = False
    rltools: bool = False
    predict: bool = False


CHEETAH = "HalfCheetah-v5"
BATCHED = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"
BATCHED_FLAGS = "--rollout-steps 32 --batch-size 4096 --epochs 4"
WORK = {
    "a2c-pong": Work("a2c", "pong", 16, (1000, 8000), (320, 2720), 53, "AtariNetwork"),
    "dqn-pong": Work("dqn", "pong", 4, (2000, 6000), (1200, 2400)),
    "td3": Work("td3", CHEETAH, 1, (1000, 2000), (1000, 1600), 422, "TD3Network", True, True),
    "ddpg": Work("ddpg", CHEETAH, 1, (1000, 2000), (1000, 1600), 356, sbx=True),
    "sac": Work("sac", CHEETAH, 1, (1000, 2000), (1000, 1400), sbx=True),
    # Whole rollouts, each with its update. A peer's clock is read before the update, ours after.
    "ppo": Work("ppo", CHEETAH, 1, (2048, 30_720), (4096, 10_240), sbx=True, rltools=True),
    "ppo-batched": Work("ppo", BATCHED, 1024, (2**17, 2**21), (2**16, 2**19)),
    "a2c-cartpole": Work("a2c", "CartPole-v1", 8, (2000, 40_000), (2000, 18_000)),
    "predict": Work("td3", CHEETAH, 1, (500, 80_000), (500, 10_000), predict=True),
}
RANDOM_STEPS = 950
# Where our defaults differ from the work that the peers do.
FLAGS = {
    "a2c": "--no-normalize-obs --no-normalize-reward",
    "ppo": "--rollout-steps 2048 --batch-size 64 --epochs 10 --normalize-advantages "
    "--no-recompute-advantages --no-normalize-obs --no-normalize-reward",
    "dqn": f"--warmup-steps {RANDOM_STEPS} --batch-size 32 --updates-per-step 0.25 --n-step 1 "
    "--no-double-q --no-dueling --no-center-frames --memory-size 10000 --epsilon-steps 200",
    "td3": f"--warmup-steps {RANDOM_STEPS}",
    "ddpg": f"--warmup-steps {RANDOM_STEPS}",
    "sac": f"--warmup-steps {RANDOM_STEPS} --alpha auto",
}


def _ours(work: Work, plain: bool = False) -> Sample:
    if work.predict:
        with tempfile.TemporaryDirectory() as folder:
            run([*TRAIN, work.algo, work.env, "--steps", 1, "--eval-every", 0, "--run-dir", folder])
            return printed_rate([*PROBE, "predict", folder, work.env, *work.ours])
    flags = ["--num-envs", work.num_envs, *FLAGS[work.algo].split()]
    flags += BATCHED_FLAGS.split() if work.env == BATCHED else []
    if not plain:
        return train(work.algo, work.env, *work.ours, *flags)
    steps = min(work.ours[1], 3000)
    return train(
        work.algo, work.env, 1000, steps, *flags, "--model", f"benchmarks.plain:{work.plain}"
    )


def _peer(python: str, work: Work, library: str, vector: str, threads: int) -> Sample:
    job = {**work._asdict(), "library": library, "vector": vector, "threads": threads}
    job.update(untimed=work.peers[0], steps=work.peers[1], random_steps=RANDOM_STEPS)
    return printed_rate([python, ROOT / "benchmarks" / "peers.py", json.dumps(job)])


def _rltools(python: str, work: Work) -> Sample:
    script = ROOT / "benchmarks" / "peer_rltools.py"
    return printed_rate([python, script, work.algo, work.env, RANDOM_STEPS, *work.ours])


def _measure_work(python: str, work: Work, runs: int) -> dict[str, Any]:
    sb3, cores = functools.partial(_peer, python, work, "stable_baselines3"), default_threads()
    vectors = ("dummy", "subproc") if work.num_envs > 1 else ("dummy",)
    vectors = ("batched",) if work.env == BATCHED else vectors
    trials = {(v, threads): sb3(v, threads) for v in vectors for threads in sorted({1, cores})}
    vector, threads = max(trials, key=lambda choice: trials[choice].rate)

    contenders: dict[str, Callable[[], Sample]] = {
        OURS: lambda: _ours(work),
        SB3: lambda: sb3(vector, threads),
    }
    if work.sbx:  # XLA picks its own threads.
        contenders[SBX] = lambda: _peer(python, work, "sbx", "dummy", cores)
    if work.rltools:
        _rltools(python, work)  # It compiles at first use, which would set its peak memory.
        contenders["RLtools"] = lambda: _rltools(python, work)
    if work.env == "pong":
        contenders["SB3 on ALE's stepper"] = lambda: sb3("ale", cores)
    if work.plain:
        contenders[PLAIN] = lambda: _ours(work, plain=True)
    rounds = [{name: once() for name, once in contenders.items()} for _ in range(runs)]
    return {
        "sb3_trials": {f"{v}, {n} threads": sample.rate for (v, n), sample in trials.items()},
        "rates": {name: [each[name].rate for each in rounds] for name in contenders},
        "peak_mb": {name: max(each[name].peak_mb for each in rounds) for name in contenders},
    }


def measure(peer_python: str, names: Sequence[str], runs: int) -> dict[str, Any]:
    """Try each of SB3's set-ups once, then time its best and the other contenders in turn."""
    cores = default_threads()
    result = {"cpu": cpu_name(), "cores": cores, "versions": versions(), "work": {}}
    result["kernels"] = run([*PROBE, "kernels"])[0].strip()  # Builds them, outside any timing.
    result["gflops_per_core"] = printed_rate([*PROBE, "gflops"]).rate
    for name in names:
        print(f"timing {name} ...", file=sys.stderr, flush=True)
        found = result["work"][name] = _measure_work(peer_python, WORK[name], runs)
        gflops = median(found["rates"][OURS]) * WORK[name].mflop / 1e3
        found["share_of_matrix_rate"] = gflops / (cores * result["gflops_per_core"]) or None
    return result


def report(result: dict[str, Any]) -> str:
    """Return a Markdown table. A ratio is that of the medians; its range is over the rounds."""
    lines = [
        f"{result['cpu']}, {result['cores']} cores of {result['gflops_per_core']:.0f} GFLOP/s; "
        f"kernels: {json.loads(result['kernels'])}. "
        "Steps, or calls of predict, per second: median (range).",
        "",
        "| work | contender | rate | ours / theirs | peak MB | share of the matrix rate |",
        "|---|---|---|---|---|---|",
    ]
    for name, work in result["work"].items():
        ours, share = work["rates"][OURS], work["share_of_matrix_rate"]
        best_set_up = max(work["sb3_trials"], key=work["sb3_trials"].get)
        for who, rates in work["rates"].items():
            cells = [
                name,
                f"SB3 ({best_set_up})" if who == SB3 else who,
                f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})",
                "" if who == OURS else _ratio(ours, rates),
                f"{work['peak_mb'][who]:.0f}",
                f"{share:.0%}" if share and who == OURS else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    by_round = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ours) / median(theirs):.2f} ({min(by_round):.2f} to {max(by_round):.2f})"
