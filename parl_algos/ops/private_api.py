"""Every use of Paddle's private API, each with a plain path behind it.

Private signatures change between releases, so they are used only on the series that the tests
compare them on.
"""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from parl_algos.ops.device import Place

ENABLED = paddle.__version__.startswith("3.3.")
# The fused Adam has had one signature in Paddle 2.6, and another from 3.0 to 3.3.
FUSES_ADAM = paddle.__version__.startswith(("2.6.", "3.0.", "3.1.", "3.2.", "3.3."))
_HAS_AMSGRAD = not paddle.__version__.startswith("2.")
_copy_to_cpu: Callable[[np.ndarray], Tensor | None] | None = None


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
