"""Stacks of dense layers and of convolutions, and ordinary layers that run on those kernels.

What is replaced is how the three classes are called. Their ``forward`` and every instance stay as
they are, so copying, pickling and tracing see plain Paddle layers.
"""

import contextlib
import enum
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from parl_algos.ops.kernels.native import Native, Operator, native_for
from parl_algos.ops.private_api import (
    is_unmodified,
    plain_convolution_geometry,
    sublayers_in_order,
    weight_and_bias,
)
from parl_algos.ops.tape.purity import Constant

_CLASSES = (nn.Linear, nn.Conv2D, nn.Sequential)
_lock = threading.Lock()
_blocks_open = 0


class Activation(enum.IntEnum):
    """What follows a layer. The numbers are those of ``csrc/simd.h``."""

    NONE = 0
    RELU = 1
    TANH = 2


class Stack(NamedTuple):
    """Dense layers in a row."""

    parameters: list[Tensor]
    """Each layer's weight ``[inputs, outputs]`` and bias ``[outputs]`` in turn."""
    activations: Sequence[Activation]
    """One for each layer."""


def activate(x: Tensor, activation: float) -> Tensor:
    """Apply the activation of this number, in plain Paddle."""
    if activation == Activation.RELU:
        return functional.relu(x)
    return paddle.tanh(x) if activation == Activation.TANH else x


def dense_stacks(parts: list[Tensor], stacks: Sequence[Stack]) -> list[Tensor]:
    """Join ``parts``, each ``[B, width]``, side by side; return each of 1 or 2 stacks' outputs."""
    return _dense_stacks(*_arguments(parts, stacks))


def try_dense_stack(x: Tensor, stack: Stack) -> Tensor | None:
    """Return the stack's output, or None where that would be plain Paddle's work."""
    outputs = _dense_stacks.try_native(*_arguments([x], [stack]))
    return None if outputs is None else outputs[0]


def _arguments(parts: list[Tensor], stacks: Sequence[Stack]) -> tuple[list[Tensor], list[float]]:
    tensors = list(parts)
    settings: list[float] = [len(parts)]
    for parameters, activations in stacks:
        tensors += parameters
        settings.append(len(activations))
        settings += activations
    return tensors, settings


