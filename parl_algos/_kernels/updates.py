"""Changes to weights in place, each one call for all of a model's tensors."""

import contextlib

import paddle
from paddle import Tensor

from parl_algos._kernels.native import native_for
from parl_algos._paddle import private_api


def squared_norms(tensors: list[Tensor]) -> list[float]:
    """Return each tensor's sum of squares."""
    native = native_for(tensors[0])
    if native is not None:
        with contextlib.suppress(native.Unfit):
            return native.squared_norms(tensors)
    with paddle.no_grad():
        sums = [tensor.square().sum().astype("float64") for tensor in tensors]
        return paddle.stack(sums).tolist()


def adam_step(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    scales: list[float],
    step_size: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Move both moments toward ``gradient * scale``, and then each parameter down its mean.

    The move is ``step_size * mean / (sqrt(square) + epsilon)``: the caller corrects for bias.
    """
    native = native_for(parameters[0])
    if native is not None:
        with contextlib.suppress(native.Unfit):
            native.adam_step(
                parameters, gradients, means, squares, scales, step_size, *betas, epsilon
            )
            return
    with paddle.no_grad():
        scaled = [
            gradient if scale == 1 else gradient * scale
            for gradient, scale in zip(gradients, scales, strict=True)
        ]
        private_api.adam_step(parameters, scaled, means, squares, step_size, betas, epsilon)


def blend(sources: list[Tensor], targets: list[Tensor], share: float) -> None:
    """Move each target this share of the way to its source."""
    native = native_for(targets[0]) if targets else None
    if native is not None:
        with contextlib.suppress(native.Unfit):
            native.blend(sources, targets, share)
            return
    with paddle.no_grad():
        for source, target in zip(sources, targets, strict=True):
            target.add_((source - target) * share)
