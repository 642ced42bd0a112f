"""Stacks of dense layers."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._kernels.operator import Operator


class Activation(enum.IntEnum):
    """What follows a layer. The numbers are those of ``csrc/simd.h``."""

    NONE = 0
    RELU = 1
    TANH = 2


class Stack(NamedTuple):
    """Dense layers in a row."""

    parameters: list[Tensor]
    """Each layer's weight ``[inputs, outputs]`` and bias ``[outputs]`` in turn."""
    activations: Sequence[Activation]
    """One for each layer."""


def activate(x: Tensor, activation: float) -> Tensor:
    """Apply the activation of this number, in plain Paddle."""
    if activation == Activation.RELU:
        return functional.relu(x)
    return paddle.tanh(x) if activation == Activation.TANH else x


def dense_stacks(parts: list[Tensor], stacks: Sequence[Stack]) -> list[Tensor]:
    """Join ``parts``, each ``[B, width]``, side by side; return each of 1 or 2 stacks' outputs."""
    return _dense_stacks(*_arguments(parts, stacks))


def try_dense_stack(x: Tensor, stack: Stack) -> Tensor | None:
    """Return the stack's output, or None where that would be plain Paddle's work."""
    outputs = _dense_stacks.try_native(*_arguments([x], [stack]))
    return None if outputs is None else outputs[0]


def _arguments(parts: list[Tensor], stacks: Sequence[Stack]) -> tuple[list[Tensor], list[float]]:
    tensors = list(parts)
    settings: list[float] = [len(parts)]
    for parameters, activations in stacks:
        tensors += parameters
        settings.append(len(activations))
        settings += activations
    return tensors, settings


@Operator
def _dense_stacks(tensors: list[Tensor], settings: Sequence[float]) -> list[Tensor]:
    parts = int(settings[0])
    joined = tensors[0] if parts == 1 else paddle.concat(tensors[:parts], axis=-1)
    parameters, settings = tensors[parts:], settings[1:]
    outputs = []
    while settings:
        layers, x = int(settings[0]), joined
        for index in range(layers):
            weight, bias = parameters[2 * index : 2 * index + 2]
            x = activate(functional.linear(x, weight, bias), settings[1 + index])
        outputs.append(x)
        parameters, settings = parameters[2 * layers :], settings[1 + layers :]
    return outputs
