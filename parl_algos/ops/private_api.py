"""Every use of Paddle's private API, each with a plain path behind it.

Private signatures change between releases, so they are used only on the series that the tests
compare them on.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.machine import after_fork
from parl_algos._base.messages import silenced
from parl_algos.ops.device import Place

ENABLED = paddle.__version__.startswith("3.3.")
# The fused Adam has had one signature in Paddle 2.6, and another from 3.0 to 3.3.
FUSES_ADAM = paddle.__version__.startswith(("2.6.", "3.0.", "3.1.", "3.2.", "3.3."))
_HAS_AMSGRAD = not paddle.__version__.startswith("2.")
_copy_to_cpu: Callable[[np.ndarray], Tensor | None] | None = None

LAYER_TABLES = ("_parameters", "_sub_layers", "_buffers")
"""The attributes of a layer in which it looks up any other, in this order."""
HOOK_TABLES = ("_forward_pre_hooks", "_forward_post_hooks")


def to_tensor(array: np.ndarray, place: "Place | None") -> Tensor:
    """Copy an array to ``place``, without the dozens of checks of ``paddle.to_tensor``."""
    if not ENABLED or (place is None and not paddle.in_dynamic_mode()):
        return paddle.to_tensor(array, place=place)
    if place is None:
        place = paddle.framework._current_expected_place()
    tensor = _copy_to_cpu(array) if _copy_to_cpu and _is_cpu(place) else None
    if tensor is None:
        tensor = Tensor.__new__(Tensor)
        paddle.original_init(tensor, array, place)
    return tensor


def use_array_copier(copy_to_cpu: Callable[[np.ndarray], Tensor | None]) -> None:
    """Let :func:`to_tensor` try this first. The kernels, once loaded, have a quicker way."""
    global _copy_to_cpu
    _copy_to_cpu = copy_to_cpu


def _is_cpu(place: "Place") -> bool:
    return type(place) is paddle.CPUPlace or getattr(place, "is_cpu_place", bool)()


def register_custom_operators(library: Path) -> None:
    """Make a library's custom operators known to Paddle."""
    paddle.base.core.load_op_meta_info_and_register_op(str(library))


def run_custom_operator(name: str, *arguments: object) -> list[Tensor]:
    """Call a registered custom operator, under autograd."""
    return paddle._C_ops._run_custom_op(name, *arguments)


def backward_with_graph(outputs: list[Tensor], seeds: list[Tensor], keeps_graph: bool) -> None:
    """Run a backward pass to all leaves. If it ``keeps_graph``, its gradients have a graph."""
    # Without inputs to stop at, this is ``backward`` with the one option that it lacks.
    paddle.base.core.eager.run_partial_grad(
        outputs, [], seeds, keeps_graph, keeps_graph, True, True, [], None
    )


def can_fuse(tensors: list[Tensor]) -> bool:
    """Say whether :func:`fused_adam` takes these parameters."""
    kinds = {(str(tensor.place), tensor.dtype) for tensor in tensors}
    return FUSES_ADAM and len(kinds) == 1 and tensors[0].dtype == paddle.float32


