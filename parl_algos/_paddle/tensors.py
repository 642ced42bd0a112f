"""Turn what callers pass into tensors of a known dtype, place and shape."""

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._paddle.device import Place, has_accelerator
from parl_algos._paddle.private_api import to_tensor
from parl_algos._paddle.transfers import inputs_on, read
from parl_algos.errors import InputError, InputTypeError

_TRACED = paddle.static.Variable if paddle.__version__.startswith("2.") else paddle.pir.Value
_DTYPES = {
    "bool": paddle.bool,
    "int64": paddle.int64,
    "float32": paddle.float32,
    "float64": paddle.float64,
}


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
    if not paddle.in_dynamic_mode() and isinstance(value, _TRACED):
        return value.astype(dtype)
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
