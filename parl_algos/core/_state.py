"""Find the state that an algorithm keeps in its attributes, so that it need not list it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from parl_algos.core import _weights
from parl_algos.core.target import TargetNetwork
from parl_algos.errors import InputError

_Part = tuple[Callable[[], Any], Callable[[Any], None]]


def attribute_state(owner: Any) -> dict[str, Any]:
    """Return the state of each attribute that has one."""
    return {name: read() for name, (read, _) in _parts(owner).items()}


def load_attribute_state(owner: Any, state: Mapping[str, Any]) -> None:
    """Restore what ``attribute_state`` returned."""
    parts = _parts(owner)
    if set(parts) != set(state):
        raise InputError(
            f"{type(owner).__name__} keeps {sorted(parts)}, but the saved state holds "
            f"{sorted(state)}: it belongs to another algorithm"
        )
    for name, (_, write) in parts.items():
        write(state[name])


def _parts(owner: Any) -> dict[str, _Part]:
    layers = {name: v for name, v in vars(owner).items() if isinstance(v, paddle.nn.Layer)}
    places = {
        parameter.name: f"{name}.{path}"
        for name, layer in layers.items()
        for path, parameter in layer.named_parameters()
    }
    places.update({v.name: name for name, v in vars(owner).items() if isinstance(v, paddle.Tensor)})
    # Saved names have no leading underscore: files outlive what is public and what is not.
    parts = {name.lstrip("_"): _part(owner, name, places) for name in vars(owner)}
    return {name: part for name, part in parts.items() if part}


def _part(owner: Any, name: str, places: dict[str, str]) -> _Part | None:
    value = getattr(owner, name)
    if name in getattr(owner, "counters", ()):
        return lambda: value, lambda saved: setattr(owner, name, saved)
    if isinstance(value, paddle.nn.Layer | TargetNetwork):
        layer = value.model if isinstance(value, TargetNetwork) else value
        return lambda: _weights.get_weights(layer), lambda saved: _weights.set_weights(layer, saved)
    if isinstance(value, paddle.Tensor):
        return value.numpy, lambda saved: _weights.assign({name: value}, {name: saved})
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda saved: setattr(bits, "state", saved)
    if isinstance(value, paddle.optimizer.Optimizer):
        names = {place: generated for generated, place in places.items()}
        return (
            lambda: _renamed(value.state_dict(), places, lambda tensor: tensor.numpy()),
            lambda saved: value.set_state_dict(_renamed(saved, names, paddle.to_tensor)),
        )
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict, value.load_state_dict
    return None


def _renamed(
    state: Mapping[str, Any], names: Mapping[str, str], convert: Callable[[Any], Any]
) -> dict[str, Any]:
    """Swap the parameter name that starts each key of a Paddle optimiser's state."""
    renamed = {}
    for key, value in state.items():
        old = max((name for name in names if key.startswith(f"{name}_")), key=len, default="")
        is_array = isinstance(value, paddle.Tensor | np.ndarray)
        renamed[names.get(old, "") + key[len(old) :]] = convert(value) if is_array else value
    return renamed
