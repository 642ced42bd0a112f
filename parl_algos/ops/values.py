"""What Q-learning does with the values of discrete actions: choose, read and regress them."""

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.types import TensorLike
from parl_algos._paddle.private_api import to_tensor
from parl_algos._paddle.tensors import as_rows, as_tensor
from parl_algos._paddle.transfers import read
from parl_algos.errors import InputError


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
