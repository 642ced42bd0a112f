"""Random calls of each operator, at sizes that fill no vector, tile or panel evenly."""

from typing import NamedTuple

import numpy as np

from parl_algos.ops.kernels import layers

ROWS = (1, 2, 3, 5, 7, 13, 25, 64, 131, 259)
WIDTHS = (1, 2, 3, 7, 15, 16, 17, 33, 63, 65, 130, 257)


class Case(NamedTuple):
    arrays: list[np.ndarray]
    settings: list[float]
    differentiable: list[int]
    """The arrays for which the C++ has a gradient."""


def normal(rng, *shape, scale=1.0):
    return rng.normal(0, scale, shape).astype("float32")


def dense_case(rng, rows, part_widths, stacks):
    arrays = [normal(rng, rows, width) for width in part_widths]
    settings = [len(arrays)]
    for widths in stacks:
        inputs = sum(part_widths)
        for outputs in widths:
            arrays += [normal(rng, inputs, outputs, scale=inputs**-0.5), normal(rng, outputs)]
            inputs = outputs
        settings += [len(widths), *rng.integers(3, size=len(widths)).tolist()]
    return Case(arrays, settings, list(range(len(arrays))))


def dense_stacks(rng):
    part_widths = rng.choice(WIDTHS, rng.integers(1, 4))
    stacks = [rng.choice(WIDTHS, rng.integers(1, 4)) for _ in range(rng.integers(1, 3))]
    return dense_case(rng, rng.choice(ROWS), part_widths, stacks)


def large_dense_stacks(rng):
    """Threads share the columns of such layers, and not the rows."""
    stacks = [[rng.integers(400, 530), rng.choice(WIDTHS)] for _ in range(rng.integers(1, 3))]
    return dense_case(rng, rng.choice((1, 3, 9, 17, 41)), [rng.integers(700, 900)], stacks)


def convolution_stack(rng):
    rows, channels = rng.choice((1, 2, 9, 19)), rng.integers(1, 5)
    sides, padding = rng.integers(5, 24, 2), rng.integers(3, size=2)
    images = rng.integers(0, 256, (rows, channels, *sides)).astype(rng.choice(["uint8", "float32"]))
    images[0, 0] *= rng.integers(2, dtype="uint8")  # A black frame is special.
    background = [normal(rng, *sides, scale=50)] if rng.integers(2) else []
    layers = int(rng.integers(1, 4))

    parameters, of_layers, sides = [], [], sides + 2 * padding
    for _ in range(layers):
        kernel, stride = rng.integers(1, np.minimum(sides, 5) + 1), rng.integers(1, 4, 2)
        outputs, scale = rng.choice((1, 3, 16, 33, 70)), (kernel.prod() * channels) ** -0.5
        parameters += [normal(rng, *kernel, channels, outputs, scale=scale), normal(rng, outputs)]
        of_layers += [*stride.tolist(), int(rng.integers(3))]
        channels, sides = outputs, (sides - kernel) // stride + 1

    arrays = [images, *background, *parameters]
    differentiable = [0] if images.dtype == "float32" else []
    differentiable += range(1 + len(background), len(arrays))
    settings = [1 / 128, len(background), *padding.tolist(), layers, *of_layers]
    return Case(arrays, settings, differentiable)


CASES = {
    "dense_stacks": (layers._dense_stacks, dense_stacks),
    "large_dense_stacks": (layers._dense_stacks, large_dense_stacks),
    "convolution_stack": (layers._convolution_stack, convolution_stack),
}
