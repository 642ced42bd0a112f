"""Turn the columns of each kind of data set into experience, without changing them."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_algos._base.checks import suggestion
from parl_algos._base.nest import Nest, NestLike, leaves, map_nest, named_leaves, pack
from parl_algos.data.experience import Experience
from parl_algos.data.specs import (
    FLAG,
    SCALAR,
    ArraySpec,
    SpecNest,
    as_numbers,
    count_rows,
    fit_array,
    fit_discount,
    fit_leaves,
)
from parl_algos.errors import InputError

_log = logging.getLogger(__name__)
EPISODE_DICT = ("states", "actions", "rewards", "discounts", "episode_start_index")
D4RL = ("observations", "actions", "rewards", "terminals")
MASKS = ("action_mask", "action_masks")
KNOWN = frozenset((*EPISODE_DICT, *D4RL, *MASKS, "timeouts", "next_observations"))
_LARGEST_BLUR = 1e-5
"""The largest share of its spread by which a cast to float32 may move an observation."""
_JUMP = 5.0
"""How many times the usual step an observation must move, to count as a reset."""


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


def observation_specs(name: str, column: NestLike) -> Any:
    """As :func:`row_specs`, but readings such as 1e9 + x stay float64, or they would lose x."""
    specs = leaves(row_specs(name, column))
    for index, leaf in enumerate(map(np.asarray, leaves(column))):
        if leaf.dtype == np.float64 and np.isfinite(leaf).all():
            spread = np.ptp(leaf, axis=0)
            blur = abs(leaf[0]) * np.finfo(np.float32).eps
            if ((spread > 0) & (blur > _LARGEST_BLUR * spread)).any():
                specs[index] = ArraySpec(leaf.shape[1:], np.float64)
    return pack(column, specs)


def checked_masks(name: str, column: NestLike, length: int) -> np.ndarray:
    """Return action masks as bool ``[length, M]``."""
    flags = as_numbers(name, column)
    return fit_array(name, flags, ArraySpec(flags.shape[1:], np.bool_), (length,)).reshape(
        length, -1
    )


def _observations(columns: Mapping[str, Any], name: str, length: int) -> Nest:
    return checked(name, columns[name], length, observation_specs(name, columns[name]))


def _masks(columns: Mapping[str, Any], length: int) -> np.ndarray | None:
    name = next((name for name in MASKS if name in columns), None)
    return None if name is None else checked_masks(name, columns[name], length)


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
        _observations(columns, "states", length),
        checked("actions", columns["actions"], length),
        fit_array("rewards", columns["rewards"], SCALAR, (length,)),
        fit_discount("discounts", columns["discounts"], (length,)),
        ends,
        _masks(columns, length),
    )


def _from_d4rl(columns: Mapping[str, Any], step_limit: int | None) -> Experience:
    require_columns(columns, D4RL, "a D4RL data set")
    optional = [name for name in ("timeouts", "next_observations") if name in columns]
    length = common_length(columns, [*D4RL, *optional])
    obs = _observations(columns, "observations", length)
    action = checked("actions", columns["actions"], length)
    reward = fit_array("rewards", columns["rewards"], SCALAR, (length,))
    terminals = fit_array("terminals", columns["terminals"], FLAG, (length,))
    discount, ends = (~terminals).astype(np.float32), terminals.copy()
    ends[-1] = True
    if "timeouts" in columns:
        ends |= fit_array("timeouts", columns["timeouts"], FLAG, (length,))
    if not optional:
        ends |= _inferred_timeouts(obs, ends, step_limit)
    masks = _masks(columns, length)
    if "next_observations" not in columns:
        return _with_successors(obs, action, reward, discount, ends, masks)
    specs = row_specs("observations", obs, narrow=False)
    next_obs = checked("next_observations", columns["next_observations"], length, specs)
    if "timeouts" not in columns:  # A time limit then shows only as a jump between two rows.
        for seen, following in zip(leaves(obs), leaves(next_obs), strict=True):
            ends[:-1] |= (seen[1:] != following[:-1]).any(axis=tuple(range(1, seen.ndim)))
    extras = () if masks is None else {"action_mask": masks}
    return Experience(obs, action, reward, discount, next_obs, ends, extras)


def _inferred_timeouts(obs: Nest, ends: np.ndarray, step_limit: int | None) -> np.ndarray:
    """Mark every ``step_limit``-th row since the last of ``ends``, where only that can tell."""
    rows = np.arange(len(ends))
    starts = np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
    steps = rows - starts + 1
    lacking = "The data set has neither 'timeouts' nor 'next_observations'"
    if step_limit is None:
        if (hidden := _hidden_step_limit(obs, ends, steps)) is not None:
            raise InputError(
                f"it has neither 'timeouts' nor 'next_observations', and its observations jump "
                f"after every {hidden} rows, as at a time limit. Add the column 'timeouts', all "
                f"false if there is none, or give the environment's max_episode_steps."
            )
        _log.warning(
            "%s, and shows no time limit, so only 'terminals' end its episodes; the longest has "
            "%d rows.",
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


def _hidden_step_limit(obs: Nest, ends: np.ndarray, steps: np.ndarray) -> int | None:
    """Return the number of rows after which observations regularly jump, if there is one."""
    if ends.all():
        return None
    moves = np.zeros(len(ends))
    for leaf in leaves(obs):
        numbers = leaf.reshape(len(leaf), -1)
        for number in numbers[:, :: max(numbers.shape[1] // 64, 1)].T:  # Of an image, some pixels.
            change = abs(np.diff(number.astype(np.float64)))
            moves[:-1] += change / (change.mean() or 1.0)
    jumps = ~ends & (moves > _JUMP * np.median(moves[~ends]))
    stops = np.flatnonzero(jumps | ends)
    lengths = np.diff(stops, prepend=-1)[jumps[stops]]
    if not len(lengths):
        return None
    limit = int(np.bincount(lengths).argmax())
    expected = ~ends & (steps % limit == 0)
    is_regular = jumps[expected].mean() > 0.6 and expected[jumps].mean() > 0.6
    return limit if is_regular and (jumps & expected).sum() >= 2 else None


def _with_successors(
    obs: Nest,
    action: Nest,
    reward: np.ndarray,
    discount: np.ndarray,
    ends: np.ndarray,
    masks: np.ndarray | None,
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
        ()
        if masks is None
        else {"action_mask": masks[kept], "next_action_mask": masks[successors]},
    )
