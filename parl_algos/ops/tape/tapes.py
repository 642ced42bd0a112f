"""Keep the tapes of pure functions, and hold each to eager Paddle.

Whether a call runs on a tape depends on its code and its arguments, and not on the calls before
it. A check changes no result either. So a resumed run stays bit for bit an unbroken one.
"""

import abc
import contextlib
import dataclasses
import itertools
import logging
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.attributes import name_of_code
from parl_algos._base.nest import Nest, leaves, pack
from parl_algos.ops.kernels.native import Native, NativeTape
from parl_algos.ops.private_api import Recording, has_had_gradient_hook, recording, to_tensor
from parl_algos.ops.tape import graph
from parl_algos.ops.tape.graph import Node, Shape, Untraceable
from parl_algos.ops.tape.operations import Translation
from parl_algos.ops.tape.plan import Slot, make_tape
from parl_algos.ops.tape.purity import Constant, StandIns, Watch, is_marked
from parl_algos.ops.tensors import overwrite

Array: TypeAlias = np.ndarray | Tensor
Mode: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]

_log = logging.getLogger(__name__)
_HOST = paddle.CPUPlace()
_INPUT_DTYPES = ("float32", "int64", "uint8", "bool")
_FLOAT_TYPES = (float, np.floating)
_FLOATS = itertools.repeat(np.dtype(np.float32))
_FIRST_CHECKS = 2
_CHECK_EVERY = 1000
_TOLERANCE = 1e-3
_JITTER = 0.01
_VARIANTS = 4
"""Traces for one kind of arguments, so that settings which take turns are not traced anew."""
_REFUSALS = 3
"""After so many in a row for one reason, what else the function reads is taken not to matter."""
_MANY_TRACES = 100

_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=_log.info)


@contextlib.contextmanager
def telling_of_eager_code(say: Callable[[str], None]) -> Iterator[None]:
    """Have ``say`` told, and not the log, of each function that runs eagerly on a CPU, and why."""
    token = _listener.set(say)
    try:
        yield
    finally:
        _listener.reset(token)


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


_Reader: TypeAlias = Callable[[list[np.ndarray]], Any]
"""Takes a result from a tape's outputs."""


@dataclasses.dataclass
class _Trace:
    """A tape with what it needs of each call, or the reason why there is none."""

    watch: Watch
    reason: str | None = None
    refusals: int = 0
    calls: int = 0
    tape: NativeTape = dataclasses.field(init=False)
    held: list[Tensor] = dataclasses.field(default_factory=list)
    """The tensors that the function reads from attributes."""
    numbers: list[tuple[dict[str, Any], str]] = dataclasses.field(default_factory=list)
    """Likewise the floats, each as a table and a key."""
    results: _Reader = dataclasses.field(init=False)
    """Makes the function's result of the outputs."""
    shapes: list[Shape] = dataclasses.field(default_factory=list)
    reached: list[int] = dataclasses.field(default_factory=list)
    """The positions of the parameters that get a gradient."""


class Call:
    """One call of a tape, with its arrays.

    Attributes:
        arrays: The inputs and the outputs. The caller adds one for each gradient.
        reached: The positions of the parameters that get a gradient.
    """

    __slots__ = ("_outputs", "_results", "arrays", "reached", "tape")

    def __init__(self, trace: _Trace, inputs: list[Array], numbers: list[float]) -> None:
        self.tape = trace.tape
        self.reached = trace.reached
        self._results = trace.results
        self._outputs = list(map(np.empty, trace.shapes, _FLOATS))
        self.arrays = inputs + trace.held
        if numbers or trace.numbers:
            read = [table[key] for table, key in trace.numbers]
            self.arrays.append(np.array(numbers + read, np.float32))
        self.arrays += self._outputs

    def results(self) -> Any:
        """Return what the function gave, with arrays for its tensors, and floats for scalars."""
        return self._results(self._outputs)

    def first_result(self) -> float:
        """Return the first of those, which must be a scalar."""
        return self._outputs[0][0]


