"""A convolution as a gather of patches and one matrix product, channels last.

An image batch is a matrix here, with one row for each pixel and one column for each channel.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import paddle
from numpy.lib.stride_tricks import sliding_window_view
from paddle import Tensor


class Window(NamedTuple):
    """A square kernel that slides, without padding, over images of one size."""

    height: int
    width: int
    kernel: int
    stride: int

    @property
    def output_size(self) -> tuple[int, int]:
        """The height and width of the result."""
        return (
            (self.height - self.kernel) // self.stride + 1,
            (self.width - self.kernel) // self.stride + 1,
        )


def gather_patches(pixels: Tensor, window: Window, images: int) -> Tensor:
    """Turn ``[images * H * W, C]`` into ``[positions, kernel * kernel * C]``."""
    patches = paddle.gather(pixels, _gather_index(window, images))
    return patches.reshape([-1, window.kernel**2 * pixels.shape[1]])


def pixel_gradient(gradient: Tensor, weight: Tensor, window: Window, images: int) -> Tensor:
    """Carry the gradient of ``gather_patches(pixels) @ weight`` back to the pixels."""
    # Each pixel gathers from the patches that hold it, which is far quicker than a scatter.
    # Pixels near the border are in fewer patches, and take the rest from a row of zeros.
    padded = paddle.concat([gradient, paddle.zeros_like(gradient[:1])])
    patches = paddle.matmul(padded, weight, transpose_y=True)
    parts = patches.reshape([-1, weight.shape[0] // window.kernel**2])
    first, *others = _inverse_indices(window, images)
    total = paddle.gather(parts, first)
    for index in others:
        total.add_(paddle.gather(parts, index))
    return total


class Blocks:
    """Regroups channels-first images into square blocks, each of which then counts as a pixel.

    A first layer has few channels, so its patches would be gathered a few bytes at a time. An 8×8
    kernel of stride 4 on 4 channels is a 2×2 kernel of stride 1 on blocks of 64 numbers, and the
    regrouping is done while the frames are still uint8.
    """

    def __init__(self, channels: int, window: Window) -> None:
        side = self._side = math.gcd(*window)
        self.window = Window(*(size // side for size in window))
        height, width, kernel, _ = self.window
        runs = np.arange(channels * height * side * width).reshape(channels, height, side, width)
        self._run_order = runs.transpose(1, 3, 0, 2).ravel()
        rows = np.arange(window.kernel**2 * channels).reshape(kernel, side, kernel, side, channels)
        order = rows.transpose(0, 2, 4, 1, 3).ravel()
        self.weight_order, self.gradient_order = _on_cpu(order), _on_cpu(np.argsort(order))

    def pixels(self, images: np.ndarray) -> Tensor:
        """Turn ``[N, C, H, W]`` into float32 ``[N * blocks, C * side * side]``."""
        runs = images.reshape(len(images), -1).view(f"V{self._side * images.itemsize}")
        blocks = runs.take(self._run_order, axis=1, mode="wrap").view(images.dtype)
        return _on_cpu(blocks.reshape(-1, images.shape[1] * self._side**2)).astype("float32")


def _on_cpu(array: np.ndarray) -> Tensor:
    return paddle.to_tensor(array, place=paddle.CPUPlace())


def _pixel_of_each_patch_entry(window: Window, images: int) -> np.ndarray:
    height, width, kernel, stride = window
    pixels = np.arange(images * height * width).reshape(images, height, width)
    patches = sliding_window_view(pixels, (kernel, kernel), axis=(1, 2))  # type: ignore[call-overload]
    return patches[:, ::stride, ::stride].ravel()


@functools.lru_cache(maxsize=256)
def _gather_index(window: Window, images: int) -> Tensor:
    return _on_cpu(_pixel_of_each_patch_entry(window, images))


@functools.lru_cache(maxsize=256)
def _inverse_indices(window: Window, images: int) -> list[Tensor]:
    """Return, for each k, the k-th patch entry that holds each pixel, or one past the last."""
    pixels = _pixel_of_each_patch_entry(window, images)
    entries = np.argsort(pixels, kind="stable")
    ordered = pixels[entries]
    rank = np.arange(len(pixels)) - np.searchsorted(ordered, ordered)
    table = np.full((rank.max() + 1, images * window.height * window.width), len(pixels))
    table[rank, ordered] = entries
    return [_on_cpu(row) for row in table]
