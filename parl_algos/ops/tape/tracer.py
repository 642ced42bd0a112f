"""Make the tape of one call: take its arguments apart, and run the function on a Paddle program."""

import abc
import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import Nest, leaves, pack
from parl_algos.ops.kernels.native import Native, NativeTape
from parl_algos.ops.private_api import Recording, recording
from parl_algos.ops.tape import graph
from parl_algos.ops.tape.graph import Node, Shape, Untraceable
from parl_algos.ops.tape.operations import Translation
from parl_algos.ops.tape.plan import Slot, make_tape
from parl_algos.ops.tape.purity import Constant, StandIns, Watch

Array: TypeAlias = np.ndarray | Tensor
Mode: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]
_Reader: TypeAlias = Callable[[list[np.ndarray]], Any]
"""Takes a result from a tape's outputs."""

IMAGES = "it takes images, whose time is spent in the kernels anyway"

_INPUT_DTYPES = ("float32", "int64", "uint8", "bool")
_FLOAT_TYPES = (float, np.floating)
_FLOATS = itertools.repeat(np.dtype(np.float32))
_IMAGE_SIZE = 4096
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")


class Traceable(abc.ABC):
    """An argument that is more than a nest of tensors."""

    @abc.abstractmethod
    def contents(self) -> object:
        """Return all that a function may read of it, as a nest of arrays, tensors and numbers.

        Raises:
            Untraceable: It has no such form.
        """

    def with_contents(self, contents: Any) -> object:
        """Return an object that acts as this one would, with tensors in the arrays' places."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Held:
    """In a :class:`Traceable`'s contents: a lasting object, which is traced as ``self`` is."""

    target: object


class Results(NamedTuple):
    """What a traced function gives."""

    values: Nest
    """Tensors, or None in the place of one."""
    loss: Tensor | None = None
    """The scalar whose gradient is wanted."""


class Job(NamedTuple):
    """A call that is to be traced, or checked."""

    native: Native
    function: Callable[..., Any]
    owner: object
    arguments: tuple[object, ...]
    read: Callable[[Any], Results]
    parameters: Sequence[Tensor]
    eval_mode: Mode | None

    def run(self, owner: object, arguments: tuple[object, ...]) -> Results:
        """Call the function."""
        return self.read(self.function(*(() if self.owner is None else (owner,)), *arguments))


class _Number(NamedTuple):
    """A float that a tape takes besides its arguments. It is an attribute, or else computed."""

    table: dict[str, Any] | None = None
    key: str = ""
    compute: Callable[[list[float]], float] = sum
    """Takes the floats before it."""


@dataclasses.dataclass
class Trace:
    """A tape with what it needs of each call, or the reason why there is none."""

    watch: Watch
    reason: str | None = None
    refusals: int = 0
    calls: int = 0
    tape: NativeTape = dataclasses.field(init=False)
    held: list[Tensor] = dataclasses.field(default_factory=list)
    """The tensors that the function reads from attributes."""
    numbers: list[_Number] = dataclasses.field(default_factory=list)
    results: _Reader = dataclasses.field(init=False)
    """Makes the function's result of the outputs."""
    shapes: list[Shape] = dataclasses.field(default_factory=list)
    reached: list[int] = dataclasses.field(default_factory=list)
    """The positions of the parameters that get a gradient."""

    @property
    def has_float_attributes(self) -> bool:
        """Whether any attribute is an input."""
        return any(number.table is not None for number in self.numbers)


class Call:
    """One call of a tape, with its arrays.

    Attributes:
        arrays: The inputs and the outputs. The caller adds one for each gradient.
        reached: The positions of the parameters that get a gradient.
    """

    __slots__ = ("_outputs", "_results", "arrays", "reached", "tape")

    def __init__(
        self,
        trace: Trace,
        inputs: list[Array],
        numbers: list[float],
        read: Callable[[dict[str, Any], str], Any] = dict.__getitem__,
    ) -> None:
        self.tape = trace.tape
        self.reached = trace.reached
        self._results = trace.results
        self._outputs = [*map(np.empty, trace.shapes, _FLOATS)]
        self.arrays = inputs + trace.held
        if numbers or trace.numbers:
            floats = numbers.copy()
            for table, key, compute in trace.numbers:
                floats.append(compute(floats) if table is None else read(table, key))
            self.arrays.append(np.array(floats, np.float32))
        self.arrays += self._outputs

    def results(self) -> Any:
        """Return what the function gave, with arrays for its tensors, and floats for scalars."""
        return self._results(self._outputs)

    def first_result(self) -> float:
        """Return the first of those, which must be a scalar."""
        return self._outputs[0][0]


def are_large_images(batch: Array) -> bool:
    """Say whether not to try. Even a trace that fails takes megabytes, and a copy of the images."""
    return batch.ndim > 2 and math.prod(batch.shape[1:]) >= _IMAGE_SIZE


