"""Refuse actions in the wrong units: those of a user's own loop, and those of a data set."""

import logging

import numpy as np
from gymnasium import Space, spaces

from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, leaves, named_leaves
from parl_algos.data import ArraySpec, spec_from_space
from parl_algos.data.actions import choice_sizes
from parl_algos.data.spaces import nest_of_space
from parl_algos.data.specs import SpecNest, fit_array, fit_leaves, select
from parl_algos.errors import InputError
from parl_algos.ops.heads import ActionHead

# A normal draw is not clipped to [-1, 1], but it does not stray this far from them.
_FARTHEST_DRAW = 50.0

_log = logging.getLogger(__name__)
_ROUNDING = 0.01
"""The share of half its range by which an action may pass a bound, as a log's rounding can."""
_WIDE_BOUND = 5.0
"""Within bounds this far apart, actions that just fill [-1, 1] are no coincidence."""
_SLIVER = 0.002
"""Actions within this share of their bounds are likelier in thousands than so timid."""
_CONVERT = "low + (action + 1) / 2 * (high - low) converts them"


def check_drawn_actions(actions: Nest, latest: Nest | None, head: ActionHead) -> None:
    """Refuse ``[N, ...]`` that are not in the policy's units. ``latest`` is what ``act`` gave."""
    parts = leaves(nest_of_space(head.space))
    drawn = [None] * len(parts) if latest is None else leaves(latest)
    converted = [None] * len(parts) if latest is None else leaves(head.to_env(latest))
    for part, given, own, in_env in zip(parts, leaves(actions), drawn, converted, strict=True):
        if not _is_in_policy_units(part, given, own, in_env):
            raise InputError(
                "observe takes the actions that act returned, in the policy's units, and not what "
                f"to_env made of them; got {np.ravel(given)!s:.80} for {part!s:.80}"
            )


def _is_in_policy_units(
    space: spaces.Space, given: np.ndarray, drawn: np.ndarray | None, converted: np.ndarray | None
) -> bool:
    given = np.asarray(given)
    if drawn is not None and converted is not None and given.size == drawn.size:
        given = given.reshape(drawn.shape)
        is_clipped = isinstance(space, spaces.Box) and np.allclose(given, drawn.clip(-1, 1))
        if np.allclose(given, drawn) or is_clipped:
            return True
        if np.allclose(given, converted.reshape(drawn.shape)):
            return False
    if isinstance(space, spaces.Box):
        limit = _FARTHEST_DRAW if space.is_bounded() else np.inf
        return bool((abs(given) < limit).all())
    rows = given.reshape(len(given), -1)
    return bool(((rows >= 0) & (rows < choice_sizes(space))).all())


class PolicyActions:
    """Checks actions that should be in the policy's units. It is cheap enough for every step."""

    def __init__(self, space: Space, spec: SpecNest) -> None:
        self._spec = spec
        self._sizes = [np.array(choice_sizes(part)) for part in leaves(nest_of_space(space))]

    def check(self, actions: Nest, count: int) -> None:
        """Refuse ``[count, ...]`` that ``act`` could not have given."""
        parts = fit_leaves("action", actions, self._spec, (count,))
        for part, sizes in zip(parts, self._sizes, strict=True):
            outside = (part < 0) | (part >= sizes) if sizes.size else abs(part) > 1 + _ROUNDING
            if outside.any():
                units = f"from 0 to below {sizes.squeeze()}" if sizes.size else "from -1 to 1"
                raise InputError(
                    f"action must be in the policy's units, {units}, got {part[outside][0]:g}. "
                    "Pass what act returned, and not what to_env made of it; observe_dataset "
                    "takes the environment's units."
                )


def check_recorded_actions(actions: Nest, space: Space, *, strict: bool) -> None:
    """Refuse a data set's actions ``[N, ...]`` unless they are in the environment's units.

    Without ``strict``, continuous ones only get a warning.
    """
    parts = nest_of_space(space)
    columns = named_leaves(select("action", actions, parts, prune=False), "action")
    for (name, column), part in zip(columns, leaves(parts), strict=True):
        # As float64, so that a fraction or a NaN among whole numbers is not cast away.
        shape = np.shape(column)
        values = fit_array(name, column, ArraySpec(shape[1:], np.float64), shape[:1])
        if values.size != len(values) * np.prod(part.shape):
            raise InputError(f"{name} must have rows of shape {part.shape}, got {shape[1:]}")
        values = values.reshape(len(values), *part.shape)
        if not isinstance(part, spaces.Box):
            _check_choices(values, part)
        elif doubt := _doubt_of_units(values, part):
            if strict:
                raise InputError(f"{doubt}, pass {option('strict_rows', False)}.")
            _log.warning("%s, nothing is wrong.", doubt)


def _check_choices(values: np.ndarray, space: Space) -> None:
    spec = spec_from_space(space)
    outside = (values < spec.minimum) | (values > spec.maximum) | (values % 1 != 0)
    if outside.any():
        finding = _share_outside(values, outside, space)
        raise InputError(f"{finding}; name the environment that it was recorded in")


def _doubt_of_units(values: np.ndarray, space: spaces.Box) -> str | None:
    """Return why the actions seem to be in other units, up to the case in which they are not."""
    low = space.low.astype(np.float64)
    high = space.high.astype(np.float64)
    half_range = (high - low) / 2
    slack = _ROUNDING * half_range + 1e-6 * np.maximum(abs(low), abs(high))
    outside = (values < low - slack) | (values > high + slack)
    fits_policy = abs(values).max() <= 1 + _ROUNDING
    if outside.any():
        hint = f" They may be in a policy's units; {_CONVERT}." if fits_policy else ""
        return (
            f"{_share_outside(values, outside, space)}. Give them in the environment's units."
            f"{hint} If the environment clipped them, and they are to be clipped here too"
        )
    fills_policy = (values.min(axis=0) < -0.9) & (values.max(axis=0) > 0.9)
    if fits_policy and (fills_policy & (half_range >= _WIDE_BOUND)).any():
        return (
            f"The data set's actions run from -1 to 1, as a policy's do, but the environment takes "
            f"{space!s:.80}. Give them in its units: {_CONVERT}. If they are in its units already"
        )
    is_tiny = abs(values).max(axis=0) <= _SLIVER * np.maximum(abs(low), abs(high))
    if space.is_bounded() and (is_tiny & (np.ptp(values, axis=0) > 0)).all():
        return (
            f"The data set's actions run from {values.min():g} to {values.max():g}, and the "
            f"environment takes {space!s:.80}. Give them in its units, such as watts for "
            "kilowatts, or narrow its bounds. If they are in its units already"
        )
    return None


def _share_outside(values: np.ndarray, outside: np.ndarray, space: Space) -> str:
    count = int(outside.reshape(len(values), -1).any(axis=1).sum())
    return (
        f"{100 * count / len(values):.3g}% of the data set's actions ({count:,} of "
        f"{len(values):,}) lie outside {space!s:.80}: they run from {values.min():g} to "
        f"{values.max():g}"
    )
