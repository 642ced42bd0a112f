"""Hold the actions of a data set against the action space."""

import logging

import numpy as np
from gymnasium import Space, spaces

from parl_algos._base.spaces import map_space
from parl_algos._base.types import Nest
from parl_algos.data import spec_from_space
from parl_algos.errors import InputError

_log = logging.getLogger(__name__)
_ROUNDING = 1e-5  # The share of a bound's size by which an action may pass it unremarked.


def check_recorded_actions(actions: Nest, space: Space) -> None:
    """Warn of continuous actions ``[N, ...]`` outside their bounds, and refuse discrete ones."""
    map_space(_check_part, space, actions)


def _check_part(space: Space, column: np.ndarray) -> None:
    spec = spec_from_space(space)
    actions = np.reshape(column, (len(column), *spec.shape))
    is_continuous = isinstance(space, spaces.Box)
    low, high = spec.minimum.astype(np.float64), spec.maximum.astype(np.float64)
    slack = _ROUNDING * np.maximum(abs(low), abs(high)) if is_continuous else 0
    outside = (actions < low - slack) | (actions > high + slack)
    if not outside.any():
        return
    count = int(outside.reshape(len(actions), -1).any(axis=1).sum())
    finding = (
        f"{100 * count / len(actions):.3g}% of the data set's actions ({count:,} of "
        f"{len(actions):,}) lie outside {space!s:.80}: they run from {actions.min():g} to "
        f"{actions.max():g}"
    )
    if not is_continuous:
        raise InputError(f"{finding}; name the environment that it was recorded in")
    _log.warning("%s, and are clipped. Are they in the environment's units?", finding)
