"""The table of Paddle's operations that a tape knows, each with its gradient.

An entry takes the :class:`Call` and the operands. It returns the result, and a function from the
result's gradient to those of the leading operands. Both follow Paddle at kinks and ties. Where an
operand is NaN or infinite they may give NaN in its place, since such a call is run again eagerly.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from parl_algos.ops.private_api import Recorded
from parl_algos.ops.tape import graph
from parl_algos.ops.tape.graph import Node, Shape, Untraceable, apply, equal, reshape, where

Backward: TypeAlias = Callable[[Node], Sequence[Node | None]]
Result: TypeAlias = tuple[Node, Backward | None]
Entry: TypeAlias = Callable[..., Result | list[Result]]

TABLE: dict[str, Entry] = {}

_LOWEST_LOGIT = -64.0  # Paddle's softmax takes none to be further below the largest.
_MOST_SORTED = 256
_ARITHMETIC = {"add", "subtract", "multiply", "scale", "sum", "cast", "maximum", "minimum"}
"""What may give whole numbers, besides the operations that only move or choose them."""
_NOT_FOR_WHOLE_NUMBERS = {"divide", "pow", "elementwise_pow", "square", "mean", "matmul", "add_n"}
_NOT_FOR_WHOLE_NUMBERS |= {"bitwise_and", "bitwise_or", "bitwise_not"}


class Call(NamedTuple):
    """What an entry knows besides its operands."""

    attributes: Mapping[str, Any]
    shape: Shape
    """That of the first result, as is the dtype."""
    dtype: str
    require: Callable[[Node], None]
    """Has the call run eagerly unless all these flags are true, so that Paddle can refuse it."""


def operation(*names: str) -> Callable[[Entry], Entry]:
    """Enter a function in the table, under its own name or these."""

    def enter(entry: Entry) -> Entry:
        TABLE.update(dict.fromkeys(names or [entry.__name__.lstrip("_")], entry))
        return entry

    return enter


def _known(operand: Node) -> list[Any]:
    """Return the numbers of an operand that stands for axes or sizes."""
    while operand.primitive in ("broadcast", "reshape") and operand.inputs[0].size == operand.size:
        operand = operand.inputs[0]
    if operand.primitive != "constant":
        raise Untraceable("an axis or a size depends on a tensor's value")
    return operand.option.ravel().tolist()


def _axes(x: Node, given: Sequence[int]) -> list[int]:
    """Return axes from 0 on; all of them if none is given."""
    rank = len(x.shape)
    return [int(axis) % rank for axis in given] if given and rank else list(range(rank))


def _axis(x: Node, given: int) -> int:
    return int(given) % len(x.shape)


# Constants.


@operation()
def _full(call: Call) -> Result:
    number = np.asarray(call.attributes["value"]).astype(call.dtype)
    return graph.broadcast(graph.constant(number), call.shape), None


@operation()
def _full_int_array(call: Call) -> Result:
    return graph.constant(np.array(call.attributes["value"], np.int64)), None


@operation("assign_value_")
def _assign_value(call: Call, _: Node) -> Result:
    values = np.array(call.attributes["values"]).astype(call.dtype)
    return graph.constant(values.reshape(call.shape)), None


@operation()
def _full_like(call: Call, _: Node, value: Node) -> Result:
    return graph.full(call.shape, _converted(reshape(value, ()), call.dtype)), None


@operation()
def _arange(call: Call, *limits: Node) -> Result:
    return graph.constant(
        np.arange(*(_known(limit)[0] for limit in limits), dtype=call.dtype)
    ), None


@operation()
def _numel(call: Call, x: Node) -> Result:
    return graph.constant(x.size), None


# Functions of each element.


def _elementwise(name: str, forward: Callable[..., Node], backward: Callable[..., Any]) -> None:
    """Enter ``forward(*operands)``, with ``backward(gradient, result, *operands)``."""

    @operation(name)
    def entry(call: Call, *operands: Node) -> Result:
        y = forward(*operands)
        return y, lambda g: backward(g, y, *operands)


def _primitive(name: str) -> Callable[..., Node]:
    return lambda *operands: apply(name, *operands)


def _sign(x: Node) -> Node:
    return where(x > 0, 1, where(x < 0, -1, x))


def _logistic(x: Node) -> Node:
    return 1 / (1 + apply("exp", -x))


def _zero(g: Node, *_: Node) -> list[Node]:
    return [graph.full(g.shape, 0)]


def _to_the_chosen(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    share = where(equal(a, b), g * 0.5, g)
    return [share * equal(a, y), share * equal(b, y)]


def _power(x: Node, exponent: float) -> Node:
    if exponent in (0, 1, 2):
        return (graph.full(x.shape, 1), x, x * x)[int(exponent)]
    return apply("power", x, exponent)


_elementwise("add", Node.__add__, lambda g, y, a, b: [g, g])
_elementwise("subtract", Node.__sub__, lambda g, y, a, b: [g, -g])
_elementwise("multiply", Node.__mul__, lambda g, y, a, b: [g * b, g * a])
_elementwise("divide", Node.__truediv__, lambda g, y, a, b: [g / b, -g * y / b])
_elementwise("maximum", _primitive("maximum"), _to_the_chosen)
_elementwise("minimum", _primitive("minimum"), _to_the_chosen)
_elementwise("where", where, lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)])
_elementwise(
    "masked_fill",
    lambda x, mask, value: where(mask, value, x),
    lambda g, y, x, mask, value: [where(mask, 0, g), None, where(mask, g, 0)],
)
_elementwise("add_n", lambda x, *others: sum(others, x), lambda g, y, *terms: [g] * len(terms))
_elementwise("assign", lambda x: x, lambda g, y, x: [g])
_elementwise("square", lambda x: x * x, lambda g, y, x: [g * 2 * x])
_elementwise("sqrt", _primitive("sqrt"), lambda g, y, x: [g * 0.5 / y])
_elementwise("rsqrt", lambda x: 1 / apply("sqrt", x), lambda g, y, x: [g * -0.5 * y * y * y])
_elementwise("exp", _primitive("exp"), lambda g, y, x: [g * y])
_elementwise("expm1", _primitive("expm1"), lambda g, y, x: [g * y + g])
_elementwise("log", _primitive("log"), lambda g, y, x: [g / x])
_elementwise("log1p", _primitive("log1p"), lambda g, y, x: [g / (x + 1)])
_elementwise("abs", abs, lambda g, y, x: [where(equal(x, 0), 0, g * x / y)])
_elementwise("sign", _sign, _zero)
_elementwise("tanh", _primitive("tanh"), lambda g, y, x: [apply("tanh_slope", g, y)])
_elementwise("relu", _primitive("relu"), lambda g, y, x: [apply("relu_slope", g, y)])
_elementwise("sigmoid", _logistic, lambda g, y, x: [g * y * (1 - y)])
_elementwise("silu", lambda x: x * _logistic(x), lambda g, y, x: [g * _logistic(x) * (1 + x - y)])

_WITHOUT_GRADIENT: dict[str, Callable[..., Node]] = {
    "share_data_": lambda x: x,  # This is `detach`.
    "less_than": Node.__lt__,
    "less_equal": Node.__le__,
    "greater_than": Node.__gt__,
    "greater_equal": Node.__ge__,
    "equal": equal,
    "not_equal": lambda a, b: 1 - equal(a, b),
    "logical_not": lambda x: equal(x, 0),
    "logical_and": lambda a, b: where(a, 1 - equal(b, 0), 0),
    "logical_or": lambda a, b: where(a, 1, 1 - equal(b, 0)),
    "bitwise_not": lambda x: 1 - x,
    "bitwise_and": Node.__mul__,
    "bitwise_or": lambda a, b: where(a, 1, b),
}
for _name, _forward in _WITHOUT_GRADIENT.items():
    _elementwise(_name, _forward, lambda *_: [])


def _converted(x: Node, dtype: str) -> Node:
    if dtype == "bool":
        return 1 - equal(x, 0)
    return x if dtype.startswith("float") else apply("trunc", x)


@operation()
def _cast(call: Call, x: Node) -> Result:
    return _converted(x, call.dtype), lambda g: [g]


@operation()
def _scale(call: Call, x: Node, factor: Node) -> Result:
    factor = graph.constant(_known(factor)[0])
    bias = call.attributes["bias"]
    y = x * factor + bias if call.attributes["bias_after_scale"] else (x + bias) * factor
    return y, lambda g: [g * factor]


@operation("pow", "elementwise_pow")
def _pow(call: Call, x: Node, *given: Node) -> Result:
    if given and (given[0].primitive != "constant" or given[0].shape):
        raise Untraceable("an exponent is a tensor")
    exponent = _known(given[0])[0] if given else call.attributes["y"]
    if not exponent:
        return _power(x, 0), _zero
    return _power(x, exponent), lambda g: [g * exponent * _power(x, exponent - 1)]


@operation()
def _clip(call: Call, x: Node, low: Node, high: Node) -> Result:
    low = reshape(low, ())
    high = reshape(high, ())
    call.require(low <= high)
    y = apply("minimum", apply("maximum", x, low), high)
    return y, lambda g: [where(equal(x, y), g, 0)]


@operation()
def _elu(call: Call, x: Node) -> Result:
    alpha = call.attributes["alpha"]
    is_positive = x > 0
    y = where(is_positive, x, alpha * apply("expm1", x))
    return y, lambda g: [where(is_positive, g, g * (y + alpha))]


@operation()
def _leaky_relu(call: Call, x: Node) -> Result:
    slope = where(x >= 0, 1, call.attributes["negative_slope"])
    return x * slope, lambda g: [g * slope]


@operation()
def _gelu(call: Call, x: Node) -> Result:
    if call.attributes["approximate"]:
        raise Untraceable("a tape has no approximate gelu")
    below = 0.5 + 0.5 * apply("erf", x * math.sqrt(0.5))
    density = apply("exp", -0.5 * x * x) * (2 * math.pi) ** -0.5
    return x * below, lambda g: [g * (below + x * density)]


@operation()
def _softplus(call: Call, x: Node) -> Result:
    beta = call.attributes["beta"]
    scaled = x * beta
    is_linear = scaled > call.attributes["threshold"]
    y = where(is_linear, x, apply("log1p", apply("exp", scaled)) * (1 / beta))
    return y, lambda g: [where(is_linear, g, g * _logistic(scaled))]


@operation()
def _huber_loss(call: Call, prediction: Node, target: Node) -> Result:
    delta = call.attributes["delta"]
    error = prediction - target
    size = abs(error)
    y = where(size <= delta, 0.5 * error * error, delta * (size - 0.5 * delta))
    slope = apply("minimum", apply("maximum", error, -delta), delta)
    return y, lambda g: [g * slope, -g * slope]


# Products, and whatever runs along axes.


@operation()
def _matmul(call: Call, x: Node, y: Node) -> Result:
    turns_x = call.attributes["transpose_x"]
    turns_y = call.attributes["transpose_y"]
    if len(y.shape) != 2 or not x.shape or (turns_x and len(x.shape) != 2):
        raise Untraceable("a tape multiplies only by a matrix, and not by a batch of them")
    a = x.T if turns_x else reshape(x, (x.size // x.shape[-1], x.shape[-1]))
    b = y.T if turns_y else y
    product = a @ b

    def backward(g: Node) -> list[Node]:
        g = reshape(g, product.shape)
        return [b @ g.T if turns_x else reshape(g @ b.T, x.shape), g.T @ a if turns_y else a.T @ g]

    return reshape(product, call.shape), backward


def _total(x: Node, axes: Sequence[int]) -> Node:
    return graph.reduce("sum", x, axes)


def _average(x: Node, axes: Sequence[int]) -> Node:
    total = _total(x, axes)
    return total / (x.size // total.size)


@operation()
def _sum(call: Call, x: Node, axes: Node) -> Result:
    y = _total(x, _axes(x, _known(axes)))
    return reshape(y, call.shape), lambda g: [graph.broadcast(reshape(g, y.shape), x.shape)]


@operation("mean", "mean_all")
def _mean(call: Call, x: Node, axes: Node | None = None) -> Result:
    y = _average(x, _axes(x, [] if axes is None else _known(axes)))
    count = x.size // y.size
    return reshape(y, call.shape), lambda g: [graph.broadcast(reshape(g, y.shape) / count, x.shape)]


def _extreme(call: Call, x: Node, given: Node, sign: int) -> Result:
    axes = _axes(x, _known(given))
    y = graph.reduce("max", x * sign, axes) * sign
    call.require(equal(y, y))  # Paddle's result depends on where a NaN lies.
    is_chosen = equal(x, y)
    return reshape(y, call.shape), lambda g: [
        reshape(g, y.shape) * is_chosen / _total(is_chosen, axes)
    ]


operation("max")(lambda call, x, axes: _extreme(call, x, axes, 1))
operation("min")(lambda call, x, axes: _extreme(call, x, axes, -1))


@operation()
def _argmax(call: Call, x: Node, axis: Node) -> Result:
    if call.attributes["flatten"] or not x.shape:
        x = reshape(x, (x.size,))
    index = graph.reduce("argmax", x, _axes(x, _known(axis)))
    call.require(equal(index, index))
    return reshape(index, call.shape), None


@operation()
def _argsort(call: Call, x: Node) -> list[Result]:
    """Each number's place is the count of those before it. That is quadratic, so rows are short."""
    count = x.shape[-1] if x.shape else 1
    if not x.shape or _axis(x, call.attributes["axis"]) != len(x.shape) - 1 or count > _MOST_SORTED:
        raise Untraceable(f"a tape sorts only along the last axis, up to {_MOST_SORTED} numbers")
    call.require(equal(x, x))
    key = -x if call.attributes["descending"] else x
    own = reshape(key, (*x.shape, 1))
    others = reshape(key, (*x.shape[:-1], 1, count))
    positions = np.arange(count, dtype=np.float32)
    is_earlier = graph.constant(positions < positions[:, None])
    is_before = where(is_earlier, others <= own, others < own)
    goes_to = equal(_total(is_before, [len(x.shape)]), graph.constant(positions))

    def moved(column: Node) -> Node:
        return reshape(_total(where(goes_to, column, 0), [len(x.shape) - 1]), x.shape)

    def backward(g: Node) -> list[Node]:
        by_place = reshape(g, others.shape)
        return [reshape(_total(where(goes_to, by_place, 0), [len(x.shape)]), x.shape)]

    indices = moved(graph.constant(positions[:, None]))
    return [(moved(reshape(x, own.shape)), backward), (indices, None)]


