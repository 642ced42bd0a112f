"""Returns of one stretch of an episode, on NumPy arrays: adapters of :func:`parl_algos.ops.gae`."""

import numpy as np
from numpy.typing import ArrayLike

from parl_algos.errors import InputError

__all__ = ["calc_discount_sum_rewards", "calc_gae"]


def calc_gae(
    rewards: ArrayLike, values: ArrayLike, next_value: ArrayLike, gamma: float, lam: float
) -> np.ndarray:
    """Return the advantages of T consecutive steps of one episode, as float64 ``[T]``.

    Args:
        rewards: ``[T]``, or ``[T, 1]``.
        values: The value of each step's observation, likewise.
        next_value: The value of the observation after the last step; 0 if the episode terminated.
        gamma: The discount, from 0 to 1.
        lam: The trace's decay, from 0 to 1.

    Raises:
        InputError: The lengths differ, or ``gamma`` or ``lam`` is out of range.
    """
    from parl_algos.ops import gae

    import paddle  # isort: skip

    rewards, values = _column("rewards", rewards), _column("values", values)
    if np.size(next_value) != 1:
        raise InputError(f"next_value must be one number, got the shape {np.shape(next_value)}")
    if len(rewards) == len(values) == 0:
        return rewards
    next_values = np.append(values[1:], next_value)
    unended = np.zeros(len(rewards), bool)
    # A float64 tensor asks for that precision, and keeps so small a job off the GPU.
    tensor = paddle.to_tensor(rewards, place=paddle.CPUPlace())
    return gae(tensor, values, next_values, unended, unended, gamma, lam)[0].numpy()


def calc_discount_sum_rewards(rewards: ArrayLike, gamma: float) -> np.ndarray:
    """Return the discounted sum of ``rewards`` ``[T]`` from each step on, as float64 ``[T]``."""
    return calc_gae(rewards, np.zeros(np.shape(rewards)), 0.0, gamma, 1.0)


def _column(name: str, value: ArrayLike) -> np.ndarray:
    array = np.asarray(value, np.float64)
    if array.ndim == 0 or array.size != len(array):
        raise InputError(f"{name} must have the shape [T] or [T, 1], got {list(array.shape)}")
    return np.ascontiguousarray(array.reshape(-1))
