"""Running statistics that free observations and rewards from their units.

Statistics that an earlier format stored lack the keys ``at_bounds`` and ``largest``. Their policy
was trained on values clipped to ±10, so they keep that rule.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_same_shapes
from parl_algos.ops.tensors import constant_like

_LINEAR_RANGE = 5.0
"""Beyond this many deviations, a value grows as its logarithm: small, and still distinct."""
_ROUNDING = 1e-13
"""A deviation below this share of the mean is the rounding of float64, and no variation."""
_NO_BOUND = 1e30
"""Many environments spell "no bound" as a huge number."""
_LARGEST_BLUR = 0.01
"""The most deviations by which a cast to float32 may move a value."""

_LARGEST_MEAN_RETURN = 4.0
_LARGEST_REWARD = 10.0

_FORMER_CLIP = 10.0
_FORMER_EPSILON = 1e-8


class RunningMoments:
    """The mean and the standard deviation of all rows seen, in float64."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self._squares = np.zeros(shape)

    @property
    def deviation(self) -> np.ndarray:
        """Zero until there are rows."""
        return np.sqrt(self._squares / max(self.count, 1))

    def update(self, rows: np.ndarray) -> None:
        """Take in ``[B, *shape]``, by the pairwise rule of Chan et al. (1979)."""
        rows = np.asarray(rows, np.float64)
        count = self.count + len(rows)
        rows_mean = rows.mean(0)
        shift = rows_mean - self.mean
        within = ((rows - rows_mean) ** 2).sum(0)
        between = shift**2 * (self.count * len(rows) / count)
        self._squares = np.asarray(self._squares + (within + between))
        self.mean = np.asarray(self.mean + shift * (len(rows) / count))
        self.count = count

    def former_scale(self) -> np.ndarray:
        """Return the float32 factor of statistics in the earlier format."""
        variance = self._squares / self.count if self.count > 1 else np.ones_like(self.mean)
        return np.asarray(1 / np.sqrt(variance + _FORMER_EPSILON), np.float32)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "squares": self._squares}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_same_shapes({"running mean": self.mean}, {"running mean": state["mean"]})
        self.count = state["count"]
        self.mean = np.array(state["mean"])
        self._squares = np.array(state["squares"])


class _Units(NamedTuple):
    """What a standardizer subtracts from each number, and multiplies it by."""

    center: np.ndarray
    scale: np.ndarray
    by_sign: np.ndarray | None = None
    """True for the numbers that have no scale yet, if there are any."""


class Standardizer:
    """Maps each number of a ``Box`` so that neither a shift nor a scale of it shows.

    ================================== =========================================================
    a number that                      becomes
    ================================== =========================================================
    has only ever been at its bounds   0 or 1: a flag stays a flag
    has varied                         its deviations from the mean, logarithmic beyond five
    has not varied, and has bounds     its distance from the one value seen, in widths of those
    has not varied, and has no bounds  -1, 0 or 1: below that value, at it, or above it
    ================================== =========================================================
    """

    def __init__(self, space: spaces.Box) -> None:
        self._low = space.low.astype(np.float64)
        self._high = space.high.astype(np.float64)
        is_finite = (abs(self._low) < _NO_BOUND) & (abs(self._high) < _NO_BOUND)
        self._has_bounds = is_finite & space.bounded_below & space.bounded_above
        self._has_bounds &= self._low < self._high
        self._moments = RunningMoments(space.shape)
        self._at_bounds: np.ndarray | None = np.array(self._has_bounds)
        self._cached_units: _Units | None = None

    @property
    def mean(self) -> np.ndarray:
        """Of all that was measured, in the space's shape."""
        return self._moments.mean

    @property
    def is_empty(self) -> bool:
        """Whether nothing has been measured yet."""
        return not self._moments.count

    @property
    def needs_float64(self) -> bool:
        """Whether the numbers vary too little, for their size, to pass through float32."""
        center, scale, _ = self._units()
        blur = abs(center) * scale * np.finfo(np.float32).eps
        return self._at_bounds is not None and bool((blur > _LARGEST_BLUR).any())

    def update(self, rows: np.ndarray) -> None:
        """Take in ``[B, *shape]``."""
        self._moments.update(rows)
        if self._at_bounds is not None and self._at_bounds.any():
            is_at_a_bound = (rows == self._low) | (rows == self._high)
            self._at_bounds = np.asarray(self._at_bounds & is_at_a_bound.all(0))
        self._cached_units = None

    def standardize(self, rows: np.ndarray) -> np.ndarray:
        """Return ``[B, *shape]`` as float32."""
        center, scale, by_sign = self._units()
        if self._at_bounds is None:
            scores = (rows.astype(np.float32, copy=False) - center) * scale
            return scores.clip(-_FORMER_CLIP, _FORMER_CLIP)
        scores = (rows - center) * scale
        if by_sign is not None:
            # In float32, so that a constant is still equal to itself after a cast.
            scores += by_sign * np.sign(rows.astype(np.float32) - center.astype(np.float32))
        if abs(scores).max() > _LINEAR_RANGE:
            linear = scores.clip(-_LINEAR_RANGE, _LINEAR_RANGE)
            excess = scores - linear
            scores = linear + np.sign(excess) * np.log1p(abs(excess))
        return scores.astype(np.float32, order="C")

    def standardize_tensor(self, rows: Tensor, dtype: str) -> Tensor:
        """As :meth:`standardize`, for ``rows`` of a float ``dtype``, by operations that export."""

        def constant(array: np.ndarray, its_dtype: str = dtype) -> Tensor:
            return constant_like(np.asarray(array, its_dtype)[None], rows)

        center, scale, by_sign = self._units()
        scores = ((rows - constant(center)) * constant(scale)).astype("float32")
        if self._at_bounds is None:
            return scores.clip(-_FORMER_CLIP, _FORMER_CLIP)
        if by_sign is not None:
            side = paddle.sign(rows.astype("float32") - constant(center, "float32"))
            scores = scores + constant(by_sign, "float32") * side
        linear = scores.clip(-_LINEAR_RANGE, _LINEAR_RANGE)
        excess = scores - linear
        return linear + paddle.sign(excess) * paddle.log(1 + excess.abs())

    def state_dict(self) -> dict[str, Any]:
        flags = {} if self._at_bounds is None else {"at_bounds": self._at_bounds}
        return {**self._moments.state_dict(), **flags}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._moments.load_state_dict(state)
        self._at_bounds = np.array(state["at_bounds"]) if "at_bounds" in state else None
        if self._at_bounds is not None:  # The statistics may come from a task with other bounds.
            self._at_bounds &= self._has_bounds
        self._cached_units = None

    def _units(self) -> _Units:
        if self._cached_units is None:
            self._cached_units = self._compute_units()
        return self._cached_units

    def _compute_units(self) -> _Units:
        mean = self._moments.mean
        if self._at_bounds is None:
            return _Units(mean.astype(np.float32), self._moments.former_scale())
        deviation = self._moments.deviation
        has_varied = deviation > _ROUNDING * abs(mean)
        if has_varied.all() and not self._at_bounds.any():
            return _Units(mean, 1 / deviation)
        width = np.full(mean.shape, np.inf)
        np.subtract(self._high, self._low, out=width, where=self._has_bounds)
        center = np.where(self._at_bounds, self._low, mean)
        scale = 1 / np.where(has_varied & ~self._at_bounds, deviation, width)
        by_sign = scale == 0
        return _Units(center, scale, by_sign if by_sign.any() and not self.is_empty else None)


