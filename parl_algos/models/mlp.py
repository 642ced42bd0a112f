"""A stack of dense layers, tuned for CPUs, and the initial weights of all built-in networks."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Seed
from parl_algos.core.former_images import Rebuildable
from parl_algos.errors import InputError
from parl_algos.ops.device import seeded_generator
from parl_algos.ops.kernels.layers import Activation, Stack, activate, dense_stacks
from parl_algos.ops.private_api import is_unmodified, plain_linear_parameters

_ACTIVATIONS = {
    "relu": functional.relu,
    "tanh": paddle.tanh,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "leaky_relu": functional.leaky_relu,
}
_FUSED = {"relu": Activation.RELU, "tanh": Activation.TANH}


def orthogonal(rng: np.random.Generator, rows: int, columns: int, gain: float) -> np.ndarray:
    """Draw orthogonal rows or columns, whichever are fewer, of length ``gain``."""
    q = rng.standard_normal((max(rows, columns), min(rows, columns)))
    # QR by way of Cholesky. LAPACK's own makes copies that would set a run's peak memory.
    mixing = np.linalg.inv(np.linalg.cholesky(q.T @ q)).T * gain
    for start in range(0, len(q), 256):
        q[start : start + 256] = q[start : start + 256] @ mixing
    return np.ascontiguousarray(q if rows >= columns else q.T, dtype=np.float32)


def linear(
    rng: np.random.Generator, inputs: int, outputs: int, gain: float | None
) -> paddle.nn.Linear:
    """Build a layer that is orthogonal with zero bias or, without a gain, uniform in ±1/√inputs."""
    layer = paddle.nn.Linear(inputs, outputs)
    if gain is None:
        for parameter in (layer.weight, layer.bias):
            draw = rng.uniform(-1, 1, parameter.shape) / math.sqrt(inputs)
            parameter.set_value(draw.astype(np.float32))
    else:
        layer.weight.set_value(orthogonal(rng, inputs, outputs, gain))
    return layer


class MLP(paddle.nn.Layer, Rebuildable):
    """Dense layers with an activation between them, and none after the last.

    Outputs and derivatives are those of the same ``paddle.nn.Linear`` layers, which ``.layers``
    holds.

    Args:
        sizes: The width of the input, of each hidden layer and of the output.
        activation: ``"relu"`` or ``"tanh"``, which are the fastest, or ``"elu"``, ``"gelu"``,
            ``"silu"`` or ``"leaky_relu"``.
        output_gain: If given, weights start orthogonal, with gain √2 and this gain for the last
            layer, and biases at zero. Otherwise both start uniform in ±1/√inputs.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.

    Raises:
        InputError: There are fewer than two sizes, or the activation is unknown.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str = "relu",
        *,
        output_gain: float | None = None,
        seed: Seed = None,
    ) -> None:
        super().__init__()
        if len(sizes) < 2:
            raise InputError(f"sizes must hold an input and an output width, got {list(sizes)}")
        self.set_activation(activation)
        rng = seeded_generator(seed)
        shapes = list(pairwise(check_count("each size", size) for size in sizes))
        gains = [None if output_gain is None else math.sqrt(2)] * (len(shapes) - 1) + [output_gain]
        self.layers = paddle.nn.LayerList(
            [linear(rng, *shape, gain) for shape, gain in zip(shapes, gains, strict=True)]
        )
        self._width = shapes[0][0]

    def set_activation(self, activation: str) -> None:
        """Use another activation from now on.

        Raises:
            InputError: It is unknown.
        """
        if activation not in _ACTIVATIONS:
            known = ", ".join(map(repr, _ACTIVATIONS))
            raise InputError(f"activation must be one of {known}, got {activation!r}")
        self._activation = activation

    def forward(self, x: Tensor) -> Tensor:
        """Map float32 ``[..., sizes[0]]`` to ``[..., sizes[-1]]``.

        Raises:
            InputError: The last axis has another size.
        """
        if x.shape[-1] not in (self._width, -1):
            raise InputError(f"x must have shape [..., {self._width}], got {list(x.shape)}")
        stack = self._stack(Activation.NONE)
        if stack is not None:
            return dense_stacks([x], [stack])[0]
        for index, layer in enumerate(self.layers):
            x = layer(_ACTIVATIONS[self._activation](x) if index else x)
        return x

    def _stack(self, last_activation: Activation) -> Stack | None:
        """Return the layers as one operator's, or None if none computes just what they do."""
        parameters = plain_linear_parameters(self.layers)
        if parameters is None or self._activation not in _FUSED:
            return None
        hidden_layers = len(parameters) // 2 - 1
        return Stack(parameters, [_FUSED[self._activation]] * hidden_layers + [last_activation])


def run_together(
    networks: Sequence[paddle.nn.Layer], parts: list[Tensor], *, squashes: bool = False
) -> list[Tensor]:
    """Return each network's output for ``parts`` side by side; through a tanh, if it ``squashes``.

    One or two :class:`MLP` do all this as one operator. Other layers are called as usual.
    """
    last_activation = Activation.TANH if squashes else Activation.NONE
    width = sum([part.shape[-1] for part in parts])
    stacks = [
        stack
        for network in networks
        if type(network) is MLP and is_unmodified(network) and network._width == width
        if (stack := network._stack(last_activation)) is not None
    ]
    if len(stacks) == len(networks):
        return dense_stacks(parts, stacks)
    x = parts[0] if len(parts) == 1 else paddle.concat(parts, axis=1)
    return [activate(network(x), last_activation) for network in networks]
