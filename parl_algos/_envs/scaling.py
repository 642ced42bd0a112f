"""The map between a policy's actions in [-1, 1] and an environment's own units."""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from parl_algos.errors import InputError, InputTypeError


class ActionScaler:
    """Scale each bounded dimension of a Box by its own bounds, and leave the others alone.

    Attributes:
        bounded: Whether every dimension has two finite bounds.
        center: The middle of each dimension, float32; 0 where it lacks a bound.
        half_range: Half its width, float32; 1 where it lacks a bound.
        low: The space's lower bounds, float32, possibly infinite.
        high: Its upper bounds.
    """

    def __init__(self, box_space: spaces.Box) -> None:
        if not isinstance(box_space, spaces.Box):
            raise InputTypeError(f"only Box action spaces can be scaled, got {box_space!r}")
        self._space = box_space
        with np.errstate(over="ignore"):
            self.low = box_space.low.astype(np.float32)
            self.high = box_space.high.astype(np.float32)
        # Many environments spell "no bound" as the largest float32.
        largest = np.finfo(np.float32).max
        finite = box_space.bounded_below & box_space.bounded_above
        finite = finite & (self.low > -largest) & (self.high < largest)
        self.bounded = bool(finite.all())
        low = np.where(finite, box_space.low.astype(np.float64), -1.0)
        high = np.where(finite, box_space.high.astype(np.float64), 1.0)
        self.center = np.asarray((high + low) / 2, np.float32)
        self.half_range = np.asarray((high - low) / 2, np.float32)
        self._divisor = np.where(self.half_range > 0, self.half_range, np.float32(np.inf))
        self._whole = box_space.low.dtype.kind != "f"

    def to_env(self, action: ArrayLike) -> np.ndarray:
        """Return ``clip(center + half_range * action, low, high)`` in the space's dtype.

        Takes one action or a batch. A space of integers gets the nearest integer.
        """
        scaled = self.center + self.half_range * self._checked(action)
        if self._whole:
            scaled = np.rint(scaled)
        # The space's own bounds: their float32 copies may lie just outside a float64 space.
        clipped = np.minimum(np.maximum(scaled, self._space.low), self._space.high)
        return np.asarray(clipped, self._space.dtype)

    def from_env(self, action: ArrayLike) -> np.ndarray:
        """Undo ``to_env``, as float32 and without clipping. A dimension of no width gives 0."""
        return np.asarray((self._checked(action) - self.center) / self._divisor, np.float32)

    def _checked(self, action: ArrayLike) -> np.ndarray:
        array, shape = np.asarray(action), self.center.shape
        if shape and array.shape[-len(shape) :] != shape:
            raise InputError(
                f"action must have the shape {shape}, or be a batch of such, got {array.shape}"
            )
        return array
