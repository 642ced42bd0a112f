"""``read_table``: from a log with one row for each step, to experience."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union, cast

import numpy as np
from numpy.typing import ArrayLike

from parl_algos._base.checks import check_number
from parl_algos._base.files import StrPath
from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, leaves, map_nest, take_rows
from parl_algos.data.actions import MASK
from parl_algos.data.columns import checked, checked_masks, observation_specs
from parl_algos.data.experience import CLONE_ONLY, Experience
from parl_algos.data.specs import FLAG, SCALAR, fit_array, naming
from parl_algos.errors import InputError, InputTypeError

if TYPE_CHECKING:
    from pandas import DataFrame

    from parl_algos.data.log_times import Times

_log = logging.getLogger(__name__)

Table: TypeAlias = Union[StrPath, "DataFrame", Mapping[str, ArrayLike]]
Names: TypeAlias = str | Sequence[str]
_Columns: TypeAlias = dict[str, np.ndarray]

_LARGEST_LOSS = 0.5
"""The share of all reward that last rows may hold. Short episodes have much of it there."""
_LARGEST_FINAL_PAYMENT = 0.1
"""That share, if their rewards are ``_UNUSUAL`` times the size of the others."""
_UNUSUAL = 3.0


def read_table(
    source: Table,
    obs: Names | Mapping[str, Names],
    action: Names | Mapping[str, Names],
    reward: str | None = None,
    episode: str | None = None,
    terminated: str | bool | None = None,
    *,
    action_mask: Names | None = None,
    time: Names | None = None,
    max_gap: float | None = None,
    decimal: str | None = None,
) -> Experience:
    """Read a log in which a row holds an observation, the action taken there, and its reward.

    The rows of an episode must be in the order of time, or by a column of times in its reverse.
    Those of several may be interleaved.
    Letter case in names, empty rows, further columns and a title above the header do no harm.

    A file may be UTF-8 or UTF-16, with commas, semicolons, tabs, bars or spaces between its cells,
    decimal commas, grouped thousands, and true, yes or on for 1. These are refused, with their
    line:

    - an empty cell, text or NaN in a column that is used;
    - a row with more or fewer cells than the header, a last row of totals, or a stray quote;
    - numbers that can all be read in two ways, such as ``1,234``, until ``decimal`` names the mark;
    - a ``terminated`` that stays true, or an action that is an observation too.

    Training keeps the rows that are ``clone_only`` from its critics. Leave them out yourself before
    you extend a memory.

    Args:
        source: A CSV file, a pandas data frame, or a dict of arrays ``[N, ...]``.
        obs: The observation's columns: a list, or ``"a,b"``. A dict of such gives a dict.
        action: The action's columns, likewise.
        reward: The column of each action's reward. Without one, the rows can only be cloned.
        episode: The column that names each row's episode. Without one, only ``terminated`` ends
            an episode.
        terminated: The column that is 1 or true where nothing follows the action; or True, if
            that is so in every episode's last row. Any other ending is a time limit. False says
            that all are, whatever reward that loses.
        action_mask: A column for each option of a discrete action: 1 or true where it is legal.
        time: The column of each row's time, or those of its date and its clock, or ``"none"``. By
            default any unused one with dates or clock times, or with the name time or timestamp.
        max_gap: A step of more seconds than this begins a new episode, as does one back in time.
            Without it, a gap among even steps is refused.
        decimal: ``"."`` or ``","``. By default the numbers themselves tell.

    Returns:
        Every row, ``[N, ...]``, episode by episode. ``obs`` is float32 ``[N, columns]``, or float64
        where float32 would blur it. ``action`` is float32 ``[N, columns]``; whole numbers are
        int64, and ``[N]`` for one column. The bool ``extras["clone_only"]`` marks the rows that
        lack a successor or a reward.

    Raises:
        InputError: A column is missing; a number is missing or doubtful, whose line and column are
            named; the times are out of order or have gaps; or much of the reward lies in rows
            that have no successor.
        InputTypeError: An argument is of another type.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"{option('decimal')} must be '.' or ',', got {decimal!r}")
    obs_names = _nest_of_names("obs", obs)
    action_names = _nest_of_names("action", action)
    mask_names = [] if action_mask is None else _names("action_mask", action_mask)
    time_names = None if time is None else _names("time", time)
    if time_names == ["none"]:
        time_names = []
    if max_gap is not None:
        max_gap = check_number("max_gap", max_gap, 0)
    _check_action_is_no_observation(obs_names, action_names)
    flag_name = None if isinstance(terminated, bool) else terminated
    for keyword, name in {"reward": reward, "episode": episode, "terminated": flag_name}.items():
        if not isinstance(name, str | None):
            raise InputTypeError(f"{keyword} must be the name of one column, got {name!r:.80}")
    groups = [*leaves((obs_names, action_names)), mask_names, [reward, flag_name]]
    numeric = list(dict.fromkeys(name for group in groups for name in group if name is not None))

    is_file = isinstance(source, str | os.PathLike)
    with naming(str(source) if is_file else "the table"):
        flags = [*mask_names, *([] if flag_name is None else [flag_name])]
        columns, labels, times = _read_columns(source, numeric, flags, episode, time_names, decimal)
        count = len(columns[numeric[0]])
        labels = np.zeros(count, np.int8) if labels is None else labels
        order, is_end, is_before_gap = _in_episodes(
            labels, columns.get(flag_name or ""), times, max_gap
        )
        for name in columns:
            columns[name] = columns[name][order]
        del labels, order, times  # A large log's peak of memory is yet to come.

        is_terminal = is_end & (terminated is True)
        if flag_name is not None:
            is_terminal = fit_array(f"the column {flag_name!r}", columns[flag_name], FLAG, (count,))
            if episode is not None:
                _check_ends_once(flag_name, is_terminal, is_end)
        last = is_end | is_terminal | is_before_gap
        lacks_successor = last & ~is_terminal
        rewards = np.zeros(count, np.float32)
        if reward is not None:
            rewards = fit_array(f"the column {reward!r}", columns[reward], SCALAR, (count,))
            if terminated is None:
                _check_time_limits(rewards, last, is_end)

        extras = {CLONE_ONLY: lacks_successor | (reward is None)}
        if mask_names:
            extras[MASK] = checked_masks("action_mask", _joined(columns, mask_names), count)
        observations = map_nest(lambda names: _observations(columns, names), obs_names)
        actions = map_nest(lambda names: _actions(columns, names), action_names)
    # Nothing bootstraps from a last row, so its own observation stands in as its successor.
    next_obs = take_rows(observations, np.arange(count) + ~last)
    discount = (~is_terminal).astype(np.float32)
    return Experience(observations, actions, rewards, discount, next_obs, last, extras)


