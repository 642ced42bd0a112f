"""The limits on the nesting and size of spaces, checked before anything is built for them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from parl_algos._base.spaces import kind_of, parts_of
from parl_algos.errors import InputError

MAX_DEPTH = 32
"""Tuples and dicts inside each other."""
MAX_PARTS = 10_000
"""Spaces inside one, at any depth."""
MAX_NUMBERS = 2**26
"""Numbers in one observation or action."""
MAX_OPTIONS = 2**24
"""Options of all discrete actions, or of all observations that a ready network makes one-hot."""


def check_space(name: str, space: Any) -> None:
    """Refuse what is no space of Gymnasium or gym, or is one beyond the limits."""
    if not isinstance(space, Space) and not hasattr(space, "sample"):
        raise InputError(f"the environment must set {name} to a Gymnasium space, got {space!r:.80}")
    leaves = list(_leaves(name, space))
    numbers = sum(math.prod(getattr(leaf, "shape", None) or ()) for leaf in leaves)
    if numbers > MAX_NUMBERS:
        raise InputError(
            f"{name} holds {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}; make it smaller"
        )
    if name == "action_space":
        _check_options(name, leaves, "split it into several smaller choices")


def check_one_hot_width(observation_space: Space) -> None:
    """Refuse discrete observations whose one-hot codes no ready network could take."""
    leaves = list(_leaves("observation_space", observation_space))
    _check_options("observation_space", leaves, "use a Box, or a network of your own")


def _leaves(name: str, space: Space) -> Iterator[Space]:
    """Walk without recursion, and stop at a limit: a space may hold itself."""
    waiting, parts_seen = [(space, 0)], 0
    while waiting:
        space, depth = waiting.pop()
        parts = parts_of(space)
        if parts is None:
            yield space
            continue
        parts_seen += len(parts)
        if depth == MAX_DEPTH:
            raise InputError(f"{name} is nested deeper than the limit of {MAX_DEPTH}; flatten it")
        if parts_seen > MAX_PARTS:
            raise InputError(
                f"{name} has more parts than the limit of {MAX_PARTS:,}; join them into arrays"
            )
        waiting += [(part, depth + 1) for part in parts.values()]


def _check_options(name: str, leaves: list[Space], remedy: str) -> None:
    options = sum(map(_count_options, leaves))
    if options > MAX_OPTIONS:
        raise InputError(
            f"{name} has {options:,} options, and the limit is {MAX_OPTIONS:,}; {remedy}"
        )


def _count_options(leaf: Any) -> int:
    kind = kind_of(leaf)
    if kind == "Discrete":
        return int(leaf.n)
    # As floats, whose sum cannot wrap around.
    return int(np.sum(leaf.nvec, dtype=np.float64)) if kind == "MultiDiscrete" else 0
