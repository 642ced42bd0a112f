"""Run ordinary ``Linear``, ``Conv2D`` and ``Sequential`` layers on the kernels.

What is replaced is how the three classes are called. Their ``forward`` and every instance stay as
they are, so copying, pickling and tracing see plain Paddle layers.
"""

import contextlib
import threading
from collections.abc import Iterator

import paddle
from paddle import Tensor, nn

from parl_algos._kernels.convolution import Convolution, ConvolutionStack
from parl_algos._kernels.dense import Activation, Stack, try_dense_stack
from parl_algos._paddle.private_api import (
    is_unmodified,
    plain_convolution_geometry,
    sublayers_in_order,
    weight_and_bias,
)

_CLASSES = (nn.Linear, nn.Conv2D, nn.Sequential)
_ACTIVATIONS = {nn.ReLU: Activation.RELU, nn.Tanh: Activation.TANH}
_lock = threading.Lock()
_blocks_open = 0


@contextlib.contextmanager
def native_layers() -> Iterator[None]:
    """Do so inside the block, in all threads. Blocks may overlap."""
    global _blocks_open
    with _lock:
        _blocks_open += 1
        for kind in _CLASSES:
            kind.__call__ = _call
    try:
        yield
    finally:
        with _lock:
            _blocks_open -= 1
            if not _blocks_open:
                for kind in _CLASSES:
                    del kind.__call__


def _call(layer: nn.Layer, *inputs: object, **keywords: object) -> object:
    is_ordinary = type(layer) in _CLASSES and is_unmodified(layer)
    if not (is_ordinary and len(inputs) == 1 and not keywords and paddle.in_dynamic_mode()):
        return nn.Layer.__call__(layer, *inputs, **keywords)
    if type(layer) is not nn.Sequential:
        output, count = _try_leading_layers([layer], inputs[0])
        return output if count else nn.Layer.__call__(layer, *inputs)

    x, layers = inputs[0], sublayers_in_order(layer)
    while layers:
        output, count = _try_leading_layers(layers, x)
        x = output if count else layers[0](x)
        layers = layers[count or 1 :]
    return x


def _try_leading_layers(layers: list[nn.Layer], x: object) -> tuple[Tensor | None, int]:
    """Run as many of the first layers as make one operator; return its output and their number."""
    if isinstance(x, Tensor):
        if type(layers[0]) is nn.Linear and x.ndim == 2:
            return _try_dense(layers, x)
        if type(layers[0]) is nn.Conv2D and x.dtype == paddle.float32:
            return _try_convolutions(layers, x)
    return None, 0


def _activated(
    layers: list[nn.Layer], kind: type[nn.Layer]
) -> Iterator[tuple[nn.Layer, list[Tensor], Activation, int]]:
    """Yield each leading layer of a kind, its parameters, its activation, and where that ends."""
    end = 0
    while end < len(layers) and type(layers[end]) is kind and is_unmodified(layers[end]):
        layer, activation = layers[end], Activation.NONE
        parameters = weight_and_bias(layer)
        if parameters is None:
            return
        end += 1
        if end < len(layers) and type(layers[end]) in _ACTIVATIONS and is_unmodified(layers[end]):
            activation = _ACTIVATIONS[type(layers[end])]
            end += 1
        yield layer, parameters, activation, end


def _try_dense(layers: list[nn.Layer], x: Tensor) -> tuple[Tensor | None, int]:
    parameters: list[Tensor] = []
    activations, count = [], 0
    for _, own_parameters, activation, end in _activated(layers, nn.Linear):
        parameters += own_parameters
        activations.append(activation)
        count = end
    output = try_dense_stack(x, Stack(parameters, activations)) if count else None
    return output, 0 if output is None else count


def _try_convolutions(layers: list[nn.Layer], x: Tensor) -> tuple[Tensor | None, int]:
    convolutions: list[Convolution] = []
    first_padding, count = (0, 0), 0
    for layer, (weight, bias), activation, end in _activated(layers, nn.Conv2D):
        geometry = plain_convolution_geometry(layer)
        if geometry is None:
            break
        stride, padding = geometry
        if not convolutions:
            first_padding = padding
        elif padding != (0, 0):
            break  # Only a stack's first layer can pad, so this one starts the next stack.
        convolutions.append(Convolution(weight.transpose([2, 3, 1, 0]), bias, stride, activation))
        count = end
    output = ConvolutionStack(convolutions, first_padding).try_native(x) if count else None
    return (None, 0) if output is None else (output.transpose([0, 3, 1, 2]).contiguous(), count)
