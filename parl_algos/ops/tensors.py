"""Tensors of a known dtype, place and shape, and copies between the host and a device.

A read makes the host wait until the device has nothing left to do. So tensors are read together,
and one whose value the host has had already is not read again.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import Nest, map_nest
from parl_algos.errors import InputError, InputTypeError
from parl_algos.ops.device import Place, computing_on, has_accelerator, is_elsewhere, is_on_device
from parl_algos.ops.private_api import to_tensor

_MOST_NOTES = 64

_TRACED = paddle.static.Variable if paddle.__version__.startswith("2.") else paddle.pir.Value
_DTYPES = {
    "bool": paddle.bool,
    "int64": paddle.int64,
    "float32": paddle.float32,
    "float64": paddle.float64,
}


class _Note(NamedTuple):
    """What the host knows of a tensor on a device. While it is held here, its id stays its own."""

    tensor: Tensor
    version: int
    value: np.ndarray | None = None


# By id, since a tensor of Paddle 2 takes no attributes. To lose a note only costs a read.
_notes: collections.OrderedDict[int, _Note] = collections.OrderedDict()


def read(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Return the tensors' values, by one transfer for each device and dtype."""
    if not has_accelerator():
        return [tensor.numpy() for tensor in tensors]
    values: dict[int, np.ndarray] = {}
    transfers: dict[tuple[str, object], dict[int, Tensor]] = collections.defaultdict(dict)
    for tensor in tensors:
        known = _note_on(tensor).value
        if known is None:
            transfers[str(tensor.place), tensor.dtype][id(tensor)] = tensor
        else:
            values[id(tensor)] = known.copy()
    for group in transfers.values():
        values.update(zip(group, _read_joined(list(group.values())), strict=True))
    return [values[id(tensor)] for tensor in tensors]


def remember(tensor: Tensor, value: np.ndarray) -> None:
    """Let :func:`read` give ``value`` until the tensor changes.

    Not for parameters: an optimiser's kernel changes them without Paddle's count of versions.
    """
    if not is_on_device(tensor):
        return
    _notes.pop(id(tensor), None)
    _notes[id(tensor)] = _Note(tensor, tensor.inplace_version, np.array(value))
    if len(_notes) > _MOST_NOTES:
        _notes.popitem(last=False)


def moved(tensor: Tensor, place: "Place | None") -> Tensor:
    """Return ``tensor`` or, if it is on another device, a copy on ``place`` without gradient."""
    return to_tensor(read([tensor])[0], place) if is_elsewhere(tensor, place) else tensor


def inputs_on(place: "Place | None", inputs: Nest) -> Nest:
    """Bring a nest's tensors to ``place``, but for those whose gradient a copy would cut off."""
    if not has_accelerator():
        return inputs

    def bring(leaf: object) -> object:
        return moved(leaf, place) if isinstance(leaf, Tensor) and leaf.stop_gradient else leaf

    return map_nest(bring, inputs)


def overwrite(tensor: Tensor, source: np.ndarray | Tensor) -> None:
    """Give ``tensor`` another value. Paddle's ``set_value`` would move it to the default device."""
    place = tensor.place
    value = moved(source, place) if isinstance(source, Tensor) else to_tensor(source, place)
    with computing_on(place):
        tensor.copy_(value, True)
    _notes.pop(id(tensor), None)


def _note_on(tensor: Tensor) -> _Note:
    note, version = _notes.get(id(tensor)), tensor.inplace_version
    return note if note and note.version == version else _Note(tensor, version)


def _read_joined(tensors: list[Tensor]) -> list[np.ndarray]:
    if len(tensors) == 1 or not is_on_device(tensors[0]):
        return [tensor.numpy() for tensor in tensors]
    with paddle.no_grad():
        rows = [tensor if tensor.ndim == 1 else tensor.reshape([-1]) for tensor in tensors]
        joined = paddle.concat(rows).numpy()
    ends = np.cumsum([row.shape[0] for row in rows])
    parts = np.split(joined, ends[:-1])
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def is_traced(value: object) -> bool:
    """Say whether ``value`` stands for a tensor in a trace or an export, and so has no numbers."""
    return not paddle.in_dynamic_mode() and isinstance(value, _TRACED)


def as_tensor(
    name: str,
    value: object,
    dtype: str = "float32",
    place: "Place | None" = None,
    *,
    like: Tensor | None = None,
) -> Tensor:
    """Return a tensor of ``dtype``, on ``place`` or ``like``'s if one is given.

    A tensor that needs its gradient stays where it is.
    """
    if isinstance(value, Tensor):
        tensor: Tensor = value
        if has_accelerator() and paddle.in_dynamic_mode():
            tensor = inputs_on(place if like is None else like.place, tensor)
        return tensor if tensor.dtype == _DTYPES[dtype] else tensor.astype(dtype)
    if is_traced(value):
        return cast(Tensor, value).astype(dtype)
    return to_tensor(as_array(name, value, dtype), place if like is None else like.place)


def constant_like(array: np.ndarray, like: Tensor) -> Tensor:
    """Return ``array`` as a tensor on the device of ``like`` or, in an export, as a constant."""
    return to_tensor(array, like.place) if paddle.in_dynamic_mode() else paddle.assign(array)


def as_array(name: str, value: object, dtype: str = "float32") -> np.ndarray:
    """Return a NumPy array of ``dtype``, from what :func:`as_tensor` takes."""
    if isinstance(value, Tensor):
        if value.dtype not in _DTYPES.values():  # NumPy lacks some of the others.
            value = value.astype(dtype)
        return read([value])[0].astype(dtype, copy=False)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} must have rows of one length: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputTypeError(f"{name} must be a tensor, array or list of numbers, got {value!r}")
    return array.astype(dtype, copy=False)


def as_rows(
    name: str, value: object, rows: int, dtype: str = "float32", place: "Place | None" = None
) -> Tensor:
    """Return ``[rows]`` from ``[rows]`` or ``[rows, 1]``, so that nothing broadcasts."""
    tensor = as_tensor(name, value, dtype, place)
    shape = list(tensor.shape)
    if shape == [rows]:
        return tensor
    if shape == [rows, 1]:
        return tensor.reshape([rows])
    raise InputError(f"{name} must have shape [{rows}] or [{rows}, 1], got {shape}")
