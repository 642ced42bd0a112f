"""Replace rows of a tensor, differentiably."""

from typing import TYPE_CHECKING

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.types import TensorLike
from parl_algos._paddle.tensors import as_tensor
from parl_algos._paddle.transfers import inputs_on
from parl_algos.errors import InputError, InputTypeError

if TYPE_CHECKING:
    from paddle.base.core import Place


def scatter_rows(target: TensorLike, indices: TensorLike, updates: TensorLike) -> Tensor:
    """Return a copy of ``target`` in which the rows ``indices`` are ``updates``.

    Gradients reach the rows of ``target`` that stay, and the rows of ``updates`` that are used.

    Args:
        target: ``[N, ...]``. The result has its dtype; a list of floats becomes float32.
        indices: Whole numbers ``[K]`` from 0 to N-1. Where one repeats, its last update wins.
        updates: ``[K, ...]``, with the trailing shape of ``target``.

    Raises:
        InputError: A shape does not fit, or an index is out of range.
        InputTypeError: ``indices`` are not integers, or ``updates`` are floats and ``target`` not.
    """
    tensor = _tensor("target", target)
    rows = _tensor("indices", indices).numpy()
    return _scatter(tensor, rows, _tensor("updates", updates, tensor.place))


def _scatter(target: Tensor, rows: np.ndarray, updates: Tensor) -> Tensor:
    if rows.size and rows.dtype.kind not in "iu":
        raise InputTypeError(f"indices must be integers, got {rows.dtype}")
    if not target.ndim or rows.ndim != 1:
        raise InputError(
            f"target must have shape [N, ...] and indices [K], got {list(target.shape)} and "
            f"{list(rows.shape)}"
        )
    count, shape = target.shape[0], [len(rows), *target.shape[1:]]
    if list(updates.shape) != shape and (rows.size or 0 not in updates.shape):
        raise InputError(f"updates must have shape {shape}, got {list(updates.shape)}")
    if not rows.size:
        return target.clone()
    if rows.min() < 0 or rows.max() >= count:
        raise InputError(
            f"indices must be from 0 to {count - 1} for a target of shape {list(target.shape)}, "
            f"got {rows[(rows < 0) | (rows >= count)][0]}"
        )
    if paddle.is_floating_point(updates) and not paddle.is_floating_point(target):
        raise InputTypeError(
            f"updates must not be floats for a target of {target.dtype}; make the target float"
        )
    # A gather, because paddle.scatter leaves the winner among repeated indices undefined.
    source = np.arange(count)
    np.maximum.at(source, rows, count + np.arange(len(rows)))
    both = paddle.concat([target, updates.astype(target.dtype)])
    if target.dtype == paddle.bool:  # Paddle 2 cannot gather flags.
        both = both.astype("int32")
    index = as_tensor("indices", source, "int64", target.place)
    return paddle.gather(both, index).astype(target.dtype)


def _tensor(name: str, value: TensorLike, place: "Place | None" = None) -> Tensor:
    if isinstance(value, Tensor):
        return inputs_on(place, value)
    tensor = as_tensor(name, value, "float64", place)  # Refuses what is not numbers.
    array = np.asarray(value)
    if array.dtype.kind == "f":
        return tensor if getattr(value, "dtype", None) == np.float64 else tensor.astype("float32")
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1  # Paddle has none.
    return paddle.to_tensor(array.astype(np.int64) if is_wide_unsigned else array, place=place)
