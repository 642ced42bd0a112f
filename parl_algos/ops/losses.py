"""Losses and their targets, which never broadcast one row against another."""

from paddle import Tensor

from parl_algos._base.types import TensorLike
from parl_algos._kernels import losses
from parl_algos._paddle.tensors import as_tensor
from parl_algos.errors import InputError


def mean_squared_error(
    prediction: TensorLike, target: TensorLike, weights: "TensorLike | None" = None
) -> Tensor:
    """Return the scalar ``mean(weights * (prediction - target) ** 2)``.

    Each argument is ``[B]`` or ``[B, 1]``, and is read as float32.

    Raises:
        InputError: An argument has another shape.
    """
    if weights is None:
        columns = _columns(prediction=prediction, target=target)
    else:
        columns = _columns(prediction=prediction, target=target, weights=weights)
    return losses.mean_squared_error(columns)[0]


def td_target(
    reward: TensorLike, discount: TensorLike, next_value: TensorLike, gamma: float
) -> Tensor:
    """Return ``reward + gamma * discount * next_value``, float32 ``[B]``.

    Each of the three is ``[B]`` or ``[B, 1]``. ``discount`` is 0 at a terminal step, and else 1.

    Raises:
        InputError: An argument has another shape.
    """
    next_value, reward, discount = _columns(next_value=next_value, reward=reward, discount=discount)
    return losses.td_target([reward, discount, next_value], [gamma])[0]


def smoothed_action(action: TensorLike, noise: TensorLike, scale: float, limit: float) -> Tensor:
    """Return ``clip(action + clip(scale * noise, -limit, limit), -1, 1)``, in float32.

    This is TD3's target policy smoothing (Fujimoto et al., 2018, equation 14).

    Raises:
        InputError: ``noise`` has another shape than ``action``.
    """
    actions = as_tensor("action", action)
    noises = _beside(actions, "noise", noise)
    if noises.shape != actions.shape:
        raise InputError(f"noise must have shape {list(actions.shape)}, got {list(noises.shape)}")
    return losses.smoothed_action([actions, noises], [scale, limit])[0]


def _columns(**values: TensorLike) -> list[Tensor]:
    """Return float32 tensors of one number for each row of the first, and on its device."""
    columns: list[Tensor] = []
    for name, value in values.items():
        column = _beside(columns[0], name, value) if columns else as_tensor(name, value)
        columns.append(column)
        rows, shape = list(columns[0].shape)[:1], list(column.shape)
        if not rows or shape not in (rows, [*rows, 1]):
            count = rows[0] if rows else "B"
            raise InputError(f"{name} must have shape [{count}] or [{count}, 1], got {shape}")
    return columns


def _beside(tensor: Tensor, name: str, value: TensorLike) -> Tensor:
    return as_tensor(name, value, place=None if isinstance(value, Tensor) else tensor.place)
