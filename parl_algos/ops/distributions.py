"""The distributions that policies stand for.

They hold no generator: noise is passed in, so that a run's seed decides every draw.
"""

import math
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._paddle.tensors import as_rows, as_tensor
from parl_algos.errors import InputError

_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    """A choice among ``A`` actions, from float32 ``logits`` of shape ``[B, A]``."""

    def __init__(self, logits: Any) -> None:
        self._log_probs = functional.log_softmax(as_tensor("logits", logits), axis=-1)

    def probs(self) -> Tensor:
        """Return each action's probability, ``[B, A]``."""
        return self._log_probs.exp()

    def log_prob(self, actions: Any) -> Tensor:
        """Return the log-probability ``[B]`` of whole-number ``actions``, ``[B]`` or ``[B, 1]``.

        Raises:
            InputError: ``actions`` has another shape, or one is outside ``0 .. A-1``.
        """
        rows, choices = self._log_probs.shape
        actions = as_rows("actions", actions, rows, "int64", self._log_probs.place)
        chosen = actions.numpy()
        low, high = chosen.min(), chosen.max()
        if low < 0 or high >= choices:
            raise InputError(f"actions must be from 0 to {choices - 1}, got {low} to {high}")
        return paddle.index_sample(self._log_probs, actions.reshape([rows, 1])).reshape([rows])

    def entropy(self) -> Tensor:
        """Return the entropy in nats, ``[B]``. Actions masked with ``-inf`` add nothing."""
        return -(self.probs() * self._log_probs.clip(min=-1e30)).sum(-1)


class DiagonalNormal:
    """Independent normals: float32 ``mean`` ``[B, D]``, and ``log_std`` ``[B, D]`` or ``[D]``."""

    def __init__(self, mean: Any, log_std: Any) -> None:
        self._mean = as_tensor("mean", mean)
        log_std = as_tensor("log_std", log_std, place=self._mean.place)
        self._log_std = log_std.expand(self._mean.shape)

    def log_prob(self, actions: Any) -> Tensor:
        """Return the log-density ``[B]`` of ``actions`` ``[B, D]``, summed over dimensions.

        Raises:
            InputError: ``actions`` has another shape.
        """
        actions = self._like_mean("actions", actions)
        return self._log_density((actions - self._mean) * (-self._log_std).exp()).sum(-1)

    def entropy(self) -> Tensor:
        """Return the entropy in nats, ``[B]``, summed over dimensions."""
        return (self._log_std + (0.5 + _LOG_SQRT_TWO_PI)).sum(-1)

    def squashed_sample(self, noise: Any) -> tuple[Tensor, Tensor]:
        """Return ``tanh(mean + std * noise)``, ``[B, D]``, and its log-density, ``[B]``.

        ``noise`` is standard normal, ``[B, D]``. Gradients reach the mean and the deviation.

        Raises:
            InputError: ``noise`` has another shape.
        """
        noise = self._like_mean("noise", noise)
        raw = self._mean + self._log_std.exp() * noise
        # log(1 - tanh(x)^2), in a form that stays finite where tanh(x) rounds to 1.
        log_slope = 2.0 * (math.log(2.0) - raw - functional.softplus(-2.0 * raw))
        return paddle.tanh(raw), (self._log_density(noise) - log_slope).sum(-1)

    def _log_density(self, noise: Tensor) -> Tensor:
        return -0.5 * noise * noise - self._log_std - _LOG_SQRT_TWO_PI

    def _like_mean(self, name: str, value: Any) -> Tensor:
        tensor, shape = as_tensor(name, value, place=self._mean.place), list(self._mean.shape)
        if list(tensor.shape) != shape and [*tensor.shape, 1] != shape:
            raise InputError(f"{name} must have shape {shape}, got {list(tensor.shape)}")
        return tensor.reshape(shape)


def policy_distribution(policy: Any) -> Categorical | DiagonalNormal:
    """Return the distribution of a model's output: logits, or a ``(mean, log_std)`` pair."""
    return DiagonalNormal(*policy) if isinstance(policy, tuple | list) else Categorical(policy)
