"""Losses and their targets, which never broadcast one row against another."""

import math

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import TensorLike
from parl_algos.errors import InputError
from parl_algos.ops.tensors import as_tensor, constant_like

_EPSILON = 1e-8


def mean_squared_error(
    prediction: TensorLike, target: TensorLike, weights: "TensorLike | None" = None
) -> Tensor:
    """Return the scalar ``mean(weights * (prediction - target) ** 2)``.

    Each argument is ``[B]`` or ``[B, 1]``, and is read as float32.

    Raises:
        InputError: An argument has another shape.
    """
    if weights is None:
        prediction, target = _columns(prediction=prediction, target=target)
        return (prediction - target).square().mean()
    prediction, target, weights = _columns(prediction=prediction, target=target, weights=weights)
    return (weights * (prediction - target).square()).mean()


def expectile_loss(difference: TensorLike, expectile: float) -> Tensor:
    """Return the scalar ``mean(abs(expectile - (difference < 0)) * difference ** 2)``.

    ``difference`` is the target less the prediction, ``[B]`` or ``[B, 1]``, and is read as float32.

    Raises:
        InputError: It has another shape.
    """
    (differences,) = _columns(difference=difference)
    is_negative = (differences < 0).astype("float32")
    return ((is_negative - expectile).abs() * differences.square()).mean()


def quantile_huber_loss(
    quantiles: TensorLike, targets: TensorLike, weights: "TensorLike | None" = None
) -> Tensor:
    """Return the scalar loss of quantile regression (Dabney et al., 2018, equation 10).

    It is the mean, over rows, quantiles and targets, of Huber's loss at 1 times
    ``abs(tau - (target < quantile))``, where the i-th of N quantiles has ``tau = (i + 0.5) / N``.

    Args:
        quantiles: ``[B, N]``, read as float32.
        targets: Samples of the distribution, ``[B, M]``.
        weights: For each row, ``[B]`` or ``[B, 1]``.

    Raises:
        InputError: An argument has another shape.
    """
    predicted = as_tensor("quantiles", quantiles)
    samples = as_tensor("targets", targets, like=predicted)
    if (
        len(predicted.shape) != 2
        or len(samples.shape) != 2
        or predicted.shape[0] != samples.shape[0]
    ):
        raise InputError(
            "quantiles and targets must have the shapes [B, N] and [B, M], got "
            f"{list(predicted.shape)} and {list(samples.shape)}"
        )
    count = predicted.shape[1]
    tau = constant_like(((np.arange(count, dtype=np.float32) + 0.5) / count)[:, None], predicted)
    error = samples.unsqueeze(1) - predicted.unsqueeze(2)
    quadratic_part = error.clip(-1, 1)
    huber = quadratic_part * (error - 0.5 * quadratic_part)
    losses = ((tau - (error < 0).astype("float32")).abs() * huber).mean(axis=[1, 2])
    if weights is not None:
        losses, row_weights = _columns(losses=losses, weights=weights)
        losses = losses * row_weights
    return losses.mean()


