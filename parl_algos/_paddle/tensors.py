"""Turn what callers pass into tensors of a known dtype, place and shape."""

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._paddle.device import Place
from parl_algos._paddle.private_api import to_tensor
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
    """Return a tensor of ``dtype``. Tensors stay put; the rest goes to ``place``, or ``like``'s."""
    if isinstance(value, Tensor):
        return value if value.dtype == _DTYPES[dtype] else value.astype(dtype)
    if not paddle.in_dynamic_mode() and isinstance(value, _TRACED):
        return value.astype(dtype)
    return to_tensor(as_array(name, value, dtype), place if like is None else like.place)


def constant_like(array: np.ndarray, like: Tensor) -> Tensor:
    """Return ``array`` as a tensor on the device of ``like`` or, in an export, as a constant."""
    return to_tensor(array, like.place) if paddle.in_dynamic_mode() else paddle.assign(array)


def as_array(name: str, value: object, dtype: str = "float32") -> np.ndarray:
    """Return a NumPy array of ``dtype``, from what :func:`as_tensor` takes."""
    if isinstance(value, Tensor):
        return as_tensor(name, value, dtype).numpy()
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
