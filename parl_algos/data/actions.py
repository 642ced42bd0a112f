"""Actions: the map from a policy's [-1, 1] to an environment's units, and the layout of masks."""

import itertools
import math
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from parl_algos._base.nest import Nest, leaves
from parl_algos.data.spaces import map_space, parts_of, start_of
from parl_algos.errors import InputError, InputTypeError

MASK = "action_mask"
"""The key of the legal actions, in an observation, an info or a step's extras."""
NEXT_MASK = "next_action_mask"
"""The key of those in a step's true successor: after a time limit, the episode's final state."""
_SEQUENCES = (spaces.Tuple, spaces.MultiDiscrete)


class ActionScaler:
    """Scale each bounded dimension of a Box by its own bounds, and leave the others alone.

    Attributes:
        bounded: Whether every dimension has two finite bounds.
        center: The middle of each dimension, float32; 0 where it lacks a bound.
        half_range: Half its width, float32; 1 where it lacks a bound.
        low: The space's lower bounds, float32, possibly infinite.
        high: Its upper bounds.
    """

    def __init__(self, box_space: spaces.Box) -> None:
        if not isinstance(box_space, spaces.Box):
            raise InputTypeError(f"only Box action spaces can be scaled, got {box_space!r}")
        self._space = box_space
        with np.errstate(over="ignore"):
            self.low = box_space.low.astype(np.float32)
            self.high = box_space.high.astype(np.float32)
        # Many environments spell "no bound" as the largest float32.
        largest = np.finfo(np.float32).max
        finite = box_space.bounded_below & box_space.bounded_above
        finite = finite & (self.low > -largest) & (self.high < largest)
        self.bounded = bool(finite.all())
        low = np.where(finite, box_space.low.astype(np.float64), -1.0)
        high = np.where(finite, box_space.high.astype(np.float64), 1.0)
        self.center = np.asarray((high + low) / 2, np.float32)
        self.half_range = np.asarray((high - low) / 2, np.float32)
        self._divisor = np.where(self.half_range > 0, self.half_range, np.float32(np.inf))
        self._spans_unit_range = not self.center.any() and bool((self.half_range == 1).all())
        # The space's own bounds: their float32 copies may lie just outside a float64 space. With
        # the axes of a batch, NumPy takes a third of the time for one row.
        self._lowest = box_space.low[None]
        self._highest = box_space.high[None]
        self._whole = box_space.low.dtype.kind != "f"

    def to_env(self, action: ArrayLike) -> np.ndarray:
        """Return ``clip(center + half_range * action, low, high)`` in the space's dtype.

        Takes one action or a batch. A space of integers gets the nearest integer.
        """
        return self.batch_to_env(self._checked(action)[None])[0, ...]

    def batch_to_env(self, actions: np.ndarray) -> np.ndarray:
        """As :meth:`to_env`, for an array that is known to be a batch."""
        if not (self._spans_unit_range and actions.dtype == np.float32):
            actions = self.center + self.half_range * actions
        if self._whole:
            actions = np.rint(actions)
        clipped = np.minimum(np.maximum(actions, self._lowest), self._highest)
        return np.asarray(clipped, self._space.dtype)

    def from_env(self, action: ArrayLike) -> np.ndarray:
        """Undo ``to_env``, as float32 and without clipping. A dimension of no width gives 0."""
        return np.asarray((self._checked(action) - self.center) / self._divisor, np.float32)

    def _checked(self, action: ArrayLike) -> np.ndarray:
        array, shape = np.asarray(action), self.center.shape
        if shape and array.shape[-len(shape) :] != shape:
            raise InputError(
                f"action must have the shape {shape}, or be a batch of such, got {array.shape}"
            )
        return array


def choice_sizes(space: spaces.Space) -> list[int]:
    """Return the number of options of each discrete choice in an action, in the space's order."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * spaces.flatdim(space)
    parts = parts_of(space) or {}
    return [size for part in parts.values() for size in choice_sizes(part)]


def _choice_names(name: str, space: spaces.Space) -> list[str]:
    """Return how Python would index each of those choices."""
    parts = parts_of(space)
    if parts is not None:
        names = [_choice_names(f"{name}[{key!r}]", part) for key, part in parts.items()]
        return list(itertools.chain(*names))
    indices = np.ndindex(space.shape or ()) if choice_sizes(space) else ()
    return [f"{name}{list(index) or ''}" for index in indices]


class MaskLayout:
    """A mask is one row of flags: the options of each discrete choice, one choice after another."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._sizes = choice_sizes(space)
        self._starts = np.cumsum([0, *self._sizes[:-1]])
        self.size = sum(self._sizes)

    def read(self, name: str, mask: object, outer: tuple[int, ...] = ()) -> np.ndarray:
        """Return a new bool array ``[*outer, size]`` that leaves an option of every choice."""
        flags = self._as_flags(name, mask, outer)
        has_option = np.logical_or.reduceat(flags, self._starts, axis=-1)
        if not has_option.all():
            *row, choice = np.argwhere(~has_option)[0].tolist()
            in_row = f" in row {row[0]}" if row else ""
            names = _choice_names("action", self.space)
            of_choice = f" for {names[choice]}" if len(names) > 1 else ""
            raise InputError(
                f"{name} has no legal action{of_choice}{in_row}; leave one legal, or end the "
                "episode there"
            )
        return flags

    def read_final(self, name: str, mask: object, outer: tuple[int, ...] = ()) -> np.ndarray:
        """As :meth:`read`, where an episode has ended: a choice with no option gets them all."""
        flags = self._as_flags(name, mask, outer)
        has_option = np.logical_or.reduceat(flags, self._starts, axis=-1)
        return flags | np.repeat(~has_option, self._sizes, axis=-1)

    def _as_flags(self, name: str, mask: object, outer: tuple[int, ...]) -> np.ndarray:
        if not self.size:
            raise InputError(f"{name} needs discrete actions, but the space is {self.space}")
        return _flags(name, mask, self.space, outer)


