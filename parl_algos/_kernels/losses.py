"""Losses and targets. A column is one number for each row: ``[B]`` or ``[B, 1]``."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from parl_algos._kernels.operator import Operator


@Operator
def mean_squared_error(tensors: list[Tensor], _: Sequence[float]) -> list[Tensor]:
    """From the columns prediction, target and, if there are three, weights: a scalar."""
    prediction, target, *weights = _flat(tensors)
    error = prediction - target
    weighted = error * weights[0] if weights else error
    return [(weighted * error).sum() / error.shape[0]]


@Operator
def td_target(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    """From the columns reward, discount and next value, and the setting gamma: ``[B]``."""
    reward, discount, next_value = _flat(tensors)
    (gamma,) = settings
    return [reward + gamma * discount * next_value]


@Operator
def smoothed_action(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    """From an action and standard noise, and the noise's scale and limit: the noisy action."""
    action, noise = tensors
    scale, limit = settings
    return [paddle.clip(action + paddle.clip(scale * noise, -limit, limit), -1.0, 1.0)]


@Operator
def actor_critic_loss(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    """From the columns log_prob, value, entropy, advantage and target: a scalar, and ``[3]``.

    The three are the policy's loss, the value's loss and the entropy. The scalar is their sum, in
    which the two settings weigh the last two.
    """
    log_prob, value, entropy, advantage, target = _flat(tensors)
    value_weight, entropy_weight = settings
    policy_loss = -(log_prob * advantage).sum()
    value_loss = 0.5 * (value - target).square().sum()
    total_entropy = entropy.sum()
    total = policy_loss + value_weight * value_loss + entropy_weight * total_entropy
    return [total, paddle.stack([policy_loss, value_loss, total_entropy])]


@Operator
def clipped_surrogate_loss(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    """From the columns log-ratio and advantage, and the setting clip: a scalar."""
    log_ratio, advantage = _flat(tensors)
    (clip,) = settings
    ratio = paddle.exp(log_ratio)
    clipped_ratio = ratio.clip(1 - clip, 1 + clip)
    return [-paddle.minimum(ratio * advantage, clipped_ratio * advantage).mean()]


@Operator
def clipped_value_loss(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    """From the columns value, old value and target, and the setting clip: a scalar."""
    value, old_value, target = _flat(tensors)
    (clip,) = settings
    clipped_value = old_value + (value - old_value).clip(-clip, clip)
    return [paddle.maximum((value - target).square(), (clipped_value - target).square()).mean()]


@Operator
def standardize(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    """From values of any shape, whether the variance is unbiased, and an epsilon: such values."""
    (values,) = tensors
    is_unbiased, epsilon = settings
    centred = values - values.mean()
    variance = (centred * centred).mean()
    count = int(values.size)
    if is_unbiased and count > 1:
        variance = variance * (count / (count - 1))
    return [centred / (variance**0.5 + epsilon)]


def _flat(columns: list[Tensor]) -> list[Tensor]:
    # Paddle's flatten has no second derivative.
    return [column.reshape([-1]) for column in columns]
