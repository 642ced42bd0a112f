"""The names under which a task says which actions are legal, and how each kind is read."""

import inspect
import itertools
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from parl_algos._base.checks import has_method
from parl_algos._base.messages import option
from parl_algos.data.actions import MASK, MaskLayout
from parl_algos.env.boundary import brief
from parl_algos.errors import InputError

MASK_METHOD = "action_masks"


def _names(*words: Iterable[str]) -> list[str]:
    return ["_".join(filter(None, chosen)) for chosen in itertools.product(("", "get"), *words)]


_LEGAL = (
    *("legal", "valid", "avail", "available"),
    *("allowed", "permitted", "feasible", "possible", "admissible"),
)
_ILLEGAL = ("illegal", "invalid", "forbidden")
_MASKS = ("mask", "masks")
FLAG_NAMES = (
    *_names(("action", "actions"), _MASKS),
    *_names(_LEGAL, ("action", "actions", "move", "moves"), _MASKS),
    *_names(("legal",), _MASKS),
)
"""These hold a flag for each option."""
_LIST_NAMES = (*_names(_LEGAL, ("actions", "moves")), "get_avail_agent_actions", "action_mask_fn")
"""These hold flags or the legal actions themselves; or something else, such as a count."""
_DOUBTFUL_NAMES = (
    *_names(("", "valid"), _MASKS),
    "mask_fn",
    *_names(_ILLEGAL, ("actions", "moves")),
    *_names(_ILLEGAL, ("action", "actions"), _MASKS),
)
"""These may be about something else, and libraries differ on what their flags mean."""
_RANKS = {name: rank for rank, name in enumerate((*FLAG_NAMES, *_LIST_NAMES, *_DOUBTFUL_NAMES))}
NAMES = frozenset(_RANKS)
_FLAGS = frozenset(FLAG_NAMES)
_DOUBTFUL = frozenset(_DOUBTFUL_NAMES)


class Place(NamedTuple):
    """Where a mask may be.

    Attributes:
        kind: ``info`` or ``obs`` for a key; or else ``method``, ``property`` or ``attribute``.
        name: That of the key, or of the attribute.
        owner: The wrapper or environment that has the attribute.
    """

    kind: str
    name: str
    owner: Any = None

    def __str__(self) -> str:
        if self.owner is None:
            return f"{self.kind}[{self.name!r}]"
        return f"{self.name}()" if self.kind == "method" else f"env.{self.name}"

    def is_original(self) -> bool:
        """Say whether this is one of the three places that every stored agent has looked in."""
        return (self.kind, self.name) in (("info", MASK), ("obs", MASK), ("method", MASK_METHOD))

    def rank(self) -> tuple[bool, int]:
        """Return a key that sorts the plainest offer first. Equal ones keep their order."""
        return (False, 0) if self.is_original() else (True, _RANKS[self.name])

    def member(self) -> Any:
        """Return the owner's attribute or method as it is now, or None."""
        return getattr(self.owner, self.name, None)

    def value(self, obs: object, info: object) -> object:
        """Return what is here now, or None."""
        if self.owner is None:
            holder = info if self.kind == "info" else obs
            return holder.get(self.name) if isinstance(holder, Mapping) else None
        try:
            value = self.member()
            return value() if self.kind == "method" else value
        except NotImplementedError:  # A base class may declare what only some tasks offer.
            return None


def keys_of(obs: object, info: object) -> list[Place]:
    """Return the keys of one step's info and observation that may hold a mask."""
    places = []
    for name, holder in (("info", info), ("obs", obs)):
        if isinstance(holder, Mapping):
            places += [Place(name, key) for key in holder if key in NAMES]
    return places


def attributes_of(owner: object) -> list[Place]:
    """Return the attributes, properties and methods of one layer that may give a mask."""
    names = set(NAMES.intersection(dir(owner)))
    if has_method(owner, MASK_METHOD):  # A proxy may forward what dir does not show.
        names.add(MASK_METHOD)
    places = [Place(_kind_of(owner, name), name, owner) for name in names]
    return [place for place in places if place.name not in _DOUBTFUL or place.kind == "method"]


def _kind_of(owner: object, name: str) -> str:
    if isinstance(getattr(type(owner), name, None), property):
        return "property"
    return "method" if has_method(owner, name) else "attribute"


def can_ask(place: Place, *arguments: object) -> bool:
    """Say whether a place is a method that takes these arguments, or needs and is given none."""
    if place.kind != "method":
        return not arguments
    try:
        inspect.signature(place.member()).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # A compiled function may have no signature.
        return not arguments
    return True


