"""A memory's input: its specs from PARL's arguments, and checks on the rows that come in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from parl_algos._base.checks import check_count
from parl_algos._base.fit import FLAG, SCALAR, count_rows, fit_array, fit_discount, fit_leaves
from parl_algos._base.nest import leaves
from parl_algos.data import ArraySpec, Experience
from parl_algos.data.specs import SpecNest, check_specs
from parl_algos.errors import InputError, InputTypeError


def as_spec(name: str, dim: Any, *, zero_is_discrete: bool = False) -> SpecNest:
    """Return a float32 spec for a size or a shape, and a nest of specs as it is."""
    if isinstance(dim, Mapping) or any(isinstance(leaf, ArraySpec) for leaf in leaves(dim)):
        check_specs(name, dim)
        if not leaves(dim):
            raise InputError(f"{name} must hold at least one spec, got {dim!r}")
        return dim
    if isinstance(dim, tuple | list | np.ndarray):
        return ArraySpec([check_count(name, size) for size in dim])
    if hasattr(dim, "sample"):
        raise InputTypeError(f"{name} is the space {dim}; pass spec_from_space(space) instead")
    size = check_count(name, dim, 0 if zero_is_discrete else 1)
    return ArraySpec(size) if size else ArraySpec((), np.int32)


def check_flag(name: str, value: object) -> bool:
    """Return a flag that came as a bool, as 0 or 1, or as an array of one of those."""
    return bool(value if isinstance(value, bool | np.bool_) else fit_array(name, value, FLAG))


def check_rows(name: str, rows: object, obs_spec: SpecNest, action_spec: SpecNest) -> Experience:
    """Return ``[N, ...]`` rows in the specs' dtypes, with their nests as lists of leaves."""
    if not isinstance(rows, Experience):
        raise InputTypeError(
            f"{name} must be an Experience, got {type(rows).__name__}; "
            "as_experience converts transitions and trajectories"
        )
    outer = (count_rows("reward", rows.reward),)
    return Experience(
        fit_leaves("obs", rows.obs, obs_spec, outer),
        fit_leaves("action", rows.action, action_spec, outer),
        fit_array("reward", rows.reward, SCALAR, outer),
        fit_discount("discount", rows.discount, outer),
        fit_leaves("next_obs", rows.next_obs, obs_spec, outer),
        fit_array("last", rows.last, FLAG, outer),
    )


def check_indices(name: str, value: ArrayLike) -> np.ndarray:
    """Return whole numbers as an int64 array."""
    indices = np.asarray(value)
    if indices.dtype.kind not in "iu" and indices.size:
        raise InputTypeError(f"{name} must hold integers, got dtype {indices.dtype}")
    return indices.astype(np.int64, copy=False)
