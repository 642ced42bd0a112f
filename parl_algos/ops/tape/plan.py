"""Lay a graph out as a tape: fuse products, order the steps for threads, and share out memory.

Threads split each step by its rows. They have to meet only where a step needs other rows than its
own, as a mean over the batch does, or the gradient of a weight.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parl_algos.ops.kernels.layers import Activation
from parl_algos.ops.kernels.native import Native, NativeTape
from parl_algos.ops.tape.graph import LARGEST_WHOLE, Node, Shape, Untraceable, in_order

_OWN_MEMORY = -1
_CACHE_LINE = 16  # In floats.
_ACTIVATIONS = {"relu": Activation.RELU, "tanh": Activation.TANH}
_SLOPES = {"relu_slope": Activation.RELU, "tanh_slope": Activation.TANH}
_REDUCTIONS = ("sum", "max", "argmax")
_READ_WHOLE = {"product": (2,), "product_slope": (2,), "gather": (1,), "scatter": (1, 2)}
"""The views of a step that every thread reads all of."""


class Slot(NamedTuple):
    """An array that each call of a tape brings. It is the ``option`` of an ``input`` node."""

    position: int
    dtype: str
    shape: Shape


@dataclasses.dataclass(eq=False)
class _Storage:
    rows: int
    row_stride: int
    slot: int = _OWN_MEMORY
    start: int | None = None

    @property
    def size(self) -> int:
        return self.rows * self.row_stride


class _View(NamedTuple):
    storage: _Storage
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.strides, _dense_strides(self.shape), self.shape, strict=True)
        return all(stride == dense or size == 1 for stride, dense, size in pairs)

    @property
    def keeps_to_its_rows(self) -> bool:
        """Whether each of its rows lies in the storage's row of the same number."""
        rows, row_stride = self.storage.rows, self.storage.row_stride
        inner = zip(self.shape[1:], self.strides[1:], strict=True)
        last = self.offset + sum((size - 1) * stride for size, stride in inner)
        is_in_step = rows == 1 or self.strides[0] == row_stride
        return self.shape[0] == rows and is_in_step and last < row_stride

    def narrowed(self, axis: int, start: int, shape: Shape) -> "_View":
        return self._replace(shape=shape, offset=self.offset + start * self.strides[axis])


@dataclasses.dataclass(eq=False)
class _Step:
    """Writes its first view from the others. Each has three axes."""

    name: str
    views: list[_View]
    activation: int = Activation.NONE

    @property
    def rows(self) -> int:
        return self.views[0].shape[0]

    def keeps_to_its_rows(self, index: int) -> bool:
        return index not in _READ_WHOLE.get(self.name, ()) and self.views[index].keeps_to_its_rows


def make_tape(native: Native, inputs: Sequence[Slot], outputs: Sequence[Node]) -> NativeTape:
    """Return a tape that takes an array for each input, and then a float32 one for each output.

    Raises:
        Untraceable: A step would have too many axes, or a constant is too large for float32.
    """
    _fuse_products(outputs)
    lowering = _Lowering(outputs, first_slot=len(inputs))
    stages = _as_stages(lowering.steps)
    memory_size = _share_out_memory(stages, _whole_lines(len(lowering.constants)))

    def plain(step: _Step) -> tuple[str, list[tuple[int, int, Shape, Shape]], int]:
        views = [
            (storage.slot, (storage.start or 0) + offset, shape, strides)
            for storage, shape, strides, offset in step.views
        ]
        return step.name, views, step.activation

    plain_stages = [[list(map(plain, chain)) for chain in stage] for stage in stages]
    slots = [(slot.dtype, slot.shape) for slot in inputs]
    slots += [("float32", node.shape) for node in outputs]
    return native.Tape(plain_stages, slots, len(outputs), lowering.constants, memory_size)


def _fuse_products(outputs: Sequence[Node]) -> None:
    """Have each product apply the bias, the activation or the slope that follows it."""
    nodes = in_order(outputs)
    uses = collections.Counter([*outputs, *(each for node in nodes for each in node.inputs)])
    for node in nodes:
        if not node.inputs:
            continue
        product, *others = node.inputs
        if product.primitive != "product" or product.option or uses[product] > 1:
            continue
        has_bias = len(product.inputs) == 3
        if node.primitive in _ACTIVATIONS:
            node.option = _ACTIVATIONS[node.primitive]
            node.primitive = "product"
        elif node.primitive == "add" and not has_bias and _is_one_row(others[0]):
            node.option = Activation.NONE
            node.primitive = "product"
        elif node.primitive in _SLOPES and not has_bias and others[0].primitive == "product":
            if node in outputs or others[0] in outputs:  # The two must be laid out alike.
                continue
            node.option = _SLOPES[node.primitive]
            node.primitive = "product_slope"
        else:
            continue
        node.inputs = (*product.inputs, *others)


