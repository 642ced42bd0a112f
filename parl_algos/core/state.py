"""Find the state that an algorithm keeps in its attributes, so that it need not list it."""

import logging
from collections.abc import Callable, Iterator, Mapping
from types import UnionType
from typing import Any, NamedTuple

import numpy as np
import paddle

from parl_algos._base.checks import suggestion
from parl_algos._base.nest import State
from parl_algos._base.state_files import Stateful
from parl_algos.core.weights import TargetNetwork, assign, get_weights, set_weights
from parl_algos.errors import InputError
from parl_algos.ops.device import name_of, use_device
from parl_algos.ops.private_api import place_of_optimizer

_log = logging.getLogger(__name__)
_DEEPEST_NESTING = 4


class _Part(NamedTuple):
    """One thing that has state."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


def attribute_state(owner: object) -> State:
    """Return the state of each attribute that has one, and of what its containers hold."""
    return {name: part.read() for name, part in _parts(owner).items()}


def load_attribute_state(owner: object, state: Mapping[str, Any]) -> None:
    """Restore what ``attribute_state`` returned."""
    parts = _parts(owner)
    # Older files lack a counter that still had its class's value.
    of_class = set(_counters(owner)) & set(dir(type(owner)))
    unmatched = sorted((set(parts) ^ set(state)) - {name.lstrip("_") for name in of_class})
    if any("." not in name for name in unmatched):
        raise InputError(
            f"{type(owner).__name__} keeps {sorted(parts)}, but the saved state holds "
            f"{sorted(state)}: it belongs to another algorithm"
        )
    if unmatched:  # A container may grow during a run, and older files hold nothing of containers.
        _log.warning(
            "Not restored, since %s and its saved state do not both have them: %s.",
            type(owner).__name__,
            ", ".join(unmatched),
        )
    for name, part in parts.items():
        if name in state:
            part.write(state[name])


def _parts(owner: object) -> dict[str, _Part]:
    values = dict(vars(owner))
    counters = _counters(owner)
    for name in counters:
        if name not in dir(owner):
            raise InputError(
                f"{type(owner).__name__}.counters lists {name!r}, which is not set, so it would "
                f"not be saved; set it in the constructor.{suggestion(name, values)}"
            )
        values.setdefault(name, None)  # Its first value may be the class's.
    paths = _tensor_paths(values)
    for path, value, container, _ in held_by(owner):
        if container is vars(owner) or not _part(path, value, {}):
            continue
        # A list of losses, or of the model's own parameters, is no state.
        if not isinstance(value, paddle.Tensor) or _is_trained(value, paths):
            values[path] = value
            paths = {**_tensor_paths({path: value}), **paths}
    parts = {}
    for name, value in values.items():
        part = _counter(owner, name) if name in counters else _part(name, value, paths)
        if part:
            # Saved names have no leading underscore: files outlive what is public and what is not.
            parts[name.lstrip("_")] = part
    return parts


class Held(NamedTuple):
    """A value in an object's attribute, or in the lists, tuples and dicts there.

    Attributes:
        path: Such as ``optimizer`` or ``heads.0``.
        container: What holds it, as ``container[key]``.
    """

    path: str
    value: Any
    container: Any
    key: object


def held_by(owner: object, kind: type | UnionType = object) -> list[Held]:
    """Return each value of this kind in ``owner``'s attributes, and in their containers."""
    found = _contents(vars(owner), "", 0)
    return [held for held in found if isinstance(held.value, kind)]


def _contents(container: Any, prefix: str, depth: int) -> Iterator[Held]:
    for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
        path = f"{prefix}{key}"
        yield Held(path, value, container, key)
        is_plain = isinstance(value, Mapping | list | tuple) and not isinstance(value, Stateful)
        if is_plain and depth < _DEEPEST_NESTING:
            yield from _contents(value, f"{path}.", depth + 1)


def _is_trained(tensor: paddle.Tensor, known: Mapping[str, str]) -> bool:
    return tensor.is_leaf and not tensor.stop_gradient and tensor.name not in known


def _tensor_paths(values: Mapping[str, object]) -> dict[str, str]:
    """Map the names that Paddle generated for tensors to paths, which are the same in every run."""
    paths = {
        parameter.name: f"{name}.{path}"
        for name, layer in values.items()
        if isinstance(layer, paddle.nn.Layer)
        for path, parameter in layer.named_parameters()
    }
    return paths | {v.name: name for name, v in values.items() if isinstance(v, paddle.Tensor)}


def _counters(owner: object) -> tuple[str, ...]:
    return getattr(owner, "counters", ())  # An algorithm need not have our base class.


def _counter(owner: object, name: str) -> _Part:
    return _Part(lambda: getattr(owner, name), lambda saved: setattr(owner, name, saved))


def _part(name: str, value: object, paths: Mapping[str, str]) -> _Part | None:
    if isinstance(value, int | float | str | None):  # A list may hold very many.
        return None
    if isinstance(value, paddle.nn.Layer | TargetNetwork):
        layer = value.model if isinstance(value, TargetNetwork) else value
        return _Part(lambda: get_weights(layer), lambda saved: set_weights(layer, saved))
    if isinstance(value, paddle.Tensor):
        return _Part(value.numpy, lambda saved: assign({name: value}, {name: saved}))
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Part(lambda: bits.state, lambda saved: setattr(bits, "state", saved))
    if isinstance(value, paddle.optimizer.Optimizer):
        names = {path: generated for generated, path in paths.items()}
        return _Part(
            lambda: _renamed(value.state_dict(), paths, lambda tensor: tensor.numpy()),
            lambda saved: _load_paddle_optimizer(value, saved, names),
        )
    if isinstance(value, Stateful):
        return _Part(value.state_dict, value.load_state_dict)
    return None


def _load_paddle_optimizer(
    optimizer: paddle.optimizer.Optimizer, state: Mapping[str, Any], names: Mapping[str, str]
) -> None:
    with use_device(name_of(place_of_optimizer(optimizer))):  # It loads onto the default device.
        optimizer.set_state_dict(_renamed(state, names, paddle.to_tensor))


def _renamed(
    state: Mapping[str, Any], names: Mapping[str, str], convert: Callable[[Any], Any]
) -> State:
    """Swap the parameter name that starts each key of a Paddle optimiser's state."""
    renamed = {}
    for key, value in state.items():
        old = max((name for name in names if key.startswith(f"{name}_")), key=len, default="")
        is_array = isinstance(value, paddle.Tensor | np.ndarray)
        renamed[names.get(old, "") + key[len(old) :]] = convert(value) if is_array else value
    return renamed
