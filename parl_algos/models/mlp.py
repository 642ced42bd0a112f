"""A stack of dense layers whose backward pass is one autograd node."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._checks import check_count
from parl_algos.errors import InputError
from parl_algos.models._layers import linear, runs_tuned, weight_gradients
from parl_algos.ops._paddle_private import affine, relu_, relu_gradient, weights_and_biases

# Each activation: its plain form, its in-place form, and its gradient given its output.
_ACTIVATIONS = {
    "relu": (functional.relu, relu_, relu_gradient),
    "tanh": (paddle.tanh, paddle.tanh_, lambda out, gradient: gradient - gradient * out * out),
}


class MLP(paddle.nn.Layer):
    """Dense layers with an activation between them, and none after the last.

    Outputs and first derivatives are those of the same ``paddle.nn.Linear`` layers, which
    ``.layers`` holds. Second derivatives are not available on a CPU.

    Args:
        sizes: The width of the input, of each hidden layer and of the output.
        activation: ``"relu"`` or ``"tanh"``.
        output_gain: If given, weights start orthogonal, with gain √2 and this gain for the last
            layer, and biases at zero. Otherwise both start uniform in ±1/√inputs.
        seed: Anything that ``numpy.random.default_rng`` takes.

    Raises:
        InputError: There are fewer than two sizes, or the activation is unknown.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str = "relu",
        *,
        output_gain: float | None = None,
        seed: Any = None,
    ) -> None:
        super().__init__()
        if len(sizes) < 2:
            raise InputError(f"sizes must hold an input and an output width, got {list(sizes)}")
        if activation not in _ACTIVATIONS:
            raise InputError(f"activation must be 'relu' or 'tanh', got {activation!r}")
        rng, self._activation = np.random.default_rng(seed), activation
        shapes = list(pairwise(check_count("each size", size) for size in sizes))
        gains = [None if output_gain is None else math.sqrt(2)] * (len(shapes) - 1) + [output_gain]
        self.layers = paddle.nn.LayerList(
            [linear(rng, *shape, gain) for shape, gain in zip(shapes, gains, strict=True)]
        )
        self._width = shapes[0][0]

    def forward(self, x: Tensor) -> Tensor:
        """Map float32 ``[..., sizes[0]]`` to ``[..., sizes[-1]]``.

        Raises:
            InputError: The last axis has another size.
        """
        shape = x.shape
        if shape[-1] not in (self._width, -1):
            raise InputError(f"x must have shape [..., {self._width}], got {list(shape)}")
        if len(shape) != 2 or not runs_tuned(x):
            *hidden, last = self.layers
            for layer in hidden:
                x = _ACTIVATIONS[self._activation][0](layer(x))
            return last(x)
        parameters = weights_and_biases(self.layers)
        if paddle.is_grad_enabled() and not all(t.stop_gradient for t in (x, *parameters)):
            return _Stack.apply(self._activation, x, *parameters)
        return _activations(self._activation, x, parameters)[-1]


def _activations(activation: str, x: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return each layer's input, then the output."""
    activate, values = _ACTIVATIONS[activation][1], [x]
    for i in range(0, len(parameters), 2):
        x = affine(activate(x) if i else x, parameters[i], parameters[i + 1])
        values.append(x)
    return values


class _Stack(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, activation: str, x: Tensor, *parameters: Tensor) -> Tensor:
        *ctx.inputs, output = _activations(activation, x, parameters)
        ctx.inputs[0] = x.detach()
        ctx.slope, ctx.weights = _ACTIVATIONS[activation][2], parameters[::2]
        ctx.wanted = [not tensor.stop_gradient for tensor in (x, *parameters)]
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.wanted
        found: list[Tensor | None] = [None] * len(wanted)
        for i in reversed(range(len(ctx.weights))):
            if wanted[2 * i + 1] or wanted[2 * i + 2]:
                found[2 * i + 1 : 2 * i + 3] = weight_gradients(ctx.inputs[i], gradient)
            if i or wanted[0]:
                gradient = paddle.matmul(gradient, ctx.weights[i], False, True)
            if i:
                gradient = ctx.slope(ctx.inputs[i], gradient)
        found[0] = gradient
        return tuple(tensor if keep else None for tensor, keep in zip(found, wanted, strict=True))
