"""The arithmetic of distributions over actions.

A normal has a mean ``[B, D]``, and a log standard deviation ``[B, D]`` or ``[D]``.
"""

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._kernels.operator import Operator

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
