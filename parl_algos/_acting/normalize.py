"""Running statistics that bring observations and rewards to unit scale."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from paddle import Tensor

from parl_algos._base.checks import check_same_shapes

_CLIP, _EPSILON = 10.0, 1e-8


class RunningMoments:
    """The mean and variance of all rows seen; 0 and 1 until there are two."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._set(0, np.zeros(shape), np.zeros(shape))

    def update(self, rows: np.ndarray) -> None:
        """Take in ``[B, *shape]``, by the pairwise rule of Chan et al. (1979)."""
        rows = np.asarray(rows, np.float64)
        count, mean = self._count + len(rows), rows.mean(0)
        shift = mean - self._mean
        squares = ((rows - mean) ** 2).sum(0) + shift**2 * (self._count * len(rows) / count)
        self._set(count, self._mean + shift * (len(rows) / count), self._squares + squares)

    def standardize(
        self, x: np.ndarray | Tensor, convert: Callable[[np.ndarray], Any] = np.asarray
    ) -> Any:
        """Centre, scale and clip float32 ``x``: an array or, with ``convert``, a tensor."""
        return ((x - convert(self._center)) * convert(self.scale)).clip(-_CLIP, _CLIP)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "mean": self._mean, "squares": self._squares}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_same_shapes({"running mean": self._mean}, {"running mean": state["mean"]})
        self._set(state["count"], state["mean"], state["squares"])

    def _set(self, count: int, mean: np.ndarray, squares: np.ndarray) -> None:
        self._count, self._mean, self._squares = count, np.array(mean), np.array(squares)
        variance = self._squares / count if count > 1 else np.ones_like(self._mean)
        self._center = self._mean.astype(np.float32)
        self.scale = np.asarray(1 / np.sqrt(variance + _EPSILON), np.float32)


class RewardScaler:
    """Divides rewards by the standard deviation of each copy's running discounted return."""

    def __init__(self, gamma: float) -> None:
        self._gamma, self._moments = gamma, RunningMoments(())
        self._returns: np.ndarray = np.zeros(0)

    def update(self, reward: np.ndarray, last: np.ndarray, first_copy: int = 0) -> None:
        """Take in one step, ``[N]``, of the copies from ``first_copy`` on."""
        end = first_copy + len(reward)
        if end > len(self._returns):
            self._returns = np.pad(self._returns, (0, end - len(self._returns)))
        returns = self._gamma * self._returns[first_copy:end] + reward
        self._moments.update(returns)
        self._returns[first_copy:end] = np.where(last, 0.0, returns)

    def __call__(self, reward: np.ndarray) -> np.ndarray:
        return (reward * self._moments.scale).clip(-_CLIP, _CLIP)

    def restart(self) -> None:
        """Forget the episodes under way."""
        self._returns = np.zeros(0)

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self._moments.state_dict(), "returns": self._returns.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._moments.load_state_dict(state["moments"])
        self._returns = np.array(state["returns"])
