"""Let a program use what NumPy has dropped since 1.23."""

import functools
from typing import Any

import numpy as np

from parl_algos.env.legacy_gym import restore_numpy_aliases


@functools.cache
def accept_old_numpy() -> None:
    """Bring back ``np.float`` and the like, and ``np.zeros(None)`` for an array of no axes."""
    restore_numpy_aliases()
    for builtin in (float, int, object):
        vars(np).setdefault(builtin.__name__, builtin)
    zeros = np.zeros

    @functools.wraps(zeros)
    def zeros_of_any_shape(shape: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        return zeros(() if shape is None else shape, *args, **kwargs)

    vars(np)["zeros"] = zeros_of_any_shape
