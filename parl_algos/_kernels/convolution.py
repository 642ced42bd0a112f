"""Stacks of convolutions."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._kernels.dense import Activation, activate
from parl_algos._kernels.native import Native, native_for
from parl_algos._kernels.operator import Operator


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


class KeptPasses:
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
