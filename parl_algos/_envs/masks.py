"""Action masks: how a space lays them out, and how an environment's are found and checked."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_algos._base.notices import warn
from parl_algos._base.spaces import map_space, parts_of
from parl_algos._base.types import Nest
from parl_algos._envs.boundary import Boundary
from parl_algos._envs.legacy_gym import layers
from parl_algos._envs.vector import ResumableVectorEnv
from parl_algos.errors import InputError

MASK = "action_mask"
"""The key of the legal actions, in an observation, an info or a step's extras."""
NEXT_MASK = "next_action_mask"
"""The key of those in a step's true successor: after a time limit, the episode's final state."""
_SEQUENCES = (spaces.Tuple, spaces.MultiDiscrete)
_MISSPELLINGS = ("action_masks", "actions_mask", "legal_actions", "valid_actions")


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
        self._space, self._sizes = space, choice_sizes(space)
        self._starts = np.cumsum([0, *self._sizes[:-1]])
        self.size = sum(self._sizes)

    def read(self, name: str, mask: object, outer: tuple[int, ...] = ()) -> np.ndarray:
        """Return a new bool array ``[*outer, size]`` that leaves an option of every choice."""
        flags = self._as_flags(name, mask, outer)
        has_option = np.logical_or.reduceat(flags, self._starts, axis=-1)
        if not has_option.all():
            *row, choice = np.argwhere(~has_option)[0].tolist()
            in_row = f" in row {row[0]}" if row else ""
            names = _choice_names("action", self._space)
            of_choice = f" for {names[choice]}" if len(names) > 1 else ""
            raise InputError(
                f"{name} has no legal action{of_choice}{in_row}; leave one legal, or end the "
                "episode there"
            )
        return flags

    def read_final(self, name: str, mask: object) -> np.ndarray:
        """As :meth:`read`, where an episode has ended: a choice with no option gets them all."""
        flags = self._as_flags(name, mask, ())
        has_option = np.logical_or.reduceat(flags, self._starts)
        return flags | np.repeat(~has_option, self._sizes)

    def _as_flags(self, name: str, mask: object, outer: tuple[int, ...]) -> np.ndarray:
        if not self.size:
            raise InputError(f"{name} needs discrete actions, but the space is {self._space}")
        return _flags(name, mask, self._space, outer)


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


class ActionMasks(gymnasium.Wrapper):
    """Finds one copy's masks wherever it offers them, and reports them, checked, in its infos.

    It reads nothing until :meth:`report_action_masks` is called, so that a run without masks is
    never stopped by a bad one.
    """

    def __init__(self, env: Boundary) -> None:
        super().__init__(env)
        self._copy_number, self._step = env.copy_number, 0
        self._latest: tuple[object, Mapping[str, object]] = None, {}
        self._layout = MaskLayout(env.action_space)
        self._reports = self._reports_final = False
        self._source: str | None = None
        self._final_mask = np.ones(self._layout.size, bool)

    def offers_action_mask(self) -> bool:
        """Say whether there is a mask for the latest observation."""
        return self._find_source() is not None

    def report_action_masks(self, final: bool) -> np.ndarray | None:
        """Put masks in every later info, and return the current one, or None if none is offered.

        ``final`` asks for the mask of an episode's final state at a time limit too.
        """
        self._reports, self._reports_final = self._layout.size > 0, final
        self._source = self._find_source()
        return self._current_mask() if self._source else None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the copy."""
        obs, info = self.env.reset(seed=seed, options=options)
        self._latest, self._step = (obs, info), 0
        if self._source:
            # A vector environment resets a copy within its last step, and keeps this info.
            info = {**info, MASK: self._current_mask(), NEXT_MASK: self._final_mask}
        return obs, info

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the copy."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._latest = obs, info
        self._step += 1
        if self._source:
            if terminated or truncated:
                mask = self._final_mask = self._mask_at_end(terminated)
            else:
                mask = self._current_mask()
            info = {**info, MASK: mask, NEXT_MASK: mask}
        elif self._reports and MASK in info:
            raise InputError(
                f"copy {self._copy_number()} gives info[{MASK!r}] at step {self._step}, but gave "
                "none when it was reset; give one there too, even if it allows all, or pass "
                "--no-action-masks"
            )
        return obs, reward, terminated, truncated, info

    def _find_source(self) -> str | None:
        obs, info = self._latest
        if not self._layout.size:
            return None
        if MASK in info:
            return "info"
        if isinstance(obs, Mapping) and MASK in obs:
            return "obs"
        if self._method():
            return "method"
        self._warn_of_near_misses()
        return None

    def _warn_of_near_misses(self) -> None:
        obs, info = self._latest
        holders = {"info": info, "obs": obs if isinstance(obs, Mapping) else {}}
        found = [
            f"{name}[{key!r}]"
            for name, holder in holders.items()
            for key in _MISSPELLINGS
            if key in holder
        ]
        for layer in layers(self.env):
            found += [f"env.{key}" for key in (MASK, "action_masks") if hasattr(layer, key)]
        if found and self._reports:
            warn(
                "mask's name",
                f"{found[0]} is not used as a mask. For that, give flags in info[{MASK!r}], or "
                "from a method action_masks().",
            )

    def _method(self) -> Callable[[], object] | None:
        found = (getattr(layer, "action_masks", None) for layer in layers(self.env))
        return next(filter(callable, found), None)

    def _offered(self) -> tuple[str, object]:
        """Return the mask's name for errors, and the mask, which is None if it is missing."""
        where = f"of copy {self._copy_number()} at step {self._step} of its episode"
        if self._source == "method" and (method := self._method()):
            return f"action_masks() {where}", method()
        holder = self._latest[self._source == "info"]
        mask = holder.get(MASK) if isinstance(holder, Mapping) else None
        return f"{self._source}[{MASK!r}] {where}", mask

    def _current_mask(self) -> np.ndarray:
        name, mask = self._offered()
        if mask is None:
            raise InputError(f"{name} is missing; give a mask with every observation")
        return self._layout.read(name, mask)

    def _mask_at_end(self, terminated: bool) -> np.ndarray:
        # Nothing bootstraps from a terminal state, and many environments have no mask for one.
        if self._reports_final and not terminated:
            name, mask = self._offered()
            if mask is not None:
                return self._layout.read_final(name, mask)
        return np.ones(self._layout.size, bool)


def call_copies(env: gymnasium.vector.VectorEnv, method: str, *arguments: object) -> list[Any]:
    """Call a method of each copy's wrappers. Atari and foreign vectors have none."""
    if isinstance(env, ResumableVectorEnv) and hasattr(env, "call"):
        return list(env.call(method, *arguments))
    return []


def report_action_masks(env: gymnasium.vector.VectorEnv, *, final: bool) -> np.ndarray | None:
    """Have ``env`` put masks in its infos; return the current ones, ``[N, M]``, if it has any."""
    masks = call_copies(env, "report_action_masks", final)
    lacking = [index for index, mask in enumerate(masks) if mask is None]
    if len(lacking) == len(masks):
        return None
    if lacking:
        raise InputError(
            f"copy {lacking[0]} has no action mask after its reset, though other copies do; give "
            "a mask with every observation"
        )
    return np.stack(masks)
