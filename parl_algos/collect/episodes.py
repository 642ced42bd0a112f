"""The episodes that ended: kept as columns, and read as records by whoever asks."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from parl_algos.env.infos import Info, InfoValue, info_row, info_value, info_values


class Episode(NamedTuple):
    """A finished episode: a whole game, at its true score."""

    step: int
    """The step, counted over all copies, on which it ended. No two episodes share one."""
    episode_return: float
    """The sum of the environment's own rewards."""
    episode_length: int
    """Its number of steps."""
    copy: int
    """The environment copy that played it."""
    info: Mapping[str, Any]
    """The ``info`` of its last step. That of an Atari game is empty."""


class Endings(NamedTuple):
    """The fields of the K episodes that one step ended, as arrays ``[K]`` and a batch of infos."""

    steps: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    copies: np.ndarray
    infos: Info


class Episodes(Sequence[Episode]):
    """A sequence of :class:`Episode`. Thousands of copies end too many to make a record of each."""

    def __init__(self, parts: Iterable[Endings | Episode] = ()) -> None:
        self.parts = list(parts)

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Episodes":
        """Return any sequence of episodes as this kind."""
        return episodes if isinstance(episodes, Episodes) else cls(episodes)

    def __len__(self) -> int:
        return sum(len(part.steps) if isinstance(part, Endings) else 1 for part in self.parts)

    @overload
    def __getitem__(self, index: int) -> Episode: ...

    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...

    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        return self._records[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._records == list(other)

    def __repr__(self) -> str:
        return repr(self._records)

    def column(self, field: str) -> list[Any]:
        """Return each episode's ``step``, ``episode_return``, ``episode_length`` or ``copy``."""
        position = Episode._fields.index(field)
        values: list[Any] = []
        for part in self.parts:
            values += np.atleast_1d(part[position]).tolist()  # type: ignore[arg-type]
        return values

    def info_column(self, key: str) -> list[InfoValue]:
        """Return what each episode's last info has for a key, or for a path of keys."""
        values = []
        for part in self.parts:
            if isinstance(part, Endings):
                values += info_values(part.infos, key, len(part.steps))
            else:
                values.append(info_value(part.info, key))
        return values

    @functools.cached_property
    def _records(self) -> list[Episode]:
        records = []
        for part in self.parts:
            if isinstance(part, Episode):
                records.append(part)
                continue
            fields = zip(*(column.tolist() for column in part[:-1]), strict=True)
            for row, (step, score, length, copy) in enumerate(fields):
                records.append(Episode(step, score, length, copy, info_row(part.infos, row)))
        return records