def _is_one_row(node: Node) -> bool:
    """Say whether a matrix is an input vector, repeated in each row."""
    vector = node.inputs[0] if node.primitive == "broadcast" else node
    return vector.primitive == "input" and vector.shape == node.shape[1:]


class _Lowering:
    """Gives each node a view of some storage, and makes the steps that fill those."""

    def __init__(self, outputs: Sequence[Node], first_slot: int) -> None:
        self.steps: list[_Step] = []
        self.constants: list[float] = []
        self._outputs = set(outputs)
        self._views: dict[Node, _View] = {}
        for node in in_order(outputs):
            self._views[node] = self._lower(node, [self._views[each] for each in node.inputs])
        for slot, node in enumerate(outputs, first_slot):
            view = self._views[node]
            storage = view.storage
            is_free = storage.slot == _OWN_MEMORY and storage.start is None
            if not (is_free and view.is_dense and storage.size == node.size):
                storage = self._copy(view).storage
            storage.slot = slot

    def _lower(self, node: Node, views: list[_View]) -> _View:
        shape = node.shape
        match node.primitive:
            case "input":
                return self._input(node.option)
            case "constant":
                return self._constant(node.option)
            case "broadcast":
                pairs = zip(views[0].shape, views[0].strides, strict=True)
                kept = tuple(0 if size == 1 else stride for size, stride in pairs)
                return views[0]._replace(
                    shape=shape, strides=(0,) * (len(shape) - len(kept)) + kept
                )
            case "transpose":
                strides = tuple(views[0].strides[axis] for axis in node.option)
                return views[0]._replace(shape=shape, strides=strides)
            case "narrow":
                return views[0].narrowed(node.option[0], node.option[1], shape)
            case "reshape":
                return self._reshaped(views[0], shape)
            case "concat":
                return self._joined(views, node.option, shape)
            case "product" | "product_slope":
                return self._product(node, views)
            case "gather" | "scatter":
                result = _new(shape)
                self.steps.append(_Step(node.primitive, list(map(_as_matrix, [result, *views]))))
                return result
        result = _new(shape)
        if node.primitive in _REDUCTIONS:
            lines = views[0]
            repeated = result._replace(shape=lines.shape, strides=(*result.strides, 0))
            self.steps.append(_Step(node.primitive, _in_three_axes([repeated, lines], True)))
        else:
            self.steps.append(_Step(node.primitive, _in_three_axes([result, *views])))
        return result

    def _input(self, slot: Slot) -> _View:
        view = _new(slot.shape)
        view.storage.slot = slot.position
        if slot.dtype == "float32":
            return view
        floats = _new(slot.shape)
        self.steps.append(_Step("load", _in_three_axes([floats, view])))
        return floats

    def _constant(self, array: np.ndarray) -> _View:
        if array.dtype.kind in "iu" and np.abs(array).max() >= LARGEST_WHOLE:
            raise Untraceable(f"it computes with the whole number {np.abs(array).max()}")
        view = _new(array.shape)
        view.storage.start = len(self.constants)
        self.constants += array.astype(np.float32).ravel().tolist()
        return view

    def _copy(self, view: _View) -> _View:
        result = _new(view.shape)
        self.steps.append(_Step("copy", _in_three_axes([result, view])))
        return result

    def _reshaped(self, view: _View, shape: Shape) -> _View:
        long_axes = [pair for pair in zip(view.shape, view.strides, strict=True) if pair[0] > 1]
        if [size for size, _ in long_axes] == [size for size in shape if size > 1]:
            remaining = (stride for _, stride in long_axes)
            strides = tuple(next(remaining) if size > 1 else 0 for size in shape)
            return view._replace(shape=shape, strides=strides)
        dense = view if view.is_dense else self._copy(view)
        return dense._replace(shape=shape, strides=_dense_strides(shape))

    def _joined(self, parts: list[_View], axis: int, shape: Shape) -> _View:
        result = _new(shape)
        start = 0
        for part in parts:
            place = result.narrowed(axis, start, part.shape)
            self.steps.append(_Step("copy", _in_three_axes([place, part])))
            start += part.shape[axis]
        return result

    def _product(self, node: Node, views: list[_View]) -> _View:
        rows, columns = node.shape
        if 1 not in views[1].strides and 1 not in views[1].shape:
            views[1] = self._copy(views[1])
        # Rows whose length is a power of two would all fall into the same few sets of the cache.
        is_padded = rows > 1 and columns % (4 * _CACHE_LINE) == 0 and node not in self._outputs
        stride = columns + _CACHE_LINE * is_padded
        result = _View(_Storage(rows, stride), node.shape, (stride, 1))
        self.steps.append(
            _Step(node.primitive, list(map(_as_matrix, [result, *views])), node.option)
        )
        return result


