"""How a run spends its cores: inside each matrix product, or on independent pieces of work."""

import contextlib
import contextvars
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import paddle

from parl_algos._paddle.private_api import set_matrix_threads

_LARGE_MATRIX = 128 * 128
_helpers: contextvars.ContextVar[tuple[ThreadPoolExecutor, int] | None] = contextvars.ContextVar(
    "helpers", default=None
)


@contextlib.contextmanager
def use_threads(count: int, model: paddle.nn.Layer) -> Iterator[None]:
    """Let ``model`` use ``count`` cores inside the block.

    A model with a layer that shares out its own work gets single-threaded products, since the two
    kinds of thread would fight over the same cores. So does one whose matrices are too small
    to repay a second thread.
    """
    layers = model.sublayers(include_self=True)
    shares_out = any(getattr(layer, "_shares_out_work", False) for layer in layers)
    is_small = all(math.prod(p.shape) < _LARGE_MATRIX for p in model.parameters())
    before = os.environ.get("OMP_NUM_THREADS", "")
    with ThreadPoolExecutor(max(1, count - 1), "parl-algos", set_matrix_threads, (1,)) as pool:
        token = _helpers.set((pool, count - 1) if shares_out else None)
        set_matrix_threads(1 if shares_out or is_small else count)
        try:
            yield
        finally:
            set_matrix_threads(int(before) if before.isdigit() else 1)
            _helpers.reset(token)


def run_jobs(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Call the jobs, side by side where ``use_threads`` allows it, and return results in order."""
    results: list[Any] = [None] * len(jobs)
    pending = iter(range(len(jobs)))

    def work() -> None:
        for index in pending:
            results[index] = jobs[index]()

    pool, count = _helpers.get() or (None, 0)
    futures = [pool.submit(work) for _ in range(min(count, len(jobs) - 1))] if pool else []
    try:
        work()
    finally:
        # A helper that has not started by now has nothing left to do.
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
    return results
