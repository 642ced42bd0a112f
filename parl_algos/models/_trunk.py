"""The forward and backward passes of a stack of convolutions and a dense layer, on a CPU."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_algos.core._threads import run_jobs
from parl_algos.models._convolutions import BlockConvolution, PatchConvolution
from parl_algos.models._layers import weight_gradients
from parl_algos.ops._paddle_private import affine, relu, relu_gradient

# Images go through in groups that fit the cache, one group to a core. The size is fixed, so that
# sums are taken in the same order with any number of threads.
_GROUP = 8
_Kernels = tuple[tuple[int, int], ...]


@functools.lru_cache(maxsize=64)
def _plan(shape: tuple[int, ...], kernels: _Kernels) -> list[Any]:
    layers: list[Any] = [BlockConvolution(shape, *kernels[0])]
    for kernel, stride in kernels[1:]:
        layers.append(PatchConvolution(layers[-1], kernel, stride))
    return layers


class _Group:
    """A few images on their way through the network, and back."""

    def __init__(self, images: np.ndarray, kernels: _Kernels, layers: list[list[Tensor]]) -> None:
        self._plan, self.size = _plan(images.shape, kernels), len(images)
        self._values = [self._plan[0].blocks(images)]
        for convolution, (weight, bias) in zip(self._plan, layers, strict=False):
            self._values.append(relu(convolution.forward(self._values[-1], weight, bias)))
        self.flat = self._values[-1].reshape([self.size, -1])
        self.features = relu(affine(self.flat, *layers[-1]))

    def backward(self, gradient: Tensor, layers: list[list[Tensor]]) -> list[Tensor]:
        """Return the convolutions' gradients, from that of ``flat``."""
        gradient = gradient.reshape(self._values[-1].shape)
        found: list[Tensor] = []
        for i in reversed(range(len(self._plan))):
            gradient = relu_gradient(self._values[i + 1], gradient)
            found[:0] = self._plan[i].weight_gradients(self._values[i], gradient)
            if i:
                gradient = self._plan[i].input_gradient(layers[i][0], gradient)
        return found


# The calls that a backward pass has reached, each with its gradient.
_Reached = collections.deque[tuple[list[_Group], Tensor]]


def run_trunk(
    images: np.ndarray,
    kernels: _Kernels,
    parameters: Sequence[Tensor],
    notes: dict[Any, Any] | None,
) -> Tensor:
    """Return the features of ``[B, C, H, W]``, given each layer's weight and bias in turn.

    A rollout calls this once for each step. A backward pass for each call would write and add up
    the dense layer's large gradient every time. So a call's autograd node only hands its gradient
    to a node that stands between it and the weights, and that calls with the same ``notes`` share.
    Without notes, the result has no gradient.
    """
    layers = _matrices(parameters)
    groups = run_jobs(
        [
            functools.partial(_Group, images[start : start + _GROUP], kernels, layers)
            for start in range(0, len(images), _GROUP)
        ]
    )
    if notes is None:
        return _features(groups)
    key = tuple(map(id, parameters))
    if key not in notes:
        reached: _Reached = collections.deque()
        notes[key] = reached, _Weights.apply(reached, *parameters)
    return _Call.apply(groups, *notes[key])


class _Call(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, groups: list[_Group], reached: _Reached, link: Tensor) -> Tensor:
        ctx.reached, ctx.groups, ctx.zero = reached, groups, link.detach()
        return _features(groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        ctx.reached.append((ctx.groups, gradient))
        return ctx.zero.clone()


class _Weights(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, reached: _Reached, *parameters: Tensor) -> Tensor:
        ctx.reached, ctx.parameters = reached, parameters
        ctx.wanted = [not parameter.stop_gradient for parameter in parameters]
        return paddle.zeros_like(parameters[-1])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        calls = list(ctx.reached)
        ctx.reached.clear()
        groups = [group for call, _ in calls for group in call]
        gradient = relu_gradient(_features(groups), paddle.concat([each for _, each in calls]))
        found = _backward(groups, gradient, _matrices(ctx.parameters))
        return tuple(
            tensor.reshape(parameter.shape) if wanted else None
            for tensor, parameter, wanted in zip(found, ctx.parameters, ctx.wanted, strict=True)
        )


def _backward(groups: list[_Group], gradient: Tensor, layers: list[list[Tensor]]) -> list[Tensor]:
    flat = paddle.concat([group.flat for group in groups])
    dense, flat_gradient = run_jobs(
        [
            functools.partial(weight_gradients, flat, gradient),
            functools.partial(paddle.matmul, gradient, layers[-1][0], False, True),
        ]
    )
    ends = np.cumsum([group.size for group in groups]).tolist()
    parts = run_jobs(
        [
            functools.partial(group.backward, flat_gradient[end - group.size : end], layers)
            for group, end in zip(groups, ends, strict=True)
        ]
    )
    return [paddle.add_n(list(terms)) for terms in zip(*parts, strict=True)] + dense


def _features(groups: list[_Group]) -> Tensor:
    return paddle.concat([group.features for group in groups])


def _matrices(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return each layer's weight as a matrix, and its bias, cut off from autograd."""
    return [
        [weight.detach().reshape([-1, bias.shape[0]]), bias.detach()]
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True)
    ]