def is_offer(place: Place, value: Any, layout: MaskLayout) -> bool:
    """Say whether ``value`` is about legal actions, as opposed to only having such a name."""
    if value is None:
        return False
    if place.name in _FLAGS:  # A single bool is rather a setting, which says whether to mask.
        return place.is_original() or not np.isscalar(value)
    if not _is_collection(value):
        return False
    if place.name in _DOUBTFUL:
        is_list = "mask" not in place.name and len(value) > 0 and _are_actions(value, layout.space)
        return is_list or _are_flags(value, layout)
    if _are_flags(value, layout) or _are_actions(value, layout.space):
        return True
    # One entry for each action, such as its name or its size, rules none out.
    is_table = len(value) == layout.size == len(set(map(repr, value)))
    return len(value) > 0 and not is_table


def as_flags(place: Place, name: str, value: Any, layout: MaskLayout) -> object:
    """Return an offer as flags for :meth:`MaskLayout.read`. Errors call it ``name``.

    Raises:
        InputError: It cannot be known which actions it allows.
    """
    if place.name in _FLAGS:
        return value
    if place.name in _DOUBTFUL:
        raise unreadable(name, f"may or may not say which actions are legal: {brief(value)}")
    if not _is_collection(value):
        raise unreadable(name, f"is no list of actions: {brief(value)}")
    # An observation's part has a fixed shape, so it is no list of changing length.
    may_be_list = not (place.kind == "obs" and isinstance(value, np.ndarray))
    are_flags = _are_flags(value, layout)
    are_actions = _are_actions(value, layout.space)
    if are_flags and not (are_actions and may_be_list and layout.size > 1):
        return value
    if not are_actions:
        raise unreadable(
            name,
            f"is neither a flag for each option of {layout.space} nor a list of its actions, each "
            f"once: {brief(value)}",
        )
    # With two actions, [0, 1] reads both ways. In an attribute it is the usual list of them all.
    if are_flags and not (place.kind == "attribute" and list(value) == [0, 1]):
        raise unreadable(name, f"may be flags or a list of actions: {brief(value)}")
    if _has_other_actions(place.owner, layout.space):
        raise unreadable(name, "lists actions that a wrapper has since changed")
    flags = np.zeros(layout.size, bool)
    space: Any = layout.space
    flags[np.array(list(value), np.int64) - int(space.start)] = True
    return flags


def unreadable(name: str, problem: str) -> InputError:
    """Return the error for an offer that cannot be obeyed."""
    return InputError(
        f"{name} {problem}. Give info[{MASK!r}] a bool for each action, true if it is legal; or, "
        f"if all are, pass {option('action_masks', False)}"
    )


def mask_in_observation(
    obs: object, layout: MaskLayout, outer: tuple[int, ...], *, final: bool = False
) -> np.ndarray | None:
    """Return the mask that one observation or a batch holds, bool ``[*outer, size]``, if any.

    With ``final``, it may have ended an episode, and so have no legal action.
    """
    if not layout.size or not isinstance(obs, Mapping):
        return None
    read = layout.read_final if final else layout.read
    for place in sorted(keys_of(obs, None), key=Place.rank):
        value = obs[place.name]
        if place.name in _FLAGS and is_offer(place, value, layout):
            return read(str(place), value, outer)
        rows = list(value) if outer and _is_collection(value) else [value]
        if any(is_offer(place, row, layout) for row in rows):
            flags = np.array([as_flags(place, str(place), row, layout) for row in rows])
            return read(str(place), flags if outer else flags[0], outer)
    return None


def _is_collection(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Collection) and not isinstance(value, str | bytes)


def _are_flags(value: Any, layout: MaskLayout) -> bool:
    if not isinstance(value, np.ndarray | list | tuple | dict):
        return False
    if isinstance(layout.space, spaces.Discrete) and len(value) != layout.size:
        return False  # Only sooner than below.
    try:
        layout.read_final("", value)
    except InputError:
        return False
    return True


def _are_actions(value: Any, space: spaces.Space) -> bool:
    """Say whether ``value`` holds actions of a ``Discrete`` space, each at most once."""
    if not isinstance(space, spaces.Discrete) or isinstance(value, Mapping):
        return False
    actions = value.tolist() if isinstance(value, np.ndarray) else list(value)
    if not all(isinstance(each, Integral) and not isinstance(each, bool) for each in actions):
        return False
    options = set(range(int(space.start), int(space.start + space.n)))
    return len(options.intersection(actions)) == len(actions)


def _has_other_actions(owner: object, space: spaces.Space) -> bool:
    own = getattr(owner, "action_space", None)
    return isinstance(own, spaces.Space) and own != space
