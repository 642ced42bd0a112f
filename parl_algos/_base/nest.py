"""Nests: tuples and dicts of leaves. A list is a leaf, and dicts go in sorted key order."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from paddle import Tensor

Seed: TypeAlias = (
    int
    | np.integer
    | Sequence[int]
    | np.random.SeedSequence
    | np.random.BitGenerator
    | np.random.Generator
    | None
)
"""Anything that ``numpy.random.default_rng`` takes."""

Nest: TypeAlias = Union[np.ndarray, "Tensor", tuple["Nest", ...], Mapping[str, "Nest"]]
"""An array or a tensor, or a tuple or dict of nests: the shape of observations and actions."""

TensorLike: TypeAlias = Union["Tensor", ArrayLike]
"""A tensor, or an array or list that can become one."""

NestLike: TypeAlias = TensorLike | tuple["NestLike", ...] | Mapping[str, "NestLike"]
"""A nest as a user may spell it, with lists and numbers as leaves."""

State: TypeAlias = dict[str, Any]
"""What ``state_dict`` returns: a tree of dicts, lists, arrays and JSON values."""


def map_nest(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """Apply ``function`` to each leaf of ``nest`` and to what ``others`` hold in its place."""
    if type(nest) is np.ndarray:  # The usual case, which a test for a Mapping would slow down.
        return function(nest, *others)
    if isinstance(nest, tuple):
        items = [map_nest(function, *group) for group in zip(nest, *others, strict=True)]
        return type(nest)(*items) if fields_of(nest) else tuple(items)
    if isinstance(nest, Mapping):
        return {
            key: map_nest(function, nest[key], *(other[key] for other in others))
            for key in sorted(nest)
        }
    return function(nest, *others)


def named_leaves(nest: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, such as ``obs.goal`` or ``obs.0``."""
    if isinstance(nest, tuple):
        children = list(zip(fields_of(nest) or range(len(nest)), nest, strict=True))
    elif isinstance(nest, Mapping):
        children = [(key, nest[key]) for key in sorted(nest)]
    else:
        yield path, nest
        return
    for key, child in children:
        yield from named_leaves(child, f"{path}.{key}" if path else str(key))


def leaves(nest: object) -> list[Any]:
    """Return the leaves in the order that ``map_nest`` visits them."""
    found: list[Any] = []
    map_nest(found.append, nest)
    return found


def pack(structure: object, flat: Iterable[Any]) -> Any:
    """Undo ``leaves``: put ``flat`` into the shape of ``structure``."""
    remaining = iter(flat)
    return map_nest(lambda _: next(remaining), structure)


def pick(structure: object, nest: object) -> Any:
    """Return those parts of ``nest`` that ``structure`` has too."""
    return map_nest(lambda _, leaf: leaf, structure, nest)


def take_rows(nest: Nest, index: int | slice | np.ndarray) -> Any:
    """Apply one NumPy index to every leaf."""
    return map_nest(operator.itemgetter(index), nest)


def with_rows(nest: Nest, index: np.ndarray, rows: Nest) -> Any:
    """Return a copy of ``nest`` in which one NumPy index of every leaf holds those of ``rows``."""

    def replaced(array: np.ndarray, new: np.ndarray) -> np.ndarray:
        result = np.array(array)
        result[index] = new
        return result

    return map_nest(replaced, nest, rows)


def join_rows(nests: Iterable[Nest]) -> Any:
    """Concatenate the arrays that several nests hold in each place."""
    return map_nest(lambda *parts: np.concatenate(parts), *nests)


def stack_rows(nests: Iterable[Nest]) -> Any:
    """Stack the arrays that several nests hold in each place, along a new first axis."""
    return map_nest(lambda *parts: np.stack(parts), *nests)


def fields_of(nest: tuple) -> tuple[str, ...] | None:
    """Return the names of a named tuple's items, and None for a plain tuple."""
    return getattr(nest, "_fields", None)