def fused_adam(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    step_size: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Update both moments, then subtract ``step_size * mean / (sqrt(square) + epsilon)``."""
    count = len(parameters)
    rates = [to_tensor(np.array([step_size], np.float32), parameters[0].place)] * count
    # Powers of zero switch the kernel's bias correction off. Every device wants them on the host,
    # and a device without the kernel moves them, so they are made anew.
    powers = [to_tensor(np.zeros(1, np.float32), paddle.CPUPlace())] * count
    tensors = [parameters, gradients, rates, means, squares, None, powers, powers, None]
    settings = [betas[0], betas[1], epsilon, False, True, False]
    if not _HAS_AMSGRAD:
        del tensors[5], settings[5]
    paddle._C_ops.merged_adam_(*tensors, *settings)


def place_of_optimizer(optimizer: paddle.optimizer.Optimizer) -> "Place":
    """Return where the first parameter of one of Paddle's own optimisers is."""
    first = next(iter(getattr(optimizer, "_parameter_list", None) or ()), None)
    if isinstance(first, dict):  # A group of parameters.
        first = first["params"][0]
    return paddle.zeros([1]).place if first is None else first.place


def set_matrix_threads(count: int) -> None:
    """Set the threads of Paddle's matrix products. Without the hook they stay as they are."""
    with contextlib.suppress(AttributeError):
        paddle.base.core.set_num_threads(count)


def buffer_table(layer: paddle.nn.Layer) -> dict[str, Tensor | None]:
    """Return the layer's own live table of buffers, or an empty one if Paddle has moved it."""
    return getattr(layer, "_buffers", {})


def plain_convolution_geometry(
    layer: paddle.nn.Conv2D,
) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Return a ``Conv2D``'s stride and padding, or None if it uses any further option."""
    if not ENABLED:
        return None
    options = layer._groups, list(layer._dilation), layer._data_format, layer._padding_mode
    stride, padding = layer._stride, layer._updated_padding
    if options != (1, [1, 1], "NCHW", "zeros") or layer._padding_algorithm != "EXPLICIT":
        return None
    return ((stride[0], stride[1]), (padding[0], padding[1])) if len(padding) == 2 else None


def is_unmodified(layer: paddle.nn.Layer) -> bool:
    """Say whether calling the layer does just what its class's ``forward`` does."""
    if not ENABLED or "forward" in vars(layer):
        return False
    return not (layer._forward_pre_hooks or layer._forward_post_hooks)


def weight_and_bias(layer: paddle.nn.Layer) -> list[Tensor] | None:
    """Return a layer's two parameters, or None if it lacks one."""
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    return None if weight is None or bias is None else [weight, bias]


def plain_linear_parameters(layers: Iterable[paddle.nn.Layer]) -> list[Tensor] | None:
    """Return each layer's weight and bias in turn, or None if the layers have to be called."""
    if not paddle.in_dynamic_mode():
        return None
    parameters: list[Tensor] = []
    for layer in layers:
        is_plain = type(layer) is paddle.nn.Linear and is_unmodified(layer)
        pair = weight_and_bias(layer) if is_plain else None
        if pair is None:
            return None
        parameters += pair
    return parameters


def sublayers_in_order(layer: paddle.nn.Sequential) -> list[paddle.nn.Layer]:
    """Return a ``Sequential``'s layers, with the repeats that ``children`` leaves out."""
    return list(layer._sub_layers.values()) if ENABLED else []


def has_had_gradient_hook(parameter: Tensor) -> bool:
    """Say whether a hook was ever registered. Paddle tells only by numbering the next one."""
    number = parameter._register_grad_hook(abs)
    parameter._remove_grad_hook(number)
    attributes = vars(parameter)
    if number and number != attributes.get("_next_hook"):
        return True
    attributes["_next_hook"] = number + 1
    return False


def own_gradient(parameter: Tensor) -> Tensor:
    """Give a parameter a gradient whose memory nothing shares, and return it."""
    parameter.clear_gradient(False)
    parameter.grad = paddle.zeros_like(parameter)
    return parameter.grad


def have_memory(gradients: Iterable[Tensor | None]) -> bool:
    """Say whether all are there, and still have their memory, which clearing may free."""
    return all(gradient is not None and gradient._is_initialized() for gradient in gradients)


class Described(NamedTuple):
    """A value in a recording."""

    name: int
    shape: tuple[int, ...]
    dtype: str
    has_gradient: bool


class Recorded(NamedTuple):
    """An operation in a recording. A list of tensors stands as its items; None is a gap."""

    name: str
    attributes: dict[str, Any]
    operands: list[int | None]
    results: list[Described]


class Recording:
    """The program that Paddle's functions add to inside :func:`recording`."""

    def __init__(self) -> None:
        self.program = paddle.pir.Program()
        self.value_class = paddle.pir.Value
        self._inputs = 0

    def input(self, shape: Sequence[int], dtype: str, is_trained: bool) -> Tensor:
        """Return a new input."""
        self._inputs += 1
        value = paddle.static.data(f"input_{self._inputs}", list(shape), dtype)
        value.stop_gradient = not is_trained
        return value

    def describe(self, value: Tensor) -> Described:
        """Describe an input or a result."""
        dtype = str(value.dtype).rpartition(".")[2].lower()
        return Described(value.id, tuple(value.shape), dtype, not value.stop_gradient)

    def operations(self) -> list[Recorded]:
        """Return all operations but the inputs, in their order."""
        lists: dict[int, list[Any]] = {}
        operations = self.program.global_block().ops
        for operation in operations:
            if operation.name() == "builtin.combine":
                lists[operation.result(0).id] = operation.operands_source()
            elif operation.name() == "builtin.split":
                lists[operation.operand_source(0).id] = operation.results()

        def items(values: list[Any]) -> list[Any]:
            given = [value if value.initialized() else None for value in values]
            return [x for v in given for x in ([v] if v is None else lists.get(v.id, [v]))]

        return [
            Recorded(
                operation.name().removeprefix("pd_op."),
                operation.attrs(),
                [
                    None if value is None else value.id
                    for value in items(operation.operands_source())
                ],
                [self.describe(value) for value in items(operation.results()) if value is not None],
            )
            for operation in operations
            if operation.name() not in ("pd_op.data", "builtin.combine", "builtin.split")
        ]


class _ProgramLock:
    """Paddle builds one program at a time, in the whole process."""

    lock = threading.RLock()


after_fork(lambda: setattr(_ProgramLock, "lock", threading.RLock()))


def program_lock() -> contextlib.AbstractContextManager[object]:
    """Return the lock to hold while Paddle builds a program."""
    return _ProgramLock.lock


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """Have this thread's calls of Paddle build a program. Only for the series of the kernels."""
    framework = paddle.base.framework
    tracer = framework._dygraph_tracer()
    recorded = Recording()
    # What any code may ask of a tensor, and a traced value of a fixed shape can answer too.
    as_tensors: dict[str, Any] = {
        "__len__": lambda value: value.shape[0],
        "place": property(lambda _: None),
        "size": property(lambda value: int(np.prod(value.shape))),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(program_lock())
        stack.enter_context(silenced())
        # Paddle notes the call stack of each operation, and Python would look at each file again.
        stack.enter_context(mock.patch("linecache.checkcache", lambda *_: None))
        stack.enter_context(mock.patch.multiple(paddle.pir.Value, create=True, **as_tensors))
        # Not by Paddle's own guard, which would leave a thread that starts now in static mode.
        stack.callback(paddle.base.core._switch_tracer, tracer)
        stack.enter_context(mock.patch.dict(vars(framework.global_var), _dygraph_tracer_=None))
        paddle.base.core._switch_tracer(None)
        stack.enter_context(paddle.pir.core.program_guard(recorded.program, paddle.pir.Program()))
        yield recorded
