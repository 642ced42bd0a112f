"""Specs: the shape, dtype and bounds of an array, and making values fit them."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike, DTypeLike

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Seed, fields_of, map_nest, named_leaves
from parl_algos.data.spaces import is_space, kind_of, map_space, start_of
from parl_algos.errors import InputError, InputTypeError, UserError

Shape: TypeAlias = int | Iterable[int]
"""The sizes of the axes. One number means one axis."""

SpecNest: TypeAlias = "ArraySpec | tuple[SpecNest, ...] | Mapping[str, SpecNest]"
"""A spec, or a tuple or dict of them."""


class ArraySpec:
    """Describes an array. Specs are equal when their shapes, dtypes and bounds are.

    Args:
        shape: The sizes of the axes; ``()`` for a scalar. One number means one axis.
        dtype: A NumPy boolean, integer or floating type.
        name: A label for the reader.

    Raises:
        InputError: A size is negative or not whole.
        InputTypeError: The dtype is not one of those.
    """

    def __init__(
        self, shape: Shape, dtype: DTypeLike = np.float32, name: str | None = None
    ) -> None:
        self.shape = _as_shape("shape", shape)
        try:
            self.dtype: np.dtype = np.dtype(dtype).newbyteorder("=")
        except TypeError as error:
            raise InputTypeError(f"dtype must be a NumPy dtype, got {dtype!r}") from error
        if self.dtype.kind not in "biuf":
            raise InputTypeError(f"dtype must be boolean, integer or floating, got {self.dtype}")
        self.name = name

    def __repr__(self) -> str:
        return f"ArraySpec(shape={self.shape}, dtype={self.dtype.name!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ArraySpec) or type(other) is not type(self):
            return False
        return (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))


class BoundedArraySpec(ArraySpec):
    """Describes an array whose values lie in a closed range.

    The other arguments are those of :class:`ArraySpec`.

    Args:
        minimum: The lowest value: a number, or an array that broadcasts to ``shape``.
            By default there is no limit but the dtype's.
        maximum: The highest value, likewise.
        name: A label for the reader.

    Raises:
        InputError: A bound does not fit the shape or the dtype, or the minimum is above
            the maximum.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: DTypeLike = np.float32,
        minimum: ArrayLike | None = None,
        maximum: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(shape, dtype, name)
        lowest, highest = _range_of(self.dtype)
        self.minimum = self._bound("minimum", lowest if minimum is None else minimum)
        self.maximum = self._bound("maximum", highest if maximum is None else maximum)
        if not np.all(self.minimum <= self.maximum):
            raise InputError(f"minimum must be at most maximum, got {minimum!r} and {maximum!r}")

    def _bound(self, name: str, value: ArrayLike) -> np.ndarray:
        try:
            with np.errstate(invalid="ignore", over="ignore"):
                bound = np.asarray(value).astype(self.dtype)
            np.broadcast_to(bound, self.shape)
            if self.dtype.kind != "f" and np.any(bound != value):
                raise ValueError("the dtype cannot hold it")
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"{name} must fit shape {self.shape} and dtype {self.dtype}, got {value!r}"
            ) from error
        bound.flags.writeable = False
        return bound

    def __repr__(self) -> str:
        return f"Bounded{super().__repr__()[:-1]}, minimum={self.minimum}, maximum={self.maximum})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BoundedArraySpec) or not super().__eq__(other):
            return False
        return bool(np.all(self.minimum == other.minimum) and np.all(self.maximum == other.maximum))

    __hash__ = ArraySpec.__hash__


def spec_from_space(space: Space) -> Any:
    """Describe a Gymnasium or legacy gym space, keeping its shapes, dtypes and bounds.

    Args:
        space: A ``Box``, ``Discrete``, ``MultiDiscrete`` or ``MultiBinary``, or a ``Dict`` or
            ``Tuple`` of those.

    Returns:
        A :class:`BoundedArraySpec`, or a dict or tuple of them.

    Raises:
        InputTypeError: The space is of another kind.
    """
    return map_space(_leaf_spec, space)


