"""Turn the columns of each kind of data set into experience, without changing them."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_algos._base.checks import suggestion
from parl_algos._base.fit import (
    FLAG,
    SCALAR,
    as_numbers,
    count_rows,
    fit_array,
    fit_discount,
    fit_leaves,
)
from parl_algos._base.nest import leaves, map_nest, named_leaves, pack
from parl_algos._base.types import Nest, NestLike
from parl_algos.data.experience import Experience
from parl_algos.data.specs import ArraySpec, SpecNest
from parl_algos.errors import InputError

_log = logging.getLogger(__name__)
EPISODE_DICT = ("states", "actions", "rewards", "discounts", "episode_start_index")
D4RL = ("observations", "actions", "rewards", "terminals")
KNOWN = frozenset((*EPISODE_DICT, *D4RL, "timeouts", "next_observations"))


def from_columns(columns: Mapping[str, Any], step_limit: int | None) -> Experience:
    """Convert an episode dict or D4RL's columns, whichever ``columns`` is closer to."""
    lacking = [sum(name not in columns for name in kind) for kind in (EPISODE_DICT, D4RL)]
    is_episode_dict = lacking[0] <= lacking[1] or ("states" in columns and lacking[1] > 0)
    return _from_episode_dict(columns) if is_episode_dict else _from_d4rl(columns, step_limit)


def require_columns(columns: Mapping[str, Any], names: tuple[str, ...], kind: str) -> None:
    """Name the first of ``names`` that is missing."""
    for name in names:
        if name not in columns:
            others = [str(key) for key in columns if key not in names]
            close = suggestion(name, others).replace("Did you mean", "Is it called")
            raise InputError(
                f"the column {name!r} is missing; {kind} has {', '.join(names)}.{close}"
            )


def common_length(columns: Mapping[str, Any], names: list[str]) -> int:
    """Return the number of rows, which every array under ``names`` must have."""
    counts = {
        path: count_rows(path, leaf)
        for name in names
        for path, leaf in named_leaves(columns[name], name)
    }
    lengths = list(counts.values())
    usual = max(lengths, key=lengths.count)
    for path, count in counts.items():
        if count != usual:
            other = list(counts)[lengths.index(usual)]
            raise InputError(f"{path} has {count} rows, but {other} has {usual}")
    if not usual:
        raise InputError(f"{names[0]} has no rows")
    return usual


def row_specs(name: str, column: NestLike, *, narrow: bool = True) -> Any:
    """Return the specs of one row of a column; with ``narrow``, its floats are float32."""
    arrays = [as_numbers(path, leaf) for path, leaf in named_leaves(column, name)]
    if not arrays:
        raise InputError(f"{name} holds no arrays")
    specs = [
        ArraySpec(
            array.shape[1:], np.float32 if narrow and array.dtype.kind == "f" else array.dtype
        )
        for array in arrays
    ]
    return pack(column, specs)


def checked(name: str, column: NestLike, length: int, specs: "SpecNest | None" = None) -> Any:
    """Return a column, or a nest of them, as finite arrays; by default floats become float32."""
    specs = row_specs(name, column) if specs is None else specs
    return pack(specs, fit_leaves(name, column, specs, (length,)))


def _from_episode_dict(columns: Mapping[str, Any]) -> Experience:
    require_columns(columns, EPISODE_DICT, "an episode dict")
    length = common_length(columns, ["states", "actions", "rewards", "discounts"])
    name = "episode_start_index"
    outer = (count_rows(name, np.atleast_1d(columns[name])),)
    starts = fit_array(name, np.atleast_1d(columns[name]), ArraySpec((), np.int64), outer)
    if (np.diff(starts, prepend=-1) <= 0).any() or (starts > length).any():
        raise InputError(
            f"{name} must hold rising row numbers from 0 to {length - 1}, "
            f"got {np.array2string(starts, threshold=10)}"
        )
    ends = np.zeros(length, bool)
    ends[starts - 1] = ends[-1] = True
    return _with_successors(
        checked("states", columns["states"], length),
        checked("actions", columns["actions"], length),
        fit_array("rewards", columns["rewards"], SCALAR, (length,)),
        fit_discount("discounts", columns["discounts"], (length,)),
        ends,
    )


def _from_d4rl(columns: Mapping[str, Any], step_limit: int | None) -> Experience:
    require_columns(columns, D4RL, "a D4RL data set")
    optional = [name for name in ("timeouts", "next_observations") if name in columns]
    length = common_length(columns, [*D4RL, *optional])
    obs = checked("observations", columns["observations"], length)
    action = checked("actions", columns["actions"], length)
    reward = fit_array("rewards", columns["rewards"], SCALAR, (length,))
    terminals = fit_array("terminals", columns["terminals"], FLAG, (length,))
    discount, ends = (~terminals).astype(np.float32), terminals.copy()
    ends[-1] = True
    if "timeouts" in columns:
        ends |= fit_array("timeouts", columns["timeouts"], FLAG, (length,))
    if not optional:
        ends |= _inferred_timeouts(ends, step_limit)
    if "next_observations" not in columns:
        return _with_successors(obs, action, reward, discount, ends)
    specs = row_specs("observations", obs)
    next_obs = checked("next_observations", columns["next_observations"], length, specs)
    if "timeouts" not in columns:  # A time limit then shows only as a jump between two rows.
        for seen, following in zip(leaves(obs), leaves(next_obs), strict=True):
            ends[:-1] |= (seen[1:] != following[:-1]).any(axis=tuple(range(1, seen.ndim)))
    return Experience(obs, action, reward, discount, next_obs, ends)


def _inferred_timeouts(ends: np.ndarray, step_limit: int | None) -> np.ndarray:
    """Mark every ``step_limit``-th row since the last of ``ends``, where only that can tell."""
    rows = np.arange(len(ends))
    starts = np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
    steps = rows - starts + 1
    lacking = "The data set has neither 'timeouts' nor 'next_observations'"
    if step_limit is None:
        _log.warning(
            "%s, so an episode that ended at a time limit is joined to the next; the longest has "
            "%d rows. Add 'timeouts', or give the limit as max_episode_steps.",
            lacking,
            steps.max(),
        )
        return np.zeros_like(ends)
    timeouts = (steps % step_limit == 0) & ~ends
    if timeouts.any():
        _log.warning(
            "%s, so %d of its episodes were taken to end at the limit of %d steps.",
            lacking,
            timeouts.sum(),
            step_limit,
        )
    return timeouts


def _with_successors(
    obs: Nest, action: Nest, reward: np.ndarray, discount: np.ndarray, ends: np.ndarray
) -> Experience:
    """Take each row's successor from the next row. The rows in ``ends`` have none."""
    dropped = ends & (discount != 0)
    last = ends | (discount == 0)
    last[:-1] |= dropped[1:]
    kept = np.flatnonzero(~dropped)
    if not len(kept):
        raise InputError("no row has a successor: each episode is one row that did not terminate")
    # Nothing bootstraps from a terminal row, so its own observation stands in as its successor.
    successors = kept + ~ends[kept]
    return Experience(
        map_nest(lambda leaf: leaf[kept], obs),
        map_nest(lambda leaf: leaf[kept], action),
        reward[kept],
        discount[kept],
        map_nest(lambda leaf: leaf[successors], obs),
        last[kept],
    )
