"""The older forms of ``reset`` and ``step``, which environments of any library still have."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from parl_algos._base.spaces import parts_of


def as_five_values(result: Any) -> Any:
    """Split the ``done`` of a step that gave four values. Return any other result as it is."""
    if not isinstance(result, tuple | list) or len(result) != 4:
        return result
    obs, reward, done, info = result
    if isinstance(info, Mapping) and info.get("TimeLimit.truncated", False):
        return obs, reward, False, done, info
    return obs, reward, done, False, info


def as_pair(result: object, space: Space) -> tuple[Any, Any]:
    """Return the observation and the info of a reset, which may have given only the first."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        return result, {}
    if isinstance(space, spaces.Tuple):
        is_bare = not isinstance(result[1], Mapping | None) or _is_sample(result, space)
    else:
        is_bare = isinstance(result[1], Number | np.generic | np.ndarray) or _is_rows(result)
    return (result, {}) if is_bare else (result[0], result[1])


def _is_sample(result: tuple | list, space: spaces.Tuple) -> bool:
    """Tell a pair that ends in a dict from an observation that does."""
    ends_in_dict = len(space) == 2 and isinstance(space[1], spaces.Dict)
    return (
        ends_in_dict and set(result[1] or ()) == set(parts_of(space[1]) or ()) and result in space
    )


def _is_rows(result: tuple | list) -> bool:
    return all(isinstance(row, tuple | list) and row for row in result)