class Tapes:
    """The tapes of one optimiser, or of one actor. A copy of it starts without any.

    Args:
        capacity: For so many kinds of arguments the tapes are kept.
        subject: What messages call the function; by default its name.
    """

    def __init__(self, capacity: int, subject: str = "") -> None:
        self._subject = subject
        self._capacity = capacity
        self._traces: dict[Hashable, list[_Trace]] = {}
        self._told: set[str] = set()
        self._count = 0

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return Tapes, (self._capacity, self._subject)

    def call(
        self,
        native: Native,
        function: Callable[..., Any],
        arguments: tuple[object, ...],
        read: Callable[[Any], Results] = Results,
        parameters: Sequence[Tensor] = (),
        eval_mode: Mode | None = None,
    ) -> Call | None:
        """Prepare a call of the function's tape, or return None if it has to run eagerly.

        Args:
            native: The kernels.
            function: A function or a method that is marked pure.
            arguments: Nests of arrays, tensors and floats, which are inputs; and layers, flags,
                whole numbers and text, for each of whose values there is another tape.
            read: Takes what the function returns.
            parameters: Those by which the loss is to be differentiated.
            eval_mode: If given, eager calls are made inside it, which puts layers in eval mode.
        """
        owner = None
        if type(function) is types.MethodType:
            owner = function.__self__
            function = function.__func__
        inputs: list[Array] = []
        numbers: list[float] = []
        try:
            kinds = _take_apart(arguments, inputs, numbers)
            frozen = _frozen(parameters) if parameters else ()
        except Untraceable as refusal:
            self._tell(function, str(refusal))
            return None

        key = (function, id(owner), kinds, frozen)
        for trace in self._traces.get(key, ()):
            if trace.refusals >= _REFUSALS or trace.watch.holds():
                break
        else:
            job = _Job(native, function, owner, arguments, read, parameters, eval_mode)
            trace = self._keep(key, job, job.trace())
        if trace.reason is not None:
            return None

        try:
            call = Call(trace, inputs, numbers)
        except (KeyError, TypeError, ValueError):  # An attribute is no longer a number.
            del self._traces[key]
            return None
        if trace.calls < _FIRST_CHECKS or trace.calls % _CHECK_EVERY == 0:
            job = _Job(native, function, owner, arguments, read, parameters, eval_mode)
            agrees = job.agrees(trace, inputs, numbers)
            if agrees is False:
                trace.reason = "its trace gave other results than Paddle, so it may not be pure"
                self._tell(function, trace.reason)
            if not agrees:
                return None
        trace.calls += 1
        return call

    def evaluate(
        self,
        native: Native,
        function: Callable[..., Nest],
        arguments: tuple[object, ...],
        eval_mode: Mode,
    ) -> Nest | None:
        """Return the function's result as arrays, or None if it has to run eagerly."""
        call = self.call(native, function, arguments, eval_mode=eval_mode)
        if call is None:
            return None
        try:
            if not call.tape.run(call.arrays):
                return None
        except native.Unfit:
            return None
        return call.results()

    def _keep(self, key: Hashable, job: "_Job", trace: _Trace) -> _Trace:
        variants = self._traces.pop(key, [])
        if trace.reason is not None:
            self._tell(job.function, trace.reason)
            is_repeated = bool(variants) and variants[0].reason == trace.reason
            trace.refusals = variants[0].refusals + 1 if is_repeated else 1
        self._traces[key] = [trace, *variants][:_VARIANTS]
        if len(self._traces) > self._capacity:
            del self._traces[next(iter(self._traces))]
        self._count += 1
        if self._count == self._capacity + _MANY_TRACES:
            _log.warning(
                "%s has been traced %d times, since its shapes or the attributes that it reads "
                "keep changing. That is slow: pass such numbers as floats, or take @pure off it.",
                self._subject or name_of_code(job.function),
                self._count,
            )
        return trace

    def _tell(self, function: Callable[..., Any], reason: str) -> None:
        line = f"{self._subject or name_of_code(function)} runs eagerly: {reason}."
        if line not in self._told:
            self._told.add(line)
            _listener.get()(line)


def _frozen(parameters: Sequence[Tensor]) -> tuple[bool, ...]:
    for parameter in parameters:
        if not parameter.stop_gradient and has_had_gradient_hook(parameter):
            raise Untraceable("a parameter has had a hook on its gradient")
    return tuple([parameter.stop_gradient for parameter in parameters])


