"""The forward and backward passes of a stack of convolutions and a dense layer, on a CPU."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_algos.core._threads import run_jobs
from parl_algos.models._convolutions import BlockConvolution, PatchConvolution
from parl_algos.models._layers import weight_gradients
from parl_algos.ops._paddle_private import affine, relu_, relu_gradient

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
            self._values.append(relu_(convolution.forward(self._values[-1], weight, bias)))
        self.flat = self._values[-1].reshape([self.size, -1])
        self.features = relu_(affine(self.flat, *layers[-1]))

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


class Trunk:
    """Runs a network's forward passes, and gives all that share a loss one backward pass.

    A rollout calls the network once for each step. A backward pass for each call would write and
    add up the dense layer's large gradient every time. So a call's autograd node only hands its
    gradient to one shared node, which stands between the calls and the weights, and runs last.
    """

    def __init__(self, kernels: _Kernels) -> None:
        self._kernels = kernels
        self._shared: tuple[list[Any], _Pending, Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Trunk, (self._kernels,)  # A copy of the network must not share the node.

    def __call__(self, images: np.ndarray, parameters: Sequence[Tensor]) -> Tensor:
        """Return the features of ``[B, C, H, W]``, given each layer's weight and bias in turn."""
        layers = _matrices(parameters)
        groups = run_jobs(
            [
                functools.partial(_Group, images[start : start + _GROUP], self._kernels, layers)
                for start in range(0, len(images), _GROUP)
            ]
        )
        if not paddle.is_grad_enabled() or all(p.stop_gradient for p in parameters):
            return _features(groups)
        key = [(id(p), p.stop_gradient) for p in parameters]
        if self._shared is None or self._shared[0] != key or self._shared[1].used:
            pending = _Pending()
            self._shared = key, pending, _Weights.apply(pending, *parameters)
        return _Call.apply(self._shared[1], groups, self._shared[2])


class _Pending:
    """The calls that the current backward pass has reached, and their gradients."""

    def __init__(self) -> None:
        self.calls: list[tuple[list[_Group], Tensor]] = []
        self.used = False


class _Call(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, pending: _Pending, groups: list[_Group], link: Tensor) -> Tensor:
        ctx.pending, ctx.groups, ctx.zero = pending, groups, link.detach()
        return _features(groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        ctx.pending.calls.append((ctx.groups, gradient))
        return ctx.zero.clone()


class _Weights(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, pending: _Pending, *parameters: Tensor) -> Tensor:
        ctx.pending, ctx.parameters = pending, parameters
        ctx.wanted = [not parameter.stop_gradient for parameter in parameters]
        return paddle.zeros_like(parameters[-1])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        calls, ctx.pending.calls, ctx.pending.used = ctx.pending.calls, [], True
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
