"""T steps of N environment copies, and their advantages."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import join_rows, take_rows
from parl_algos._base.types import Nest
from parl_algos._paddle.device import is_on_device
from parl_algos._paddle.tensors import as_array, as_tensor
from parl_algos._rollout.batch import Timeline
from parl_algos.data import Experience
from parl_algos.ops import gae

_HOST = paddle.CPUPlace()

ValueFunction = Callable[[Nest, np.ndarray | None], Tensor]
"""Maps observations ``[B, ...]``, and a recurrent policy's states, to values ``[B]``."""


class Rollout:
    """Joins steps of ``[N, ...]``, whose extras are dicts that hold ``episode_over``.

    Attributes:
        shape: ``(T, N)``.
        reward: ``[T, N]``, as the algorithm is to learn from it.
        columns: ``obs``, ``action``, ``first`` and the extras, as ``[T * N, ...]`` with time first.
    """

    def __init__(self, steps: Sequence[Experience], gamma: float, gae_lambda: float) -> None:
        self._gamma, self._gae_lambda = gamma, gae_lambda
        self.reward = np.stack([step.reward for step in steps])
        self._terminated = np.stack([step.discount for step in steps]) == 0
        self._last = np.stack([step.last for step in steps])
        self.shape = self.reward.shape
        self.columns: dict[str, Any] = {
            "obs": join_rows([step.obs for step in steps]),
            "action": join_rows([step.action for step in steps]),
            **join_rows([step.extras for step in steps]),
        }
        self.columns["first"] = np.roll(self.columns.pop("episode_over"), self.shape[1])
        self.columns["first"][: self.shape[1]] = False  # The stored state already says so.
        # The next row is not a step's successor at a time limit, nor at the rollout's end.
        self._bootstraps = self._last.copy()
        self._bootstraps[-1] = True
        self._bootstraps &= ~self._terminated
        self._successors = [
            take_rows(steps[t].next_obs, self._bootstraps[t])
            for t in np.flatnonzero(self._bootstraps.any(axis=1)).tolist()
        ]

    def estimate_advantages(self, values: np.ndarray | Tensor, value_of: ValueFunction) -> None:
        """Set the columns ``value``, ``advantage`` and ``returns``, from each row's value.

        They are arrays, unless ``values`` is on an accelerator: then they are tensors there, which
        spares a short rollout any read.
        """
        known = [values]
        if self._successors:
            states = self.columns.get("next_state")
            states = None if states is None else states[self._bootstraps.ravel()]
            known.append(value_of(join_rows(self._successors), states))
        # Each step's successor is the next row, or else one of those that were just valued.
        rows = self.reward.size
        successor = np.roll(np.arange(rows), -self.shape[1])
        successor[self._bootstraps.ravel()] = rows + np.arange(self._bootstraps.sum())

        stays_on_device = isinstance(values, Tensor) and is_on_device(values)
        if stays_on_device:
            joined = paddle.concat([each.reshape([-1]) for each in known])
            next_values = paddle.gather(joined, as_tensor("rows", successor, "int64", like=joined))
        else:
            joined = np.concatenate([as_array("the model's value", v).ravel() for v in known])
            next_values = joined[successor]
        advantages, returns = gae(
            rewards=as_tensor("rewards", self.reward, place=getattr(joined, "place", _HOST)),
            values=joined[:rows].reshape(self.shape),
            next_values=next_values.reshape(self.shape),
            terminated=self._terminated,
            truncated=self._last,
            gamma=self._gamma,
            lam=self._gae_lambda,
        )
        self.columns["value"], self._next_values = joined[:rows], next_values
        for name, column in (("advantage", advantages), ("returns", returns)):
            self.columns[name] = column.reshape([-1]) if stays_on_device else column.numpy().ravel()

    def timeline(self) -> Timeline:
        """Return what the latest advantages were estimated from."""
        values = self.columns["value"].reshape(self.shape)
        next_values = self._next_values.reshape(self.shape)
        return Timeline(self.reward, values, next_values, self._terminated, self._last)

    def estimate_again(self, value_of: ValueFunction) -> None:
        """As :meth:`estimate_advantages`, with values from the network as it is now."""
        values = value_of(self.columns["obs"], self.columns.get("state"))
        self.estimate_advantages(values.numpy(), value_of)
