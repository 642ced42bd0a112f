"""The convolutional network of Mnih et al. (2015), tuned for CPUs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._kernels.chain import Chain, runs_tuned
from parl_algos._kernels.one_backward import backward_notes
from parl_algos._kernels.stages import Convolution, Dense, Stage, Transpose
from parl_algos._kernels.trunk import Trunk
from parl_algos._paddle.private_api import empty, weights_and_biases, writable_array
from parl_algos.errors import InputError
from parl_algos.models._layers import linear, orthogonal

_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Channels, kernel, stride.
_FEATURES = 512
_SMALLEST_SIDE = 36
_CONTRAST = 8


class NatureCNN(paddle.nn.Layer):
    """Three convolutions (32, 64 and 64 channels) and a dense layer of 512, each with a ReLU.

    Kernels are stored as ``[height, width, inputs, outputs]``. On a CPU, passes without gradients
    and those of the ready algorithms run on oneDNN's kernels directly. Any other pass, a GPU and
    an export use Paddle's convolution on the same weights, so all of autograd works.

    Args:
        shape: One image's ``(channels, height, width)``; both sides at least 36.
        center_frames: For a stack of grey frames: see them as their difference from a background,
            amplified 8 times, so that what moves stands out. The background is the mean frame of
            the first batch that is trained on, and is saved with the weights. A black frame, such
            as those that fill the stack after a reset, stays black.
        seed: Anything that ``numpy.random.default_rng`` takes. Weights start orthogonal.

    Raises:
        InputError: The image is too small, or ``shape`` has another length.
    """

    _shares_out_work = True

    def __init__(
        self, shape: Sequence[int] = (4, 84, 84), *, center_frames: bool = False, seed: Any = None
    ) -> None:
        super().__init__()
        if len(shape) != 3 or min(shape[1:]) < _SMALLEST_SIDE:
            raise InputError(
                f"shape must be (channels, height, width) with sides of at least {_SMALLEST_SIDE}, "
                f"got {tuple(shape)}"
            )
        rng, self._shape = np.random.default_rng(seed), [int(size) for size in shape]
        self._centers = center_frames
        if center_frames:
            self.register_buffer("background", paddle.zeros(self._shape[1:]))
        self.convolutions = paddle.nn.LayerList()
        stages: list[Stage] = [Transpose(tuple(self._shape), (1, 2, 0))]
        for outputs, kernel, stride in _CONVOLUTIONS:
            image: Any = stages[-1].shape
            stage = Convolution(image, outputs, (kernel,) * 2, (stride,) * 2, activation="relu")
            stages.append(stage)
            self.convolutions.append(_Convolution(rng, list(stage.weight_shape), stride))
        inputs = math.prod(stages[-1].shape)
        self.dense = linear(rng, inputs, _FEATURES, math.sqrt(2))
        self._trunk = Trunk(Chain(*stages), Chain(Dense(inputs, _FEATURES, "relu")))

    def forward(self, images: Tensor) -> Tensor:
        """Map ``[B, C, H, W]``, uint8 or float32 from 0 to 255, to float32 ``[B, 512]``.

        Raises:
            InputError: The images have another shape.
        """
        if list(images.shape[1:]) != self._shape:
            raise InputError(
                f"images must have shape [B, *{self._shape}], got {list(images.shape)}"
            )
        if self._centers and paddle.in_dynamic_mode() and paddle.is_grad_enabled():
            self._find_background(images)
        if runs_tuned(images) and images.stop_gradient:
            features = self._run_trunk(images.numpy())
            if features is not None:
                return features
        x = images.astype("float32")
        if self._centers:
            lit = (x.detach().max(axis=[2, 3], keepdim=True) > 0).astype("float32")
            x = (x - self.background) * (lit * _CONTRAST)
        x = x / 255.0
        for layer in self.convolutions:
            x = functional.relu(layer(x))
        return functional.relu(self.dense(x.transpose([0, 2, 3, 1]).flatten(1)))

    def _find_background(self, images: Tensor) -> None:
        if self.training and not self.background.numpy().any():
            frames = images.numpy().reshape(-1, *self._shape[1:])
            lit = frames[frames.max(axis=(1, 2)) > 0]
            if len(lit):
                self.background.set_value(lit.mean(0, dtype=np.float32))

    def _run_trunk(self, images: np.ndarray) -> Tensor | None:
        parameters = [*weights_and_biases(self.convolutions), self.dense.weight, self.dense.bias]
        trains = paddle.is_grad_enabled() and not all(p.stop_gradient for p in parameters)
        notes = backward_notes() if trains else None
        if trains and notes is None:
            return None
        background = self.background.numpy() if self._centers else None
        return self._trunk(images, functools.partial(_scaled, background), parameters, notes)


def _scaled(background: np.ndarray | None, images: np.ndarray) -> Tensor:
    """Return the first convolution's input, without the temporaries that Paddle would make."""
    result = empty(list(images.shape))
    x = writable_array(result, images.shape)
    np.copyto(x, images, casting="unsafe")
    if background is None:
        x *= np.float32(1 / 255)
    else:
        x -= background
        x *= np.float32(_CONTRAST / 255)
        x[images.max(axis=(2, 3)) <= 0] = 0
    return result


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
