"""The distributions that policies stand for.

They hold no generator: one is passed in, so that a run's seed decides every draw.
"""

import abc
import functools
import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.nest import Nest, NestLike, TensorLike, leaves, map_nest
from parl_algos.errors import InputError
from parl_algos.ops.tensors import as_array, as_rows, as_tensor, is_traced

Policy: TypeAlias = Tensor | tuple[Tensor, Tensor]
"""What a model's ``policy`` gives: logits, or a mean and a log standard deviation."""

_LOWEST = -1e30  # Stands for minus infinity where that would make a NaN, or enter a graph's file.
_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
_WIDEST_FOR_PADDLE = 64
_LOWEST_LOGIT = -64.0


def log_softmax(logits: Tensor) -> Tensor:
    """Return log-probabilities along the last axis, in time linear in its width.

    On a CPU, Paddle's own takes time quadratic in the width, so it gets only narrow rows. Like it,
    this takes no logit to be more than 64 below the largest, but keeps its gradient.
    """
    if logits.shape[-1] <= _WIDEST_FOR_PADDLE:
        return functional.log_softmax(logits, axis=-1)
    finite = logits.clip(min=_LOWEST)
    values = finite.detach()
    floored = (values - values.max(axis=-1, keepdim=True)).clip(min=_LOWEST_LOGIT)
    shifted = floored + (finite - values)
    return shifted - shifted.exp().sum(axis=-1, keepdim=True).log()