def actor_critic_loss(
    log_prob: TensorLike,
    advantage: TensorLike,
    value: TensorLike,
    target: TensorLike,
    entropy: TensorLike,
    value_weight: float,
    entropy_weight: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return A2C's scalars ``(total, policy_loss, value_loss, entropy)``, as sums over the rows.

    The policy's loss is ``-log_prob * advantage``, and the value's ``(value - target) ** 2 / 2``.
    The total is ``policy_loss + value_weight * value_loss + entropy_weight * entropy``. Each of the
    first five arguments is ``[B]`` or ``[B, 1]``, and is read as float32.

    Raises:
        InputError: An argument has another shape.
    """
    log_probs, values, entropies, advantages, targets = _columns(
        log_prob=log_prob, value=value, entropy=entropy, advantage=advantage, target=target
    )
    policy_loss = -(log_probs * advantages).sum()
    value_loss = 0.5 * (values - targets).square().sum()
    total_entropy = entropies.sum()
    total = policy_loss + value_weight * value_loss + entropy_weight * total_entropy
    return total, policy_loss, value_loss, total_entropy


def clipped_surrogate_loss(log_ratio: TensorLike, advantage: TensorLike, clip: float) -> Tensor:
    """Return the scalar ``-mean(min(r * advantage, clip(r, 1 - clip, 1 + clip) * advantage))``.

    This is minus PPO's objective (Schulman et al., 2017, equation 7), with ``r = exp(log_ratio)``.
    Both arguments are ``[B]`` or ``[B, 1]``, and are read as float32.

    Raises:
        InputError: An argument has another shape.
    """
    log_ratios, advantages = _columns(log_ratio=log_ratio, advantage=advantage)
    ratio = paddle.exp(log_ratios)
    clipped_ratio = ratio.clip(1 - clip, 1 + clip)
    return -paddle.minimum(ratio * advantages, clipped_ratio * advantages).mean()


def clipped_value_loss(
    value: TensorLike, old_value: TensorLike, target: TensorLike, clip: float
) -> Tensor:
    """Return the scalar ``mean(max((value - target) ** 2, (clipped - target) ** 2))``.

    ``clipped`` is ``value``, kept within ``clip`` of ``old_value``. Each of the three is ``[B]`` or
    ``[B, 1]``, and is read as float32.

    Raises:
        InputError: An argument has another shape.
    """
    values, old_values, targets = _columns(value=value, old_value=old_value, target=target)
    clipped = old_values + (values - old_values).clip(-clip, clip)
    return paddle.maximum((values - targets).square(), (clipped - targets).square()).mean()


def td_target(
    reward: TensorLike, discount: TensorLike, next_value: TensorLike, gamma: float
) -> Tensor:
    """Return ``reward + gamma * discount * next_value``, float32 ``[B]``.

    Each of the three is ``[B]`` or ``[B, 1]``. ``discount`` is 0 at a terminal step, and else 1.

    Raises:
        InputError: An argument has another shape.
    """
    values, rewards, discounts = _columns(next_value=next_value, reward=reward, discount=discount)
    return rewards + gamma * discounts * values


def smoothed_action(action: TensorLike, noise: TensorLike, scale: float, limit: float) -> Tensor:
    """Return ``clip(action + clip(scale * noise, -limit, limit), -1, 1)``, in float32.

    This is TD3's target policy smoothing (Fujimoto et al., 2018, equation 14).

    Raises:
        InputError: ``noise`` has another shape than ``action``.
    """
    actions = as_tensor("action", action)
    noises = as_tensor("noise", noise, like=actions)
    if noises.shape != actions.shape:
        raise InputError(f"noise must have shape {list(actions.shape)}, got {list(noises.shape)}")
    return (actions + (scale * noises).clip(-limit, limit)).clip(-1.0, 1.0)


def _columns(**values: TensorLike) -> list[Tensor]:
    """Return float32 tensors ``[B]``, with the rows of the first, and on its device."""
    columns: list[Tensor] = []
    for name, value in values.items():
        column = as_tensor(name, value, like=columns[0] if columns else None)
        shape = list(column.shape)
        rows = list(columns[0].shape) if columns else shape[:1]
        if not rows or shape not in (rows, [*rows, 1]):
            count = rows[0] if rows else "B"
            raise InputError(f"{name} must have shape [{count}] or [{count}, 1], got {shape}")
        # Not flatten, which has no second derivative.
        columns.append(column if shape == rows else column.reshape(rows))
    return columns


def standardize(values: TensorLike, *, unbiased: bool = False) -> Tensor:
    """Give float32 ``values`` of any shape mean 0 and deviation 1. One number becomes 0, not NaN.

    With ``unbiased``, the variance of N numbers divides by N - 1.
    """
    numbers = as_tensor("values", values)
    centred = numbers - numbers.mean()
    variance = centred.square().mean()
    count = math.prod(numbers.shape)
    if unbiased and count > 1:
        variance = variance * (count / (count - 1))
    return centred / (variance**0.5 + _EPSILON)
