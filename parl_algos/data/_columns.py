"""Turn the columns of each kind of data set into experience, without changing them."""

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

EPISODE_DICT = ("states", "actions", "rewards", "discounts", "episode_start_index")
D4RL = ("observations", "actions", "rewards", "terminals")
KNOWN = frozenset((*EPISODE_DICT, *D4RL, "timeouts", "next_observations"))


def from_columns(columns: Mapping[str, Any]) -> Experience:
    """Convert an episode dict or D4RL's columns, whichever ``columns`` is closer to."""
    lacking = [sum(name not in columns for name in kind) for kind in (EPISODE_DICT, D4RL)]
    is_episode_dict = lacking[0] <= lacking[1] or ("states" in columns and lacking[1] > 0)
    return (_from_episode_dict if is_episode_dict else _from_d4rl)(columns)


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


def _from_d4rl(columns: Mapping[str, Any]) -> Experience:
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
    if "next_observations" not in columns:
        return _with_successors(obs, action, reward, discount, ends)
    specs = row_specs("observations", obs)
    next_obs = checked("next_observations", columns["next_observations"], length, specs)
    if "timeouts" not in columns:  # A time limit then shows only as a jump between two rows.
        for seen, following in zip(leaves(obs), leaves(next_obs), strict=True):
            ends[:-1] |= (seen[1:] != following[:-1]).any(axis=tuple(range(1, seen.ndim)))
    return Experience(obs, action, reward, discount, next_obs, ends)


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
