"""The convolutional network of Mnih et al. (2015), tuned for CPUs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos.core._paddle_private import relu_gradient
from parl_algos.core._threads import run_jobs
from parl_algos.errors import InputError
from parl_algos.models._layers import linear, orthogonal, runs_tuned, weight_gradients
from parl_algos.models._patches import Blocks, Window, gather_patches, pixel_gradient

_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Channels, kernel, stride.
_FEATURES = 512
_SMALLEST_SIDE = 36
# Images go through in groups that fit the cache, one group to a core. The size is fixed, so that
# sums are taken in the same order with any number of threads.
_GROUP = 8


class NatureCNN(paddle.nn.Layer):
    """Three convolutions (32, 64 and 64 channels) and a dense layer of 512, each with a ReLU.

    Kernels are stored as ``[height, width, inputs, outputs]``. A CPU gathers patches and
    multiplies matrices; a GPU or an export uses Paddle's convolution on the same weights, as does
    an input that needs a gradient itself.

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
            window = Window(height, width, kernel, stride)
            self.convolutions.append(_Convolution(rng, channels, outputs, window))
            channels, (height, width) = outputs, window.output_size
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
            layers = (*self.convolutions, self.dense)
            parameters = [p for layer in layers for p in (layer.weight, layer.bias)]
            windows = [layer.window for layer in self.convolutions]
            return _Trunk.apply(np.ascontiguousarray(images.numpy()), windows, *parameters)
        x = images.astype("float32") / 255.0
        for layer in self.convolutions:
            x = functional.relu(layer(x))
        return functional.relu(self.dense(x.transpose([0, 2, 3, 1]).flatten(1)))


class _Convolution(paddle.nn.Layer):
    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int, window: Window) -> None:
        super().__init__()
        shape, self.window = [window.kernel, window.kernel, inputs, outputs], window
        self.weight = self.create_parameter(shape)
        self.bias = self.create_parameter([outputs], is_bias=True)
        draw = orthogonal(rng, math.prod(shape[:3]), outputs, math.sqrt(2))
        self.weight.set_value(draw.reshape(shape))

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.transpose([3, 2, 0, 1])
        return functional.conv2d(x, kernel, self.bias, stride=self.window.stride)


_blocks = functools.cache(Blocks)


class _Group:
    """A few images on their way through the network, and back."""

    def __init__(
        self, images: np.ndarray, blocks: Blocks, windows: list[Window], layers: list[list[Tensor]]
    ) -> None:
        self._count, self._windows, self._layers = len(images), windows, layers
        self._patches: list[Tensor] = []
        self._outputs: list[Tensor] = []
        x = blocks.pixels(images)
        for window, (weight, bias) in zip(windows, layers, strict=False):
            self._patches.append(gather_patches(x, window, self._count))
            x = functional.relu_(paddle.addmm(bias, self._patches[-1], weight))
            self._outputs.append(x)
        weight, bias = layers[-1]
        self.flat = x.reshape([self._count, -1])
        self.features = functional.relu_(paddle.addmm(bias, self.flat, weight))

    def backward(self, gradient: Tensor) -> list[Tensor]:
        """Return the convolutions' gradients, from that of the dense layer before its ReLU."""
        # With so few rows, MKL is several times quicker on the transposed product.
        gradient = paddle.matmul(self._layers[-1][0], gradient, transpose_y=True).numpy().T
        gradient = paddle.to_tensor(
            gradient.reshape(self._outputs[-1].shape), place=paddle.CPUPlace()
        )
        found: list[Tensor] = []
        for i in reversed(range(len(self._windows))):
            gradient = relu_gradient(self._outputs[i], gradient)
            found[:0] = weight_gradients(self._patches[i], gradient)
            if i:
                gradient = pixel_gradient(
                    gradient, self._layers[i][0], self._windows[i], self._count
                )
        return found


class _Trunk(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, images: np.ndarray, windows: list[Window], *parameters: Tensor) -> Tensor:
        blocks = ctx.blocks = _blocks(images.shape[1], windows[0])
        layers = [
            [weight.detach().reshape([-1, bias.shape[0]]), bias.detach()]
            for weight, bias in zip(parameters[::2], parameters[1::2], strict=True)
        ]
        # Scaling the first kernel is the same as scaling the pixels, and there is less of it.
        layers[0][0] = paddle.gather(layers[0][0], blocks.weight_order) / 255.0
        windows = [blocks.window, *windows[1:]]
        ctx.groups = run_jobs(
            [
                functools.partial(_Group, images[start : start + _GROUP], blocks, windows, layers)
                for start in range(0, len(images), _GROUP)
            ]
        )
        ctx.shapes = [None if p.stop_gradient else p.shape for p in parameters]
        return paddle.concat([group.features for group in ctx.groups])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        groups = ctx.groups
        gradient = relu_gradient(paddle.concat([group.features for group in groups]), gradient)
        flat = paddle.concat([group.flat for group in groups])
        dense, *parts = run_jobs(
            [functools.partial(weight_gradients, flat, gradient)]
            + [
                functools.partial(group.backward, gradient[i * _GROUP : (i + 1) * _GROUP])
                for i, group in enumerate(groups)
            ]
        )
        found = [paddle.add_n(list(terms)) for terms in zip(*parts, strict=True)]
        found[0] = paddle.gather(found[0], ctx.blocks.gradient_order) / 255.0
        return tuple(
            None if shape is None else tensor.reshape(shape)
            for tensor, shape in zip(found + dense, ctx.shapes, strict=True)
        )
