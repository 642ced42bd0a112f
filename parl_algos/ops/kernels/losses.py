"""Distributions, losses and targets. A column is one number a row: ``[B]`` or ``[B, 1]``.

A normal has a mean ``[B, D]``, and a log standard deviation ``[B, D]`` or ``[D]``.
"""

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos.ops.kernels.operator import Operator

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
_WIDEST_FOR_PADDLE = 64
_LOWEST_LOGIT = -64.0


def log_softmax(logits: Tensor) -> Tensor:
    """Return log-probabilities along the last axis, in time linear in its width.

    On a CPU, Paddle's own takes time quadratic in the width, so it gets only narrow rows. Like it
    and the C++, this takes no logit to be more than 64 below the largest, but keeps its gradient.
    """
    if logits.shape[-1] <= _WIDEST_FOR_PADDLE:
        return functional.log_softmax(logits, axis=-1)
    finite = logits.clip(min=-1e30)
    values = finite.detach()
    floored = (values - values.max(axis=-1, keepdim=True)).clip(min=_LOWEST_LOGIT)
    shifted = floored + (finite - values)
    return shifted - shifted.exp().sum(axis=-1, keepdim=True).log()


@Operator
def normal_log_prob(tensors: list[Tensor], _: Sequence[float]) -> list[Tensor]:
    """From a normal and actions ``[B, D]``: their log-density ``[B]``."""
    mean, log_std, actions = tensors
    log_std = log_std.expand(mean.shape)
    noise = (actions - mean) * paddle.exp(-log_std)
    return [_log_density(noise, log_std).sum(-1)]


@Operator
def squashed_sample(tensors: list[Tensor], _: Sequence[float]) -> list[Tensor]:
    """From a normal and standard noise: ``tanh(mean + std * noise)``, and its log-density."""
    mean, log_std, noise = tensors
    log_std = log_std.expand(mean.shape)
    raw = mean + paddle.exp(log_std) * noise
    # log(1 - tanh(x)^2), in a form that stays finite where tanh(x) rounds to 1.
    log_slope = 2.0 * (math.log(2.0) - raw - functional.softplus(-2.0 * raw))
    return [paddle.tanh(raw), (_log_density(noise, log_std) - log_slope).sum(-1)]


@Operator
def categorical_log_prob(tensors: list[Tensor], _: Sequence[float]) -> list[Tensor]:
    """From logits ``[B, A]`` and int64 actions ``[B]``: their log-probability ``[B]``."""
    logits, actions = tensors
    log_probs = log_softmax(logits)
    return [paddle.index_sample(log_probs, actions.unsqueeze(1)).squeeze(1)]


@Operator
def categorical_entropy(tensors: list[Tensor], _: Sequence[float]) -> list[Tensor]:
    """From logits ``[B, A]``: the entropy ``[B]``. Actions of probability 0 add nothing."""
    log_probs = log_softmax(tensors[0])
    return [-(paddle.exp(log_probs) * log_probs.clip(min=-1e30)).sum(-1)]


def _log_density(noise: Tensor, log_std: Tensor) -> Tensor:
    return -0.5 * noise * noise - log_std - LOG_SQRT_TWO_PI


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
