"""A CNN on a CPU: groups of images side by side, and one backward pass for many calls."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._kernels.chain import Chain, Need
from parl_algos._kernels.threads import run_jobs

# Images go through in groups that fit the cache, one group to a core. The size is fixed, so that
# sums are taken in the same order with any number of threads.
_GROUP = 8


class Trunk(NamedTuple):
    """Two chains: from channels-first images to the last convolution, and the dense layer."""

    convolutions: Chain
    dense: Chain

    def __call__(
        self,
        images: np.ndarray,
        prepare: Callable[[np.ndarray], Tensor],
        parameters: Sequence[Tensor],
        notes: dict[Any, Any] | None,
    ) -> Tensor | None:
        """Return the features of ``[B, C, H, W]``, or None to leave the pass to Paddle.

        ``prepare`` turns a group of images into the first stage's input.

        A rollout calls this once for each step. A backward pass for each call would write and add
        up the dense layer's large gradient every time. So a call's autograd node only hands its
        gradient to a node that stands between it and the weights, and that calls with the same
        ``notes`` share. Without notes, the result has no gradient.
        """
        first = self.convolutions.addresses(parameters[:-2])
        last = self.dense.addresses(parameters[-2:])
        sizes = {min(len(images), _GROUP), (len(images) - 1) % _GROUP + 1}
        needs = {Need.RESULT, Need.RESULT if notes is None else Need.WEIGHT_GRADIENTS}
        plans = [self.convolutions.plan(size, need) for size in sizes for need in needs]
        plans += [self.dense.plan(size) for size in sizes]
        if first is None or last is None or None in plans:
            return None
        network = _Network(self, first, last)
        groups = run_jobs(
            [
                functools.partial(_Group, network, prepare, images[start : start + _GROUP])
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


class _Network(NamedTuple):
    trunk: Any
    first: list[int]
    last: list[int]


class _Group:
    """A few images on their way through the network, and back."""

    def __init__(self, network: _Network, prepare: Any, images: np.ndarray) -> None:
        self.network, self.size = network, len(images)
        trunk, x = network.trunk, prepare(images)
        self.flat, hidden = trunk.convolutions.plan(self.size).forward(x, network.first)
        self.features, _ = trunk.dense.plan(self.size).forward(self.flat, network.last)
        self._kept = hidden, hidden, self.flat  # No gradient needs the first stage's input.

    def backward(self, gradient: Tensor, wanted: list[bool]) -> list[Tensor]:
        """Return the convolutions' gradients, from that of ``flat``."""
        plan = self.network.trunk.convolutions.plan(self.size, Need.WEIGHT_GRADIENTS)
        return plan.backward(self._kept, self.network.first, gradient, [False, *wanted])[1:]


# The calls that a backward pass has reached, each with its gradient.
_Reached = collections.deque[tuple[list[_Group], Tensor]]


class _Call(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, groups: list[_Group], reached: _Reached, link: Tensor) -> Tensor:
        ctx.reached, ctx.groups, ctx.zero = reached, groups, link.detach()
        return _features(groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        ctx.reached.append((ctx.groups, gradient))
        ctx.groups = None
        return ctx.zero.clone()


class _Weights(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, reached: _Reached, *parameters: Tensor) -> Tensor:
        ctx.reached, ctx.wanted = reached, [not p.stop_gradient for p in parameters]
        return paddle.zeros_like(parameters[-1])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        calls = list(ctx.reached)
        ctx.reached.clear()
        groups = [group for call, _ in calls for group in call]
        return tuple(_backward(groups, paddle.concat([each for _, each in calls]), ctx.wanted))


def _backward(groups: list[_Group], gradient: Tensor, wanted: list[bool]) -> list[Tensor | None]:
    trunk, _, weights = groups[0].network
    flat, features = paddle.concat([group.flat for group in groups]), _features(groups)

    def dense(wanted: list[bool]) -> list[Tensor]:
        plan = trunk.dense.plan(len(flat), Need.INPUT_GRADIENT)
        return plan.backward((flat, flat, features), weights, gradient, wanted)

    (flat_gradient, *_), (_, *last) = run_jobs(
        [functools.partial(dense, each) for each in ([True, False, False], [False, *wanted[-2:]])]
    )
    ends = np.cumsum([group.size for group in groups]).tolist()
    parts = run_jobs(
        [
            functools.partial(group.backward, flat_gradient[end - group.size : end], wanted[:-2])
            for group, end in zip(groups, ends, strict=True)
        ]
    )
    terms = zip(*parts, strict=True)
    return [None if each[0] is None else paddle.add_n(list(each)) for each in terms] + last


def _features(groups: list[_Group]) -> Tensor:
    return paddle.concat([group.features for group in groups])