def take_apart(values: Iterable[Any], inputs: list[Array], numbers: list[float]) -> Hashable:
    """Add the arguments' arrays and floats to the lists, and return all else about them."""
    kinds: list[object] = []
    for value in values:
        kind = type(value)
        if value is None:
            kinds.append(None)
        elif kind is np.ndarray:
            inputs.append(value)
            kinds.append((value.shape, value.dtype))
        elif isinstance(value, Tensor):
            if not value.stop_gradient:
                raise Untraceable("one of its arguments has a gradient")
            inputs.append(value)
            kinds.append((*value.shape, value.dtype))
        elif isinstance(value, _FLOAT_TYPES):
            numbers.append(float(value))
            kinds.append(float)
        elif isinstance(value, (tuple, list)):
            kinds.append((kind, take_apart(value, inputs, numbers)))
        elif kind is dict:
            kinds.append((*value, take_apart(value.values(), inputs, numbers)))
        elif isinstance(value, (int, str, Constant)):
            kinds.append((kind, value))
        elif isinstance(value, (Held, paddle.nn.Layer)):
            kinds.append((kind, id(value.target if kind is Held else value)))
        elif isinstance(value, Traceable):
            kinds.append((kind, take_apart([value.contents()], inputs, numbers)))
        else:
            raise Untraceable(f"it takes a {kind.__name__}, which is neither a tensor nor a number")
    return tuple(kinds)


def put_together(value: Any, replace: Callable[[Any], object]) -> Any:
    """Return an argument with its arrays, floats and layers replaced, in that same order."""
    if isinstance(value, np.ndarray | Tensor | float | np.floating | paddle.nn.Layer):
        return replace(value)
    if isinstance(value, Held):
        return replace(value.target)
    if isinstance(value, tuple | list):
        items = [put_together(item, replace) for item in value]
        return items if isinstance(value, list) else tuple.__new__(type(value), items)
    if isinstance(value, dict):
        return {key: put_together(item, replace) for key, item in value.items()}
    if isinstance(value, Traceable):
        return value.with_contents(put_together(value.contents(), replace))
    return value


