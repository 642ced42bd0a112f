"""The one walk over ``Dict`` and ``Tuple`` spaces, of Gymnasium or of legacy gym.

It follows a space's own key order, on which stored journals and generators depend.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from parl_algos._base.types import Nest

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
ARRAY_KINDS = _KINDS[:4]
"""The kinds of space whose samples are arrays of a fixed shape."""
SMALLEST_IMAGE_SIDE = 36
"""The fewest pixels that the convolutions of Mnih et al. (2015) can take."""
# The extremes of int32 or float32 stand for no bound. Scaled by them, all images would be equal.
_NO_BOUND = 2**31 - 2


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
