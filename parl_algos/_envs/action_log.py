"""The actions of one episode, in no more memory than their numbers take.

An array for each step would cost hundreds of bytes, and would lie between Paddle's buffers, where
it keeps the heap from reusing their space.
"""

import copy
from typing import Any, Protocol

import numpy as np
from gymnasium import Space, spaces

from parl_algos._base.spaces import as_sample, parts_of
from parl_algos._base.types import NestLike


class ActionLog(Protocol):
    """A column for each leaf of an action space."""

    def append(self, action: Any, /) -> None:
        """Add a copy of one action."""

    def stacked(self) -> np.ndarray | list:
        """Return the columns, ``[T, ...]``. A dict's or a tuple's parts form a list."""


def action_log(space: Space) -> ActionLog:
    """Return an empty log."""
    if isinstance(space, spaces.Discrete):
        return _Choices()
    parts = parts_of(space)
    if parts is not None:
        return _Parts(parts)
    return _Texts() if isinstance(space, spaces.Text) else _Numbers()


def action_at(space: Space, stacked: np.ndarray | list, t: int) -> NestLike:
    """Return the action of step ``t`` from what :meth:`ActionLog.stacked` gave."""
    if isinstance(space, spaces.Discrete):
        return np.dtype(space.dtype).type(stacked[t])
    parts = parts_of(space)
    if parts is None:
        return copy.copy(stacked[t])
    columns = dict(zip(parts, stacked, strict=True))
    return as_sample(space, {key: action_at(part, columns[key], t) for key, part in parts.items()})


class _Choices:
    def __init__(self) -> None:
        self._choices: list[int] = []

    def append(self, action: int) -> None:
        self._choices.append(int(action))

    def stacked(self) -> np.ndarray:
        return np.array(self._choices)


class _Texts:
    def __init__(self) -> None:
        self._texts: list[str] = []

    def append(self, action: str) -> None:
        self._texts.append(action)

    def stacked(self) -> list[str]:
        return list(self._texts)


class _Numbers:
    """Not cast to the space's dtype: a replay needs the very numbers that were given."""

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._dtype: np.dtype = np.dtype(np.bool_)
        self._shape: tuple[int, ...] = ()
        self._count = 0

    def append(self, action: NestLike) -> None:
        row = np.asarray(action)
        if row.dtype != self._dtype:
            self._widen(np.promote_types(self._dtype, row.dtype))
            row = row.astype(self._dtype)
        self._bytes += row.tobytes()
        self._shape = row.shape
        self._count += 1

    def stacked(self) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype).reshape(self._count, *self._shape).copy()

    def _widen(self, dtype: np.dtype) -> None:
        if dtype != self._dtype:
            earlier = np.frombuffer(self._bytes, self._dtype).astype(dtype)
            self._bytes, self._dtype = bytearray(earlier.tobytes()), dtype


class _Parts:
    def __init__(self, parts: dict[Any, Space]) -> None:
        self._logs = {key: action_log(part) for key, part in parts.items()}

    def append(self, action: Any) -> None:
        for key, log in self._logs.items():
            log.append(action[key])

    def stacked(self) -> list:
        return [log.stacked() for log in self._logs.values()]
