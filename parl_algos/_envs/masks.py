"""Action masks: how a space lays them out, and how they are checked."""

import itertools
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_algos._base.spaces import map_space, parts_of
from parl_algos._base.types import Nest
from parl_algos._envs.vector import ResumableVectorEnv
from parl_algos.errors import InputError

MASK = "action_mask"
"""The key of the legal actions, in an observation, an info or a step's extras."""
NEXT_MASK = "next_action_mask"
"""The key of those in a step's true successor: after a time limit, the episode's final state."""
_SEQUENCES = (spaces.Tuple, spaces.MultiDiscrete)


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


def sample_legal(space: spaces.Space, mask: np.ndarray) -> Nest:
    """Draw one action that a row of flags allows, with the space's own generators."""
    choices = iter(np.split(mask, np.cumsum(choice_sizes(space))[:-1]))

    def draw(leaf: spaces.Space) -> object:
        legal = [np.flatnonzero(next(choices)) for _ in choice_sizes(leaf)]
        if not legal:
            return leaf.sample()
        chosen = np.array([leaf.np_random.choice(options) for options in legal])
        return (chosen.reshape(leaf.shape or ()) + getattr(leaf, "start", 0)).astype(leaf.dtype)

    return map_space(draw, space)


def call_copies(env: gymnasium.vector.VectorEnv, method: str, *arguments: object) -> list[Any]:
    """Call a method of each copy's wrappers. Atari and foreign vectors have none."""
    if isinstance(env, ResumableVectorEnv) and hasattr(env, "call"):
        return list(env.call(method, *arguments))
    return []


def report_action_masks(
    env: gymnasium.vector.VectorEnv, *, final: bool, any_name: bool = True
) -> np.ndarray | None:
    """Have ``env`` put masks in its infos; return the current ones, ``[N, M]``, if it has any."""
    return stack_masks(call_copies(env, "report_action_masks", final, any_name))


def stack_masks(masks: list[Any]) -> np.ndarray | None:
    """Return the copies' first masks as ``[N, M]``, or None if no copy has one."""
    lacking = [index for index, mask in enumerate(masks) if mask is None]
    if len(lacking) == len(masks):
        return None
    if lacking:
        raise InputError(
            f"copy {lacking[0]} has no action mask after its reset, though other copies do; give "
            "a mask with every observation"
        )
    return np.stack(masks)
