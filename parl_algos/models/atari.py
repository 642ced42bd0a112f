"""The convolutional network of Mnih et al. (2015), tuned for CPUs."""

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import Seed
from parl_algos.data.spaces import SMALLEST_IMAGE_SIDE
from parl_algos.errors import InputError
from parl_algos.models.mlp import linear, orthogonal
from parl_algos.ops.device import seeded_generator
from parl_algos.ops.kernels.layers import (
    Activation,
    Convolution,
    ConvolutionStack,
    KeptPasses,
    Stack,
    dense_stacks,
)
from parl_algos.ops.private_api import plain_linear_parameters
from parl_algos.ops.tensors import overwrite, read, remember

_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Channels, kernel, stride.
_FEATURES = 512
_CONTRAST = 8


class NatureCNN(paddle.nn.Layer):
    """Three convolutions (32, 64 and 64 channels) and a dense layer of 512, each with a ReLU.

    Kernels are stored as ``[height, width, inputs, outputs]``.

    Args:
        shape: One image's ``(channels, height, width)``; both sides at least 36.
        center_frames: For a stack of grey frames: see them as their difference from a background,
            amplified 8 times, so that what moves stands out. The background is the mean frame of
            the first batch that is trained on, and is saved with the weights. A black frame, such
            as those that fill the stack after a reset, stays black.
        seed: Of the weights, which start orthogonal. By default Paddle's generator gives one.

    Raises:
        InputError: The image is too small, or ``shape`` has another length.
    """

    def __init__(
        self, shape: Sequence[int] = (4, 84, 84), *, center_frames: bool = False, seed: Seed = None
    ) -> None:
        super().__init__()
        if len(shape) != 3 or min(shape[1:]) < SMALLEST_IMAGE_SIDE:
            raise InputError(
                "shape must be (channels, height, width) with sides of at least "
                f"{SMALLEST_IMAGE_SIDE}, got {tuple(shape)}"
            )
        rng = seeded_generator(seed)
        self._shape = [int(size) for size in shape]
        self._centers = center_frames
        if center_frames:
            self.register_buffer("background", paddle.zeros(self._shape[1:]))
        self.convolutions = paddle.nn.LayerList()
        channels, height, width = self._shape
        for outputs, kernel, stride in _CONVOLUTIONS:
            self.convolutions.append(_Convolution(rng, [kernel, kernel, channels, outputs], stride))
            channels = outputs
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self._feature_count = height * width * channels
        self.dense = linear(rng, self._feature_count, _FEATURES, math.sqrt(2))
        self._kept = KeptPasses()

    def forward(self, images: Tensor) -> Tensor:
        """Map ``[B, C, H, W]``, uint8 or float32 from 0 to 255, to float32 ``[B, 512]``.

        Raises:
            InputError: The images have another shape.
        """
        if list(images.shape[1:]) != self._shape:
            raise InputError(
                f"images must have shape [B, *{self._shape}], got {list(images.shape)}"
            )
        is_trained_on = paddle.is_grad_enabled() or self._kept.is_keeping
        if self._centers and paddle.in_dynamic_mode() and is_trained_on:
            self._find_background(images)
        features = self._kept.run(self._convolution_stack(), images)
        # Not flatten, which has no second derivative.
        features = features.reshape([-1, self._feature_count])
        parameters = plain_linear_parameters([self.dense])
        if parameters is None:
            return paddle.nn.functional.relu(self.dense(features))
        return dense_stacks([features], [Stack(parameters, [Activation.RELU])])[0]

    def _convolution_stack(self) -> ConvolutionStack:
        layers = [
            Convolution(layer.weight, layer.bias, layer.stride, Activation.RELU)
            for layer in self.convolutions
        ]
        if self._centers:
            return ConvolutionStack(layers, scale=_CONTRAST / 255, background=self.background)
        return ConvolutionStack(layers, scale=1 / 255)

    def _find_background(self, images: Tensor) -> None:
        if not (self.training or self._kept.is_keeping):
            return
        (background,) = read([self.background])
        if background.any():
            remember(self.background, background)
            return
        frames = images.numpy().reshape(-1, *self._shape[1:])
        lit = frames[frames.max(axis=(1, 2)) > 0]
        if len(lit):
            overwrite(self.background, lit.mean(0, dtype=np.float32))


class _Convolution(paddle.nn.Layer):
    """Holds one layer's parameters."""

    def __init__(self, rng: np.random.Generator, shape: list[int], stride: int) -> None:
        super().__init__()
        outputs, self.stride = shape[-1], (stride, stride)
        self.weight = self.create_parameter(shape)
        self.bias = self.create_parameter([outputs], is_bias=True)
        draw = orthogonal(rng, math.prod(shape[:3]), outputs, math.sqrt(2))
        self.weight.set_value(draw.reshape(shape))
