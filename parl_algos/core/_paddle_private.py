"""Every use of Paddle's private API, each with a plain path behind it.

Private signatures change between releases, so they are used only on the series that the tests
compare them on.
"""

import paddle
from paddle import Tensor

ENABLED = paddle.__version__.startswith("3.3.")


def adam_step(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    step_size: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Update both moments in place, then subtract ``step_size * mean / (sqrt(square) + epsilon)``."""
    first, count = parameters[0], len(parameters)
    if (
        ENABLED
        and first.place.is_cpu_place()
        and all(p.dtype == paddle.float32 for p in parameters)
    ):
        # Powers of zero switch the kernel's bias correction off: the caller has applied it.
        rate = paddle.to_tensor([step_size], dtype="float32", place=first.place)
        powers = [rate * 0.0] * count
        paddle._C_ops.merged_adam_(
            *(parameters, gradients, [rate] * count, means, squares, None, powers, powers, None),
            *(betas[0], betas[1], epsilon, False, True, False),
        )
        return
    for parameter, gradient, mean, square in zip(
        parameters, gradients, means, squares, strict=True
    ):
        mean.scale_(betas[0]).add_(gradient * (1 - betas[0]))
        square.scale_(betas[1]).add_(gradient * gradient * (1 - betas[1]))
        parameter.add_(mean / (square.sqrt() + epsilon) * -step_size)


def relu_gradient(output: Tensor, gradient: Tensor) -> Tensor:
    """Return ``gradient`` where the ReLU's ``output`` is positive, and 0 elsewhere."""
    if ENABLED:
        return paddle._C_ops.relu_grad(output, gradient)
    return gradient * paddle.sign(output)


def set_matrix_threads(count: int) -> None:
    """Set the threads of Paddle's matrix products. Without the hook they stay as they are."""
    core = getattr(getattr(paddle, "base", None), "core", None)
    if core is not None and hasattr(core, "set_num_threads"):
        core.set_num_threads(count)
