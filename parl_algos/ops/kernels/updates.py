"""Changes to weights in place, each one call for all of a model's tensors."""

import contextlib

import paddle
from paddle import Tensor

from parl_algos.ops import private_api
from parl_algos.ops.kernels.native import native_for
from parl_algos.ops.tensors import read, remember


def read_with_squared_norms(
    scalars: list[Tensor], gradients: list[Tensor]
) -> tuple[list[float], list[float]]:
    """Return the scalars' values and each gradient's sum of squares, by one read from a device."""
    native = native_for(gradients[0]) if gradients else None
    if native is not None:
        with contextlib.suppress(native.Unfit):
            return [scalar.item() for scalar in scalars], native.squared_norms(gradients)
    with paddle.no_grad():
        sums = [gradient.square().sum() for gradient in gradients]
        values = read([*scalars, paddle.stack(sums)] if sums else scalars)
    squares = values.pop().tolist() if sums else []
    for scalar, value in zip(scalars, values, strict=True):
        remember(scalar, value)
    return [value.item() for value in values], squares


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
        if private_api.can_fuse(parameters):
            private_api.fused_adam(parameters, scaled, means, squares, step_size, betas, epsilon)
            return
        for parameter, gradient, mean, square in zip(
            parameters, scaled, means, squares, strict=True
        ):
            mean.scale_(betas[0]).add_(gradient * (1 - betas[0]))
            square.scale_(betas[1]).add_(gradient * gradient * (1 - betas[1]))
            parameter.add_(mean / (square.sqrt() + epsilon) * -step_size)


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


def fused_blend(
    sources: list[Tensor], targets: list[Tensor], scratch: list[Tensor], share: float
) -> None:
    """As :func:`blend`, in one operation of a device. ``scratch`` is shaped like the targets.

    Adam's first moment is just such a blend of its gradients. What else it writes is not used.
    """
    with paddle.no_grad():
        private_api.fused_adam(scratch, sources, targets, scratch, 0.0, (1 - share, 0.0), 1.0)
