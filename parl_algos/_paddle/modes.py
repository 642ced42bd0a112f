"""Paddle's global modes, which a caller may have changed around a run."""

import contextlib
from collections.abc import Iterator

import paddle

from parl_algos.errors import InputError


@contextlib.contextmanager
def training_modes() -> Iterator[None]:
    """Compute gradients, in float32, inside the block; afterwards restore the caller's modes.

    Raises:
        InputError: Paddle is in static mode.
    """
    if not paddle.in_dynamic_mode():
        raise InputError("Paddle is in static mode; call paddle.disable_static() first")
    dtype = paddle.get_default_dtype()
    paddle.set_default_dtype("float32")
    try:
        with paddle.enable_grad(), paddle.amp.auto_cast(enable=False):
            yield
    finally:
        paddle.set_default_dtype(dtype)
