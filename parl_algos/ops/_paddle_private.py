"""Every use of Paddle's private API, each with a plain path behind it.

Private signatures change between releases, so they are used only on the series that the tests
compare them on.
"""

import functools
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

ENABLED = paddle.__version__.startswith("3.3.")
_FEW_TO_SUM = 4096


def to_tensor(array: np.ndarray, place: Any) -> Tensor:
    """Copy an array to ``place``, without the dozens of checks of ``paddle.to_tensor``."""
    if ENABLED and place is not None:
        tensor = Tensor.__new__(Tensor)
        paddle.original_init(tensor, array, place)
        return tensor
    return paddle.to_tensor(array, place=place)


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return ``x @ weight + bias``, where ``bias`` is a row or a whole matrix."""
    if ENABLED:
        return paddle._C_ops.addmm(bias, x, weight, 1.0, 1.0)
    return paddle.matmul(x, weight) + bias


def affine_for_training(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As ``affine``, with the bias spread by a product, so that its gradient is one too."""
    if not ENABLED:
        return paddle.nn.functional.linear(x, weight, bias)
    if bias.stop_gradient or weight.stop_gradient:  # addmm's backward pass crashes on these.
        return paddle._C_ops.add_(paddle._C_ops.matmul(x, weight, False, False), bias)
    rows = x.shape[0]
    if rows * bias.shape[0] < _FEW_TO_SUM:
        return affine(x, weight, bias)
    row = paddle._C_ops.reshape(bias, [1, -1])
    return affine(x, weight, paddle._C_ops.matmul(_ones((rows, 1), x.dtype), row, False, False))


def relu(x: Tensor) -> Tensor:
    """Apply ReLU to a tensor that nothing else holds, in place where that is possible."""
    if ENABLED and paddle.in_dynamic_mode():
        return paddle._C_ops.relu_(x)
    return paddle.nn.functional.relu(x)


def column_sums(x: Tensor) -> Tensor:
    """Sum a matrix over its rows. Paddle's ``sum`` is a hundred times slower than this product."""
    if ENABLED:
        return paddle._C_ops.matmul(_ones((x.shape[0],), x.dtype), x, False, False)
    return paddle.matmul(paddle.ones_like(x[:, 0]), x)


@functools.lru_cache(maxsize=64)
def _ones(shape: tuple[int, ...], dtype: Any) -> Tensor:
    return paddle._C_ops.full(list(shape), 1.0, dtype, paddle.CPUPlace())


def move_toward(targets: list[Tensor], sources: list[Tensor], share: float) -> None:
    """Set each target to ``(1 - share) * target + share * source``, in place."""
    if _on_cpu(targets):
        # A step of gradient descent at the rate -share is one pass, with no temporary.
        rate = _scalar(-share)
        for target, source in zip(targets, sources, strict=True):
            paddle._C_ops.scale_(target, 1 - share, 0.0, True)
            paddle._C_ops.sgd_(target, rate, source, None, False)
        return
    for target, source in zip(targets, sources, strict=True):
        target.scale_(1 - share).add_(source * share)


def squared_norm(tensors: list[Tensor]) -> float:
    """Return the sum of all squares."""
    if _on_cpu(tensors):
        return sum(paddle._C_ops.squared_l2_norm(tensor).item() for tensor in tensors)
    return paddle.add_n([tensor.square().sum().astype("float64") for tensor in tensors]).item()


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


def relu_gradient(output: Tensor, gradient: Tensor) -> Tensor:
    """Return ``gradient`` where the ReLU's ``output`` is positive, and 0 elsewhere."""
    if ENABLED:
        return paddle._C_ops.relu_grad(output, gradient)
    return gradient * paddle.sign(output)


def set_matrix_threads(count: int) -> None:
    """Set the threads of Paddle's matrix products. Without the hook they stay as they are."""
    core = getattr(getattr(paddle, "base", None), "core", None)
    if core is not None and hasattr(core, "set_num_threads"):
        core.set_num_threads(count)


def weights_and_biases(layers: paddle.nn.LayerList) -> list[Tensor]:
    """Return each layer's weight and bias in turn. Attribute access on a layer is slow."""
    if ENABLED:
        found = [layer._parameters for layer in layers._sub_layers.values()]
        return [each[name] for each in found for name in ("weight", "bias")]
    return [p for layer in layers for p in (layer.weight, layer.bias)]


def buffer_table(layer: paddle.nn.Layer) -> dict[str, Any]:
    """Return the layer's own live table of buffers, or an empty one if Paddle has moved it."""
    return getattr(layer, "_buffers", {})
