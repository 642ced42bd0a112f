"""Names for the kinds of value that pass between the layers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from paddle import Tensor

Seed: TypeAlias = (
    int
    | np.integer
    | Sequence[int]
    | np.random.SeedSequence
    | np.random.BitGenerator
    | np.random.Generator
    | None
)
"""Anything that ``numpy.random.default_rng`` takes."""

Nest: TypeAlias = Union[np.ndarray, "Tensor", tuple["Nest", ...], Mapping[str, "Nest"]]
"""An array or a tensor, or a tuple or dict of nests: the shape of observations and actions."""

TensorLike: TypeAlias = Union["Tensor", ArrayLike]
"""A tensor, or an array or list that can become one."""

NestLike: TypeAlias = TensorLike | tuple["NestLike", ...] | Mapping[str, "NestLike"]
"""A nest as a user may spell it, with lists and numbers as leaves."""

State: TypeAlias = dict[str, Any]
"""What ``state_dict`` returns: a tree of dicts, lists, arrays and JSON values."""
