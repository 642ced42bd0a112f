"""The one walk over ``Dict`` and ``Tuple`` spaces, of Gymnasium or of legacy gym.

It follows a space's own key order, on which stored journals and generators depend.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from parl_algos._base.types import Nest

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
ARRAY_KINDS = _KINDS[:4]
"""The kinds of space whose samples are arrays of a fixed shape."""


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
