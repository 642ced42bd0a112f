"""Statistics of the latest values."""

from collections import deque
from collections.abc import Callable

import numpy as np

from parl_algos._base.checks import check_count
from parl_algos._base.nest import TensorLike

__all__ = ["WindowStat"]


class _Window:
    def __init__(self, window_size: int = 1) -> None:
        self._values: deque[np.ndarray | float] = deque(
            maxlen=check_count("window_size", window_size)
        )

    @property
    def mean(self) -> float | None:
        """The mean of the window, or ``None`` while it is empty."""
        return self._reduce(np.mean)

    @property
    def min(self) -> float | None:
        """The smallest value in the window, or ``None`` while it is empty."""
        return self._reduce(np.min)

    @property
    def max(self) -> float | None:
        """The largest value in the window, or ``None`` while it is empty."""
        return self._reduce(np.max)

    def _reduce(self, function: Callable[[np.ndarray], float]) -> float | None:
        return float(function(np.concatenate(self._values, axis=None))) if self._values else None


class WindowStat(_Window):
    """The ``mean``, ``min`` and ``max`` of the last ``window_size`` values."""

    #: How many values were ever added.
    count = 0

    def add(self, obj: TensorLike) -> None:
        """Add a number, or an array or tensor."""
        self._values.append(np.array(obj))
        self.count += 1
