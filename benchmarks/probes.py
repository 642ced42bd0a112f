"""Small measurements that need Paddle in the process: ``python -m benchmarks.probes NAME``."""

import json
import sys
import tempfile
import time
from typing import Any

import psutil

import parl_algos
from parl_algos.run.store.folder import RunFolder


def _train(algo: str, env: str, folder: str, **settings: Any) -> Any:
    return parl_algos.train(algo, env, run_dir=folder, eval_every=0, progress=False, **settings)


def predict(folder: str, env: str, untimed: str, calls: str) -> float:
    """Return the calls per second of ``predict`` on one observation."""
    agent = parl_algos.load(folder)
    obs = parl_algos.env.make_env(env).reset()[0][0]
    for call in range(int(calls)):
        if call == int(untimed):
            start = time.perf_counter()
        agent.predict(obs)
    return (int(calls) - int(untimed)) / (time.perf_counter() - start)


def kernels() -> str:
    """Return which path is in use."""
    return parl_algos.core.kernel_status()


def gflops() -> float:
    """Return the best rate of one core on products of two 512×512 float32 matrices."""
    import parl_algos.ops  # noqa: F401, I001  (tunes the process before Paddle loads)
    import paddle

    matrix, times = paddle.rand([512, 512]), []
    for _ in range(300):
        start = time.perf_counter()
        paddle.matmul(matrix, matrix)
        times.append(time.perf_counter() - start)
    return 2 * 512**3 / min(times) / 1e9


def full_memory(rows: str) -> dict[str, float]:
    """Train TD3 on a memory that is full; return its rate and the seconds of one checkpoint."""
    times = {}

    def watch(run: Any) -> None:
        memory = run.agent.memory
        while run.step == 1 and len(memory) < memory.max_size:
            some = memory.sample(100_000)
            obs = run.agent.rng.standard_normal((100_001, 17), dtype="float32")
            memory.extend(some._replace(obs=obs[:-1], next_obs=obs[1:]))
        times[run.step] = time.perf_counter()

    settings = {"steps": 801, "warmup_steps": 1, "checkpoint_every": 800, "memory_size": rows}
    with tempfile.TemporaryDirectory() as folder:
        _train("td3", "HalfCheetah-v5", folder, callbacks=[watch], **settings)
        size = sum(path.stat().st_size for path in RunFolder(folder).memory.iterdir())
    rate = 700 / (times[800] - times[100])
    return {
        "rate": rate,
        "checkpoint_seconds": times[801] - times[800],
        "checkpoint_mb": size / 1e6,
    }


def resident(algo: str, env: str, steps: str) -> list[float]:
    """Return the resident MB at each fifth of a run."""
    sizes = []

    def watch(run: Any) -> None:
        if run.passed_multiple_of(int(steps) // 5):
            sizes.append(psutil.Process().memory_info().rss / 1e6)

    small = {} if algo == "a2c" else {"memory_size": 500, "warmup_steps": 100}
    with tempfile.TemporaryDirectory() as folder:
        _train(algo, env, folder, steps=steps, callbacks=[watch], **small)
    return sizes


if __name__ == "__main__":
    probes = {probe.__name__: probe for probe in (predict, kernels, gflops, full_memory, resident)}
    print(json.dumps(probes[sys.argv[1]](*sys.argv[2:])))
