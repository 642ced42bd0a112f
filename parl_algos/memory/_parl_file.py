"""The ``.npz`` files that PARL's replay memory saves."""

from typing import Any

import numpy as np

from parl_algos._base.fit import FLAG, SCALAR, Spec, count_rows, fit_array
from parl_algos.data import ArraySpec, Experience
from parl_algos.errors import DamagedFileError, InputError
from parl_algos.memory._frames import same_bits
from parl_algos.memory._saved import SavedLane, SavedRows
from parl_algos.memory._storage import Storage

COLUMNS = ("obs", "action", "reward", "terminal", "next_obs", "other")


def check_parl_lane(arrays: dict[str, Any], storage: Storage) -> SavedLane:
    """Return the filled rows, oldest first.

    PARL saves its whole ring as it lies, unused rows included. ``other`` holds how many are
    filled and where the next would go, which in a full ring is where the oldest is.
    """
    for name in COLUMNS:
        if name not in arrays:
            raise DamagedFileError(
                f"the column {name!r} is missing, so PARL's memory did not save it; "
                "for a data set, use memory.extend(load_dataset(path))"
            )
    obs_spec, action_spec = storage.obs_spec, storage.action_spec
    if not isinstance(obs_spec, ArraySpec) or not isinstance(action_spec, ArraySpec):
        raise InputError("PARL's memory holds plain arrays, but this one holds tuples or dicts")
    size, position = fit_array("other", arrays["other"], ArraySpec(2, np.int64)).tolist()
    if size < 0 or position < 0:
        raise DamagedFileError(f"other must hold a size and a position, got {[size, position]}")

    def column(name: str, spec: Spec) -> np.ndarray:
        if count_rows(name, arrays[name]) < size:
            raise DamagedFileError(f"{name} has {len(arrays[name])} rows, expected {size}")
        return fit_array(name, arrays[name][:size], spec, (size,))

    position = position if position < size else 0
    order = np.roll(np.arange(size), -position)
    pool = np.concatenate([column("obs", obs_spec), column("next_obs", obs_spec)])
    terminal = column("terminal", FLAG)[order]
    rows = Experience(
        obs=[order],
        action=[column("action", action_spec)[order]],
        reward=column("reward", SCALAR)[order],
        discount=(~terminal).astype(np.float32),
        next_obs=[order + size],
        last=terminal,
    )
    capacity = len(arrays["obs"])
    first = np.full(size, size < capacity)  # A full ring may have lost its first episode's start.
    differs = ~same_bits(pool[order[1:]], pool[order[:-1] + size])
    first[1:] = terminal[:-1] | differs
    return SavedLane(capacity, size + position, SavedRows([pool], rows, first))