def _take_apart(values: Iterable[Any], inputs: list[Array], numbers: list[float]) -> Hashable:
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
            kinds.append((kind, _take_apart(value, inputs, numbers)))
        elif kind is dict:
            kinds.append((*value, _take_apart(value.values(), inputs, numbers)))
        elif isinstance(value, (int, str, Constant)):
            kinds.append((kind, value))
        elif isinstance(value, (Held, paddle.nn.Layer)):
            kinds.append((kind, id(value.target if kind is Held else value)))
        elif isinstance(value, Traceable):
            kinds.append((kind, _take_apart([value.contents()], inputs, numbers)))
        else:
            raise Untraceable(f"it takes a {kind.__name__}, which is neither a tensor nor a number")
    return tuple(kinds)


def _put_together(value: Any, replace: Callable[[Any], object]) -> Any:
    """Return an argument with its arrays, floats and layers replaced, in that same order."""
    if isinstance(value, np.ndarray | Tensor | float | np.floating | paddle.nn.Layer):
        return replace(value)
    if isinstance(value, Held):
        return replace(value.target)
    if isinstance(value, tuple | list):
        items = [_put_together(item, replace) for item in value]
        return items if isinstance(value, list) else tuple.__new__(type(value), items)
    if isinstance(value, dict):
        return {key: _put_together(item, replace) for key, item in value.items()}
    if isinstance(value, Traceable):
        return value.with_contents(_put_together(value.contents(), replace))
    return value


class _Job(NamedTuple):
    """A call that is to be traced, or checked."""

    native: Native
    function: Callable[..., Any]
    owner: object
    arguments: tuple[object, ...]
    read: Callable[[Any], Results]
    parameters: Sequence[Tensor]
    eval_mode: Mode | None

    def trace(self) -> _Trace:
        """Return a tape, or the reason why there is none."""
        if not is_marked(self.function):
            return _Trace(Watch(self.native), "it is not marked @pure")
        # Code that branches on an attribute needs it as a constant, and a new trace if it changes.
        for floats_are_inputs in (True, False):
            tracer = _Tracer(self, floats_are_inputs)
            try:
                return tracer.trace()
            except Untraceable as refusal:
                reason = str(refusal)
            except Exception as error:  # Eager Paddle will raise it again, if it is the user's.
                first_line = str(error).strip().partition("\n")[0]
                reason = f"Paddle cannot trace it ({type(error).__name__}: {first_line:.200})"
            if not tracer.has_number_attributes:
                break
        return _Trace(tracer.stand_ins.watch, reason)

    def agrees(self, trace: _Trace, inputs: list[Array], numbers: list[float]) -> bool | None:
        """Say whether the tape gives what Paddle does; or None, if it cannot run these inputs."""
        agrees = self._compare(trace, inputs, numbers)
        if agrees is False:
            # At a tie, or where all rows are equal, rounding alone may decide a result.
            rng = np.random.default_rng(0)
            return bool(self._compare(trace, [_jittered(each, rng) for each in inputs], numbers))
        return agrees

    def _compare(self, trace: _Trace, inputs: list[Array], numbers: list[float]) -> bool | None:
        call = Call(trace, inputs, numbers)
        gradients = [np.empty(self.parameters[i].shape, np.float32) for i in trace.reached]
        try:
            if not call.tape.run([*call.arrays, *gradients]):
                return None
        except self.native.Unfit:
            return None
        try:
            with _left_alone(trace.held):
                values, eager_gradients = self._run_eagerly(inputs)
        except Exception:  # If it is the user's, the caller's own eager call will raise it.
            return False
        results = leaves(call.results())
        if list(eager_gradients) != trace.reached or len(values) != len(results):
            return False
        # A small gradient may be all rounding, so each is also measured by the largest.
        largest = max(map(_norm, eager_gradients.values()), default=0.0)
        pairs = zip(gradients, eager_gradients.values(), strict=True)
        return all(map(_is_close, results, values)) and all(
            _norm(ours - theirs) <= _TOLERANCE * (_norm(theirs) + _TOLERANCE * largest)
            for ours, theirs in pairs
        )

    def _run_eagerly(self, inputs: list[Array]) -> tuple[list[Any], dict[int, np.ndarray]]:
        remaining = iter(inputs)

        def replace(value: object) -> object:
            if not isinstance(value, np.ndarray | Tensor):
                return value
            array = next(remaining)
            return to_tensor(array, _HOST) if isinstance(array, np.ndarray) else array

        with self.eval_mode() if self.eval_mode else contextlib.nullcontext():
            values, loss = self.run(self.owner, _put_together(self.arguments, replace))
        arrays = [None if value is None else value.numpy() for value in leaves(values)]
        if loss is None:
            return arrays, {}
        trained = {i: each for i, each in enumerate(self.parameters) if not each.stop_gradient}
        for parameter in trained.values():
            parameter.clear_gradient(False)
        loss.backward()
        return arrays, {
            i: each.grad.numpy() for i, each in trained.items() if each.grad is not None
        }

    def run(self, owner: object, arguments: tuple[object, ...]) -> Results:
        """Call the function."""
        return self.read(self.function(*(() if self.owner is None else (owner,)), *arguments))