@Operator
def _dense_stacks(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    parts = int(settings[0])
    joined = tensors[0] if parts == 1 else paddle.concat(tensors[:parts], axis=-1)
    parameters, settings = tensors[parts:], settings[1:]
    outputs = []
    while settings:
        layers, x = int(settings[0]), joined
        for index in range(layers):
            weight, bias = parameters[2 * index : 2 * index + 2]
            x = activate(functional.linear(x, weight, bias), settings[1 + index])
        outputs.append(x)
        parameters, settings = parameters[2 * layers :], settings[1 + layers :]
    return outputs


class Convolution(NamedTuple):
    """One layer."""

    weight: Tensor
    """``[kernel height, kernel width, input channels, output channels]``."""
    bias: Tensor
    stride: tuple[int, int]
    activation: Activation


class ConvolutionStack(NamedTuple):
    """Maps uint8 or float32 ``[B, C, H, W]`` to float32 ``[B, height, width, channels]``."""

    layers: Sequence[Convolution]
    padding: tuple[int, int] = (0, 0)
    """The rows and columns of zeros on each side of the first layer's input."""
    scale: float = 1.0
    """Multiplies the images."""
    background: Tensor | None = None
    """``[H, W]``: is first taken from each frame. A frame that is all black stays black."""

    def __call__(self, images: Tensor) -> Tensor:
        return _convolution_stack(*self.arguments(images))[0]

    def try_native(self, images: Tensor, records: Sequence[Tensor] = ()) -> Tensor | None:
        """Return the output, or None where that would be plain Paddle's work.

        ``records`` hold every layer's output for these images, which is then not computed again.
        """
        tensors, settings = self.arguments(images)
        outputs = _convolution_stack.try_native([*tensors, *records], settings)
        return None if outputs is None else outputs[0]

    def arguments(self, images: Tensor) -> tuple[list[Tensor], list[float]]:
        """Return the operator's tensors, of which the first is ``images``, and its settings."""
        tensors = [images] if self.background is None else [images, self.background]
        settings = [self.scale, len(tensors) - 1, *self.padding, len(self.layers)]
        for weight, bias, stride, activation in self.layers:
            tensors += [weight, bias]
            settings += [*stride, activation]
        return tensors, settings


class KeptPasses(Constant):
    """Saves a rollout's second forward pass, by keeping the passes that chose its actions.

    They serve a pass with gradients only if its images and weights are theirs, byte for byte, so
    whoever keeps them promises nothing.
    """

    def __init__(self) -> None:
        self.is_keeping = False
        self._images: list[Tensor] = []
        self._records: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._settings: list[float] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return KeptPasses, ()  # A copy of a model starts without any.

    def clear(self) -> None:
        """Drop what has been kept."""
        self._images, self._records, self._weights = [], [], []

    def run(self, stack: ConvolutionStack, images: Tensor) -> Tensor:
        """Return ``stack(images)``. Keep the pass while ``is_keeping``, or else use those kept."""
        has_gradients = paddle.is_grad_enabled()
        is_concerned = bool(self._records) if has_gradients else self.is_keeping
        native = native_for(images) if is_concerned else None
        if native is not None:
            with contextlib.suppress(native.Unfit):
                if has_gradients:
                    return self._run_from_kept(native, stack, images.contiguous())
                return self._run_and_keep(native, stack, images.contiguous())
        return stack(images)

    def _run_and_keep(self, native: Native, stack: ConvolutionStack, images: Tensor) -> Tensor:
        tensors, settings = stack.arguments(images)
        if not self._are_of(native, tensors, settings):
            self.clear()
            self._weights = [tensor.clone() for tensor in tensors[1:]]
            self._settings = [*settings, *images.shape[1:]]
        output, records = native.evaluate(_convolution_stack.name, tensors, settings, True)
        self._images.append(images.clone())
        self._records.append(records)
        return output

    def _run_from_kept(self, native: Native, stack: ConvolutionStack, images: Tensor) -> Tensor:
        try:
            is_same = self._are_of(native, *stack.arguments(images))
            is_same = is_same and native.holds_in_turn([images], self._images)
            output = stack.try_native(images, self._records) if is_same else None
        finally:
            self.clear()
        return stack(images) if output is None else output

    def _are_of(self, native: Native, tensors: list[Tensor], settings: list[float]) -> bool:
        """Say whether the kept passes were of this network, with these weights."""
        images, *weights = tensors
        if [*settings, *images.shape[1:]] != self._settings:
            return False
        has_shapes = [each.shape for each in weights] == [each.shape for each in self._weights]
        return has_shapes and native.holds_in_turn(weights, self._weights)


@Operator
def _convolution_stack(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    scale = settings[0]
    has_background, top, left, layers, *of_layers = [int(number) for number in settings[1:]]
    parameters = tensors[1 + has_background :]

    x = tensors[0].astype(parameters[0].dtype)
    if has_background:
        brightest = x.detach().max(axis=[2, 3], keepdim=True)
        is_lit = functional.relu(brightest).sign()
        x = (x - tensors[1]) * is_lit
    x = x * scale
    for index in range(layers):
        weight, bias = parameters[2 * index : 2 * index + 2]
        *stride, activation = of_layers[3 * index : 3 * index + 3]
        padding = [0, 0] if index else [top, left]
        x = functional.conv2d(x, weight.transpose([3, 2, 0, 1]), bias, stride, padding)
        x = activate(x, activation)
    return [x.transpose([0, 2, 3, 1])]


_ACTIVATIONS = {nn.ReLU: Activation.RELU, nn.Tanh: Activation.TANH}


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