def _dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _new(shape: Shape) -> _View:
    storage = _Storage(shape[0] if shape else 1, math.prod(shape[1:]))
    return _View(storage, shape, _dense_strides(shape))


def _as_matrix(view: _View) -> _View:
    (rows, columns), (row_stride, column_stride) = view.shape, view.strides
    return view._replace(shape=(rows, 1, columns), strides=(row_stride, 0, column_stride))


def _in_three_axes(views: list[_View], is_reduction: bool = False) -> list[_View]:
    """Give views of one shape three axes. The first stays, as does one that is to be reduced."""
    shape = views[0].shape
    axes = [(size, [view.strides[axis] for view in views]) for axis, size in enumerate(shape)]
    unit = (1, [0] * len(views))
    reduced = [axes.pop()] if is_reduction else []
    first, *others = axes or [unit]
    inner: list[tuple[int, list[int]]] = []
    for size, strides in others:
        if inner and size > 1 and inner[-1][1] == [size * stride for stride in strides]:
            inner[-1] = (inner[-1][0] * size, strides)
        elif size > 1:
            inner.append((size, strides))
    inner += reduced
    if len(inner) > 2:
        raise Untraceable(f"it works on a tensor of too many axes, {list(shape)}")
    sizes, strides_by_axis = zip(first, *[unit] * (2 - len(inner)), *inner, strict=True)
    by_view = zip(views, zip(*strides_by_axis, strict=True), strict=True)
    return [view._replace(shape=sizes, strides=strides) for view, strides in by_view]


def _as_stages(steps: list[_Step]) -> list[list[list[_Step]]]:
    """Return stages of chains of steps.

    Each step runs as late as it can. That puts a forward pass into the stage of its backward pass,
    which then finds the activations in the cache.
    """
    stages_after: dict[_Step, int] = {}
    readers: dict[_Storage, list[tuple[_Step, bool]]] = collections.defaultdict(list)
    for step in reversed(steps):
        writes_own_rows = step.keeps_to_its_rows(0)
        stages_after[step] = max(
            (
                stages_after[reader] + (0 if writes_own_rows and reads_own_rows else 1)
                for reader, reads_own_rows in readers[step.views[0].storage]
            ),
            default=0,
        )
        for index, view in enumerate(step.views[1:], 1):
            readers[view.storage].append((step, step.keeps_to_its_rows(index)))

    ordered = sorted(steps, key=lambda step: (-stages_after[step], step.rows))
    return [
        [list(chain) for _, chain in itertools.groupby(stage, lambda step: step.rows)]
        for _, stage in itertools.groupby(ordered, stages_after.get)
    ]


def _share_out_memory(stages: list[list[list[_Step]]], start: int) -> int:
    """Give each storage its place, where possible one that is done with; return the total size.

    Threads are at different steps of a stage. So within one, a place is passed on only between
    storages whose rows no other thread touches.
    """
    schedule = [(number, step) for number, stage in enumerate(stages) for step in _chained(stage)]
    last_step: dict[_Storage, _Step] = {}
    crossed: set[tuple[_Storage, int]] = set()
    for number, step in schedule:
        for index, view in enumerate(step.views):
            if view.storage.slot == _OWN_MEMORY and view.storage.start is None:
                last_step[view.storage] = step
            if not step.keeps_to_its_rows(index):
                crossed.add((view.storage, number))

    end = start
    done_with: list[tuple[_Storage, int]] = []

    def can_follow(storage: _Storage, number: int, earlier: _Storage, its_number: int) -> bool:
        is_alike = (storage.rows, storage.row_stride) == (earlier.rows, earlier.row_stride)
        is_private = crossed.isdisjoint({(storage, number), (earlier, number)})
        return is_alike and (its_number < number or is_private)

    for number, step in schedule:
        storage = step.views[0].storage
        if storage in last_step and storage.start is None:
            free = next((old for old in done_with[::-1] if can_follow(storage, number, *old)), None)
            if free is None:
                storage.start = end
                end += _whole_lines(storage.size)
            else:
                storage.start = free[0].start
                done_with.remove(free)
        touched = dict.fromkeys(view.storage for view in step.views)
        done_with += [(each, number) for each in touched if last_step.get(each) is step]
    return end


def _chained(stage: list[list[_Step]]) -> list[_Step]:
    return [step for chain in stage for step in chain]


def _whole_lines(count: int) -> int:
    return math.ceil(count / _CACHE_LINE) * _CACHE_LINE
