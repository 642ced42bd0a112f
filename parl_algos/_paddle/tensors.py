"""Turn what callers pass into tensors of a known dtype, place and shape."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._paddle.private_api import to_tensor
from parl_algos.errors import InputError, InputTypeError

_DTYPES = {
    "bool": paddle.bool,
    "int64": paddle.int64,
    "float32": paddle.float32,
    "float64": paddle.float64,
}


def as_tensor(name: str, value: Any, dtype: str = "float32", place: Any = None) -> Tensor:
    """Return a tensor of ``dtype``. Arrays and lists are copied to ``place``; tensors stay put."""
    if isinstance(value, Tensor):
        return value if value.dtype == _DTYPES[dtype] else value.astype(dtype)
    return to_tensor(as_array(name, value, dtype), place)


def as_array(name: str, value: Any, dtype: str = "float32") -> np.ndarray:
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


def as_rows(name: str, value: Any, rows: int, dtype: str = "float32", place: Any = None) -> Tensor:
    """Return ``[rows]`` from ``[rows]`` or ``[rows, 1]``, so that nothing broadcasts."""
    tensor = as_tensor(name, value, dtype, place)
    shape = list(tensor.shape)
    if shape == [rows]:
        return tensor
    if shape == [rows, 1]:
        return tensor.reshape([rows])
    raise InputError(f"{name} must have shape [{rows}] or [{rows}, 1], got {shape}")
