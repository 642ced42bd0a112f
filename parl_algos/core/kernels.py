"""Give a network the CPU's cores, and its ordinary layers the native kernels."""

import contextlib
import math
import os
from collections.abc import Iterator

import paddle

from parl_algos._base.checks import check_count
from parl_algos._base.machine import default_threads
from parl_algos.ops.kernels.layers import native_layers
from parl_algos.ops.kernels.native import describe_path, native_for
from parl_algos.ops.private_api import set_matrix_threads

_LARGE_MATRIX = 128 * 128


@contextlib.contextmanager
def use_kernels(model: paddle.nn.Layer, threads: int | None = None) -> Iterator[None]:
    """Give a loop of your own the speed that ``train`` has on a CPU.

    Inside the block, the kernels share their work among ``threads`` cores, and every plain
    ``paddle.nn.Linear``, ``Conv2D`` and ``Sequential`` of the process runs on them. Outside it,
    only the built-in networks, losses and optimiser do, on one core. Results change only by
    rounding.

    Subclasses, layers with hooks or without a bias, and convolutions with groups, dilation or
    uneven padding stay with Paddle. Gradient hooks, second derivatives and ``to_static`` work as
    usual; a third derivative is an error.

    Args:
        model: The network. If it is on another device than the CPU, no kernels are built.
        threads: By default ``OMP_NUM_THREADS``, or else all cores.

    Raises:
        InputError: ``threads`` is less than 1.
    """
    count = default_threads() if threads is None else check_count("threads", threads)
    parameters = model.parameters()
    native = native_for(parameters[0]) if parameters else None
    with contextlib.ExitStack() as stack:
        # Paddle's own products, too, though a second thread would only slow down small ones.
        is_small = all(map(_makes_small_products, parameters))
        before = os.environ.get("OMP_NUM_THREADS", "")
        stack.callback(set_matrix_threads, int(before) if before.isdigit() else 1)
        set_matrix_threads(1 if is_small else count)
        if native is not None:
            stack.callback(native.set_thread_count, native.thread_count())
            native.set_thread_count(count)
            stack.enter_context(native_layers())
        yield


def _makes_small_products(parameter: paddle.Tensor) -> bool:
    # A convolution's few weights meet every patch of an image.
    is_convolution = len(parameter.shape) > 2
    return not is_convolution and math.prod(parameter.shape) < _LARGE_MATRIX


def kernel_status() -> str:
    """Say which path a CPU takes: ``native`` and an instruction set, or ``plain Paddle`` and why.

    This builds the kernels, if they have not been built yet.
    """
    return describe_path()
