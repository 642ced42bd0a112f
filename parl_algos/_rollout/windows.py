"""Windows of consecutive steps, and the returns of the episodes that finish inside them."""

from typing import Any

import numpy as np
import paddle

from parl_algos._base.nest import leaves, map_nest
from parl_algos._base.types import Nest
from parl_algos._envs.masks import MASK
from parl_algos._paddle.tensors import as_tensor
from parl_algos.data import Experience, StepType, Trajectory
from parl_algos.errors import InputError, InputTypeError
from parl_algos.ops import gae


class Windows:
    """B windows of T steps, given as ``[B, T, ...]`` and kept with time first.

    Attributes:
        reward: ``[T, B]``.
        finishes: Bool ``[T, B]``: the steps of episodes that end inside their window.
        columns: ``obs``, ``action``, ``first`` and any mask, as ``[T * B, ...]``.
    """

    def __init__(
        self, columns: dict[str, Nest], reward: np.ndarray, last: np.ndarray, is_step: np.ndarray
    ) -> None:
        self.reward, self._last = reward.T, last.T
        self._next_is_first = np.roll(np.asarray(columns["first"]).T, -1, axis=0)
        self.columns: dict[str, Any] = map_nest(_flat_with_time_first, columns)
        # Summed like rewards, endings reach exactly the steps of the episodes that have one.
        self.finishes = is_step.T & (self.returns(self._last, gamma=1.0) > 0)

    def returns(self, reward: np.ndarray, gamma: float) -> np.ndarray:
        """Return the discounted sum of ``reward``, ``[T, B]``, up to each episode's end."""
        zeros = np.zeros(reward.shape)
        on_host = as_tensor("reward", reward, place=paddle.CPUPlace())
        _, returns = gae(on_host, zeros, zeros, self._last, self._next_is_first, gamma, lam=1.0)
        return returns.numpy()


def as_windows(batch: Experience | Trajectory) -> Windows:
    """Check and convert a batch of ``[B, T, ...]``."""
    masks = {}
    if isinstance(batch, Trajectory):
        obs, types = batch.observation, np.asarray(batch.step_type)
        first, is_step = types == StepType.FIRST, types != StepType.LAST
        last = (np.asarray(batch.next_step_type) == StepType.LAST) & is_step
    elif isinstance(batch, Experience):
        obs, last = batch.obs, np.asarray(batch.last, bool)
        first, is_step = np.roll(last, 1, axis=-1), np.ones_like(last)
        if MASK in batch.extras:
            masks[MASK] = np.asarray(batch.extras[MASK], bool)
    else:
        raise InputTypeError(
            f"batch must be an Experience or a Trajectory, got {type(batch).__name__}"
        )
    reward = np.asarray(batch.reward, np.float32)
    columns = map_nest(np.asarray, {"obs": obs, "action": batch.action, "first": first, **masks})
    if last.ndim != 2 or reward.shape != last.shape:
        raise InputError(
            "batch must have the leading axes [B, T] in every field, got endings "
            f"{last.shape} and rewards {reward.shape}"
        )
    for name, column in columns.items():
        for array in leaves(column):
            if array.shape[:2] != last.shape:
                raise InputError(
                    f"batch must have the leading axes [B, T] in every field, here {last.shape}, "
                    f"got {name} of shape {array.shape}"
                )
    return Windows(columns, reward, last, is_step)


def _flat_with_time_first(array: np.ndarray) -> np.ndarray:
    return np.swapaxes(array, 0, 1).reshape(-1, *array.shape[2:])
