"""Choose a device, and seed Paddle on it, without leaving a trace in the process."""

import contextlib
import re
from collections.abc import Iterator
from typing import TypeAlias

import paddle

from parl_algos.errors import InputError

Place: TypeAlias = "paddle.base.libpaddle.Place"
"""Where a tensor lives."""


def gpu_count() -> int:
    """Return the number of GPUs. The GPU wheel also runs on machines that have none."""
    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def resolve_device(name: str) -> str:
    """Turn ``auto``, ``cpu`` or ``gpu[:N]`` into the name of a device that is there."""
    name = str(name).strip().lower()
    if name == "auto":
        return "gpu:0" if gpu_count() else "cpu"
    if name == "cpu":
        return name
    match = re.fullmatch(r"gpu(?::(\d+))?", name)
    if not match:
        raise InputError(f"device must be auto, cpu, gpu or gpu:N, got {name!r}")
    index = int(match[1] or 0)
    if index >= gpu_count():
        wheel = "" if paddle.is_compiled_with_cuda() else ", or install paddlepaddle-gpu instead"
        raise InputError(
            f"device {name!r} is not there: Paddle sees {gpu_count()} GPUs. "
            f"Use --device cpu{wheel}."
        )
    return f"gpu:{index}"


@contextlib.contextmanager
def use_device(name: str) -> Iterator[None]:
    """Make ``name`` Paddle's default device; afterwards restore the device and its generator."""
    before = paddle.get_device()
    paddle.set_device(name)
    generator = paddle.get_rng_state()
    try:
        yield
    finally:
        paddle.set_rng_state(generator)
        paddle.set_device(before)


def place_of(model: paddle.nn.Layer) -> "Place | None":
    """Return where the model's weights are, or None if it has none."""
    return next((parameter.place for _, parameter in model.named_parameters()), None)
