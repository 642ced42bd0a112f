"""Check what a batch of copies returns. Only a row that stands out is read by itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from parl_algos._base.nest import Nest, NestLike
from parl_algos.data.spaces import as_sample, map_space, parts_of
from parl_algos.env.boundary import (
    LARGEST_REWARD,
    ArrayReader,
    Fault,
    Inspector,
    brief,
    read_flag,
    read_reward,
)
from parl_algos.errors import InputError


class BatchInspector:
    """Gives the results, warnings and errors that an :class:`Inspector` for each copy would.

    Attributes:
        clock: The calls of ``step`` so far.
        steps: Each copy's step in its episode, ``[N]``; 0 is the reset.
    """

    def __init__(self, observation_space: Space, copies: int) -> None:
        self.clock = 0
        self.steps = np.zeros(copies, np.int64)
        self._episodes = np.zeros(copies, np.int64)
        self._space = observation_space
        self._copies = np.arange(copies)
        self._one = Inspector(observation_space, 0)
        self._readers: dict[tuple[str, bool], ArrayReader] = {}

    def begin_episodes(self, chosen: np.ndarray) -> None:
        """Count anew in the copies where the bool ``chosen`` is true."""
        self._episodes += chosen
        self.steps[chosen] = 0

    def begin_step(self, idle: np.ndarray) -> None:
        """Count a step. In the ``idle`` copies, it is a reset."""
        self.clock += 1
        self.steps += 1
        self.begin_episodes(idle)

    def rewards(self, column: object, idle: np.ndarray) -> np.ndarray:
        """Return float64 ``[N]``, which is 0 where a copy was ``idle``."""
        rows = self._rows("reward", column)
        rewards = _as_numbers(rows)
        for copy in np.flatnonzero(~(abs(rewards) <= LARGEST_REWARD) & ~idle).tolist():
            rewards[copy] = self._read(copy, read_reward, rows[copy], self._one)
        rewards[idle] = 0
        return rewards

    def flags(self, name: str, column: object, idle: np.ndarray) -> np.ndarray:
        """Return bool ``[N]``, which is false where a copy was ``idle``."""
        rows = self._rows(name, column)
        if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.ndim == 1:
            return rows & ~idle
        numbers = _as_numbers(rows)
        flags = numbers == 1
        for copy in np.flatnonzero(~flags & (numbers != 0) & ~idle).tolist():
            flags[copy] = self._read(copy, read_flag, name, rows[copy], self._one)
        return flags & ~idle

    def is_one(self, name: str, column: object) -> np.ndarray:
        """Return bool ``[N]``: where a column holds true or 1. Nothing else in it is an error."""
        return _as_numbers(self._rows(name, column)) == 1

    def observations(
        self,
        batch: NestLike,
        chosen: np.ndarray | None = None,
        terminated: np.ndarray | None = None,
        name: str = "observation",
    ) -> Nest:
        """Return new arrays in the space's shapes and dtypes, of all copies or the ``chosen``."""
        copies = self._copies if chosen is None else np.flatnonzero(chosen)

        def read(path: str, space: Space, column: object) -> np.ndarray:
            rows = self._rows(path, column)
            if chosen is not None:
                rows = rows[copies] if isinstance(rows, np.ndarray) else [rows[i] for i in copies]
            return self._read_leaf(path, space, rows, copies, terminated)

        return self._walk(read, name, self._space, batch)

    def final_observations(self, finals: Any, over: np.ndarray, terminated: np.ndarray) -> Nest:
        """As :meth:`observations` of the copies that are ``over``, from ``info["final_obs"]``.

        That is a batch or, as Gymnasium makes it, a sequence with an observation for each of them.
        """
        is_by_copy = isinstance(finals, np.ndarray) and finals.dtype.hasobject
        if not (is_by_copy or isinstance(finals, list)) or parts_of(self._space) is None:
            return self.observations(finals, over, terminated, "info['final_obs']")
        copies = np.flatnonzero(over)
        rows = self._rows("info['final_obs']", finals)
        try:
            columns = map_space(lambda _, *own: list(own), self._space, *(rows[i] for i in copies))
        except (LookupError, TypeError):
            raise self._error(
                f"info['final_obs'] must hold samples of {self._space!s:.80}, got "
                f"{brief(rows[copies[0]])}"
            ) from None

        def read(path: str, space: Space, column: list[object]) -> np.ndarray:
            return self._read_leaf(path, space, column, copies, terminated)

        return self._walk(read, "observation", self._space, columns)

    def _walk(self, read: Any, path: str, space: Space, batch: Any) -> Any:
        parts = parts_of(space)
        if parts is None:
            return read(path, space, batch)
        results = {}
        for key, part in parts.items():
            try:
                column = batch[key]
            except (LookupError, TypeError, ValueError):
                got = f"the keys {list(batch)}" if isinstance(batch, Mapping) else brief(batch)
                raise self._error(
                    f"{path}[{key!r}] is missing: {path} must be a batch of {space!s:.80}, got "
                    f"{got:.200}"
                ) from None
            results[key] = self._walk(read, f"{path}[{key!r}]", part, column)
        return as_sample(space, results)

    def _read_leaf(
        self, path: str, space: Space, rows: Any, copies: np.ndarray, terminated: np.ndarray | None
    ) -> np.ndarray:
        array, stands_out = self._reader(path, space, False).screen(rows)
        for row in np.flatnonzero(stands_out).tolist():
            copy = int(copies[row])
            reader = self._reader(path, space, terminated is not None and bool(terminated[copy]))
            array[row] = self._read(copy, reader.read, rows[row])
        return array

    def _reader(self, path: str, space: Space, terminal: bool) -> ArrayReader:
        if (path, terminal) not in self._readers:
            self._readers[path, terminal] = ArrayReader(path, space, self._one, terminal)
        return self._readers[path, terminal]

    def _read(self, copy: int, read: Any, *arguments: object) -> Any:
        """Read one value, and have any warning or error name its copy and its step."""
        self._one.copy = copy
        self._one.episode = int(self._episodes[copy])
        self._one.step = int(self.steps[copy])
        try:
            return read(*arguments)
        except Fault as fault:
            raise fault.at(self._one.where()) from None

    def _rows(self, name: str, column: Any) -> Any:
        """Return an array or a list with a row for each copy. A tensor becomes an array."""
        rows = column if isinstance(column, list | tuple) else np.asarray(column)
        is_sequence = isinstance(column, list | tuple) or rows.ndim > 0  # type: ignore[union-attr]
        if not is_sequence or len(rows) != len(self._copies):
            raise self._error(
                f"{name} must have a row for each of {len(self._copies)} copies, got "
                f"{brief(column)}"
            )
        return rows

    def _error(self, problem: str) -> InputError:
        return InputError(f"step {self.clock}: {problem}")


def _as_numbers(rows: Any) -> np.ndarray:
    """Return a new float64 for each row, or all NaN if some row is not one plain number."""
    try:
        array = np.asarray(rows)
    except ValueError:
        return np.full(len(rows), np.nan)
    if array.dtype.kind not in "biuf" or array.size != len(rows):
        return np.full(len(rows), np.nan)
    return array.astype(np.float64).ravel()