def _nest_of_names(keyword: str, given: object) -> list[str] | dict[str, list[str]]:
    if isinstance(given, Mapping) and given:
        return {key: _names(f"{keyword}[{key!r}]", names) for key, names in given.items()}
    return _names(keyword, given)


def _names(keyword: str, given: object) -> list[str]:
    listed = given.split(",") if isinstance(given, str) else given
    is_ordered = isinstance(listed, Iterable) and not isinstance(listed, Set | Mapping)
    names = list(cast(Iterable, listed)) if is_ordered else []
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputTypeError(f"{keyword} must name one or more columns, got {given!r:.80}")
    return [name.strip() for name in names]


def _check_action_is_no_observation(obs_names: Nest, action_names: Nest) -> None:
    seen = {name.casefold() for group in leaves(obs_names) for name in group}
    for name in (name for group in leaves(action_names) for name in group):
        if name.casefold() in seen:
            raise InputError(
                f"{name!r} is in both {option('obs')} and {option('action')}, so a policy would "
                "only copy it. To show the action before, add that as a column of its own"
            )


def _check_ends_once(name: str, is_terminal: np.ndarray, is_end: np.ndarray) -> None:
    if (is_terminal[:-1] & is_terminal[1:] & ~is_end[:-1]).any():
        raise InputError(
            f"the column {name!r} stays true after an episode has terminated. Delete the rows "
            "that follow the first such one, since they are no steps"
        )


