"""Every use of Paddle's private API, each with a plain path behind it.

Private signatures change between releases, so they are used only on the series that the tests
compare them on.
"""

import ctypes
import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

ENABLED = paddle.__version__.startswith("3.3.")
_FEW_TO_SUM = 4096
_CPU = paddle.CPUPlace()
_DTYPES = {np.dtype(name): getattr(paddle, name) for name in ("float32", "int64", "uint8", "bool")}
_ADDRESSABLE: Any = ctypes.c_char * sys.maxsize


def to_tensor(array: np.ndarray, place: Any) -> Tensor:
    """Copy an array to ``place``, without the dozens of checks of ``paddle.to_tensor``."""
    if ENABLED and place is not None:
        if array.dtype in _DTYPES and array.size and _is_cpu(place):
            tensor = paddle._C_ops.empty(list(array.shape), _DTYPES[array.dtype], _CPU)
            writable_array(tensor, array.shape, array.dtype)[...] = array
            return tensor
        tensor = Tensor.__new__(Tensor)
        paddle.original_init(tensor, array, place)
        return tensor
    return paddle.to_tensor(array, place=place)


def empty(shape: list[int]) -> Tensor:
    """Return a float32 tensor on the CPU whose values are yet to be written."""
    if ENABLED:
        return paddle._C_ops.empty(shape, paddle.float32, _CPU)
    return paddle.to_tensor(np.empty(shape, np.float32), place=_CPU)


def writable_array(tensor: Tensor, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Return a view of a new CPU tensor of this shape and dtype, which the caller keeps alive."""
    return np.ndarray(shape, dtype, _ADDRESSABLE.from_address(tensor.data_ptr()))


def _is_cpu(place: Any) -> bool:
    return isinstance(place, paddle.CPUPlace) or getattr(place, "is_cpu_place", bool)()


def native_libraries() -> dict[str, Path]:
    """Return the wheel's oneDNN and MKL, and the module that loads them; all three or none."""
    names = {
        "onednn": "libs/libdnnl.so.3",
        "mkl": "libs/libmklml_intel.so",
        "loader": "base/libpaddle.so",
    }
    found = {key: Path(paddle.__file__).parent / name for key, name in names.items()}
    return found if all(path.exists() for path in found.values()) else {}


def affine(x: Tensor, weight: Tensor, bias: Tensor, promised: bool) -> Tensor:
    """Return ``x @ weight + bias``. If ``promised``, only ``backward`` will differentiate it."""
    if not ENABLED:
        return paddle.nn.functional.linear(x, weight, bias)
    if not paddle.is_grad_enabled():
        return paddle._C_ops.addmm(bias, x, weight, 1.0, 1.0)
    # addmm's backward pass crashes when it is not asked for every parameter's gradient.
    all_wanted = promised and not (bias.stop_gradient or weight.stop_gradient)
    rows = x.shape[0]
    # Spread by a product, the bias gets its gradient from one too, which is far quicker than a sum.
    if not bias.stop_gradient and rows * bias.shape[0] >= _FEW_TO_SUM:
        row = paddle._C_ops.reshape(bias, [1, -1])
        bias = paddle._C_ops.matmul(_ones((rows, 1), x.dtype), row, False, False)
    if all_wanted:
        return paddle._C_ops.addmm(bias, x, weight, 1.0, 1.0)
    return paddle._C_ops.add_(paddle._C_ops.matmul(x, weight, False, False), bias)


def relu(x: Tensor) -> Tensor:
    """Apply ReLU to a tensor that nothing else holds, in place where that is possible."""
    if ENABLED and paddle.in_dynamic_mode():
        return paddle._C_ops.relu_(x)
    return paddle.nn.functional.relu(x)


@functools.lru_cache(maxsize=64)
def _ones(shape: tuple[int, ...], dtype: Any) -> Tensor:
    return paddle._C_ops.full(list(shape), 1.0, dtype, paddle.CPUPlace())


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


def plain_convolution_geometry(layer: Any) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Return a ``Conv2D``'s stride and padding, or None if it uses any further option."""
    if not ENABLED:
        return None
    options = layer._groups, list(layer._dilation), layer._data_format, layer._padding_mode
    stride, padding = layer._stride, layer._updated_padding
    if options != (1, [1, 1], "NCHW", "zeros") or layer._padding_algorithm != "EXPLICIT":
        return None
    return ((stride[0], stride[1]), (padding[0], padding[1])) if len(padding) == 2 else None


def has_hooks(layer: paddle.nn.Layer) -> bool:
    """Say whether calling the layer may do more than its ``forward``."""
    return not ENABLED or bool(layer._forward_pre_hooks or layer._forward_post_hooks)


def sublayers_in_order(layer: paddle.nn.Sequential) -> list[paddle.nn.Layer]:
    """Return a ``Sequential``'s layers, with the repeats that ``children`` leaves out."""
    return list(layer._sub_layers.values()) if ENABLED else []
