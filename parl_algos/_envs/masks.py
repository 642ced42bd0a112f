"""Action masks: how a space lays them out, and how an environment's are found and checked."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_algos._base.spaces import parts_of
from parl_algos._envs.legacy_gym import layers
from parl_algos._envs.vector import ResumableVectorEnv
from parl_algos.errors import InputError

MASK = "action_mask"
"""The key of the legal actions, in an observation, an info or a step's extras."""
NEXT_MASK = "next_action_mask"
"""The key of those in a step's true successor: after a time limit, the episode's final state."""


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
            of_choice = f" for part {choice} of the action" if len(self._sizes) > 1 else ""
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
        try:
            array = _joined(mask, self._space)
        except (LookupError, ValueError):
            array = np.asarray(None)
        is_numeric = array.dtype.kind in "biuf"
        if not (array.dtype == bool or (is_numeric and ((array == 0) | (array == 1)).all())):
            raise InputError(
                f"{name} must hold true or 1 for each legal action, and false or 0 for each "
                f"other, got {mask!r:.120}"
            )
        shape = (*outer, self.size)
        row_for_each_choice = (*outer, len(self._sizes), self.size / len(self._sizes))
        if array.shape not in (shape, row_for_each_choice):
            raise InputError(
                f"{name} must have shape {shape}, one flag for each option of {self._space}, "
                f"got {array.shape}"
            )
        return array.astype(bool).reshape(shape)


def _joined(mask: object, space: spaces.Space) -> np.ndarray:
    """Join a mask that comes in parts, as Gymnasium's ``space.sample(mask=...)`` takes it."""
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        parts = [_joined(mask[key], part) for key, part in space.items() if choice_sizes(part)]
    elif isinstance(mask, tuple) and isinstance(space, spaces.Tuple) and _is_in_parts(mask):
        pairs = zip(mask, space, strict=True)
        parts = [_joined(each, part) for each, part in pairs if choice_sizes(part)]
    elif isinstance(mask, tuple) and isinstance(space, spaces.MultiDiscrete) and _is_in_parts(mask):
        parts = [np.asarray(each) for each in mask]
    else:
        return np.asarray(mask)
    return np.concatenate(parts, axis=-1)


def _is_in_parts(mask: tuple[object, ...]) -> bool:
    return not any(np.isscalar(each) for each in mask)


class ActionMasks(gymnasium.Wrapper):
    """Finds one copy's masks wherever it offers them, and reports them, checked, in its infos.

    It reads nothing until :meth:`report_action_masks` is called, so that a run without masks is
    never stopped by a bad one.
    """

    def __init__(self, env: gymnasium.Env, index: int) -> None:
        super().__init__(env)
        self._index, self._step = index, 0
        self._latest: tuple[object, Mapping[str, object]] = None, {}
        self._layout = MaskLayout(env.action_space)
        self._reports = self._reports_final = False
        self._source: str | None = None
        self._final_mask = np.ones(self._layout.size, bool)

    def number_copies_from(self, first_copy: int) -> None:
        """Let errors name this copy by its number in the whole run."""
        self._index += first_copy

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
                f"copy {self._index} gives info[{MASK!r}] at step {self._step}, but gave none when "
                "it was reset; give it there too, or pass --no-action-masks"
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
        return "method" if self._method() else None

    def _method(self) -> Callable[[], object] | None:
        found = (getattr(layer, "action_masks", None) for layer in layers(self.env))
        return next(filter(callable, found), None)

    def _offered(self) -> tuple[str, object]:
        """Return the mask's name for errors, and the mask, which is None if it is missing."""
        where = f"of copy {self._index} at step {self._step} of its episode"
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
    """Call a method of each copy's :class:`ActionMasks`. Atari and foreign vectors have none."""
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
