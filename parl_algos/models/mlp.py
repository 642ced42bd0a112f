"""A stack of dense layers, tuned for CPUs."""

import functools
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.checks import check_count
from parl_algos._kernels.chain import Chain, runs_tuned
from parl_algos._kernels.one_backward import backward_notes
from parl_algos._kernels.stages import Dense
from parl_algos._paddle.private_api import affine, relu, weights_and_biases
from parl_algos.errors import InputError
from parl_algos.models._layers import linear

_ACTIVATIONS = {"relu": relu, "tanh": paddle.tanh}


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
        self._chain = Chain(*(Dense(*s, activation) for s in shapes[:-1]), Dense(*shapes[-1]))

    def forward(self, x: Tensor) -> Tensor:
        """Map float32 ``[..., sizes[0]]`` to ``[..., sizes[-1]]``.

        Raises:
            InputError: The last axis has another size.
        """
        shape = x.shape
        if shape[-1] not in (self._width, -1):
            raise InputError(f"x must have shape [..., {self._width}], got {list(shape)}")
        parameters = weights_and_biases(self.layers)
        if len(shape) == 2 and (result := self._chain(x, parameters)) is not None:
            return result
        activate = _ACTIVATIONS[self._activation]
        dense: Any = functional.linear
        if len(shape) == 2 and runs_tuned(x):
            dense = functools.partial(affine, promised=backward_notes() is not None)
        for i in range(0, len(parameters), 2):
            x = dense(activate(x) if i else x, parameters[i], parameters[i + 1])
        return x