@contextlib.contextmanager
def _left_alone(tensors: list[Tensor]) -> Iterator[None]:
    """Undo and refuse a change in place. Paddle traces some of those as if they made a copy."""
    before = [tensor.numpy() for tensor in tensors]
    yield
    pairs = zip(tensors, before, strict=True)
    changed = [(tensor, old) for tensor, old in pairs if tensor.numpy().tobytes() != old.tobytes()]
    for tensor, old in changed:
        overwrite(tensor, old)
    if changed:
        raise Untraceable("it changes a tensor in place")


def _jittered(array: Array, rng: np.random.Generator) -> np.ndarray:
    values = np.asarray(array)
    if values.dtype.kind != "f":
        return values
    noise = rng.uniform(-_JITTER, _JITTER, values.shape)
    return np.asarray(values + noise * np.maximum(abs(values), _JITTER), values.dtype)


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.astype(np.float64).ravel()))


def _is_close(ours: np.ndarray | None, theirs: np.ndarray | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    if np.shape(ours) != theirs.shape:
        return False
    # A mean of terms that cancel keeps their rounding.
    return _norm(ours - theirs.astype(np.float64)) <= _TOLERANCE * (_norm(theirs) + _JITTER)


class _Tracer:
    """Runs a function on the inputs of a Paddle program, and makes a tape of that program."""

    def __init__(self, job: _Job, floats_are_inputs: bool) -> None:
        self._job = job
        number_input = self._number_attribute if floats_are_inputs else None
        self.stand_ins = StandIns(
            job.native, self._held_tensor, number_input, job.eval_mode is not None
        )
        self._trace = _Trace(self.stand_ins.watch)
        self._trained = {id(each) for each in job.parameters if not each.stop_gradient}
        self._slots: dict[int, Slot] = {}
        self._held_names: dict[int, int] = {}
        self._number_names: list[int] = []
        self._recording: Recording

    @property
    def has_number_attributes(self) -> bool:
        return bool(self._trace.numbers)

    def trace(self) -> _Trace:
        job = self._job
        with self._recorded():
            self.stand_ins.check_code(job.function)
            arguments = _put_together(job.arguments, self._argument)
            values, loss = job.run(self.stand_ins.of(job.owner), arguments)
            self.stand_ins.check_nothing_changed()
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
        self._trace.shapes = [node.shape for node in outputs]
        self._trace.results = _nest_reader(pack(values, readers))
        if loss_name is not None:
            gradients = translation.gradients(loss_name, list(trained.values()))
            reached = {i: g for i, g in zip(trained, gradients, strict=True) if g is not None}
            self._trace.reached = list(reached)
            outputs += reached.values()
        self._trace.tape = make_tape(job.native, slots, outputs)
        return self._trace

    @contextlib.contextmanager
    def _recorded(self) -> Iterator[None]:
        has_gradients = bool(self._job.parameters)
        with recording() as self._recording, paddle.set_grad_enabled(has_gradients):
            yield

    def _argument(self, value: Any) -> object:
        if isinstance(value, np.ndarray | Tensor):
            return self._array(value)
        return (
            self._number() if isinstance(value, float | np.floating) else self.stand_ins.of(value)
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
        self._trace.held.append(tensor)
        self._held_names[id(tensor)] = self._recording.describe(value).name
        return value

    def _number_attribute(self, table: dict[str, Any], key: str) -> Tensor:
        self._trace.numbers.append((table, key))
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