def _flags(name: str, mask: object, space: spaces.Space, outer: tuple[int, ...]) -> np.ndarray:
    """Return the flags for ``space``. Each part of a mask is held to its own part of the space."""
    parts = _split(name, mask, space)
    if parts is not None:
        flags = [_flags(f"part {key!r} of {name}", *part, outer) for key, part in parts.items()]
        return np.concatenate(flags, axis=-1)
    try:
        array = np.asarray(mask)
    except ValueError:
        array = np.asarray(None)
    is_numeric = array.dtype.kind in "biuf"
    if not (array.dtype == bool or (is_numeric and ((array == 0) | (array == 1)).all())):
        raise InputError(
            f"{name} must hold true or 1 for each legal action, and false or 0 for each "
            f"other, got {mask!r:.120}"
        )
    sizes = choice_sizes(space)
    shape = (*outer, sum(sizes))
    is_row_for_each_choice = {array.shape} == {(*outer, len(sizes), size) for size in sizes}
    if array.shape != shape and not is_row_for_each_choice:
        each = "one flag for each option"
        if isinstance(space, spaces.MultiBinary):
            each = "a flag for 0 and a flag for 1 in each bit"
        raise InputError(f"{name} must have shape {shape}, {each} of {space}, got {array.shape}")
    return array.astype(bool).reshape(shape)


def _split(
    name: str, mask: object, space: spaces.Space
) -> dict[object, tuple[object, spaces.Space]] | None:
    """Pair the parts of a mask with those of ``space``, or return None if it comes whole."""
    parts = parts_of(space)
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        given = dict(mask)
    elif isinstance(mask, tuple) and _is_in_parts(mask) and isinstance(space, _SEQUENCES):
        given = dict(enumerate(mask))
        parts = parts or dict(enumerate(map(spaces.Discrete, choice_sizes(space))))
    else:
        return None
    maskable = {key: part for key, part in (parts or {}).items() if choice_sizes(part)}
    if not maskable.keys() <= given.keys() <= (parts or {}).keys():
        raise InputError(
            f"{name} must have the parts {list(maskable)} of {space}, got {list(given)}"
        )
    return {key: (given[key], part) for key, part in maskable.items()}


def _is_in_parts(mask: tuple[object, ...]) -> bool:
    return not any(np.isscalar(each) for each in mask)


def is_legal(space: spaces.Space, action: Nest, mask: np.ndarray | None) -> bool:
    """Say whether one action lies in ``space``, and a row of flags allows each of its choices."""
    choices: list[int] = []

    def is_inside(leaf: spaces.Space, part: object) -> bool:
        values = np.asarray(part)
        if values.dtype.kind not in "biuf" or values.size != math.prod(leaf.shape or ()):
            return False
        cast = values.astype(leaf.dtype).reshape(leaf.shape or ())
        if choice_sizes(leaf):
            choices.extend(np.ravel(cast - start_of(leaf)).tolist())
        return cast in leaf and np.allclose(cast.ravel(), values.ravel())

    try:
        if not all(leaves(map_space(is_inside, space, action))):
            return False
    except (LookupError, TypeError, ValueError):
        return False
    starts = np.cumsum([0, *choice_sizes(space)])[:-1]
    return mask is None or bool(mask[starts + np.array(choices, int)].all())


def sample_legal(space: spaces.Space, mask: np.ndarray) -> Nest:
    """Draw one action that a row of flags allows, with the space's own generators."""
    choices = iter(np.split(mask, np.cumsum(choice_sizes(space))[:-1]))

    def draw(leaf: spaces.Space) -> object:
        legal = [np.flatnonzero(next(choices)) for _ in choice_sizes(leaf)]
        if not legal:
            return leaf.sample()
        chosen = np.array([leaf.np_random.choice(options) for options in legal])
        return (chosen.reshape(leaf.shape or ()) + start_of(leaf)).astype(leaf.dtype)

    return map_space(draw, space)