def _shifted_logits(call: Call, x: Node) -> tuple[Node, list[int]]:
    axes = _axes(x, [call.attributes["axis"]])
    largest = graph.reduce("max", x, axes)
    call.require(abs(largest) < math.inf)
    return apply("maximum", x - largest, _LOWEST_LOGIT), axes


@operation()
def _softmax(call: Call, x: Node) -> Result:
    shifted, axes = _shifted_logits(call, x)
    weights = apply("exp", shifted)
    y = weights / _total(weights, axes)
    return y, lambda g: [(g - _total(g * y, axes)) * y]


@operation()
def _log_softmax(call: Call, x: Node) -> Result:
    shifted, axes = _shifted_logits(call, x)
    y = shifted - apply("log", _total(apply("exp", shifted), axes))
    return y, lambda g: [g - apply("exp", y) * _total(g, axes)]


@operation()
def _logsumexp(call: Call, x: Node) -> Result:
    axes = _axes(x, [] if call.attributes["reduce_all"] else call.attributes["axis"])
    largest = graph.reduce("max", x, axes)
    y = largest + apply("log", _total(apply("exp", x - largest), axes))
    return reshape(y, call.shape), lambda g: [reshape(g, y.shape) * apply("exp", x - y)]


@operation()
def _layer_norm(call: Call, x: Node, weight: Node | None, bias: Node | None) -> Result:
    first = call.attributes["begin_norm_axis"]
    width = math.prod(x.shape[first:])
    rows = reshape(x, (x.size // width, width))
    centred = rows - _average(rows, [1])
    deviation = apply("sqrt", _average(centred * centred, [1]) + call.attributes["epsilon"])
    scores = centred / deviation
    gain = 1 if weight is None else weight

    def backward(g: Node) -> list[Node]:
        g = reshape(g, rows.shape)
        of_scores = g * gain
        within = of_scores - _average(of_scores, [1]) - scores * _average(of_scores * scores, [1])
        return [reshape(within / deviation, x.shape), g * scores, g]

    return reshape(scores * gain + (0 if bias is None else bias), x.shape), backward


# Operations that move elements.


@operation("reshape", "flatten", "squeeze", "unsqueeze")
def _reshape(call: Call, x: Node, *_: Node) -> Result:
    return reshape(x, call.shape), lambda g: [reshape(g, x.shape)]


@operation()
def _expand(call: Call, x: Node, _: Node) -> Result:
    return graph.broadcast(x, call.shape), lambda g: [g]


@operation()
def _transpose(call: Call, x: Node) -> Result:
    order = _axes(x, call.attributes["perm"])
    return graph.transpose(x, order), lambda g: [graph.transpose(g, np.argsort(order).tolist())]


def _joined(parts: Sequence[Node], shapes: Sequence[Shape], axis: int) -> Result:
    ends = np.cumsum([shape[axis] for shape in shapes]).tolist()

    def backward(g: Node) -> list[Node]:
        return [
            reshape(graph.narrow(g, axis, end - shape[axis], end), part.shape)
            for part, shape, end in zip(parts, shapes, ends, strict=True)
        ]

    return graph.concat(list(map(reshape, parts, shapes)), axis), backward


@operation()
def _concat(call: Call, *operands: Node) -> Result:
    *parts, axis = operands
    return _joined(parts, [part.shape for part in parts], _axis(parts[0], _known(axis)[0]))


@operation()
def _stack(call: Call, *parts: Node) -> Result:
    axis = call.attributes["axis"] % len(call.shape)
    return _joined(parts, [graph.with_size(call.shape, axis, 1)] * len(parts), axis)


def _piece(x: Node, ranges: Mapping[int, range], shape: Shape | None = None) -> Result:
    """Take a range of some axes, and give the result any other ``shape``."""
    piece = x
    for axis, taken in ranges.items():
        piece = graph.narrow(piece, axis, taken.start, taken.stop)

    def backward(g: Node) -> list[Node]:
        g = reshape(g, piece.shape)
        for axis, taken in ranges.items():
            before = graph.full(graph.with_size(g.shape, axis, taken.start), 0)
            after = graph.full(graph.with_size(g.shape, axis, x.shape[axis] - taken.stop), 0)
            g = graph.concat([before, g, after], axis)
        return [g]

    return reshape(piece, piece.shape if shape is None else shape), backward


@operation()
def _slice(call: Call, x: Node, starts: Node, stops: Node) -> Result:
    limits = zip(_axes(x, call.attributes["axes"]), _known(starts), _known(stops), strict=True)
    ranges = {axis: range(x.shape[axis])[start:stop] for axis, start, stop in limits}
    return _piece(x, ranges, call.shape)


@operation("split", "split_with_num")
def _split(call: Call, x: Node, *operands: Node) -> list[Result]:
    axis = _axis(x, _known(operands[-1])[0])
    if len(operands) == 1:
        sizes = [x.shape[axis] // call.attributes["num"]] * call.attributes["num"]
    else:
        sizes = _known(operands[0])
        sizes = [x.shape[axis] - sum(sizes) - 1 if size < 0 else size for size in sizes]
    ends = np.cumsum(sizes).tolist()
    return [_piece(x, {axis: range(end - n, end)}) for n, end in zip(sizes, ends, strict=True)]


@operation()
def _unbind(call: Call, x: Node) -> list[Result]:
    axis = _axis(x, call.attributes["axis"])
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [_piece(x, {axis: range(i, i + 1)}, shape) for i in range(x.shape[axis])]


def _is_index(call: Call, index: Node, count: int) -> Node:
    """Return flags ``[..., count]`` that are true at each index."""
    call.require((index >= 0) * (index < count))
    return equal(reshape(index, (*index.shape, 1)), graph.constant(np.arange(count)))


@operation()
def _one_hot(call: Call, index: Node, _: Node) -> Result:
    return _is_index(call, index, call.shape[-1]), None


@operation("index_sample", "take_along_axis")
def _index_sample(call: Call, x: Node, index: Node) -> Result:
    is_along_rows = len(x.shape) == 2 and call.attributes.get("axis", 1) in (1, -1)
    if not is_along_rows or index.shape[0] != x.shape[0]:
        raise Untraceable("a tape takes along the rows of a matrix only")
    rows, width = x.shape
    is_chosen = _is_index(call, index, width)
    y = _total(where(is_chosen, reshape(x, (rows, 1, width)), 0), [2])

    def backward(g: Node) -> list[Node]:
        return [reshape(_total(where(is_chosen, reshape(g, y.shape), 0), [1]), x.shape)]

    return reshape(y, call.shape), backward


@operation()
def _gather(call: Call, x: Node, index: Node, given: Node) -> Result:
    return _take(call, x, index, _axis(x, _known(given)[0]))


def _take(call: Call, x: Node, index: Node, axis: int) -> tuple[Node, Backward]:
    count = x.shape[axis]
    call.require((index >= 0) * (index < count))
    index = reshape(index, (index.size, 1))
    order = [axis, *(each for each in range(len(x.shape)) if each != axis)]
    back = np.argsort(order).tolist()
    moved = graph.transpose(x, order)
    rows = graph.gather(reshape(moved, (count, x.size // count)), index)
    y = graph.transpose(reshape(rows, (index.size, *moved.shape[1:])), back)

    def backward(g: Node) -> list[Node]:
        of_rows = reshape(graph.transpose(reshape(g, y.shape), order), rows.shape)
        return [graph.transpose(reshape(graph.scatter(of_rows, index, count), moved.shape), back)]

    return reshape(y, call.shape), backward


@operation()
def _embedding(call: Call, index: Node, table: Node) -> Result:
    if call.attributes["padding_idx"] != -1 or call.attributes["sparse"]:
        raise Untraceable("a tape has no embedding that is sparse, or has a padding index")
    y, backward = _take(call, table, index, 0)
    return y, lambda g: [None, *backward(g)]


@dataclasses.dataclass(eq=False)
class _Variable:
    """A result of one of Paddle's operations."""

    node: Node
    has_gradient: bool = False
    operands: Sequence["_Variable | None"] = ()
    backward: Backward | None = None


class Translation:
    """A trace of Paddle's as a graph. Values go by the ids that they have in the trace.

    Args:
        operations: In their order.
        inputs: The node of each input.
        trained: The inputs that need a gradient.

    Attributes:
        requirements: Flags that must all be true, or else the call has to run eagerly.

    Raises:
        Untraceable: The table lacks an operation, or a dtype or a shape is not a tape's.
    """

    def __init__(
        self, operations: Sequence[Recorded], inputs: Mapping[int, Node], trained: Sequence[int]
    ) -> None:
        self.requirements: list[Node] = []
        self._variables = {name: _Variable(node, name in trained) for name, node in inputs.items()}
        for node in inputs.values():
            if node.primitive == "input" and node.option.dtype == "int64":
                self.requirements.append(abs(node) < graph.LARGEST_WHOLE)
        for recorded in operations:
            self._translate(recorded)

    def node(self, name: int) -> Node:
        """Return a value."""
        return self._variable(name).node

    def gradients(self, loss: int, inputs: Sequence[int]) -> list[Node | None]:
        """Return the gradient of a scalar by each input, or None where it does not reach one."""
        root = self._variable(loss)
        found = {root: graph.full(root.node.shape, 1)} if root.has_gradient else {}
        for variable in reversed(self._variables.values()):
            for operand, gradient in _passed_on(variable, found.get(variable)):
                gradient = graph.sum_to(gradient, operand.node.shape)
                found[operand] = found[operand] + gradient if operand in found else gradient
        return [found.get(self._variables[name]) for name in inputs]

    def _variable(self, name: int) -> _Variable:
        if name not in self._variables:
            raise Untraceable("it uses a further result of an operation, which a tape lacks")
        return self._variables[name]

    def _translate(self, recorded: Recorded) -> None:
        name, attributes, operand_names, results = recorded
        first = results[0] if results else None
        if name == "conv2d":
            raise Untraceable("it has convolutions, whose time is spent in the kernels anyway")
        if name not in TABLE or first is None:
            raise Untraceable(f"a tape lacks the operation {name}")
        operands = [None if each is None else self._variable(each) for each in operand_names]
        _check_dtype(name, first.dtype, is_constant=not operands)
        if operands and min(first.shape, default=1) < 1:
            raise Untraceable(f"the result of {name} is empty, or has no fixed shape")

        call = Call(attributes, first.shape, first.dtype, self.requirements.append)
        given = TABLE[name](call, *(operand and operand.node for operand in operands))
        passes_gradient = any(operand and operand.has_gradient for operand in operands)
        pairs = given if isinstance(given, list) else [given]
        for result, (node, backward) in zip(results, pairs, strict=False):
            if node.shape != result.shape:
                raise Untraceable(f"{name} gives the shape {result.shape}, not {node.shape}")
            if name in _ARITHMETIC and result.dtype == "int64":
                call.require(abs(node) < graph.LARGEST_WHOLE)
            has_gradient = passes_gradient and result.has_gradient and result.dtype == "float32"
            self._variables[result.name] = _Variable(node, has_gradient, operands, backward)


def _passed_on(variable: _Variable, gradient: Node | None) -> Iterator[tuple[_Variable, Node]]:
    if gradient is None or variable.backward is None:
        return
    for operand, its_gradient in zip(variable.operands, variable.backward(gradient), strict=False):
        if operand is not None and operand.has_gradient and its_gradient is not None:
            yield operand, its_gradient


def _check_dtype(name: str, dtype: str, is_constant: bool) -> None:
    """Refuse whatever float32 would compute in another way than ``dtype``."""
    if dtype == "float32" or is_constant:
        return
    if dtype == "int64":
        is_exact = name not in _NOT_FOR_WHOLE_NUMBERS
    elif dtype == "bool":
        is_exact = name == "cast" or name not in _ARITHMETIC
    else:
        is_exact = False
    if not is_exact:
        raise Untraceable(f"a tape lacks the operation {name} in {dtype}")
