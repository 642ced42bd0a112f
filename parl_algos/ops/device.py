"""Paddle's device, seed and global modes, set without leaving a trace in the process."""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import paddle

from parl_algos._base.messages import option
from parl_algos._base.nest import Seed
from parl_algos.errors import InputError

_log = logging.getLogger(__name__)

Place: TypeAlias = "paddle.base.libpaddle.Place"
"""Where a tensor lives."""

_OTHER_NAMES = {"cuda": "gpu", "dcu": "gpu"}
_NEEDS = {"gpu": "Paddle's GPU wheel", "xpu": "Paddle's XPU wheel"}


def gpu_count() -> int:
    """Return the number of GPUs. The GPU wheel also runs on machines that have none."""
    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def accelerators() -> list[str]:
    """Return the name of each device but the CPU, such as ``gpu:0`` or ``npu:1``."""
    xpu_count = paddle.base.core.get_xpu_device_count() if paddle.is_compiled_with_xpu() else 0
    built_in = [f"gpu:{i}" for i in range(gpu_count())] + [f"xpu:{i}" for i in range(xpu_count)]
    # Paddle gives no number to a plug-in's only device.
    plugged_in = paddle.base.core.get_available_custom_device()
    return built_in + [name if ":" in name else f"{name}:0" for name in plugged_in]


@functools.cache
def has_accelerator() -> bool:
    """Say whether a tensor can be anywhere but on the CPU."""
    return bool(accelerators())


def resolve_device(name: str) -> str:
    """Turn ``auto``, ``cpu`` or a name such as ``gpu`` or ``npu:1`` into a device that works.

    Raises:
        InputError: A device that was named is not there, or fails to compute.
    """
    name = str(name).strip().lower()
    if name == "auto":
        return _first_working_device()
    if name == "cpu":
        return name
    device = _find_accelerator(name)
    if fault := _fault_of(device):
        raise InputError(
            f"device {device} fails a small product and convolution: {fault}. Install the driver "
            f"and the libraries that this Paddle was built for, or use {option('device', 'cpu')}."
        )
    return device


def accelerator_for(name: str) -> str | None:
    """Return the accelerator that :func:`resolve_device` would try, but take none of its memory.

    Raises:
        InputError: A device that was named is not there.
    """
    name = str(name).strip().lower()
    if name == "auto":
        return next(iter(accelerators()), None)
    return None if name == "cpu" else _find_accelerator(name)


def memory_of(device: str) -> int:
    """Return the bytes that a GPU has in all; for any other accelerator, 0."""
    if not device.startswith("gpu:"):
        return 0
    return paddle.device.cuda.get_device_properties(device).total_memory


def _first_working_device() -> str:
    device = accelerator_for("auto")
    if device is None:
        return "cpu"
    if fault := _fault_of(device):
        _log.warning(
            "Using the CPU, since %s fails a small product and convolution: %s.", device, fault
        )
        return "cpu"
    return device


def _find_accelerator(name: str) -> str:
    match = re.fullmatch(r"([a-z]\w*)(?::([0-9]{1,9}))?", name)
    if not match or match[1] == "cpu":
        raise InputError(
            f"device must be auto, cpu, or a device such as gpu, xpu or npu:1, got {name!r:.80}"
        )
    kind, index = _OTHER_NAMES.get(match[1], match[1]), int(match[2] or 0)
    found = accelerators()
    for device in found:
        if device.lower() == f"{kind}:{index}":
            return device
    is_supported = any(device.lower().startswith(f"{kind}:") for device in found)
    if is_supported:
        remedy = "one of those"
    elif kind == "gpu" and paddle.is_compiled_with_cuda():
        remedy = f"{option('device', 'cpu')}, or check the driver and CUDA_VISIBLE_DEVICES"
    else:
        needs = _NEEDS.get(kind, "Paddle's plug-in for that device")
        remedy = f"{option('device', 'cpu')}, or install {needs}"
    raise InputError(
        f"device {name!r} is not there: Paddle sees {', '.join(['cpu', *found])}. Use {remedy}."
    )


def _fault_of(device: str) -> str | None:
    """Say why a device cannot compute. Paddle counts one even if cuBLAS or cuDNN is missing."""
    try:
        with use_device(device):
            ones = paddle.to_tensor(np.ones((1, 1, 3, 3), np.float32))
            product = paddle.matmul(ones, ones).numpy()
            convolution = paddle.nn.functional.conv2d(ones, ones).numpy()
    except Exception as error:  # Paddle raises a different class for each of its error codes.
        summary = str(error).rpartition("Error Message Summary:")[2].strip("-\n ")
        return " ".join(summary.split())[:300].rstrip(".") or type(error).__name__
    return None if (product == 3).all() and (convolution == 9).all() else "the results are wrong"


@contextlib.contextmanager
def use_device(name: str) -> Iterator[None]:
    """Make ``name`` Paddle's default device; afterwards restore that, and every generator."""
    before = paddle.get_device()
    # paddle.seed reaches the CPU's generator and every GPU's, whichever device is the default.
    one_of_each_kind = {device.partition(":")[0]: device for device in ["cpu", *accelerators()]}
    generators = {}
    try:
        for device in one_of_each_kind.values():
            paddle.set_device(device)  # Paddle 3.0 fails if get_rng_state is given the device.
            generators[device] = paddle.get_rng_state()
        paddle.set_device(name)
        yield
    finally:
        for device, state in generators.items():
            paddle.set_device(device)
            paddle.set_rng_state(state)
        paddle.set_device(before)


@contextlib.contextmanager
def computing_on(place: "Place | None") -> Iterator[None]:
    """Make an accelerator the default. Of several alike, Paddle computes on the default one."""
    before = paddle.get_device() if is_accelerator(place) else None
    if before is None or before == name_of(place):
        yield
        return
    paddle.set_device(name_of(place))
    try:
        yield
    finally:
        paddle.set_device(before)


def place_of(model: paddle.nn.Layer) -> "Place | None":
    """Return where the model's weights are, or None if it has none."""
    return next((parameter.place for _, parameter in model.named_parameters()), None)


def name_of(place: "Place") -> str:
    """Return a place's name as ``paddle.set_device`` takes it."""
    return str(place).removeprefix("Place(").removesuffix(")")


def is_accelerator(place: "Place | None") -> bool:
    """Say whether a place is given, and is not the CPU."""
    return place is not None and has_accelerator() and name_of(place) != "cpu"


def is_on_device(tensor: paddle.Tensor) -> bool:
    """Say whether a tensor is anywhere but on the CPU."""
    return has_accelerator() and not tensor.place.is_cpu_place()


def is_elsewhere(tensor: paddle.Tensor, place: "Place | None") -> bool:
    """Say whether a place is given, and ``tensor`` is not on it."""
    return place is not None and has_accelerator() and str(tensor.place) != str(place)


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


def seeded_generator(seed: Seed) -> np.random.Generator:
    """Return the generator of ``seed`` or, without one, of a draw from Paddle's generator."""
    return np.random.default_rng(paddle.randint(2**31 - 1).item() if seed is None else seed)