def _leaf_spec(space: Any) -> BoundedArraySpec:
    kind = kind_of(space) if is_space(space) else None
    start = start_of(space)
    if kind == "Box":
        return BoundedArraySpec(space.shape, space.dtype, space.low, space.high)
    if kind == "Discrete":
        return BoundedArraySpec((), space.dtype, start, start + (space.n - 1))
    if kind == "MultiDiscrete":
        return BoundedArraySpec(space.shape, space.dtype, start, start + (space.nvec - 1))
    if kind == "MultiBinary":
        return BoundedArraySpec(space.shape, space.dtype, 0, 1)
    raise InputTypeError(
        "space must be a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of "
        f"those, got {space!r}; wrap the environment so that it uses arrays of fixed shape"
    )


def sample_spec(spec: SpecNest, outer_dims: Shape = (), seed: Seed = None) -> Any:
    """Make random data that fits a spec or a nest of specs.

    Values are uniform between finite bounds. Floats are normal where they have no bounds, and
    exponential where they have one.

    Args:
        spec: A spec, or a tuple, named tuple or dict of specs.
        outer_dims: Axes to put in front, such as ``(B, T)``.
        seed: Anything that ``numpy.random.default_rng`` takes.

    Returns:
        The same nest, of arrays of shape ``outer_dims + spec.shape``.

    Raises:
        InputTypeError: A leaf is not a spec.
    """
    check_specs("spec", spec)
    outer, rng = _as_shape("outer_dims", outer_dims), np.random.default_rng(seed)
    return map_nest(lambda leaf: _sample_leaf(leaf, outer + leaf.shape, rng), spec)


