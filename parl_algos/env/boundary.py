"""The one check of what a copy of an environment returns. All code above it trusts the values."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space

from parl_algos._base.messages import warn
from parl_algos._base.nest import Nest, NestLike
from parl_algos.data import ArraySpec, spec_from_space
from parl_algos.data.spaces import ARRAY_KINDS, kind_of, map_space, parts_of
from parl_algos.data.specs import as_numbers, fit_array
from parl_algos.env.infos import Info, Options
from parl_algos.env.legacy_gym import all_layers, as_five_values, as_pair, takes_options
from parl_algos.errors import InputError, NonFiniteError, UserError

LARGEST_REWARD = float(np.finfo(np.float32).max)
"""Training is in float32, where anything larger is infinite."""
# Up to this many numbers, a Python loop is quicker than the set-up of NumPy's comparisons.
_FEW = 40

Reader = Callable[[Any], Any]
"""Returns an observation in its space's structure, shapes and dtypes, or raises a ``Fault``."""

_FLOATS = frozenset((float, np.float32, np.float64))
_BOOLS = frozenset((bool, np.bool_))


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
        return ArrayReader(path, space, reporter, terminal).read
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


class ArrayReader:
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
            if self._needs_only_be_finite and math.isfinite(sum(numbers)):
                return value
            for index, low, high in self._few_bounds:
                if not low <= numbers[index] <= high:
                    return self._outside(value)
        elif self._can_be_outside and not self._inside(value).all():
            return self._outside(value)
        return value

    def screen(self, rows: Sequence[Any] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``rows`` as a new batch, and a bool for each that :meth:`read` must replace."""
        shape = (len(rows), *self._shape)
        try:
            is_of_objects = isinstance(rows, np.ndarray) and rows.dtype.hasobject
            given = as_numbers(self._path, list(rows) if is_of_objects else rows)
        except UserError:
            given = None
        if given is None or _long_axes(given.shape[1:]) != _long_axes(self._shape):
            return np.zeros(shape, self._dtype), np.ones(len(rows), bool)
        given = given.reshape(shape)
        with np.errstate(over="ignore", invalid="ignore"):
            batch = given.astype(self._dtype, order="C")
        if not self._can_be_outside and given.dtype == self._dtype:
            return batch, np.zeros(len(rows), bool)
        is_sound = self._inside(batch)
        if self._dtype.kind != "f":
            is_sound &= batch == given
        if is_sound.all():
            return batch, np.zeros(len(rows), bool)
        return batch, np.asarray(~is_sound.reshape(len(rows), -1).all(axis=1))

    def _watch_bounds(self, low: np.ndarray, high: np.ndarray) -> None:
        lowest, highest = _finite_range(self._dtype)
        self._low = np.maximum(low, lowest)
        self._high = np.minimum(high, highest)
        spans_dtype = (self._low == lowest).all() and (self._high == highest).all()
        self._can_be_outside = self._dtype.kind == "f" or not spans_dtype
        self._needs_only_be_finite = bool(spans_dtype)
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
            if _long_axes(given.shape) != _long_axes(self._shape):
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


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _finite_range(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    if dtype.kind == "b":
        return np.array(False), np.array(True)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.array(limits.min, dtype), np.array(limits.max, dtype)


class Inspector:
    """Reads the values of one copy, and names the copy and the step in errors and warnings.

    Attributes:
        copy: The copy's number in the whole run.
        episode: The number of its episode, from 1.
        step: That of the step in the episode; 0 is the reset.
        refuses_out_of_bounds: Whether an observation outside its bounds is an error.
    """

    def __init__(self, observation_space: gymnasium.Space, copy: int) -> None:
        self.copy, self.episode, self.step = copy, 0, 0
        self.refuses_out_of_bounds = False
        self._read_obs = observation_reader(observation_space, self)
        self._read_terminal_obs = observation_reader(observation_space, self, terminal=True)
        self._topics: set[str] = set()

    def begin_episode(self, obs: object, info: object) -> tuple[Nest, Info]:
        """Return the results of a reset: in the space's shapes and dtypes, and a dict."""
        self.episode, self.step = self.episode + 1, 0
        try:
            return self._read_obs(obs), read_info(info)
        except Fault as fault:
            raise fault.at(self.where()) from None

    def take_step(self, result: Any) -> tuple[Nest, float, bool, bool, Info]:
        """Return the results of a step, as five values of the types that Gymnasium names."""
        self.step += 1
        try:
            # This runs for every step of every copy, so sound values make no further call.
            if type(result) is not tuple or len(result) != 5:
                result = _five_values(result)
            obs, reward, terminated, truncated, info = result
            if type(reward) not in _FLOATS or not abs(reward) <= LARGEST_REWARD:
                reward = read_reward(reward, self)
            if type(terminated) not in _BOOLS:
                terminated = read_flag("terminated", terminated, self)
            if type(truncated) not in _BOOLS:
                truncated = read_flag("truncated", truncated, self)
            if type(info) is not dict:
                info = read_info(info)
            obs = self._read_terminal_obs(obs) if terminated else self._read_obs(obs)
        except Fault as fault:
            raise fault.at(self.where()) from None
        return obs, reward, terminated, truncated, info

    def where(self) -> str:
        """Name the latest call."""
        reset = "" if self.step else " (reset)"
        return f"copy {self.copy}, episode {self.episode}, step {self.step}{reset}"

    def near_miss(self, topic: str, problem: str) -> None:
        """Warn, the first time."""
        if topic not in self._topics:
            self._topics.add(topic)
            warn(topic, f"In the environment's {self.where()}: {problem}.")

    def out_of_bounds(self, topic: str, problem: str) -> None:
        """Warn the first time, or refuse."""
        if self.refuses_out_of_bounds:
            raise Fault(problem)
        remedy = "If the environment is yours, widen the space or clip the observation"
        self.near_miss(topic, f"{problem}. It is used as it is. {remedy}")


class Boundary(gymnasium.Wrapper):
    """Passes all that one copy returns through an :class:`Inspector`."""

    def __init__(self, env: gymnasium.Env, index: int) -> None:
        super().__init__(env)
        self._inspector = Inspector(env.observation_space, index)
        self._takes_options = takes_options(env)
        # A generator that the environment has set up by itself is left alone.
        self._seeds_core = _lacks_generator(env.unwrapped)
        self._seeds_space = _lacks_generator(env.observation_space)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Nest, Info]:
        if seed is not None:
            self._seed_generators(seed)
        if self._takes_options:
            result = self.env.reset(seed=seed, options=options)
        elif options:
            raise InputError("the environment's reset takes no options; leave them out")
        else:
            result = self.env.reset(seed=seed)
        return self._inspector.begin_episode(*as_pair(result, self.env.observation_space))

    def step(self, action: NestLike) -> tuple[Nest, float, bool, bool, Info]:
        if isinstance(action, dict | tuple):
            # Gymnasium's batches sort a dict's keys, and an environment may count on its own order.
            action = map_space(lambda _, leaf: leaf, self.action_space, action)
        try:
            result = self.env.step(action)
        except SystemExit as stop:
            if stop.code:
                raise
            # With that exit code, an unfinished run would pass for a finished one.
            raise InputError(
                f"the environment called exit after {self._inspector.where()}"
            ) from stop
        return self._inspector.take_step(result)

    def copy_number(self) -> int:
        """Return this copy's number in the whole run."""
        return self._inspector.copy

    def refuse_out_of_bounds(self) -> None:
        """Raise an error, where training only warns."""
        self._inspector.refuses_out_of_bounds = True

    def declared_step_limit(self) -> int | None:
        """Return the step at which a ``TimeLimit`` ends each episode, if there is one."""
        limits = [getattr(layer, "_max_episode_steps", None) for layer in all_layers(self.env)]
        return min(
            (limit for limit in limits if isinstance(limit, int) and limit > 0), default=None
        )

    def _seed_generators(self, seed: int) -> None:
        """Stand in for a forgotten ``super().reset(seed=seed)``, and for seeding the space."""
        if self._seeds_core:
            gymnasium.Env.reset(self.env.unwrapped, seed=seed)
        if self._seeds_space:
            self.env.observation_space.seed(seed + 2)  # The action space gets seed + 1.


def _lacks_generator(owner: object) -> bool:
    return getattr(owner, "_np_random", True) is None


def _five_values(result: object) -> Sequence[object]:
    result = as_five_values(result)
    if isinstance(result, tuple | list) and len(result) == 5:
        return result
    got = f"{len(result)} values" if isinstance(result, tuple | list) else brief(result)
    raise Fault(f"step must return (observation, reward, terminated, truncated, info), got {got}")
