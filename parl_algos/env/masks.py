"""Follow one copy's action masks, wherever it offers them."""

import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_algos._base.attributes import own_attributes
from parl_algos._base.messages import option
from parl_algos.data.actions import MASK, NEXT_MASK, MaskLayout, choice_sizes
from parl_algos.data.spaces import kind_of, parts_of, start_of
from parl_algos.env.boundary import Boundary
from parl_algos.env.infos import Info
from parl_algos.env.legacy_gym import all_layers, layers
from parl_algos.env.mask_names import (
    FLAG_NAMES,
    NAMES,
    Place,
    as_flags,
    attributes_of,
    can_ask,
    is_offer,
    keys_of,
    unreadable,
)
from parl_algos.env.team import Team
from parl_algos.errors import InputError


class MaskReader:
    """Finds where a copy offers its masks, and reads and checks each.

    Args:
        space: The copy's action space.
        owners: Its wrappers from the outside in, and last the environment.
        copy: Its number, for errors.
        any_name: Whether to look beyond the three original places.

    Attributes:
        place: Where :meth:`find` found the masks, or None.
    """

    def __init__(
        self, space: gymnasium.Space, owners: Sequence[object], copy: int, *, any_name: bool
    ) -> None:
        self.place: Place | None = None
        self._layout = MaskLayout(space)
        self._owners = owners
        self._copy = copy
        self._any_name = any_name
        self._attributes = self._list_attributes()

    def find(self, obs: object, info: Info) -> np.ndarray | None:
        """Look everywhere, and return the mask of this observation, or None if there is none."""
        self.place = self._search(obs, info)
        if self._any_name:
            self._check_wrappers_keep_mask()
        return None if self.place is None else self.read(obs, info, 0)

    def read(self, obs: object, info: Info, step: int) -> np.ndarray:
        """Return bool ``[size]``, where :meth:`find` has found masks."""
        name, flags = self._offered(obs, info, step)
        if flags is None:
            raise InputError(f"{name} is missing; give a mask with every observation")
        return self._layout.read(name, flags)

    def read_final(self, obs: object, info: Info, step: int) -> np.ndarray:
        """As :meth:`read`, where a time limit has ended the episode. It needs no legal action."""
        name, flags = self._offered(obs, info, step)
        return self.all_legal() if flags is None else self._layout.read_final(name, flags)

    def all_legal(self) -> np.ndarray:
        """Return the mask that rules nothing out."""
        return np.ones(self._layout.size, bool)

    def refuse_late_mask(self, obs: object, info: Info, step: int) -> None:
        """Where :meth:`find` has found none: raise if there is one now."""
        # This runs for every step of a task without masks, so it looks closer only if it must.
        if step == 0 and any(not NAMES.isdisjoint(own_attributes(each)) for each in self._owners):
            self._attributes = self._list_attributes()
        has_key = not NAMES.isdisjoint(info) or (type(obs) is dict and not NAMES.isdisjoint(obs))
        if (has_key or self._attributes) and (place := self._search(obs, info)):
            raise InputError(
                f"copy {self._copy} gives {place} at step {step} of an episode, but gave none "
                "when it was reset at first, so actions were taken without it. Give one there "
                f"too, even if it allows all, or pass {option('action_masks', False)}"
            )

    def _check_wrappers_keep_mask(self) -> None:
        """Refuse a wrapper that hides the mask, or under which its flags are of other actions."""
        place = self.place
        for wrapper, inner in itertools.pairwise(self._owners):
            name = f"the wrapper {type(wrapper).__name__}"
            if place is not None and _may_have_made(wrapper, place):
                return
            if place is not None and _renumbers_actions(wrapper):
                raise unreadable(str(place), f"is about actions that {name} has since changed")
            if place is None or place.kind == "obs":
                lost = _masks_in_space(inner) - _masks_in_space(wrapper)
                if lost:
                    key, _ = lost.pop()
                    raise unreadable(f"obs[{key!r}]", f"is hidden or changed by {name}")

    def _list_attributes(self) -> list[Place]:
        places = [place for owner in self._owners for place in attributes_of(owner)]
        # A method such as valid_actions(state) is the task's own helper.
        return [place for place in places if place.name in FLAG_NAMES or can_ask(place)]

    def _search(self, obs: object, info: Info) -> Place | None:
        for place in sorted([*keys_of(obs, info), *self._attributes], key=Place.rank):
            if place.is_original():
                return place
            if not self._any_name:
                break
            if place.name in FLAG_NAMES and not can_ask(place):
                raise unreadable(str(place), "needs arguments, so it cannot be asked for a mask")
            if is_offer(place, place.value(obs, info), self._layout):
                return place
        return None

    def _offered(self, obs: object, info: Info, step: int) -> tuple[str, object]:
        """Return the mask's name for errors, and its flags, which are None if it is missing."""
        place: Any = self.place
        name = f"{place} of copy {self._copy} at step {step} of its episode"
        value = place.value(obs, info)
        return name, None if value is None else as_flags(place, name, value, self._layout)