class RewardScaler:
    """Divides rewards by the standard deviation of each copy's running discounted return.

    Nothing is shifted or clipped. Where that deviation is small beside the returns themselves, or
    beside one rare reward, the divisor is raised instead, so that no value is out of reach.
    """

    def __init__(self, gamma: float, deviation: float = 1.0) -> None:
        self._gamma = gamma
        self._wanted_deviation = deviation
        self._moments = RunningMoments(())
        self._returns: np.ndarray = np.zeros(0)
        self._largest: float | None = 0.0

    def update(
        self,
        reward: np.ndarray,
        last: np.ndarray,
        first_copy: int = 0,
        present: np.ndarray | None = None,
    ) -> None:
        """Take in one step, ``[N]``, of the copies from ``first_copy`` on that are ``present``."""
        end = first_copy + len(reward)
        if end > len(self._returns):
            self._returns = np.pad(self._returns, (0, end - len(self._returns)))
        returns = self._gamma * self._returns[first_copy:end] + reward
        if present is None:
            self._measure(reward, returns)
        elif present.any():
            self._measure(reward[present], returns[present])
        self._returns[first_copy:end] = np.where(last, 0.0, returns)

    def update_along(self, reward: np.ndarray, last: np.ndarray) -> None:
        """Take in consecutive steps, ``[T]``, from the start of an episode on."""
        carried = np.where(np.roll(last, 1), 0.0, self._gamma)
        steps = zip(carried.tolist(), reward.tolist(), strict=True)
        returns = itertools.accumulate(steps, lambda so_far, x: x[0] * so_far + x[1], initial=0.0)
        self._measure(reward, np.fromiter(returns, np.float64)[1:])

    def __call__(self, reward: np.ndarray) -> np.ndarray:
        if self._largest is None:
            return (reward * self._moments.former_scale()).clip(-_FORMER_CLIP, _FORMER_CLIP)
        divisor = max(
            float(self._moments.deviation),
            abs(float(self._moments.mean)) / _LARGEST_MEAN_RETURN,
            self._largest / _LARGEST_REWARD,
        )
        if not divisor:  # All rewards so far were zero.
            return reward
        return reward * np.float32(self._wanted_deviation / divisor)

    def restart(self) -> None:
        """Forget the episodes under way."""
        self._returns = np.zeros(0)

    def state_dict(self) -> dict[str, Any]:
        state = {"moments": self._moments.state_dict(), "returns": self._returns.copy()}
        return state if self._largest is None else {**state, "largest": self._largest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._moments.load_state_dict(state["moments"])
        self._returns = np.array(state["returns"])
        self._largest = state.get("largest")

    def _measure(self, reward: np.ndarray, returns: np.ndarray) -> None:
        self._moments.update(returns)
        if self._largest is not None:
            self._largest = max(self._largest, float(np.abs(reward).max()))
