"""The migration of weights that were stored under the former rule for images.

That rule gave a CNN to fewer spaces, and divided every uint8 image by 255. Another encoder changes
the layers after it, the optimisers, the target networks and what is normalised. So the migration
calls the constructors again, on the same objects, with the former rule in force.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from parl_algos.data.spaces import is_image

_PIXEL_RANGES = ((0, 255), (0, 1), (-1, 1))
_is_former: ContextVar[bool] = ContextVar("is_former", default=False)


def is_former_rule() -> bool:
    """Say whether a network that is built now is to follow the former rule."""
    return _is_former.get()


def was_image(space: Any, any_layout: bool) -> bool:
    """Say whether the former rule gave a leaf space a CNN."""
    if not is_image(space):
        return False
    if space.dtype == np.uint8:
        return any_layout or len(space.shape) == 3
    return any_layout and (space.low.min(), space.high.max()) in _PIXEL_RANGES


class Rebuildable:
    """Remembers how it was constructed."""

    changed_by_image_rule = False
    """Whether the former rule would have built this encoder otherwise."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _remembered(cls.__init__)  # type: ignore[method-assign]


class _Construction:
    def __init__(self, repeat: Callable[[Any], None], attributes: dict[str, Any]) -> None:
        self.repeat = repeat
        self.attributes = attributes

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # Arguments need not allow a copy, so a copy goes without them.


def _remembered(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct(self: Rebuildable, /, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        vars(self).pop("_construction", None)  # That of a base class.
        vars(self)["_construction"] = _Construction(
            lambda again: construct(again, *args, **kwargs), dict(vars(self))
        )

    return construct


@contextlib.contextmanager
def former_rule(is_in_force: bool = True) -> Iterator[None]:
    """Have the networks that are built inside the block follow the former rule."""
    token = _is_former.set(is_in_force)
    try:
        yield
    finally:
        _is_former.reset(token)


def follow_former_rule(model: Any, users: Sequence[object] = ()) -> None:
    """Rebuild ``model`` in place, and then its ``users``, if the former rule makes a difference."""
    if not _is_changed(model):
        return
    layers = {"": model, **dict(model.named_sublayers())}
    later_changes = {
        name: {**_set_since_construction(layer), "training": layer.training}
        for name, layer in layers.items()
    }
    # Inner layers first, since one may have been an argument of the layer that holds it.
    changed = [layer for layer in reversed(layers.values()) if _is_changed(layer)]
    for layer in changed:
        _construct_again(layer)
    for name, layer in model.named_sublayers():
        vars(layer).update(later_changes.get(name, {}))
    for user in users:
        _construct_again(user)


@contextlib.contextmanager
def fitted_to(weights: object, agent: Any, model: Any = None) -> Iterator[None]:
    """Have ``model``, or else the agent's, follow the former rule if ``weights`` need that.

    An error in the block undoes it.
    """
    own_model = getattr(agent.alg, "model", None)  # PARL's algorithms need not have one.
    model = own_model if model is None else model
    if model is None or not isinstance(weights, Mapping) or set(weights) == set(model.state_dict()):
        yield
        return
    is_own = own_model is not None and model in own_model.sublayers(include_self=True)
    users = [agent.alg, agent] if is_own else []
    before = [(each, dict(vars(each))) for each in [*model.sublayers(include_self=True), *users]]
    try:
        follow_former_rule(model, users)
        yield
    except BaseException:
        for each, attributes in before:
            vars(each).clear()
            vars(each).update(attributes)
        raise


def _construct_again(built: object) -> None:
    construction = vars(built).get("_construction")
    if construction is None:
        return
    later_changes = _set_since_construction(built)
    vars(built).clear()
    with former_rule():
        construction.repeat(built)
    vars(built).update(later_changes)


def _is_changed(model: Any) -> bool:
    layers = model.sublayers(include_self=True)
    return any(isinstance(each, Rebuildable) and each.changed_by_image_rule for each in layers)


def _set_since_construction(built: object) -> dict[str, Any]:
    """Return what a constructor would not bring back, such as a memory or another activation."""
    now = dict(vars(built))
    construction = now.pop("_construction", None)
    if construction is None:
        return {}
    then = construction.attributes
    return {name: now[name] for name in now if name not in then or now[name] is not then[name]}
