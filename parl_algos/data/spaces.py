"""Gymnasium's spaces: the one walk over them, their limits, and their form as strict JSON.

It follows a space's own key order, on which stored journals and generators depend.
"""

import math
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from parl_algos._base.checks import suggestion
from parl_algos._base.nest import Nest
from parl_algos.errors import InputError, InputTypeError

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
ARRAY_KINDS = _KINDS[:4]
"""The kinds of space whose samples are arrays of a fixed shape."""
SMALLEST_IMAGE_SIDE = 36
"""The fewest pixels that the convolutions of Mnih et al. (2015) can take."""
# The extremes of int32 or float32 stand for no bound. Scaled by them, all images would be equal.
_NO_BOUND = 2**31 - 2

MAX_DEPTH = 32
"""Tuples and dicts inside each other."""
MAX_PARTS = 10_000
"""Spaces inside one, at any depth."""
MAX_NUMBERS = 2**26
"""Numbers in one observation or action."""
MAX_OPTIONS = 2**24
"""Options of all discrete actions, or of all observations that a built-in network makes one-hot."""


def kind_of(space: object) -> str | None:
    """Return ``"Box"``, ``"Dict"`` or the like, and ``None`` for any other kind of space."""
    # By name, since legacy gym's spaces are other classes with the same attributes.
    names = {kind.__name__ for kind in type(space).__mro__}
    return next((kind for kind in _KINDS if kind in names), None)


def parts_of(space: Space) -> dict[Any, Space] | None:
    """Return a ``Dict``'s parts by key or a ``Tuple``'s by position, and ``None`` for a leaf."""
    parts = getattr(space, "spaces", None)
    if parts is None:
        return None
    kind = kind_of(space)
    if kind == "Dict":
        return dict(parts)
    return dict(enumerate(parts)) if kind == "Tuple" else None


def as_sample(space: Space, parts: dict[Any, Any]) -> dict[Any, Any] | tuple[Any, ...]:
    """Put a value for each part into the container that a sample of ``space`` has."""
    return parts if kind_of(space) == "Dict" else tuple(parts.values())


def map_space(
    function: Callable[..., object],
    space: Space,
    *samples: Any,
    join: Callable[[Space, dict[Any, Any]], object] = as_sample,
) -> Any:
    """Call ``function`` on each leaf space, and on what each of ``samples`` holds for that leaf.

    ``join`` takes a ``Dict`` or ``Tuple`` and the results for its parts, and gives its result.
    """
    parts = parts_of(space)
    if parts is None:
        return function(space, *samples)
    results = {
        key: map_space(function, part, *(sample[key] for sample in samples), join=join)
        for key, part in parts.items()
    }
    return join(space, results)


def nest_of_space(space: Space) -> Any:
    """Return the leaf spaces, in the nest that a sample has."""
    return map_space(lambda leaf: leaf, space)


def subspaces(space: Space) -> Iterator[Space]:
    """Yield ``space`` and every space inside it, each before its own parts."""
    yield space
    inner = space.spaces if isinstance(space, spaces.OneOf) else (parts_of(space) or {}).values()
    for part in inner:
        yield from subspaces(part)


def split_space(space: Space, keys: Sequence[str]) -> tuple[Space | None, Space | None]:
    """Return a ``Dict`` without some of its keys, and with only those. None stands for no part.

    A key inside another is spelled ``outer.inner``. Keys that the space lacks are passed over.
    """
    if not isinstance(space, spaces.Dict):
        return space, None
    halves: tuple[dict[str, Any], dict[str, Any]] = {}, {}
    for key, part in space.items():
        inner_keys = [each.removeprefix(f"{key}.") for each in keys if each.startswith(f"{key}.")]
        pieces = (None, part) if key in keys else split_space(part, inner_keys)
        for half, piece in zip(halves, pieces, strict=True):
            if piece is not None:
                half[key] = piece
    rest, chosen = (spaces.Dict(list(half.items())) if half else None for half in halves)
    return rest, chosen


def keys_in(space: Space) -> list[str]:
    """Return the keys of a ``Dict``, and as ``outer.inner`` those of each ``Dict`` in it."""
    if not isinstance(space, spaces.Dict):
        return []
    inner = [f"{key}.{name}" for key, part in space.items() for name in keys_in(part)]
    return [*space, *inner]


def check_critic_only(keys: Sequence[str], observation_spaces: Sequence[Space]) -> None:
    """Refuse a key that none of the spaces has, and keys that leave a policy nothing to see."""
    known = sorted({key for space in observation_spaces for key in keys_in(space)})
    for key in keys:
        if not known:
            raise InputError(
                f"critic_only names the key {key!r}, and the observation is no Dict, but "
                f"{observation_spaces[0]!s:.80}. Give the critic's inputs a key of their own"
            )
        if key not in known:
            raise InputError(
                f"critic_only must name keys of the observation, of {known!s:.200}, got {key!r}."
                f"{suggestion(str(key), known)}"
            )
    if any(split_space(space, keys)[0] is None for space in observation_spaces):
        raise InputError(f"critic_only={list(keys)} leaves the policy nothing to see; name fewer")


