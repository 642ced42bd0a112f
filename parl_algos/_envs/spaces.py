"""Gymnasium spaces as strict JSON, so that a run can be loaded without its environment."""

from typing import Any

import numpy as np
from gymnasium import spaces

from parl_algos._base.spaces import map_space
from parl_algos.errors import InputError, InputTypeError


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    """Describe a space in JSON values. Infinite bounds become ``"inf"`` and ``"-inf"``."""
    return map_space(_leaf_to_json, space, join=_container_to_json)


def _container_to_json(space: spaces.Space, parts: dict[object, object]) -> dict[str, object]:
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": list(parts.values())}
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in parts):
        # Pairs, because the order of keys matters and JSON writers may sort an object.
        return {"type": "Dict", "spaces": [[key, part] for key, part in parts.items()]}
    raise _unsupported(space)


def _leaf_to_json(space: spaces.Space) -> dict[str, object]:
    if isinstance(space, spaces.Box):
        return {
            "type": "Box",
            "shape": list(space.shape),
            "dtype": str(space.dtype),
            "low": _bound_to_json(space.low),
            "high": _bound_to_json(space.high),
        }
    if isinstance(space, spaces.Discrete):
        sizes = {"n": int(space.n), "start": int(space.start)}
        return {"type": "Discrete", "dtype": str(space.dtype), **sizes}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(space.dtype), **sizes}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    raise _unsupported(space)


def _unsupported(space: spaces.Space) -> InputTypeError:
    return InputTypeError(
        f"the space {space!r} is not supported; wrap the environment so that it uses Box, "
        "Discrete, MultiDiscrete, MultiBinary, Tuple, or Dict with string keys"
    )


def space_from_json(value: dict[str, Any]) -> spaces.Space:
    """Undo ``space_to_json``."""
    try:
        return _from_json(value)
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{value!r:.120} does not describe a space ({error!r}); use an unedited copy"
        ) from error


def _from_json(value: dict[str, Any]) -> spaces.Space:
    kind = value["type"]
    if kind == "Box":
        shape, dtype = tuple(value["shape"]), value["dtype"]
        low, high = (_bound_from_json(value[side], shape, dtype) for side in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        return spaces.Discrete(value["n"], start=value["start"], dtype=value["dtype"])
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(value["nvec"], value["dtype"], start=value["start"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(value["n"])
    if kind == "Tuple":
        return spaces.Tuple([_from_json(part) for part in value["spaces"]])
    if kind == "Dict":
        return spaces.Dict([(key, _from_json(part)) for key, part in value["spaces"]])
    raise ValueError(f"unknown type {kind!r}")


def _bound_to_json(bound: np.ndarray) -> Any:
    # One number stands for equal bounds: an image has tens of thousands.
    uniform = bound.size > 0 and bool((bound == bound.flat[0]).all())
    numbers = bound.ravel()[: 1 if uniform else None].tolist()
    values = [str(number) if abs(number) == np.inf else number for number in numbers]
    return values[0] if uniform else values


def _bound_from_json(value: float | str | list, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if isinstance(value, list):
        numbers = [float(each) if isinstance(each, str) else each for each in value]
        return np.array(numbers, dtype).reshape(shape)
    return np.full(shape, float(value) if isinstance(value, str) else value, dtype)