class Tracer:
    """Runs a function on the inputs of a Paddle program, and makes a tape of that program.

    Attributes:
        made: The trace, as far as it has come.
    """

    def __init__(self, job: Job, floats_are_inputs: bool) -> None:
        self._job = job
        number_input = self._number_attribute if floats_are_inputs else None
        self._stand_ins = StandIns(
            job.native, self._held_tensor, number_input, job.eval_mode is not None
        )
        self.made = Trace(self._stand_ins.watch)
        self._trained = {id(each) for each in job.parameters if not each.stop_gradient}
        self._slots: dict[int, Slot] = {}
        self._held_names: dict[int, int] = {}
        self._number_names: list[int] = []
        self._recording: Recording

    def trace(self) -> Trace:
        job = self._job
        arrays: list[Array] = []
        take_apart(job.arguments, arrays, [])
        if any(map(are_large_images, arrays)):
            raise Untraceable(IMAGES)
        with self._recorded():
            self._stand_ins.check_code(job.function)
            arguments = put_together(job.arguments, self._argument)
            values, loss = job.run(self._stand_ins.of(job.owner), arguments)
            self._stand_ins.check_nothing_changed()
            described = [v if v is None else self._recording.describe(v) for v in leaves(values)]
            loss_name = None if loss is None else self._recording.describe(loss).name
            operations = self._recording.operations()

        slots, inputs = self._inputs()
        trained = {
            position: self._held_names[id(parameter)]
            for position, parameter in enumerate(job.parameters)
            if id(parameter) in self._trained and id(parameter) in self._held_names
        }
        translation = Translation(operations, inputs, list(trained.values()))
        results = [each and (translation.node(each.name), each.dtype) for each in described]
        outputs, readers = _outputs(results, translation.requirements)
        self.made.shapes = [node.shape for node in outputs]
        self.made.results = _nest_reader(pack(values, readers))
        if loss_name is not None:
            gradients = translation.gradients(loss_name, list(trained.values()))
            reached = {i: g for i, g in zip(trained, gradients, strict=True) if g is not None}
            self.made.reached = list(reached)
            outputs += reached.values()
        self.made.tape = make_tape(job.native, slots, outputs)
        return self.made

    @contextlib.contextmanager
    def _recorded(self) -> Iterator[None]:
        has_gradients = bool(self._job.parameters)
        with recording() as self._recording, paddle.set_grad_enabled(has_gradients):
            traced = self._recording.value_class
            operators = {"__neg__": self._in_python(vars(traced)["__neg__"], operator.neg)}
            for name in _ARITHMETIC:
                function = vars(operator)[name]
                for method, order in ((f"__{name}__", 1), (f"__r{name}__", -1)):
                    operators[method] = self._in_python(vars(traced)[method], function, order)
            with mock.patch.multiple(traced, **operators):
                yield

    def _in_python(
        self, method: Callable[..., Tensor], function: Callable[..., float], order: int = 1
    ) -> Any:
        """Return an operator that leaves arithmetic on floats alone to Python, and its float64."""

        def apply(*operands: Any) -> Tensor:
            readers = [self._float_reader(operand) for operand in operands][::order]
            known = [reader for reader in readers if reader is not None]
            if len(known) < len(readers):
                return method(*operands)
            number = _Number(compute=lambda floats: function(*[read(floats) for read in known]))
            self.made.numbers.append(number)
            return self._number()

        return apply

    def _float_reader(self, operand: Any) -> Callable[[list[float]], float] | None:
        if isinstance(operand, int | float):
            return lambda _: operand
        if not isinstance(operand, self._recording.value_class):
            return None
        name = self._recording.describe(operand).name
        is_float = name in self._number_names
        return operator.itemgetter(self._number_names.index(name)) if is_float else None

    def _argument(self, value: Any) -> object:
        if isinstance(value, np.ndarray | Tensor):
            return self._array(value)
        return (
            self._number() if isinstance(value, float | np.floating) else self._stand_ins.of(value)
        )

    def _array(self, array: Array, is_trained: bool = False) -> Tensor:
        dtype = str(array.dtype).rpartition(".")[2]
        if dtype not in _INPUT_DTYPES or 0 in array.shape:
            raise Untraceable(f"it reads a tensor of {dtype} and shape {list(array.shape)}")
        value = self._recording.input(array.shape, dtype, is_trained)
        slot = Slot(len(self._slots), dtype, tuple(array.shape))
        self._slots[self._recording.describe(value).name] = slot
        return value

    def _number(self) -> Tensor:
        value = self._recording.input((), "float32", False)
        self._number_names.append(self._recording.describe(value).name)
        return value

    def _held_tensor(self, tensor: Tensor) -> Tensor:
        if not tensor.is_leaf:
            raise Untraceable("it reads an attribute that was computed from parameters")
        value = self._array(tensor, id(tensor) in self._trained)
        self.made.held.append(tensor)
        self._held_names[id(tensor)] = self._recording.describe(value).name
        return value

    def _number_attribute(self, table: dict[str, Any], key: str) -> Tensor:
        self.made.numbers.append(_Number(table, key))
        return self._number()

    def _inputs(self) -> tuple[list[Slot], dict[int, Node]]:
        """Return the slots, of which the last holds all floats, and the node of each input."""
        slots = list(self._slots.values())
        nodes = {name: Node("input", slot.shape, (), slot) for name, slot in self._slots.items()}
        if self._number_names:
            slots.append(Slot(len(slots), "float32", (len(self._number_names),)))
            numbers = Node("input", slots[-1].shape, (), slots[-1])
            for index, name in enumerate(self._number_names):
                nodes[name] = graph.reshape(graph.narrow(numbers, 0, index, index + 1), ())
        return slots, nodes


def _outputs(results: list[Any], requirements: list[Node]) -> tuple[list[Node], list[_Reader]]:
    """Return the nodes to compute, of which the first joins any scalars, and each result's reader.

    A result is a node with its dtype, or None.
    """
    scalars = [node for node, _ in filter(None, results) if not node.shape]
    # A requirement that fails makes a NaN, as any other fault does.
    faults = [graph.sum_to(graph.where(flags, 0, np.nan), ()) for flags in requirements]
    joined = [graph.reshape(node, (1,)) for node in [*scalars, *faults]]
    outputs = [graph.concat(joined, 0)] if joined else []
    scalar_indices = itertools.count()
    readers: list[_Reader] = []
    for result in results:
        if result is None:
            readers.append(lambda _: None)
        elif result[0].shape:
            readers.append(_array_reader(len(outputs), result[1]))
            outputs.append(result[0])
        else:
            readers.append(_scalar_reader(next(scalar_indices)))
    return outputs, readers


def _array_reader(position: int, dtype: str) -> _Reader:
    if dtype == "float32":
        return operator.itemgetter(position)
    return lambda outputs: outputs[position].astype(dtype)


def _scalar_reader(index: int) -> _Reader:
    return lambda outputs: np.float64(outputs[0].item(index))


def _nest_reader(readers: Any) -> _Reader:
    """Join a nest of readers ahead of time. To walk it would take longer than a small tape."""
    if isinstance(readers, dict):
        by_key = {key: _nest_reader(each) for key, each in readers.items()}
        return lambda outputs: {key: read(outputs) for key, read in by_key.items()}
    if isinstance(readers, tuple):
        parts = [_nest_reader(each) for each in readers]
        if len(parts) == 2:
            first, second = parts
            return lambda outputs: (first(outputs), second(outputs))
        return lambda outputs: tuple([read(outputs) for read in parts])
    return readers
