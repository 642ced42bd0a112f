"""Read one value that an environment returned: as it should be, or with a fault that names it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, SupportsFloat

import numpy as np
from gymnasium import Space

from parl_algos._base.fit import as_numbers, fit_array
from parl_algos._base.spaces import ARRAY_KINDS, kind_of, parts_of
from parl_algos._envs.types import Info
from parl_algos.data import ArraySpec, spec_from_space
from parl_algos.errors import InputError, NonFiniteError, UserError

LARGEST_REWARD = float(np.finfo(np.float32).max)
"""Training is in float32, where anything larger is infinite."""
# Up to this many numbers, a Python loop is quicker than the set-up of NumPy's comparisons.
_FEW = 40

Reader = Callable[[Any], Any]
"""Returns an observation in its space's structure, shapes and dtypes, or raises a ``Fault``."""


class Fault(Exception):
    """A value that cannot be used. Whoever knows the copy and the step raises :meth:`at`."""

    def __init__(self, problem: str, kind: type[Exception] = InputError) -> None:
        super().__init__(problem)
        self._kind = kind

    def at(self, where: str) -> Exception:
        """Return the error for the user."""
        return self._kind(f"{where}: {self}")


class Reporter(Protocol):
    """Hears of values that are wrong, but can be used."""

    def near_miss(self, topic: str, problem: str) -> None:
        """A value had to be interpreted."""

    def out_of_bounds(self, topic: str, problem: str) -> None:
        """An observation lay outside its space."""


def read_reward(value: object, reporter: Reporter) -> float:
    """Return any single number as a float."""
    expected = f"reward must be a finite number, got {brief(value)}"
    try:
        single: Any = np.asarray(value).item()
        if not isinstance(single, SupportsFloat | str):
            raise Fault(expected)
        reward = float(single)
    except (OverflowError, TypeError, ValueError):
        raise Fault(expected) from None
    if not abs(reward) <= LARGEST_REWARD:
        raise Fault(expected, NonFiniteError)
    if isinstance(single, str):
        reporter.near_miss("reward", f"reward is the text {brief(value)}; it is read as a number")
    return reward


def read_flag(name: str, value: object, reporter: Reporter) -> bool:
    """Return a bool for a bool, 0 or 1, or an array of one of those; for some others, warn too."""
    expected = f"{name} must be a bool, got {brief(value)}"
    try:
        single = np.asarray(value).item()
    except (TypeError, ValueError):
        raise Fault(expected) from None
    is_number = isinstance(single, int | float)
    if is_number and single in (0, 1):
        return bool(single)
    is_placeholder = single is None or single == {}
    is_count = isinstance(single, int) and single > 0
    if not (is_placeholder or is_count):
        raise Fault(expected)
    reporter.near_miss(name, f"{expected}; it counts as {bool(single)}")
    return bool(single)