def stack_samples(space: Space, samples: Sequence[Nest]) -> Nest:
    """Return samples of ``space`` as one new batch, in the space's dtypes."""
    batch: Any = create_empty_array(space, len(samples))
    return concatenate(space, samples, batch)


def has_channels_last(shape: Sequence[int]) -> bool:
    """Say whether an image of this shape is ``[..., H, W, C]``, and not ``[..., H, W]``."""
    return len(shape) > 2 and shape[-1] < min(shape[-3:-1])


def is_image(space: Any) -> bool:
    """Say whether a leaf space is an image, which is scaled by its bounds and given a CNN.

    An image is a ``Box`` of two to four axes, with sides of 36 or more. It is uint8, or has the
    same finite bounds at every pixel. A table of two axes is more often a window of features
    than a picture, so unless it is uint8 its bounds must be 0 and 1, or 0 and 255.
    """
    if kind_of(space) != "Box" or not 2 <= len(space.shape) <= 4:
        return False
    sides = space.shape[-3:-1] if has_channels_last(space.shape) else space.shape[-2:]
    if min(sides) < SMALLEST_IMAGE_SIDE:
        return False
    if space.dtype == np.uint8:
        return True
    low = float(space.low.min())
    high = float(space.high.max())
    if (space.low != low).any() or (space.high != high).any():
        return False
    if len(space.shape) == 2:
        return low == 0 and high in (1, 255)
    return low < high and max(-low, high) < _NO_BOUND


def check_space(name: str, space: Any) -> None:
    """Refuse what is no space of Gymnasium or gym, or is one beyond the limits."""
    if not is_space(space):
        raise InputError(f"the environment must set {name} to a Gymnasium space, got {space!r:.80}")
    leaves = list(_leaves(name, space))
    numbers = sum(math.prod(getattr(leaf, "shape", None) or ()) for leaf in leaves)
    if numbers > MAX_NUMBERS:
        raise InputError(
            f"{name} holds {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}; make it smaller"
        )
    if name == "action_space":
        _check_options(name, leaves, "split it into several smaller choices")


def check_one_hot_width(observation_space: Space) -> None:
    """Refuse discrete observations whose one-hot codes no built-in network could take."""
    leaves = list(_leaves("observation_space", observation_space))
    _check_options("observation_space", leaves, "use a Box, or a network of your own")


def _leaves(name: str, space: Space) -> Iterator[Space]:
    """Walk without recursion, and stop at a limit: a space may hold itself."""
    waiting, parts_seen = [(space, 0)], 0
    while waiting:
        space, depth = waiting.pop()
        parts = parts_of(space)
        if parts is None:
            yield space
            continue
        parts_seen += len(parts)
        if depth == MAX_DEPTH:
            raise InputError(f"{name} is nested deeper than the limit of {MAX_DEPTH}; flatten it")
        if parts_seen > MAX_PARTS:
            raise InputError(
                f"{name} has more parts than the limit of {MAX_PARTS:,}; join them into arrays"
            )
        waiting += [(part, depth + 1) for part in parts.values()]


def _check_options(name: str, leaves: list[Space], remedy: str) -> None:
    options = sum(map(_count_options, leaves))
    if options > MAX_OPTIONS:
        raise InputError(
            f"{name} has {options:,} options, and the limit is {MAX_OPTIONS:,}; {remedy}"
        )


def _count_options(leaf: Any) -> int:
    kind = kind_of(leaf)
    if kind == "Discrete":
        return int(leaf.n)
    # As floats, whose sum cannot wrap around.
    return int(np.sum(leaf.nvec, dtype=np.float64)) if kind == "MultiDiscrete" else 0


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
        space = _from_json(value, 0)
        check_space("the space", space)
        return space
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        start = reprlib.repr(value)  # Unlike repr, it takes any depth.
        raise InputError(
            f"{start:.120} does not describe a space ({error!r}); use an unedited copy"
        ) from error


def _from_json(value: dict[str, Any], depth: int) -> spaces.Space:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    kind = value["type"]
    if kind == "Box":
        shape, dtype = tuple(value["shape"]), value["dtype"]
        if math.prod(map(int, shape)) > MAX_NUMBERS:  # Before its bounds take the memory.
            raise ValueError(f"it holds more than {MAX_NUMBERS:,} numbers")
        low, high = (_bound_from_json(value[side], shape, dtype) for side in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        return spaces.Discrete(value["n"], start=value["start"], dtype=value["dtype"])
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(value["nvec"], value["dtype"], start=value["start"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(value["n"])
    if kind == "Tuple":
        return spaces.Tuple([_from_json(part, depth + 1) for part in value["spaces"]])
    if kind == "Dict":
        return spaces.Dict([(key, _from_json(part, depth + 1)) for key, part in value["spaces"]])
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


def is_space(value: object) -> bool:
    """Say whether ``value`` is a space, of Gymnasium or of legacy gym."""
    return isinstance(value, Space) or hasattr(value, "sample")


def start_of(space: object) -> Any:
    """Return a discrete space's first value, or first values. Older spaces begin at 0."""
    return getattr(space, "start", 0)
