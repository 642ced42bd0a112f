"""A batch of observations that processes share, since a pipe is slow to carry images."""

import math

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from parl_algos._base.nameless import Regions
from parl_algos._base.spaces import ARRAY_KINDS, kind_of, map_space, subspaces
from parl_algos._base.types import Nest


def can_share(space: Space) -> bool:
    """Say whether every sample of ``space`` is made of arrays of the same shapes."""
    return all(kind_of(each) in (*ARRAY_KINDS, "Dict", "Tuple") for each in subspaces(space))


class SharedBatch:
    """``count`` samples of ``space`` in a file. Processes with the same arguments share them."""

    def __init__(self, file: int, space: Space, count: int) -> None:
        self._space = space
        regions = Regions(file)
        self._arrays = map_space(lambda leaf: _shared_array(regions, leaf, count), space)

    def write(self, index: int, sample: Nest) -> None:
        """Overwrite one row."""

        def write_leaf(_: Space, array: np.ndarray, value: ArrayLike) -> None:
            array[index] = np.asarray(value).reshape(array.shape[1:])

        map_space(write_leaf, self._space, self._arrays, sample)

    def read(self) -> Nest:
        """Return a copy of all rows."""
        return map_space(lambda _, array: array.copy(), self._space, self._arrays)


def _shared_array(regions: Regions, leaf: Space, count: int) -> np.ndarray:
    shape = (count, *(leaf.shape or ()))
    dtype = np.dtype(leaf.dtype)
    size = max(math.prod(shape) * dtype.itemsize, 1)  # A mapping cannot be empty.
    return np.ndarray(shape, dtype, regions.map_next(size))
