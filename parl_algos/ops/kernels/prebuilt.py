"""The part of the kernels that a wheel for Windows carries: tapes and updates, through ctypes.

It has no operators, which would be tied to one build of Paddle. So whatever runs eagerly there
runs on plain Paddle.
"""

import array
import ctypes
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.machine import is_tuned

LIBRARY = Path(__file__).with_name("prebuilt.dll")

# The numbers are those of `Type` in csrc/array.h.
_TYPES = {"float32": 0, "uint8": 1, "bool": 2, "int64": 3}
_NUMPY_TYPES = {np.dtype(name): number for name, number in _TYPES.items()}
_PADDLE_TYPES = {getattr(paddle, name): number for name, number in _TYPES.items()}
_UNFIT = -1
_MAY_FAIL = (
    "make_tape",
    "run_tape",
    "descend_on_tape",
    "find_squared_norms",
    "take_adam_step",
    "blend_targets",
)

Triple = tuple[int, int, int]
View = tuple[int, int, Triple, Triple]
Step = tuple[str, list[View], int]
Stage = list[list[Step]]


class Unfit(ValueError):
    """The library does not take these arguments. Nothing has changed."""


class _Tape:
    """A ``NativeTape``, as ``native.py`` describes it."""

    def __init__(self, library: ctypes.CDLL, handle: ctypes.c_void_p) -> None:
        self._library = library
        self._handle = handle
        weakref.finalize(self, library.delete_tape, handle)

    def run(self, arrays: list[np.ndarray | Tensor]) -> bool:
        return self._library.run_tape(self._handle, _described(arrays))

    def descend(
        self,
        arrays: list[np.ndarray | Tensor],
        parameters: list[Tensor],
        means: list[Tensor],
        squares: list[Tensor],
        step_size: float,
        beta1: float,
        beta2: float,
        epsilon: float,
        largest_norm: float,
        clips_each: bool,
    ) -> bool:
        words = _described(arrays, parameters, means, squares)
        step = _adam_settings(step_size, beta1, beta2, epsilon)
        limit = ctypes.byref(ctypes.c_double(largest_norm))
        return self._library.descend_on_tape(self._handle, words, step, limit, int(clips_each))


class Prebuilt:
    """A ``Native``, as ``native.py`` describes it, on the functions of ``csrc/prebuilt.cc``."""

    Unfit: type[ValueError] = Unfit

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.get_instruction_set.restype = ctypes.c_char_p
        self._library.get_last_refusal.restype = ctypes.c_char_p
        for name in _MAY_FAIL:
            getattr(self._library, name).errcheck = self._checked
        self.Tape: Callable[..., Any] = self._make_tape

    def _make_tape(
        self,
        stages: list[Stage],
        slots: list[tuple[str, Sequence[int]]],
        outputs: int,
        constants: list[float],
        memory_size: int,
    ) -> _Tape:
        words = [len(stages), *(word for stage in stages for word in _words_of_stage(stage))]
        words.append(len(slots))
        for dtype, shape in slots:
            words += _TYPES[dtype], len(shape), *shape
        words += outputs, memory_size
        handle = ctypes.c_void_p()
        made = ctypes.byref(handle)
        self._library.make_tape(_as_int64(words), *_counted_floats(constants), made)
        return _Tape(self._library, handle)

    def are_unchanged(
        self, entries: list[Any], attributes: list[Any], contents: list[Any], absent: object
    ) -> bool:
        for table, key, value in _in_threes(entries):
            if table.get(key, absent) is not value:
                return False
        for owner, name, value in _in_threes(attributes):
            if (type(owner) if name is None else getattr(owner, name, absent)) is not value:
                return False
        for container, _, items in _in_threes(contents):
            if len(container) != len(items) or not all(map(operator.is_, container, items)):
                return False
        return True

    def is_turned_off(self) -> bool:
        return not is_tuned()

    def squared_norms(self, tensors: list[Tensor]) -> list[float]:
        norms = (ctypes.c_double * len(tensors))()
        self._library.find_squared_norms(_described(tensors), norms)
        return list(norms)

    def adam_step(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        means: list[Tensor],
        squares: list[Tensor],
        scales: list[float],
        step_size: float,
        beta1: float,
        beta2: float,
        epsilon: float,
    ) -> None:
        words = _described(parameters, gradients, means, squares)
        step = _adam_settings(step_size, beta1, beta2, epsilon)
        self._library.take_adam_step(words, *_counted_floats(scales), step)

    def blend(self, sources: list[Tensor], targets: list[Tensor], share: float) -> None:
        self._library.blend_targets(_described(sources, targets), ctypes.c_float(share))

    def thread_count(self) -> int:
        return self._library.get_thread_count()

    def set_thread_count(self, count: int) -> None:
        self._library.put_thread_count(count)

    def instruction_set(self) -> str:
        return self._library.get_instruction_set().decode()

    def use_instruction_set(self, name: str) -> bool:
        return bool(self._library.put_instruction_set(name.encode()))

    def _checked(self, status: int, *_: object) -> bool:
        if status == _UNFIT:
            raise Unfit(self._library.get_last_refusal().decode())
        if status < 0:
            raise MemoryError("the kernels could not get their memory")
        return bool(status)

    def _refuse_operator(self, *_: object) -> NoReturn:
        raise Unfit("the prebuilt library has no operators")

    evaluate = count_outputs = holds_in_turn = _refuse_operator


def _words_of_stage(stage: Stage) -> Iterator[int]:
    yield len(stage)
    for chain in stage:
        yield len(chain)
        for name, views, activation in chain:
            yield from (len(name), *name.encode(), len(views))
            for slot, offset, shape, strides in views:
                yield from (slot, offset, *shape, *strides)
            yield activation


def _described(*lists: Sequence[np.ndarray | Tensor]) -> ctypes.Array[ctypes.c_int64]:
    """Return each array's address, type and shape, as the library's ``Reader`` takes them."""
    words: list[int] = []
    for arrays in lists:
        words.append(len(arrays))
        for each in arrays:
            address, kind = _address_and_type(each)
            shape = each.shape
            if kind is None or 0 in shape:
                raise Unfit("an array is empty, or of an unknown dtype")
            words += address, kind, len(shape), *shape
    return _as_int64(words)


def _address_and_type(each: np.ndarray | Tensor) -> tuple[int, int | None]:
    if isinstance(each, np.ndarray):
        if each.flags.c_contiguous:
            return each.ctypes.data, _NUMPY_TYPES.get(each.dtype)
    elif isinstance(each, Tensor) and each.is_dense():
        is_usable = each.is_contiguous() and each.place.is_cpu_place()
        if is_usable and (address := each.data_ptr()):
            return address, _PADDLE_TYPES.get(each.dtype)
    raise Unfit("an array must be contiguous, and on the CPU")


def _as_int64(words: list[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(words)).from_buffer(array.array("q", words))


def _counted_floats(values: Sequence[float]) -> tuple[ctypes.Array[ctypes.c_float], ctypes.c_int64]:
    return (ctypes.c_float * len(values))(*values), ctypes.c_int64(len(values))


def _adam_settings(*settings: float) -> ctypes.Array[ctypes.c_float]:
    """Return an ``AdamStep`` of ``csrc/simd.h``, whose last field scales the gradients."""
    return (ctypes.c_float * 5)(*settings, 1.0)


def _in_threes(flat: Iterable[Any]) -> Iterator[tuple[Any, Any, Any]]:
    items = iter(flat)
    return zip(items, items, items, strict=True)
