"""Convolutions as matrix products, for CPUs.

Images are matrices here: a row for each pixel, a column for each channel. The time goes into
moving memory, so patches are never kept: the backward pass gathers them again, into the cache.
"""

import numpy as np
import paddle
from numpy.lib.stride_tricks import sliding_window_view
from paddle import Tensor

from parl_algos.models._layers import weight_gradients
from parl_algos.ops._paddle_private import affine, column_sums, to_tensor


def _on_cpu(array: np.ndarray) -> Tensor:
    return to_tensor(np.ascontiguousarray(array), paddle.CPUPlace())


class BlockConvolution:
    """A first layer, on channels-first pixels from 0 to 255, whose stride divides its kernel.

    With so few channels, patches would be gathered a few bytes at a time. But an 8×8 kernel of
    stride 4 on 4 channels is a 2×2 kernel of stride 1 on blocks of 64 numbers, and that is the sum
    of four products with the same matrix of blocks, shifted by a few rows. A block at the right or
    bottom edge gives a row that means nothing, and that no later layer reads.

    Attributes:
        rows: The number of rows of the output.
        grid: ``[images, height, width]``: the row of each real output pixel.
    """

    def __init__(self, shape: tuple[int, ...], kernel: int, stride: int) -> None:
        images, channels, height, width = shape
        span, height, width = kernel // stride, height // stride, width // stride
        self._stride, self._size = stride, (height * stride, width * stride)
        self._shifts = [i * width + j for i in range(span) for j in range(span)]
        self.rows = images * height * width - self._shifts[-1]
        grid = np.arange(images * height * width).reshape(images, height, width)
        self.grid = grid[:, : height - span + 1, : width - span + 1]
        runs = np.arange(channels * height * stride * width).reshape(
            channels, height, stride, width
        )
        self._run_order = runs.transpose(1, 3, 0, 2).ravel()
        rows = np.arange(kernel**2 * channels).reshape(span, stride, span, stride, channels)
        order = rows.transpose(0, 2, 4, 1, 3).ravel()
        self._weight_order, self._gradient_order = _on_cpu(order), _on_cpu(np.argsort(order))

    def blocks(self, images: np.ndarray) -> Tensor:
        """Regroup ``[N, C, H, W]`` into a row for each block, in the images' own dtype."""
        height, width = self._size
        cropped = np.ascontiguousarray(images[:, :, :height, :width]).reshape(len(images), -1)
        runs = cropped.view(f"V{self._stride * images.itemsize}")
        blocks = runs.take(self._run_order, axis=1, mode="wrap").view(images.dtype)
        return _on_cpu(blocks.reshape(-1, images.shape[1] * self._stride**2))

    def forward(self, blocks: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return ``[rows, outputs]``. ``weight`` is ``[kernel * kernel * C, outputs]``."""
        # Scaling the kernel is the same as scaling the pixels, and there is less of it.
        weight = paddle.gather(weight, self._weight_order) * (1 / 255)
        output, width = bias, blocks.shape[1]
        for i, shifted in enumerate(self._shifted(blocks)):
            output = affine(shifted, weight[i * width : (i + 1) * width], output)
        return output

    def weight_gradients(self, blocks: Tensor, gradient: Tensor) -> list[Tensor]:
        """Return the gradients of the weight and the bias."""
        parts = [paddle.matmul(shifted, gradient, True) for shifted in self._shifted(blocks)]
        weight = paddle.gather(paddle.concat(parts), self._gradient_order) * (1 / 255)
        return [weight, column_sums(gradient)]

    def _shifted(self, blocks: Tensor) -> list[Tensor]:
        blocks = blocks.astype("float32")
        return [blocks[shift : shift + self.rows] for shift in self._shifts]


class PatchConvolution:
    """A later layer: a gather of patches, and one product. ``before`` is the layer below it."""

    def __init__(
        self, before: "BlockConvolution | PatchConvolution", kernel: int, stride: int
    ) -> None:
        windows = sliding_window_view(before.grid, (kernel, kernel), axis=(1, 2))  # type: ignore[call-overload]
        windows = windows[:, ::stride, ::stride]
        pixels, self._area = windows.ravel(), kernel**2
        self.rows: int = len(pixels) // self._area
        self.grid: np.ndarray = np.arange(self.rows).reshape(windows.shape[:3])
        self._pixels = _on_cpu(pixels)
        # Row k of the table holds, for each pixel, the k-th patch entry that is a copy of it. A
        # pixel with fewer copies points past the last entry, where a row of zeros will be.
        entries = np.argsort(pixels, kind="stable")
        ordered = pixels[entries]
        rank = np.arange(len(pixels)) - np.searchsorted(ordered, ordered)
        table = np.full((rank.max() + 1, before.rows), len(pixels))
        table[rank, ordered] = entries
        self._copies = [_on_cpu(row) for row in table]

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return ``[rows, outputs]``. ``weight`` is ``[kernel * kernel * C, outputs]``."""
        return affine(self._patches(x), weight, bias)

    def weight_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        """Return the gradients of the weight and the bias."""
        return weight_gradients(self._patches(x), gradient)

    def input_gradient(self, weight: Tensor, gradient: Tensor) -> Tensor:
        """Return the gradient of ``x``. Each pixel gathers its own: a scatter is far slower."""
        padded = paddle.concat([gradient, gradient[:1] * 0.0])
        entries = paddle.matmul(padded, weight, False, True).reshape(
            [-1, weight.shape[0] // self._area]
        )
        total = paddle.gather(entries, self._copies[0])
        for copies in self._copies[1:]:
            total.add_(paddle.gather(entries, copies))
        return total

    def _patches(self, x: Tensor) -> Tensor:
        return paddle.gather(x, self._pixels).reshape([self.rows, -1])
