"""The convolutional network of Mnih et al. (2015), tuned for CPUs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos.core._one_backward import backward_notes
from parl_algos.errors import InputError
from parl_algos.models._layers import linear, orthogonal, runs_tuned
from parl_algos.models._trunk import run_trunk
from parl_algos.ops._paddle_private import weights_and_biases

_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Channels, kernel, stride.
_KERNELS = tuple(layer[1:] for layer in _CONVOLUTIONS)
_FEATURES = 512
_SMALLEST_SIDE = 36


class NatureCNN(paddle.nn.Layer):
    """Three convolutions (32, 64 and 64 channels) and a dense layer of 512, each with a ReLU.

    Kernels are stored as ``[height, width, inputs, outputs]``. On a CPU, passes without gradients
    and those of the ready agents and of ``A2C.learn`` are matrix products. Any other pass, a GPU
    and an export use Paddle's convolution on the same weights, so all of autograd works.

    Args:
        shape: One image's ``(channels, height, width)``; both sides at least 36.
        seed: Anything that ``numpy.random.default_rng`` takes. Weights start orthogonal.

    Raises:
        InputError: The image is too small, or ``shape`` has another length.
    """

    _shares_out_work = True

    def __init__(self, shape: Sequence[int] = (4, 84, 84), *, seed: Any = None) -> None:
        super().__init__()
        if len(shape) != 3 or min(shape[1:]) < _SMALLEST_SIDE:
            raise InputError(
                f"shape must be (channels, height, width) with sides of at least {_SMALLEST_SIDE}, "
                f"got {tuple(shape)}"
            )
        rng, self._shape = np.random.default_rng(seed), [int(size) for size in shape]
        channels, height, width = self._shape
        self.convolutions = paddle.nn.LayerList()
        for outputs, kernel, stride in _CONVOLUTIONS:
            self.convolutions.append(_Convolution(rng, [kernel, kernel, channels, outputs], stride))
            channels = outputs
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.dense = linear(rng, height * width * channels, _FEATURES, math.sqrt(2))

    def forward(self, images: Tensor) -> Tensor:
        """Map ``[B, C, H, W]``, uint8 or float32 from 0 to 255, to float32 ``[B, 512]``.

        Raises:
            InputError: The images have another shape.
        """
        if list(images.shape[1:]) != self._shape:
            raise InputError(
                f"images must have shape [B, *{self._shape}], got {list(images.shape)}"
            )
        if runs_tuned(images) and images.stop_gradient:
            parameters = [
                *weights_and_biases(self.convolutions),
                self.dense.weight,
                self.dense.bias,
            ]
            if not paddle.is_grad_enabled() or all(p.stop_gradient for p in parameters):
                return run_trunk(images.numpy(), _KERNELS, parameters, None)
            if (notes := backward_notes()) is not None:
                return run_trunk(images.numpy(), _KERNELS, parameters, notes)
        x = images.astype("float32") / 255.0
        for layer in self.convolutions:
            x = functional.relu(layer(x))
        return functional.relu(self.dense(x.transpose([0, 2, 3, 1]).flatten(1)))


class _Convolution(paddle.nn.Layer):
    def __init__(self, rng: np.random.Generator, shape: list[int], stride: int) -> None:
        super().__init__()
        outputs, self._stride = shape[-1], stride
        self.weight = self.create_parameter(shape)
        self.bias = self.create_parameter([outputs], is_bias=True)
        draw = orthogonal(rng, math.prod(shape[:3]), outputs, math.sqrt(2))
        self.weight.set_value(draw.reshape(shape))

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.transpose([3, 2, 0, 1])
        return functional.conv2d(x, kernel, self.bias, stride=self._stride)
