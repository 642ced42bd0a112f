"""Losses and targets. A column is one number for each row: ``[B]`` or ``[B, 1]``."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from parl_algos._kernels.operator import Operator


@Operator
def mean_squared_error(tensors: list[Tensor], _: Sequence[float]) -> list[Tensor]:
    """From the columns prediction, target and, if there are three, weights: a scalar."""
    prediction, target, *weights = [column.flatten() for column in tensors]
    error = prediction - target
    weighted = error * weights[0] if weights else error
    return [(weighted * error).sum() / error.shape[0]]


@Operator
def td_target(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    """From the columns reward, discount and next value, and the setting gamma: ``[B]``."""
    reward, discount, next_value = [column.flatten() for column in tensors]
    (gamma,) = settings
    return [reward + gamma * discount * next_value]


@Operator
def smoothed_action(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    """From an action and standard noise, and the noise's scale and limit: the noisy action."""
    action, noise = tensors
    scale, limit = settings
    return [paddle.clip(action + paddle.clip(scale * noise, -limit, limit), -1.0, 1.0)]
