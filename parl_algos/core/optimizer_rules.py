"""The optimisers besides Adam."""

from typing import Any

import paddle

from parl_algos._base.checks import check_number
from parl_algos._kernels.updates import adam_step
from parl_algos._paddle.transfers import moved
from parl_algos.core.optimizer import Adam, Gradients, Optimizer

_RMS_DECAY = 0.99


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Each step first shrinks matrices and kernels by ``lr * weight_decay``. Biases, deviations and
    other vectors do not decay. The other arguments are those of :class:`Optimizer`.
    """

    def __init__(self, *arguments: Any, weight_decay: float = 0.01, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.weight_decay = check_number("weight_decay", weight_decay, 0)

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        with paddle.no_grad():
            for index in gradients.indices:
                if self._parameters[index].ndim > 1:
                    self._parameters[index].scale_(1 - lr * self.weight_decay)
        super()._step(gradients, count, lr)


class RMSProp(Optimizer):
    """Divides each gradient by ``epsilon`` plus the root of its mean square, which decays by 0.99.

    With ``epsilon_in_root``, epsilon is added before the root is taken, as Paddle's own does. The
    other arguments and the errors are those of :class:`Optimizer`.
    """

    _moment_names = ("square",)

    def __init__(self, *arguments: Any, epsilon_in_root: bool = False, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._epsilon_in_root = epsilon_in_root
        self._scratch = [paddle.zeros_like(parameter) for parameter in self._parameters]

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        if self._epsilon_in_root:
            self._step_with_epsilon_in_root(gradients, lr)
            return
        indices, tensors, scales = gradients
        parameters = [self._parameters[i] for i in indices]
        squares = [self._moments["square"][i] for i in indices]
        for i, parameter in zip(indices, parameters, strict=True):
            self._scratch[i] = moved(self._scratch[i], parameter.place)
        # This is Adam with no momentum and no correction of bias, so it has Adam's fused kernels.
        means, betas = [self._scratch[i] for i in indices], (0.0, _RMS_DECAY)
        adam_step(parameters, tensors, means, squares, scales, lr, betas, self._epsilon)

    def _step_with_epsilon_in_root(self, gradients: Gradients, lr: float) -> None:
        with paddle.no_grad():
            for index, gradient, scale in zip(*gradients, strict=True):
                clipped, square = gradient * scale, self._moments["square"][index]
                square.scale_(_RMS_DECAY).add_(clipped.square() * (1 - _RMS_DECAY))
                self._parameters[index].add_(clipped * (square + self._epsilon).rsqrt() * -lr)


class SGD(Optimizer):
    """Plain gradient descent, without momentum. Arguments are those of :class:`Optimizer`."""

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        with paddle.no_grad():
            for index, gradient, scale in zip(*gradients, strict=True):
                self._parameters[index].add_(gradient * (-lr * scale))
