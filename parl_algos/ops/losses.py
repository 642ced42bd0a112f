"""Losses that never broadcast one row against another."""

from typing import Any

import paddle
from paddle import Tensor

from parl_algos._paddle.tensors import as_rows, as_tensor


def mean_squared_error(prediction: Any, target: Any, weights: Any = None) -> Tensor:
    """Return the scalar ``mean(weights * (prediction - target) ** 2)``.

    Each argument is ``[B]`` or ``[B, 1]``, and is read as float32.

    Raises:
        InputError: An argument has another shape.
    """
    prediction = as_tensor("prediction", prediction)
    rows, place = prediction.shape[0], prediction.place
    error = as_rows("prediction", prediction, rows) - as_rows("target", target, rows, place=place)
    weighted = error if weights is None else error * as_rows("weights", weights, rows, place=place)
    return paddle.dot(weighted, error) * (1 / rows)
