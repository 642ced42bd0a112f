"""The optimisers besides Adam."""

from typing import Any

import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos.core.optimizer import Adam, Gradients, Optimizer

_RMS_DECAY = 0.99


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Each step first shrinks matrices and kernels by ``lr * weight_decay``. Biases, deviations and
    other vectors do not decay. The other arguments are those of :class:`Optimizer`.
    """

    def __init__(self, *arguments: Any, weight_decay: float = 0.01, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._weight_decay = check_number("weight_decay", weight_decay, 0)

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        with paddle.no_grad():
            for index in gradients.indices:
                if self._parameters[index].ndim > 1:
                    self._parameters[index].scale_(1 - lr * self._weight_decay)
        super()._step(gradients, count, lr)


class RMSProp(Optimizer):
    """Divides each gradient by ``epsilon`` plus the root of its mean square, which decays by 0.99.

    Arguments and errors are those of :class:`Optimizer`.
    """

    _moment_names = ("square",)

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        with paddle.no_grad():
            for index, gradient in _clipped(gradients):
                square = self._moments["square"][index]
                square.scale_(_RMS_DECAY).add_(gradient.square() * (1 - _RMS_DECAY))
                self._parameters[index].add_(gradient / (square.sqrt() + self._epsilon) * -lr)


class SGD(Optimizer):
    """Plain gradient descent, without momentum. Arguments are those of :class:`Optimizer`."""

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        with paddle.no_grad():
            for index, gradient in _clipped(gradients):
                self._parameters[index].add_(gradient * -lr)


def _clipped(gradients: Gradients) -> list[tuple[int, Tensor]]:
    return [(index, tensor * scale) for index, tensor, scale in zip(*gradients, strict=True)]
