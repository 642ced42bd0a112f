"""Make values fit their specs, or say which field does not and why."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from parl_algos._base.nest import named_leaves
from parl_algos.errors import InputError, InputTypeError, UserError


class Spec(Protocol):
    """What fitting needs of an ``ArraySpec``."""

    shape: tuple[int, ...]
    dtype: np.dtype


SpecNest: TypeAlias = "Spec | tuple[SpecNest, ...] | Mapping[str, SpecNest]"


@dataclasses.dataclass
class _ScalarSpec:
    dtype: np.dtype
    shape: tuple[int, ...] = ()


SCALAR = _ScalarSpec(np.dtype(np.float32))
FLAG = _ScalarSpec(np.dtype(np.bool_))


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


def fit_array(name: str, value: object, spec: Spec, outer: tuple[int, ...] = ()) -> np.ndarray:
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
    if spec.dtype.kind == "f" and not _is_finite(array):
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
        fields = getattr(spec, "_fields", None)
        renamed = fields is not None and getattr(value, "_fields", fields) != fields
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


def _is_finite(array: np.ndarray) -> bool:
    return math.isfinite(array.item()) if array.size == 1 else _all(np.isfinite(array))


def _all(mask: np.ndarray) -> bool:
    # On one row, the set-up of mask.all() costs more than all the other checks together.
    return b"\0" not in mask.tobytes() if mask.size < 4096 else bool(mask.all())


def _first(array: np.ndarray, wrong: np.ndarray) -> str:
    index = np.unravel_index(np.argmax(wrong), array.shape)
    value = "NaN" if np.isnan(array[index]) else str(array[index])
    return f"{value} at index {[int(i) for i in index]}" if index else value
