"""Keep the tapes of pure functions, and hold each to eager Paddle.

Whether a call runs on a tape depends on its code and its arguments, and a check changes no result.
So a resumed run stays bit for bit an unbroken one. The exception is a function that failed a check,
or was refused again and again: it stays eager for the process, and may round otherwise in the next.
"""

import contextlib
import logging
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.attributes import name_of_code
from parl_algos._base.nest import Nest, leaves
from parl_algos.ops.kernels.native import Native
from parl_algos.ops.private_api import has_had_gradient_hook, to_tensor
from parl_algos.ops.tape.graph import Untraceable
from parl_algos.ops.tape.purity import StandIns, is_marked
from parl_algos.ops.tape.tracer import (
    Array,
    Call,
    Job,
    Mode,
    Results,
    Trace,
    Tracer,
    put_together,
    take_apart,
)
from parl_algos.ops.tensors import overwrite

_log = logging.getLogger(__name__)
_HOST = paddle.CPUPlace()
_UNMARKED = "it is not marked @pure"
_DIFFERS = "its trace gave other results than Paddle, so it may not be pure"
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


class Tapes:
    """The tapes of one optimiser, or of one actor. A copy of it starts without any.

    Args:
        capacity: For so many kinds of arguments the tapes are kept.
        subject: What messages call the function; by default its name.
    """

    def __init__(self, capacity: int, subject: str = "") -> None:
        self._subject = subject
        self._capacity = capacity
        self._traces: dict[Hashable, list[Trace]] = {}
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
            if type(function) is not types.FunctionType:
                raise Untraceable(_UNMARKED)
            kinds = take_apart(arguments, inputs, numbers)
            frozen = _frozen(parameters) if parameters else ()
        except Untraceable as refusal:
            self._tell(function, str(refusal))
            return None

        key = (function, id(owner), kinds, frozen)
        for trace in self._traces.get(key, ()):
            if trace.refusals >= _REFUSALS or trace.watch.holds():
                break
        else:
            if not is_marked(function):  # It is not kept, since it may be made anew for each call.
                self._tell(function, _UNMARKED)
                return None
            job = Job(native, function, owner, arguments, read, parameters, eval_mode)
            trace = self._keep(key, job, _trace(job))
        if trace.reason is not None:
            return None

        try:
            call = Call(trace, inputs, numbers)
        except (ArithmeticError, KeyError, TypeError, ValueError):  # An attribute is no longer fit.
            del self._traces[key]
            return None
        if trace.calls < _FIRST_CHECKS or trace.calls % _CHECK_EVERY == 0:
            job = Job(native, function, owner, arguments, read, parameters, eval_mode)
            agrees = _agrees(job, trace)
            if agrees is False:
                trace.reason = _DIFFERS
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
        call = self.call(native, function, arguments, Results, (), eval_mode)
        if call is None:
            return None
        try:
            if not call.tape.run(call.arrays):
                return None
        except native.Unfit:
            return None
        return call.results()

    def _keep(self, key: Hashable, job: Job, trace: Trace) -> Trace:
        variants = self._traces.pop(key, [])
        if trace.reason is not None:
            self._tell(job.function, trace.reason)
            is_repeated = bool(variants) and variants[0].reason == trace.reason
            trace.refusals = variants[0].refusals + 1 if is_repeated else 1
        self._traces[key] = [trace, *variants][:_VARIANTS]
        if len(self._traces) > self._capacity:
            del self._traces[next(iter(self._traces))]
        self._count += trace.reason is None
        if trace.reason is None and self._count == self._capacity + _MANY_TRACES:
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


def _trace(job: Job) -> Trace:
    """Return a tape, or the reason why there is none."""
    # Code that branches on an attribute needs it as a constant, and a new trace if it changes.
    for floats_are_inputs in (True, False):
        tracer = Tracer(job, floats_are_inputs)
        try:
            trace = tracer.trace()
            if _agrees(job, trace, with_other_floats=True) is not False:
                return trace
            reason = _DIFFERS
        except Untraceable as refusal:
            reason = str(refusal)
        except Exception as error:  # Eager Paddle will raise it again, if it is the user's.
            first_line = str(error).strip().partition("\n")[0]
            reason = f"Paddle cannot trace it ({type(error).__name__}: {first_line:.200})"
        if not tracer.made.has_float_attributes:
            break
    return Trace(tracer.made.watch, reason)


def _agrees(job: Job, trace: Trace, with_other_floats: bool = False) -> bool | None:
    """Say whether the tape gives what Paddle does; or None, if that cannot be told from this call.

    Other floats show code that took a traced one for something else, behind a weight of 0 or 1.
    """
    inputs: list[Array] = []
    numbers: list[float] = []
    take_apart(job.arguments, inputs, numbers)
    if with_other_floats and not (numbers or trace.numbers):
        return None
    agrees = _compare(job, trace, inputs, numbers, with_other_floats)
    if agrees is not False:
        return agrees
    # At a tie, or where all rows are equal, rounding alone may decide a result.
    rng = np.random.default_rng(0)
    jittered = [_jittered(array, rng) for array in inputs]
    return bool(_compare(job, trace, jittered, numbers, with_other_floats))


def _compare(
    job: Job, trace: Trace, inputs: list[Array], numbers: list[float], with_other_floats: bool
) -> bool | None:
    read = _other_attribute if with_other_floats else dict.__getitem__
    numbers = list(map(_other_float, numbers)) if with_other_floats else numbers
    gradients = [np.empty(job.parameters[i].shape, np.float32) for i in trace.reached]
    try:
        call = Call(trace, inputs, numbers, read)
        if not call.tape.run([*call.arrays, *gradients]):
            return None
    except (job.native.Unfit, ArithmeticError, TypeError):
        return None
    # Only stand-ins can have other floats than the objects that they stand for.
    floats = read if trace.has_float_attributes else None
    stand_ins = StandIns(job.native, lambda tensor: tensor, floats, job.eval_mode is not None)
    try:
        with _left_alone(trace.held):
            as_given = stand_ins.of if with_other_floats else lambda value: value
            values, eager_gradients = _run_eagerly(job, inputs, numbers, as_given)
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


def _run_eagerly(
    job: Job, inputs: list[Array], numbers: list[float], as_given: Callable[[object], object]
) -> tuple[list[Any], dict[int, np.ndarray]]:
    """Return the leaves of the function's results, and the gradients by position."""
    arrays = iter(inputs)
    floats = iter(numbers)

    def replace(value: object) -> object:
        if isinstance(value, np.ndarray | Tensor):
            array = next(arrays)
            return to_tensor(array, _HOST) if isinstance(array, np.ndarray) else array
        return next(floats) if isinstance(value, float | np.floating) else as_given(value)

    with job.eval_mode() if job.eval_mode else contextlib.nullcontext():
        values, loss = job.run(as_given(job.owner), put_together(job.arguments, replace))
    results = [None if value is None else value.numpy() for value in leaves(values)]
    if loss is None:
        return results, {}
    trained = {i: each for i, each in enumerate(job.parameters) if not each.stop_gradient}
    for parameter in trained.values():
        parameter.clear_gradient(False)
    loss.backward()
    return results, {i: each.grad.numpy() for i, each in trained.items() if each.grad is not None}


def _other_float(number: float) -> float:
    """Return one that is a little different, and still a share if ``number`` is."""
    return 0.9 * number + 0.037


def _other_attribute(table: dict[str, Any], key: str) -> float:
    return _other_float(table[key])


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