def _may_have_made(wrapper: object, place: Place) -> bool:
    if place.owner is not None:
        return place.owner is wrapper
    methods = {"reset", "observation"} if place.kind == "obs" else {"reset"}
    users_classes = [kind for kind in type(wrapper).__mro__ if not _is_of_library(kind)]
    return any(methods & vars(kind).keys() for kind in users_classes)


def _is_of_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("gymnasium", "gym", "parl_algos")


def _renumbers_actions(wrapper: Any) -> bool:
    if not any(kind.__name__ == "ActionWrapper" for kind in type(wrapper).__mro__):
        return False
    space = wrapper.action_space
    if kind_of(space) != "Discrete":
        return choice_sizes(space) != choice_sizes(wrapper.env.action_space)
    twin = object.__new__(type(wrapper))  # So that the wrapper remembers none of these actions.
    vars(twin).update(vars(wrapper))
    actions = np.arange(space.n) + start_of(space)
    return not all(np.array_equal(twin.action(action), action) for action in actions)


def _masks_in_space(layer: Any) -> set[tuple[str, object]]:
    """Return the key and the shape of each mask in a layer's observations."""
    parts = parts_of(layer.observation_space) or {}
    return {(key, part.shape) for key, part in parts.items() if key in FLAG_NAMES}


class ActionMasks(gymnasium.Wrapper):
    """Reports one copy's masks, checked, in its infos.

    It reads nothing until :meth:`report_action_masks` is called, so that a run without masks is
    never stopped by a bad one.
    """

    def __init__(self, env: Boundary) -> None:
        super().__init__(env)
        self._copy = env.copy_number()
        self._step = 0
        self._latest: tuple[object, Info] = None, {}
        self._reader: MaskReader | None = None
        self._reports_final = False
        self._final_mask = np.ones(MaskLayout(env.action_space).size, bool)

    def report_action_masks(self, final: bool, any_name: bool = True) -> np.ndarray | None:
        """Put masks in every later info, and return the current one, or None if none is offered.

        Args:
            final: Whether to give the mask of an episode's final state at a time limit too.
            any_name: As for :class:`MaskReader`.
        """
        if not self._final_mask.size:
            return None
        obs, info = self._latest
        owners = list(all_layers(self.env) if any_name else layers(self.env))
        if isinstance(self.unwrapped, Team):  # It joins its agents' masks into one.
            info = {**info, **self.unwrapped.find_masks(any_name)}
        self._reader = MaskReader(self.action_space, owners, self._copy, any_name=any_name)
        self._reports_final = final
        return self._reader.find(obs, info)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the copy."""
        obs, info = self.env.reset(seed=seed, options=options)
        self._latest = obs, info
        self._step = 0
        reader = self._reader
        if reader is None:
            return obs, info
        if reader.place is None:
            reader.refuse_late_mask(obs, info, 0)
            return obs, info
        # A vector environment resets a copy within its last step, and keeps this info.
        return obs, {**info, MASK: reader.read(obs, info, 0), NEXT_MASK: self._final_mask}

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the copy."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._latest = obs, info
        self._step += 1
        reader = self._reader
        if reader is None:
            return obs, reward, terminated, truncated, info
        if reader.place is None:
            # An episode's last info may well list the valid actions that were taken.
            if not (terminated or truncated) or MASK in info:
                reader.refuse_late_mask(obs, info, self._step)
            return obs, reward, terminated, truncated, info
        if not (terminated or truncated):
            mask = reader.read(obs, info, self._step)
        elif self._reports_final and not terminated:
            mask = self._final_mask = reader.read_final(obs, info, self._step)
        else:
            # Nothing bootstraps from a terminal state, and many environments have no mask for one.
            mask = self._final_mask = reader.all_legal()
        return obs, reward, terminated, truncated, {**info, MASK: mask, NEXT_MASK: mask}