def _in_episodes(
    labels: np.ndarray, terminated: np.ndarray | None, times: "Times | None", max_gap: float | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows' order; and in that, which end their episode, and which precede a gap."""
    from parl_algos.data.log_times import gaps, runs_backward

    order = np.argsort(labels, kind="stable")
    changes = np.diff(labels[order]) != 0
    if times is None:
        if max_gap is not None:
            raise InputError(f"{option('max_gap')} needs a column of times, as {option('time')}")
        return order, np.append(changes, True), np.zeros(len(order), bool)
    steps = np.where(changes, np.nan, times.steps(order))
    if terminated is not None:  # The next episode has a time of its own, on whichever side it is.
        ends = terminated[order].reshape(len(order), -1)[:, 0] != 0
        steps[ends[:-1] | ends[1:]] = np.nan
    if runs_backward(steps, times.name):
        order, changes, steps = order[::-1], changes[::-1], -steps[::-1]
    return order, np.append(changes, True), np.append(gaps(steps, times.name, max_gap), False)


def _read_columns(
    source: Table,
    numeric: list[str],
    flags: list[str],
    label: str | None,
    time: list[str] | None,
    decimal: str | None,
) -> tuple[_Columns, np.ndarray | None, "Times | None"]:
    """Return the ``numeric`` columns, a number for each row's ``label``, and any times."""
    # Only here: pandas is slow to load, and every environment's process imports this package.
    import pandas as pd

    from parl_algos.data import cells
    from parl_algos.data.csv_log import CsvLog

    wanted = numeric if label is None else [*numeric, label]
    if isinstance(source, str | os.PathLike):
        return CsvLog(Path(source).expanduser(), wanted).read(numeric, flags, label, time, decimal)
    if not isinstance(source, pd.DataFrame | Mapping):
        raise InputTypeError(
            f"source must be a path, a data frame or a dict of arrays, got {type(source).__name__}"
        )
    keys = list(source.keys())
    arrays = {name: np.asarray(source[keys[cells.find_column(name, keys)]]) for name in wanted}
    count = len(np.atleast_1d(arrays[wanted[0]]))
    for name, array in arrays.items():
        if not array.ndim or not len(array) or len(array) != count:
            raise InputError(
                f"each column must have a row for each step, but {name} has the shape "
                f"{array.shape}, and {wanted[0]} {arrays[wanted[0]].shape}"
            )
    frame = pd.DataFrame({name: array for name, array in arrays.items() if array.ndim == 1})
    try:
        text = frame.filter(numeric).select_dtypes(exclude=["number", "bool"])
        decimal = decimal or cells.decimal_mark(text, doubts_points=False)
        columns = {}
        for name in numeric:
            array = arrays[name]
            if array.ndim > 1:
                columns[name] = checked(name, array, count, observation_specs(name, array))
            else:
                convert = cells.as_flags if name in flags else cells.as_numbers
                columns[name] = convert(frame[name], decimal)
        if label is not None and label not in frame:
            raise InputError(f"{label} must have shape ({count},), got {arrays[label].shape}")
        labels = None if label is None else cells.as_labels(frame[label], {})
        return columns, labels, _times_in(source, wanted, time, count)
    except cells.CellError as error:
        raise InputError(f"row {error.row}, column {error.column!r}: {error}") from None


def _times_in(
    table: "DataFrame | Mapping[str, ArrayLike]", used: list[str], time: list[str] | None, rows: int
) -> "Times | None":
    import pandas as pd

    from parl_algos.data.cells import find_column
    from parl_algos.data.log_times import Times, find_time_columns

    keys = list(table.keys())
    if time is None:
        taken = {keys[find_column(name, keys)] for name in used}
        chosen = [key for key in keys if key not in taken]
    else:
        chosen = [keys[find_column(name, keys)] for name in time]
    arrays = {key: np.asarray(table[key]) for key in chosen if np.shape(table[key]) == (rows,)}
    if time is None and isinstance(table, pd.DataFrame) and table.index.dtype.kind == "M":
        arrays = {"the index": np.asarray(table.index), **arrays}
    frame = pd.DataFrame(arrays)
    found = list(frame) if time is not None else find_time_columns(frame, list(frame))
    if not found:
        return None
    times = Times(" and ".join(map(repr, found)))
    times.add(frame[found])
    return times


def _joined(columns: _Columns, names: list[str]) -> np.ndarray:
    """Return columns side by side. One array of several axes, such as images, keeps its shape."""
    parts = [columns[name] for name in names]
    if len(parts) == 1 and parts[0].ndim > 1:
        return parts[0].copy()
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def _observations(columns: _Columns, names: list[str]) -> Nest:
    joined = _joined(columns, names)
    return checked("obs", joined, len(joined), observation_specs("obs", joined))


def _actions(columns: _Columns, names: list[str]) -> Nest:
    joined = _joined(columns, names)
    is_whole = (joined % 1 == 0).all() and abs(joined).max() < 2**53
    if not is_whole:
        return checked("action", joined, len(joined))
    return (joined[:, 0] if joined.shape[1:] == (1,) else joined).astype(np.int64)


def _check_time_limits(reward: np.ndarray, last: np.ndarray, is_end: np.ndarray) -> None:
    """Refuse to take endings for time limits, where that would lose much of the reward."""
    size = np.abs(reward, dtype=np.float64)
    share = size[last].sum() / (size.sum() or 1.0)
    is_final_payment = share > _LARGEST_FINAL_PAYMENT and size[last].mean() > _UNUSUAL * (
        size[~last].mean() if not last.all() else 0.0
    )
    remedy = (
        f"Name the column that marks where an episode terminates, {option('terminated', 'COLUMN')}"
        f"; or, if all of them do, pass {option('terminated', True)}"
    )
    if share > _LARGEST_LOSS or is_final_payment:
        raise InputError(
            f"{share:.0%} of the reward is in the episodes' last rows. Those count as time limits, "
            f"and have no successor, so that reward would be lost. {remedy}"
        )
    lengths = np.diff(np.flatnonzero(is_end), prepend=-1)
    if lengths.max() > 2 * np.median(lengths) or lengths.min() < np.median(lengths) / 2:
        _log.warning(
            "The episodes have %d to %d rows, and each one's end counts as a time limit. Do they "
            "end for good? %s.",
            lengths.min(),
            lengths.max(),
            remedy,
        )
