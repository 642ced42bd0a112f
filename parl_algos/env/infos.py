"""Infos: batch those of the copies in Gymnasium's layout, whatever they hold."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from gymnasium import Space

from parl_algos._base.workers import can_send

Info: TypeAlias = dict[str, Any]
"""The dict that ``reset`` and ``step`` return."""

Options: TypeAlias = dict[str, Any] | None
"""The ``options`` of ``reset``."""

InfoValue: TypeAlias = int | float | str | None
"""What a table can hold of an entry."""

# A dict that lies deeper, or inside itself, is passed on whole, as any other object is.
_DEEPEST = 32
_NUMBERS = (bool, int, float, np.bool_, np.number, np.ndarray)


class EitherEnv(Protocol):
    """An environment of Gymnasium or of gym, whose methods' signatures differ between releases."""

    observation_space: Space
    action_space: Space

    @property
    def reset(self) -> Callable[..., Any]: ...

    @property
    def step(self) -> Callable[..., Any]: ...

    @property
    def render(self) -> Callable[..., Any]: ...


def batch_infos(infos: Sequence[Info]) -> Info:
    """Return a column ``[N, ...]`` for each key, and under ``_key`` which copies have it.

    Numbers and arrays of one shape form a numeric column, with zeros for copies that lack them.
    Dicts are batched in turn. Anything else, and any mixture, forms a column of objects.
    """
    return _batch(dict(enumerate(infos)), len(infos), ()) if any(infos) else {}


def map_info(function: Callable[[object], object], info: Info, outer: tuple[int, ...] = ()) -> Info:
    """Apply ``function`` to each value of an info, and of the dicts inside it."""
    outer = (*outer, id(info))
    return {
        key: map_info(function, value, outer) if _is_nested(value, outer) else function(value)
        for key, value in info.items()
    }


def snapshot(info: Info) -> Info:
    """Return an info that the environment's later writes to its dicts, lists and arrays miss."""
    return map_info(_detached, info)


def final_info(infos: Mapping[str, Any], index: int) -> Info:
    """Return the info with which copy ``index`` has just ended an episode, from a batch."""
    finals = infos.get("final_info")
    if isinstance(finals, dict):
        return info_row(finals, index)
    return {} if finals is None else finals[index] or {}


def take_infos(batch: Mapping[Any, Any], copies: np.ndarray, count: int) -> Info:
    """Return the rows of some ``copies``, from the infos of ``count``, in Gymnasium's layout.

    A simulator may leave out the marks ``_key``, and give one value for all copies.
    """
    taken: Info = {}
    for key, column in batch.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in batch:
            continue
        if isinstance(column, Mapping):
            taken[key] = take_infos(column, copies, count)
        elif isinstance(column, list | tuple) and len(column) == count:
            taken[key] = _column(dict(enumerate(column[copy] for copy in copies)), len(copies))
        elif tuple(getattr(column, "shape", ()))[:1] == (count,):
            taken[key] = np.asarray(column)[copies]
        else:
            taken[key] = _column({0: column}, 1).repeat(len(copies), axis=0)
        marks = batch.get(f"_{key}")
        has_marks = isinstance(marks, np.ndarray) and marks.shape == (count,)
        taken[f"_{key}"] = marks[copies] if has_marks else np.ones(len(copies), bool)  # type: ignore[index]
    return taken


def info_value(info: Mapping[str, Any], key: str) -> InfoValue:
    """Return a number or a text for a key, or for a path such as ``costs.fuel``, or else None."""
    if key not in info:
        for outer, inner in info.items():  # A key may have dots of its own.
            if isinstance(inner, Mapping) and key.startswith(f"{outer}."):
                value = info_value(inner, key.removeprefix(f"{outer}."))
                if value is not None:
                    return value
        return None
    value = info[key]
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, bool):
        return int(value)
    return value if isinstance(value, int | float | None) else str(value)


def info_values(batch: Info, key: str, count: int) -> list[InfoValue]:
    """Return the :func:`info_value` of each of ``count`` rows; of numbers, all at once."""
    holders = [name for name in batch if key == name or key.startswith(f"{name}.")]
    if not holders:
        return [None] * count
    column = batch[holders[0]]
    if len(holders) == 1 and isinstance(column, dict) and key != holders[0]:
        return info_values(column, key.removeprefix(f"{holders[0]}."), count)
    is_numeric = isinstance(column, np.ndarray) and column.dtype.kind in "biuf"
    if holders == [key] and is_numeric and column.size == count:
        numbers = (column.astype(int) if column.dtype == bool else column).ravel().astype(object)
        numbers[~batch[f"_{key}"].astype(bool)] = None
        return numbers.tolist()
    return [info_value(info_row(batch, row), key) for row in range(count)]


def sendable(info: Info) -> Info:
    """Return an info in which what cannot leave this process is the name of its type."""
    return map_info(_sendable, info)


def has_lives(info: Mapping[str, Any]) -> bool:
    """Say whether a batch of infos counts each copy's lives, and does not just use the word."""
    lives = info.get("lives")
    return isinstance(lives, np.ndarray) and lives.ndim == 1 and lives.dtype.kind in "biuf"


def _batch(infos: dict[int, Info], count: int, outer: tuple[int, ...]) -> Info:
    by_key: dict[Any, dict[int, object]] = {}
    for index, info in infos.items():
        for key, value in info.items():
            by_key.setdefault(key, {})[index] = value
    is_top = not outer
    outer = (*outer, id(next(iter(infos.values()))))
    batch: Info = {}
    for key, values in by_key.items():
        if is_top and key == "final_obs":
            batch[key] = _objects(values, count)
        elif all(_is_nested(value, outer) for value in values.values()):
            batch[key] = _batch(values, count, outer)  # type: ignore[arg-type]
        else:
            batch[key] = _column(values, count)
        has_key = np.zeros(count, np.bool_)
        for index in values:
            has_key[index] = True
        batch.setdefault(f"_{key}", has_key)  # The environment may use that name itself.
    return batch


def info_row(batch: Info, index: int) -> Info:
    """Return one copy's info, from a batch in Gymnasium's layout."""
    row = {}
    for key, column in batch.items():
        has_key = batch.get(f"_{key}")
        if isinstance(has_key, np.ndarray) and has_key[index]:
            value = info_row(column, index) if isinstance(column, dict) else column[index]
            row[key] = value.item() if isinstance(value, np.generic) else value
    return row


def _sendable(value: object) -> object:
    is_numbers = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
    if is_numbers or type(value) in (bool, int, float, str) or can_send(value):
        return value
    return f"<{type(value).__name__}>"


def _is_nested(value: object, outer: tuple[int, ...]) -> bool:
    return isinstance(value, dict) and len(outer) < _DEEPEST and id(value) not in outer


def _column(values: dict[int, object], count: int) -> np.ndarray:
    if not all(isinstance(value, _NUMBERS) for value in values.values()):
        return _objects(values, count)
    try:
        rows = np.array(list(values.values()))
    except (TypeError, ValueError):  # The arrays differ in shape, or in kind.
        return _objects(values, count)
    if len(rows) == count:
        return rows
    column = np.zeros((count, *rows.shape[1:]), rows.dtype)
    column[list(values)] = rows
    return column


def _objects(values: dict[int, object], count: int) -> np.ndarray:
    column = np.empty(count, object)
    for index, value in values.items():
        column[index] = _detached(value)
    return column


def _detached(value: object) -> object:
    return copy.copy(value) if isinstance(value, np.ndarray | list) else value
