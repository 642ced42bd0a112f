"""Choose, read and replace by index: the values of discrete actions, and rows of a tensor."""

from typing import TYPE_CHECKING, cast

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import TensorLike
from parl_algos.errors import InputError, InputTypeError
from parl_algos.ops.private_api import to_tensor
from parl_algos.ops.tensors import as_rows, as_tensor, inputs_on, is_traced, read

if TYPE_CHECKING:
    from paddle.base.core import Place


def best_legal(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the index of each row's highest legal value, int64 ``[B]``.

    ``values`` is float ``[B, A]``, and ``mask`` bool ``[B, A]``; None leaves every action legal.

    Raises:
        InputError: A shape does not fit.
    """
    _check_rows_of_values(values)
    if mask is None:
        return paddle.argmax(values, axis=1)
    if mask.shape != values.shape:
        raise InputError(
            f"the values must have the mask's shape {list(mask.shape)}, one for each action, "
            f"got {list(values.shape)}"
        )
    legal_values = paddle.where(mask, values, paddle.full_like(values, -np.inf))
    return paddle.argmax(legal_values, axis=1)


def value_of_best(values: Tensor, scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return each row's value of the legal action with the highest score, ``[B]``.

    ``values`` and ``scores`` are float ``[B, A]``, and ``mask`` is as :func:`best_legal` takes it.

    Raises:
        InputError: A shape does not fit.
    """
    if values.shape != scores.shape:
        raise InputError(f"scores must have shape {list(values.shape)}, got {list(scores.shape)}")
    return paddle.index_sample(values, best_legal(scores, mask).unsqueeze(1)).flatten()


def select_values(values: Tensor, action: TensorLike) -> Tensor:
    """Return ``values[b, action[b]]`` as ``[B]``, for whole numbers ``[B]`` or ``[B, 1]``.

    Raises:
        InputError: A shape does not fit, or an action is not from 0 up to A.
    """
    rows, actions = _check_rows_of_values(values)
    if is_traced(action) and cast(Tensor, action).dtype == paddle.int64:
        # A tape checks each index itself, and comes back here.
        index = as_rows("action", action, rows, "int64").unsqueeze(1)
        return paddle.index_sample(values, index).flatten()
    given = read([action])[0] if isinstance(action, Tensor) else np.asarray(action)
    if given.shape not in ((rows,), (rows, 1)):
        raise InputError(f"action must have shape [{rows}] or [{rows}, 1], got {list(given.shape)}")
    index = given.astype(np.int64).reshape(rows, 1)
    is_wrong = (index < 0) | (index >= actions) | (index != given.reshape(rows, 1))
    if is_wrong.any():
        raise InputError(
            f"action must hold whole numbers from 0 to {actions - 1}, "
            f"got {given.ravel()[is_wrong.argmax()]}"
        )
    return paddle.index_sample(values, to_tensor(index, values.place)).flatten()


def huber_loss(
    prediction: TensorLike, target: TensorLike, weights: "TensorLike | None" = None
) -> Tensor:
    """Return the scalar mean of ``weights`` times Huber's loss of ``prediction - target``.

    That is half the error's square up to a size of 1, and its size less a half beyond. Each
    argument is ``[B]`` or ``[B, 1]``, and is read as float32.

    Raises:
        InputError: An argument has another shape.
    """
    predicted = as_tensor("prediction", prediction)
    rows, place = predicted.shape[0], predicted.place
    losses = paddle.nn.functional.smooth_l1_loss(
        as_rows("prediction", predicted, rows),
        as_rows("target", target, rows, place=place),
        reduction="none",
    )
    if weights is not None:
        losses = losses * as_rows("weights", weights, rows, place=place)
    return losses.mean()


def _check_rows_of_values(values: Tensor) -> tuple[int, int]:
    if len(values.shape) != 2:
        raise InputError(f"the values must have shape [B, A], got {list(values.shape)}")
    return values.shape[0], values.shape[1]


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
