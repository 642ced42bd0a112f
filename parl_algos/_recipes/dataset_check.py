"""Check a data set against the environment that it is meant for."""

import zlib
from typing import Any

import numpy as np

from parl_algos._base.fit import fit_array, select
from parl_algos._base.nest import leaves, map_nest, named_leaves, pack
from parl_algos.data.experience import Experience
from parl_algos.errors import InputError, UserError


def check_fits(
    experience: Experience, observation_spec: Any, action_spec: Any, source_name: Any
) -> Experience:
    """Return the ``[N, ...]`` rows in the specs' shapes and dtypes. Bounds are not checked.

    Raises:
        InputError: A column does not fit. The message names it and ``source_name``.
    """
    outer = np.shape(experience.reward)

    def fit(name: str, column: Any, spec: Any) -> Any:
        parts = named_leaves(select(name, column, spec, prune=False), name)
        arrays = []
        for (path, part), leaf in zip(parts, leaves(spec), strict=True):
            row = np.shape(part)[1:]
            if row != leaf.shape and {row, leaf.shape} != {(), (1,)}:
                raise InputError(f"{path} have shape {row}, and the environment's {leaf.shape}")
            arrays.append(fit_array(path, part, leaf, outer))
        return pack(spec, arrays)

    try:
        return experience._replace(
            obs=fit("observations", experience.obs, observation_spec),
            action=fit("actions", experience.action, action_spec),
            next_obs=fit("next_observations", experience.next_obs, observation_spec),
        )
    except UserError as error:
        raise InputError(
            f"{source_name} does not fit the environment: {error}; "
            "name the environment that it was recorded in"
        ) from error


def checksum_of(experience: Experience) -> int:
    """Return a number by which a resumed run can tell whether its rows are the same."""
    checksum = 0
    for column in leaves(experience):
        checksum = zlib.crc32(np.ascontiguousarray(column).view(np.uint8).data, checksum)
    return checksum


def former_checksum_of(experience: Experience) -> int:
    """Return the checksum of runs that read no mask column, and every float as float32."""

    def narrowed(leaf: np.ndarray) -> np.ndarray:
        return leaf.astype(np.float32).astype(leaf.dtype) if leaf.dtype == np.float64 else leaf

    obs, next_obs = map_nest(narrowed, (experience.obs, experience.next_obs))
    return checksum_of(experience._replace(obs=obs, next_obs=next_obs, extras=()))
