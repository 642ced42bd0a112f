"""T steps of N environment copies, and their advantages."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parl_algos._base.nest import join_rows, take_rows
from parl_algos._base.types import Nest
from parl_algos.data import Experience
from parl_algos.ops import gae

ValueFunction = Callable[[Nest, np.ndarray | None], np.ndarray]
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

    def estimate_advantages(self, values: np.ndarray, value_of: ValueFunction) -> None:
        """Set the columns ``value``, ``advantage`` and ``returns``, from each row's value."""
        values = values.reshape(self.shape)
        next_values = np.roll(values, -1, axis=0)
        if self._successors:
            states = self.columns.get("next_state")
            states = None if states is None else states[self._bootstraps.ravel()]
            next_values[self._bootstraps] = value_of(join_rows(self._successors), states)
        advantages, returns = gae(
            rewards=np.asarray(self.reward, np.float32),
            values=values,
            next_values=next_values,
            terminated=self._terminated,
            truncated=self._last,
            gamma=self._gamma,
            lam=self._gae_lambda,
        )
        self.columns["value"] = values.ravel()
        self.columns["advantage"] = advantages.numpy().ravel()
        self.columns["returns"] = returns.numpy().ravel()

    def estimate_again(self, value_of: ValueFunction) -> None:
        """As :meth:`estimate_advantages`, with values from the network as it is now."""
        values = value_of(self.columns["obs"], self.columns.get("state"))
        self.estimate_advantages(values, value_of)
