"""Expressions in the few primitives that a tape can run. Every value is float32; a flag is 0 or 1.

A node computes nothing. Its operators broadcast as NumPy's do.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Node | float"

LARGEST_WHOLE = 2**24
"""Below this size, float32 holds every whole number."""


class Untraceable(Exception):
    """A function has to run eagerly. The message says why."""


@dataclasses.dataclass(eq=False)
class Node:
    """One primitive on the results of others.

    Attributes:
        primitive: A loop of ``csrc/simd/loops.h``, or what a function of this module names.
        option: Whatever else the primitive needs, such as an axis.
    """

    primitive: str
    shape: Shape
    inputs: tuple["Node", ...] = ()
    option: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Node":
        return transpose(self, range(len(self.shape))[::-1])

    def __add__(self, other: Operand) -> "Node":
        return self if _is_number(other, 0) else apply("add", self, other)

    def __mul__(self, other: Operand) -> "Node":
        return self if _is_number(other, 1) else apply("multiply", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Operand) -> "Node":
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> "Node":
        return apply("subtract", other, self)

    def __truediv__(self, other: Operand) -> "Node":
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> "Node":
        return apply("divide", other, self)

    def __neg__(self) -> "Node":
        return self * -1

    def __abs__(self) -> "Node":
        return apply("abs", self)

    def __lt__(self, other: Operand) -> "Node":
        return apply("less", self, other)

    def __le__(self, other: Operand) -> "Node":
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Node":
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> "Node":
        return apply("less_equal", other, self)

    def __matmul__(self, other: "Node") -> "Node":
        return Node("product", (self.shape[0], other.shape[1]), (self, other), 0)


def _is_number(operand: Operand, number: float) -> bool:
    if isinstance(operand, Node):
        is_scalar = operand.primitive == "constant" and not operand.shape
        return is_scalar and bool(operand.option == number)
    return operand == number


def constant(values: ArrayLike) -> Node:
    """Return an array that never changes."""
    array = np.asarray(values)
    return Node("constant", array.shape, option=array)


def full(shape: Shape, value: Operand) -> Node:
    """Return one number, repeated."""
    return broadcast(_as_node(value), shape)


def _as_node(operand: Operand) -> Node:
    return operand if isinstance(operand, Node) else constant(float(operand))


def apply(function: str, *operands: Operand) -> Node:
    """Apply a function to each element."""
    nodes = [_as_node(operand) for operand in operands]
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    return Node(function, shape, tuple(broadcast(node, shape) for node in nodes))


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    """Choose for each element."""
    return apply("where", condition, if_true, if_false)


def equal(first: Operand, second: Operand) -> Node:
    """Compare each element."""
    return apply("equal", first, second)


def broadcast(x: Node, shape: Shape) -> Node:
    """Repeat along new leading axes, and along axes of size 1."""
    return x if x.shape == shape else Node("broadcast", shape, (x,))


def reshape(x: Node, shape: Shape) -> Node:
    """Give the same elements, in the same order, another shape."""
    if x.primitive == "reshape":
        x = x.inputs[0]
    return x if x.shape == shape else Node("reshape", shape, (x,))


def transpose(x: Node, axes: Iterable[int]) -> Node:
    """Put the axes into this order."""
    order = tuple(axes)
    if list(order) == sorted(order):
        return x
    return Node("transpose", tuple(x.shape[axis] for axis in order), (x,), order)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """Return ``shape`` with one axis changed."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def narrow(x: Node, axis: int, start: int, stop: int) -> Node:
    """Take a range of one axis."""
    return Node("narrow", with_size(x.shape, axis, stop - start), (x,), (axis, start))


def concat(parts: Sequence[Node], axis: int) -> Node:
    """Join along an axis. Empty parts are left out."""
    parts = [part for part in parts if part.size]
    shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0] if len(parts) == 1 else Node("concat", shape, tuple(parts), axis)


def reduce(function: str, x: Node, axes: Iterable[int]) -> Node:
    """Take the ``sum``, ``max`` or ``argmax`` along some axes, which stay with a size of 1."""
    for axis in sorted(axes, reverse=True):
        if x.shape[axis] == 1 and function != "argmax":
            continue
        others = [each for each in range(len(x.shape)) if each != axis]
        lines = transpose(x, [*others, axis])
        x = reshape(Node(function, lines.shape[:-1], (lines,)), with_size(x.shape, axis, 1))
    return x


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo a broadcast from ``shape``, by adding up the copies."""
    if x.shape == shape:
        return x
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    return reshape(reduce("sum", x, [axis for axis, size in enumerate(padded) if size == 1]), shape)


def gather(matrix: Node, indices: Node) -> Node:
    """Take the rows ``indices``."""
    return Node("gather", (indices.size, matrix.shape[1]), (matrix, indices))


def scatter(matrix: Node, indices: Node, rows: int) -> Node:
    """Add each row to the row of its index, in so many rows of zeros."""
    return Node("scatter", (rows, matrix.shape[1]), (matrix, indices))


def in_order(results: Sequence[Node]) -> list[Node]:
    """Return all nodes that ``results`` depend on, each after its inputs."""
    ordered: dict[Node, None] = {}
    waiting = list(reversed(results))
    while waiting:
        missing = [node for node in waiting[-1].inputs if node not in ordered]
        if missing:
            waiting += reversed(missing)
        else:
            ordered[waiting.pop()] = None
    return list(ordered)