def read_info(value: object) -> Info:
    """Return any mapping, or ``None``, as a dict."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise Fault(f"info must be a dict, got {brief(value)}")
    return dict(value)


def observation_reader(
    space: Space, reporter: Reporter, *, terminal: bool = False, path: str = "observation"
) -> Reader:
    """Return the reader of ``space``; with ``terminal``, for states that end an episode."""
    parts = parts_of(space)
    if parts is not None:
        readers = {
            key: observation_reader(part, reporter, terminal=terminal, path=f"{path}[{key!r}]")
            for key, part in parts.items()
        }
        nest = _NestReader(path, readers, reporter)
        return nest.read_dict if kind_of(space) == "Dict" else nest.read_tuple
    if kind_of(space) in ARRAY_KINDS:
        return _ArrayReader(path, space, reporter, terminal).read
    return _unchecked


def brief(value: object) -> str:
    """Spell a value on one short line."""
    if isinstance(value, np.ndarray) and value.size > 4:
        return f"an array of shape {value.shape}"
    text = " ".join(str(value).split()) if isinstance(value, np.number) else repr(value)
    return " ".join(text[:60].split())


def _unchecked(value: object) -> object:
    """Pass on a sample of a space such as ``Text``, which has no fixed shape."""
    return value


class _NestReader:
    def __init__(self, path: str, readers: dict[Any, Reader], reporter: Reporter) -> None:
        self._path, self._readers, self._reporter = path, readers, reporter

    def read_dict(self, value: Any) -> dict[str, Any]:
        parts = self._read_parts(value, "a dict")
        if not isinstance(value, Mapping) or len(value) == len(parts):
            return parts
        unknown = [key for key in value if key not in parts]
        self._report_unused(f"the keys {brief(unknown)}")
        return {**value, **parts}  # One of them may be an action mask.

    def read_tuple(self, value: Any) -> tuple[Any, ...]:
        parts = self._read_parts(value, f"a tuple of {len(self._readers)}")
        if isinstance(value, Sequence | np.ndarray) and len(value) > len(parts):
            self._report_unused(f"items after the first {len(parts)}")
        return tuple(parts.values())

    def _read_parts(self, value: Any, expected: str) -> dict[Any, Any]:
        parts = {}
        for key, read in self._readers.items():
            try:
                part = value[key]
            except (LookupError, TypeError, ValueError):
                got = f"the keys {brief(list(value))}" if isinstance(value, Mapping) else None
                raise Fault(
                    f"{self._path}[{key!r}] is missing: {self._path} must be {expected}, "
                    f"got {got or brief(value)}"
                ) from None
            parts[key] = read(part)
        return parts

    def _report_unused(self, what: str) -> None:
        problem = f"{self._path} has {what}, which its space lacks, so the policy does not see them"
        self._reporter.near_miss(f"unused {self._path}", problem)


class _ArrayReader:
    """One comparison with the bounds finds NaN and infinity too, since it holds for neither."""

    def __init__(self, path: str, space: Space, reporter: Reporter, terminal: bool) -> None:
        self._path, self._reporter, self._terminal = path, reporter, terminal
        self._is_choice = kind_of(space) in ("Discrete", "MultiDiscrete")
        self._spec = spec_from_space(space)
        self._shape = self._spec.shape
        # NumPy's one instance of the dtype, so that comparing identities is enough.
        self._dtype = np.dtype(self._spec.dtype.name)
        self._watch_bounds(self._spec.minimum, self._spec.maximum)

    def read(self, value: Any) -> np.ndarray:
        if (
            type(value) is not np.ndarray
            or value.dtype is not self._dtype
            or value.shape != self._shape
        ):
            value = self._converted(value)
        if self._few_bounds:
            numbers = value.tolist()
            for index, low, high in self._few_bounds:
                if not low <= numbers[index] <= high:
                    return self._outside(value)
        elif self._can_be_outside and not self._inside(value).all():
            return self._outside(value)
        return value

    def _watch_bounds(self, low: np.ndarray, high: np.ndarray) -> None:
        lowest, highest = _finite_range(self._dtype)
        self._low = np.maximum(low, lowest)
        self._high = np.minimum(high, highest)
        spans_dtype = (self._low == lowest).all() and (self._high == highest).all()
        self._can_be_outside = self._dtype.kind == "f" or not spans_dtype
        self._few_bounds: list[tuple[int, float, float]] = []
        if len(self._shape) == 1 and self._shape[0] <= _FEW:
            lows = np.broadcast_to(self._low, self._shape).tolist()
            highs = np.broadcast_to(self._high, self._shape).tolist()
            self._few_bounds = list(zip(range(len(lows)), lows, highs, strict=True))

    def _inside(self, array: np.ndarray) -> np.ndarray:
        return (array >= self._low) & (array <= self._high)

    def _converted(self, value: object) -> np.ndarray:
        """Add or drop axes of length 1, and cast without losing more than a float's precision."""
        try:
            given = as_numbers(self._path, value)
        except UserError:
            expected = f"a {self._dtype} array of shape {self._shape}"
            raise Fault(f"{self._path} must be {expected}, got {brief(value)}") from None
        if given.shape != self._shape:
            if given.squeeze().shape != tuple(size for size in self._shape if size != 1):
                raise Fault(f"{self._path} must have the shape {self._shape}, got {given.shape}")
            given = given.reshape(self._shape)
        if given.dtype == self._dtype or self._dtype.kind == "f":
            with np.errstate(over="ignore"):  # What overflows is named as infinite.
                return given.astype(self._dtype, copy=False)
        self._check_finite(given)
        try:
            return fit_array(self._path, given, ArraySpec(self._shape, self._dtype))
        except InputError as error:
            raise Fault(f"{error}; give the space the dtype of its values") from None

    def _outside(self, array: np.ndarray) -> np.ndarray:
        self._check_finite(array)
        name, index = self._first(~self._inside(array))
        low = np.broadcast_to(self._spec.minimum, self._shape)[index]
        high = np.broadcast_to(self._spec.maximum, self._shape)[index]
        problem = f"{name} must be finite and within [{low:g}, {high:g}], got {array[index]!s}"
        if self._is_choice and not self._terminal:
            raise Fault(problem)
        self._reporter.out_of_bounds(f"bounds of {self._path}", problem)
        if self._is_choice:
            # Nothing bootstraps from a terminal state, but a one-hot code of it must exist.
            return np.asarray(np.clip(array, self._low, self._high))
        self._watch_bounds(*_finite_range(self._dtype))  # Once is enough.
        return array

    def _check_finite(self, array: np.ndarray) -> None:
        wrong = ~np.isfinite(array)
        if wrong.any():
            name, index = self._first(wrong)
            raise Fault(f"{name} must be finite, got {array[index]}", NonFiniteError)

    def _first(self, wrong: np.ndarray) -> tuple[str, tuple[int, ...]]:
        """Return the name and the index of the first number that is ``wrong``."""
        index = [int(i) for i in np.unravel_index(np.argmax(wrong), self._shape)]
        return f"{self._path}{index or ''}", tuple(index)


def _finite_range(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    if dtype.kind == "b":
        return np.array(False), np.array(True)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.array(limits.min, dtype), np.array(limits.max, dtype)