def draw_choices(
    logits: np.ndarray, mask: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Draw a legal option from each row of logits ``[B, A]``, as int64 ``[B]``."""
    scores = logits + rng.gumbel(size=logits.shape)
    if mask is not None:
        scores = np.where(mask, np.nan_to_num(scores), -np.inf)
    return scores.argmax(-1)


def as_choices(actions: NestLike, shape: list[int]) -> np.ndarray | Tensor:
    """Return int64 actions of ``shape``: on the host, where their range is checked, or traced."""
    choices: Tensor = actions if is_traced(actions) else as_array("actions", actions, "int64")
    if list(choices.shape) != shape:
        raise InputError(f"actions must have shape {shape}, got {list(choices.shape)}")
    return choices


class Distribution(abc.ABC):
    """A distribution over actions for each of B rows."""

    @abc.abstractmethod
    def sample(self, rng: np.random.Generator) -> Nest:
        """Draw an action for each row, as NumPy arrays ``[B, ...]``."""

    @abc.abstractmethod
    def mode(self) -> Nest:
        """Return each row's most likely action, as tensors ``[B, ...]``."""

    @abc.abstractmethod
    def log_prob(self, actions: NestLike) -> Tensor:
        """Return the log-probability of each row's action, float32 ``[B]``."""

    @abc.abstractmethod
    def entropy(self) -> Tensor:
        """Return the entropy in nats, float32 ``[B]``."""


class Categorical(Distribution):
    """A choice among ``A`` actions, from float32 ``logits`` of shape ``[B, A]``.

    Args:
        logits: Log-probabilities, up to a constant in each row.
        mask: Bool ``[B, A]``. An action that is false here has probability 0. Each row must
            leave one action.

    Raises:
        InputError: ``mask`` has another shape than ``logits``.
    """

    def __init__(self, logits: TensorLike, mask: TensorLike | None = None) -> None:
        self._logits, self._mask = as_tensor("logits", logits), None
        if mask is not None:
            self._mask = _as_mask(mask, self._logits)
            self._logits = _where(self._mask, self._logits, _LOWEST)

    def probs(self) -> Tensor:
        """Return each action's probability, ``[B, A]``."""
        return self._log_probs.exp()

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw int64 actions ``[B]``."""
        mask = None if self._mask is None else self._mask.numpy()
        return draw_choices(self._logits.numpy(), mask, rng)

    def mode(self) -> Tensor:
        """Return the most likely actions, int64 ``[B]``."""
        return paddle.argmax(self._logits, axis=-1)

    def log_prob(self, actions: NestLike) -> Tensor:
        """Return the log-probability ``[B]`` of whole-number ``actions``, ``[B]`` or ``[B, 1]``.

        Raises:
            InputError: ``actions`` has another shape, or one is outside ``0 .. A-1``.
        """
        rows, choices = self._logits.shape
        indices = as_rows("actions", actions, rows, "int64", self._logits.place)
        if not is_traced(indices):  # A tape checks each index itself, and comes back here.
            chosen = as_array("actions", actions, "int64")
            if chosen.min() < 0 or chosen.max() >= choices:
                raise InputError(
                    f"actions must be from 0 to {choices - 1}, got {chosen.min()} to {chosen.max()}"
                )
        return paddle.index_sample(self._log_probs, indices.reshape([rows, 1])).reshape([rows])

    def entropy(self) -> Tensor:
        """Return the entropy in nats, ``[B]``. Actions of probability 0 add nothing."""
        return -(self.probs() * self._log_probs.clip(min=_LOWEST)).sum(-1)

    @functools.cached_property
    def _log_probs(self) -> Tensor:
        log_probs = log_softmax(self._logits)
        # That never goes far below -64.
        return log_probs if self._mask is None else _where(self._mask, log_probs, -math.inf)


class MultiCategorical(Distribution):
    """K independent choices, from float32 ``logits`` and any bool ``mask``, both ``[B, K, A]``.

    Actions are int64 ``[B, K]``. A choice with fewer than A options masks the rest.

    Raises:
        InputError: ``logits`` has another number of axes, or ``mask`` another shape.
    """

    def __init__(self, logits: TensorLike, mask: TensorLike | None = None) -> None:
        tensor = as_tensor("logits", logits)
        if len(tensor.shape) != 3:
            raise InputError(f"logits must have shape [B, K, A], got {list(tensor.shape)}")
        _, self._choices, options = tensor.shape
        flat_mask = None if mask is None else _as_mask(mask, tensor).reshape([-1, options])
        self._each = Categorical(tensor.reshape([-1, options]), flat_mask)
        self._logits = tensor

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw int64 actions ``[B, K]``."""
        return self._each.sample(rng).reshape(-1, self._choices)

    def mode(self) -> Tensor:
        """Return the most likely actions, int64 ``[B, K]``."""
        return self._each.mode().reshape([-1, self._choices])

    def log_prob(self, actions: NestLike) -> Tensor:
        """Return the log-probability ``[B]`` of ``actions`` ``[B, K]``, summed over the choices.

        Raises:
            InputError: ``actions`` has another shape, or one is outside ``0 .. A-1``.
        """
        shape = list(self._logits.shape[:2])
        choices = as_choices(actions, shape)
        return self._each.log_prob(choices.reshape([-1])).reshape(shape).sum(-1)

    def entropy(self) -> Tensor:
        """Return the entropy in nats, ``[B]``, summed over the choices."""
        return self._each.entropy().reshape([-1, self._choices]).sum(-1)


class DiagonalNormal(Distribution):
    """Independent normals: float32 ``mean`` ``[B, D]``, and ``log_std`` ``[B, D]`` or ``[D]``."""

    def __init__(self, mean: TensorLike, log_std: TensorLike) -> None:
        self._mean = as_tensor("mean", mean)
        self._log_std = as_tensor("log_std", log_std, like=self._mean)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw float32 actions ``[B, D]``."""
        mean = self._mean.numpy()
        std = np.exp(self._log_std.numpy())
        return mean + std * rng.standard_normal(mean.shape, dtype=np.float32)

    def mode(self) -> Tensor:
        """Return the mean, ``[B, D]``."""
        return self._mean

    def log_prob(self, actions: NestLike) -> Tensor:
        """Return the log-density ``[B]`` of ``actions`` ``[B, D]``, summed over dimensions.

        Raises:
            InputError: ``actions`` has another shape.
        """
        noise = (self._like_mean("actions", actions) - self._mean) * paddle.exp(-self._log_std)
        return self._log_densities(noise).sum(-1)

    def entropy(self) -> Tensor:
        """Return the entropy in nats, ``[B]``, summed over dimensions."""
        log_std = self._log_std.expand(self._mean.shape)
        return (log_std + (0.5 + _LOG_SQRT_TWO_PI)).sum(-1)

    def squashed_sample(self, noise: TensorLike) -> tuple[Tensor, Tensor]:
        """Return ``tanh(mean + std * noise)``, ``[B, D]``, and its log-density, ``[B]``.

        ``noise`` is standard normal, ``[B, D]``. Gradients reach the mean and the deviation.

        Raises:
            InputError: ``noise`` has another shape.
        """
        noise = self._like_mean("noise", noise)
        raw = self._mean + paddle.exp(self._log_std) * noise
        # log(1 - tanh(x)^2), in a form that stays finite where tanh(x) rounds to 1.
        log_slope = 2.0 * (math.log(2.0) - raw - functional.softplus(-2.0 * raw))
        return paddle.tanh(raw), (self._log_densities(noise) - log_slope).sum(-1)

    def _log_densities(self, noise: Tensor) -> Tensor:
        return -0.5 * noise.square() - (self._log_std + _LOG_SQRT_TWO_PI)

    def _like_mean(self, name: str, value: NestLike) -> Tensor:
        tensor, shape = as_tensor(name, value, like=self._mean), list(self._mean.shape)
        if list(tensor.shape) == shape:
            return tensor
        if [*tensor.shape, 1] != shape:
            raise InputError(f"{name} must have shape {shape}, got {list(tensor.shape)}")
        return tensor.reshape(shape)


class Joint(Distribution):
    """Independent distributions, in a tuple or dict. Actions come in the same tuple or dict."""

    def __init__(self, parts: tuple[Distribution, ...] | Mapping[str, Distribution]) -> None:
        self._parts = parts

    @property
    def parts(self) -> tuple[Distribution, ...] | Mapping[str, Distribution]:
        """The distributions, as they were given."""
        return self._parts

    def sample(self, rng: np.random.Generator) -> Nest:
        """Draw from each part."""
        return map_nest(lambda part: part.sample(rng), self._parts)

    def mode(self) -> Nest:
        """Return each part's mode."""
        return map_nest(lambda part: part.mode(), self._parts)

    def log_prob(self, actions: NestLike) -> Tensor:
        """Return the sum of the parts' log-probabilities, ``[B]``."""
        log_probs = map_nest(lambda part, action: part.log_prob(action), self._parts, actions)
        return sum(leaves(log_probs))

    def entropy(self) -> Tensor:
        """Return the sum of the parts' entropies, ``[B]``."""
        return sum(part.entropy() for part in leaves(self._parts))


def policy_distribution(policy: Policy | Distribution) -> Distribution:
    """Return the distribution of a model's output: logits, or a ``(mean, log_std)`` pair.

    A distribution is returned as it is.
    """
    if isinstance(policy, Distribution):
        return policy
    return DiagonalNormal(*policy) if isinstance(policy, tuple | list) else Categorical(policy)


def _as_mask(mask: TensorLike, logits: Tensor) -> Tensor:
    flags = as_tensor("mask", mask, "bool", like=logits)
    if paddle.in_dynamic_mode() and list(flags.shape) != list(logits.shape):
        raise InputError(f"mask must have shape {list(logits.shape)}, got {list(flags.shape)}")
    return flags


def _where(mask: Tensor, values: Tensor, otherwise: float) -> Tensor:
    return paddle.where(mask, values, paddle.full_like(values, otherwise))