def _sample_leaf(spec: ArraySpec, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    low, high = _range_of(spec.dtype)
    if isinstance(spec, BoundedArraySpec):
        low, high = spec.minimum, spec.maximum
    if spec.dtype.kind != "f":
        return np.asarray(rng.integers(low, high, shape, spec.dtype, endpoint=True))
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    start, end = np.where(has_low, low, 0.0), np.where(has_high, high, 0.0)
    share, tail = rng.random(shape), rng.exponential(size=shape)
    values = np.select(
        [has_low & has_high, has_low, has_high],
        [start * (1 - share) + end * share, start + tail, end - tail],
        rng.normal(size=shape),
    )
    return np.asarray(np.clip(values, low, high), spec.dtype)


def check_specs(name: str, nest: object) -> None:
    """Raise an ``InputTypeError`` that names the first leaf of ``nest`` that is not a spec."""
    for path, leaf in named_leaves(nest, name):
        if not isinstance(leaf, ArraySpec):
            raise InputTypeError(
                f"{path} must be an ArraySpec, or a tuple or dict of them, got {leaf!r}"
            )


def _as_shape(name: str, sizes: object) -> tuple[int, ...]:
    if np.iterable(sizes) and not isinstance(sizes, str | Mapping):
        return tuple(check_count(name, size, 0) for size in sizes)
    return (check_count(name, sizes, 0),)


def _range_of(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind == "f":
        return -np.inf, np.inf
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


SCALAR = ArraySpec((), np.float32)
FLAG = ArraySpec((), np.bool_)


@contextlib.contextmanager
def naming(source: str) -> Iterator[None]:
    """Put the name of a file, or of a part of one, in front of the errors about it."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{source}: {error}") from error.__cause__


def as_numbers(name: str, value: object) -> np.ndarray:
    """Return ``value`` as a boolean, integer or floating array."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} must be an array, got rows of unequal shapes") from error
    if array.dtype.kind not in "biuf":
        found = f"dtype {array.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise InputTypeError(f"{name} must be a number or an array of numbers, got {found}")
    return array


def fit_array(name: str, value: object, spec: ArraySpec, outer: tuple[int, ...] = ()) -> np.ndarray:
    """Return ``value`` as a finite array of shape ``outer + spec.shape`` and the spec's dtype.

    Floats may be rounded to a narrower float; any other cast must lose nothing. A single number
    may come with or without an axis of length 1. Nothing is broadcast.
    """
    given = as_numbers(name, value)
    shape = outer + spec.shape
    if given.shape != shape:
        if spec.shape not in ((), (1,)) or given.shape not in (outer, (*outer, 1)):
            raise InputError(f"{name} must have shape {shape}, got {given.shape}")
        given = given.reshape(shape)
    if given.dtype == spec.dtype:
        array = given
    else:
        with np.errstate(invalid="ignore", over="ignore"):
            array = given.astype(spec.dtype)
        if spec.dtype.kind != "f" and not _all(array == given):
            wanted = "0 or 1" if spec.dtype.kind == "b" else f"whole numbers that fit {spec.dtype}"
            raise InputError(f"{name} must hold {wanted}, got {_first(given, array != given)}")
    if spec.dtype.kind == "f" and not is_finite(array):
        raise InputError(
            f"{name} must be finite as {spec.dtype}, got {_first(given, ~np.isfinite(array))}"
        )
    return array


def fit_discount(name: str, value: object, outer: tuple[int, ...]) -> np.ndarray:
    """Return float32 discounts of shape ``outer``, each in [0, 1]."""
    discount = fit_array(name, value, SCALAR, outer)
    if discount.size == 1 and 0 <= discount.item() <= 1:
        return discount
    if (wrong := (discount < 0) | (discount > 1)).any():
        raise InputError(f"{name} must lie in [0, 1], got {_first(discount, wrong)}")
    return discount


def fit_leaves(
    name: str, value: object, spec: SpecNest, outer: tuple[int, ...] = ()
) -> list[np.ndarray]:
    """Apply ``fit_array`` to each leaf of a nest, and return them in the order of ``leaves``."""
    if not isinstance(spec, tuple | Mapping):
        return [fit_array(name, value, spec, outer)]
    parts = named_leaves(select(name, value, spec, prune=False), name)
    return [
        fit_array(path, part, leaf, outer)
        for (path, part), (_, leaf) in zip(parts, named_leaves(spec), strict=True)
    ]


def select(name: str, value: object, spec: SpecNest, *, prune: bool) -> Any:
    """Return ``value`` in the containers of ``spec``; with ``prune``, without further dict keys."""
    if isinstance(spec, Mapping):
        if not isinstance(value, Mapping):
            raise InputTypeError(f"{name} must be {_describe(spec)}, got {_describe(value)}")
        for key in [*spec, *(() if prune else value)]:
            if (key in spec) != (key in value):
                problem = "missing" if key in spec else "not in the spec"
                raise InputTypeError(f"{name}.{key} is {problem}: {name} is {_describe(spec)}")
        return {key: select(f"{name}.{key}", value[key], spec[key], prune=prune) for key in spec}
    if isinstance(spec, tuple):
        if prune and not spec and isinstance(value, Mapping):
            return ()
        fields = fields_of(spec)
        renamed = fields and isinstance(value, tuple) and fields_of(value) not in (None, fields)
        if not isinstance(value, tuple) or len(value) != len(spec) or renamed:
            raise InputTypeError(f"{name} must be {_describe(spec)}, got {_describe(value)}")
        items = [
            select(f"{name}.{key}", item, part, prune=prune)
            for key, item, part in zip(fields or range(len(spec)), value, spec, strict=True)
        ]
        return type(spec)(*items) if fields else tuple(items)
    if isinstance(value, Mapping) or (prune and isinstance(value, tuple)):
        raise InputTypeError(f"{name} must be an array, got {_describe(value)}")
    return as_numbers(name, value) if isinstance(value, tuple) else value


def count_rows(name: str, value: object) -> int:
    """Return the length of a column's first axis."""
    array = as_numbers(name, value)
    if array.ndim == 0:
        raise InputError(f"{name} must have a row for each step, got the single value {value!r}")
    return len(array)


def _describe(nest: object) -> str:
    if isinstance(nest, Mapping):
        return f"a dict with keys {list(nest)}"
    return f"a tuple of {len(nest)}" if type(nest) is tuple else f"of type {type(nest).__name__}"


def is_finite(array: np.ndarray) -> bool:
    """Say whether floats hold no NaN and no infinity."""
    return math.isfinite(array.item()) if array.size == 1 else _all(np.isfinite(array))


def _all(mask: np.ndarray) -> bool:
    # On one row, the set-up of mask.all() costs more than all the other checks together.
    return b"\0" not in mask.tobytes() if mask.size < 4096 else bool(mask.all())


def _first(array: np.ndarray, wrong: np.ndarray) -> str:
    index = np.unravel_index(np.argmax(wrong), array.shape)
    value = "NaN" if np.isnan(array[index]) else str(array[index])
    return f"{value} at index {[int(i) for i in index]}" if index else value
