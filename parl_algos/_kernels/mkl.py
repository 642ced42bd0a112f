"""Products and blends on addresses, by the MKL that Paddle's own products use."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from parl_algos._kernels.addresses import CheckedAddresses
from parl_algos._paddle.private_api import native_libraries

_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112
_FEWEST_ROWS = 64  # For one thread.


@functools.cache
def _library() -> Any:
    if not (paths := native_libraries()):
        return None
    found = ctypes.CDLL(str(paths["mkl"]))
    count, number, address = ctypes.c_int, ctypes.c_float, ctypes.c_void_p
    found.cblas_saxpby.argtypes = [count, number, address, count, number, address, count]
    return found


def product(
    rows: int, inner: int, columns: int, *, turn_a: bool = False, turn_b: bool = False
) -> Callable[[int, int, int], None]:
    """Return ``multiply(a, b, c)``, for one thread at once, which writes ``a @ b`` to ``c``.

    Each is the address of a contiguous float32 matrix. ``c`` is ``[rows, columns]``. ``a`` is
    ``[rows, inner]`` and ``b`` is ``[inner, columns]``, or the transpose where it is turned.
    """
    turns = [_TRANSPOSED if turn else _AS_IS for turn in (turn_a, turn_b)]
    strides = rows if turn_a else inner, inner if turn_b else columns, columns
    parts = _library().MKL_Get_Max_Threads()
    # Left alone, MKL may split by columns. Split by rows, as oneDNN does, each core finds in its
    # own cache what it wrote in the step before.
    if parts > 1 and not turn_a and rows % parts == 0 and rows >= parts * _FEWEST_ROWS:
        return _by_rows(parts, turns, (rows // parts, columns, inner), strides)
    a, b, c = (ctypes.c_void_p() for _ in range(3))
    run = functools.partial(
        _library().cblas_sgemm,
        *(_ROW_MAJOR, *turns, rows, columns, inner, ctypes.c_float(1)),
        *(a, strides[0], b, strides[1], ctypes.c_float(0), c, strides[2]),
    )

    def multiply(*addresses: int) -> None:
        a.value, b.value, c.value = addresses
        run()

    return multiply


def _by_rows(
    parts: int, turns: list[int], sizes: tuple[int, ...], strides: tuple[int, ...]
) -> Callable[[int, int, int], None]:
    def one(value: float) -> Any:
        return ((ctypes.c_float if isinstance(value, float) else ctypes.c_int) * 1)(value)

    a, b, c = ((ctypes.c_void_p * parts)() for _ in range(3))
    a_step, c_step = 4 * sizes[0] * strides[0], 4 * sizes[0] * strides[2]
    run = functools.partial(
        _library().cblas_sgemm_batch,
        *(_ROW_MAJOR, *map(one, (*turns, *sizes, 1.0))),
        *(a, one(strides[0]), b, one(strides[1]), one(0.0), c, one(strides[2]), 1, one(parts)),
    )

    def multiply(a_start: int, b_start: int, c_start: int) -> None:
        for i in range(parts):
            a[i], b[i], c[i] = a_start + i * a_step, b_start, c_start + i * c_step
        run()

    return multiply


class Pairs:
    """Tensors, and others of the same shapes that move toward them."""

    def __init__(self, sources: list[Tensor], targets: list[Tensor]) -> None:
        self._pairs = list(zip(sources, targets, strict=True))
        self._checked = CheckedAddresses([list(t.shape) for t in sources + targets])
        self._tensors, self._sizes = sources + targets, [math.prod(t.shape) for t in sources]

    def move(self, share: float) -> None:
        """Set each target to ``(1 - share) * target + share * source``, in place."""
        addresses = _library() and self._checked(self._tensors)
        if not addresses:
            for source, target in self._pairs:
                target.scale_(1 - share).add_(source * share)
            return
        blend, count = _library().cblas_saxpby, len(self._sizes)
        for i, size in enumerate(self._sizes):
            blend(size, share, addresses[i], 1, 1 - share, addresses[count + i], 1)
