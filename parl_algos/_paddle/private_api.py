"""Every use of Paddle's private API, each with a plain path behind it.

Private signatures change between releases, so they are used only on the series that the tests
compare them on.
"""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._paddle.device import Place

ENABLED = paddle.__version__.startswith("3.3.")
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


def _on_cpu(tensors: list[Tensor]) -> bool:
    if not (ENABLED and tensors and tensors[0].place.is_cpu_place()):
        return False
    return {tensor.dtype for tensor in tensors} == {paddle.float32}


@functools.lru_cache(maxsize=16)
def _scalar(value: float) -> Tensor:
    return to_tensor(np.array([value], np.float32), paddle.CPUPlace())


def adam_step(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    step_size: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Update both moments, then subtract ``step_size * mean / (sqrt(square) + epsilon)``."""
    if _on_cpu(parameters):
        # Powers of zero switch the kernel's bias correction off: the caller has applied it.
        count, rate = len(parameters), _scalar(step_size)
        powers = [_scalar(0.0)] * count
        paddle._C_ops.merged_adam_(
            *(parameters, gradients, [rate] * count, means, squares, None, powers, powers, None),
            *(betas[0], betas[1], epsilon, False, True, False),
        )
        return
    for parameter, gradient, mean, square in zip(
        parameters, gradients, means, squares, strict=True
    ):
        mean.scale_(betas[0]).add_(gradient * (1 - betas[0]))
        square.scale_(betas[1]).add_(gradient * gradient * (1 - betas[1]))
        parameter.add_(mean / (square.sqrt() + epsilon) * -step_size)


def set_matrix_threads(count: int) -> None:
    """Set the threads of Paddle's matrix products. Without the hook they stay as they are."""
    core = getattr(getattr(paddle, "base", None), "core", None)
    if core is not None and hasattr(core, "set_num_threads"):
        core.set_num_threads(count)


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
