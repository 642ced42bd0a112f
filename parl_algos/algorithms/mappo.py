"""Multi-agent PPO (Yu et al., 2022): each agent acts alone, and its critic sees the whole state."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import Nest
from parl_algos.algorithms.base import Update
from parl_algos.algorithms.batch import RolloutBatch
from parl_algos.algorithms.ppo import PPO

_SMALLEST_VARIANCE = 1e-2  # As in the authors' code.


class ReturnMoments:
    """The ``mean`` and the ``deviation`` of all returns so far. They start as 0 and 1."""

    def __init__(self) -> None:
        self._set_sums(np.zeros(3))

    def update(self, returns: np.ndarray) -> None:
        powers = np.power.outer(returns.astype(np.float64), range(3))
        self._set_sums(self._sums + powers.sum(axis=0))

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._set_sums(np.array(state["sums"], np.float64).reshape(3))

    def _set_sums(self, sums: np.ndarray) -> None:
        self._sums = sums  # Of the returns' powers 0, 1 and 2.
        count, total, squares = sums.tolist()
        self.mean: float = total / count if count else 0.0
        variance = squares / count - self.mean**2 if count else 1.0
        self.deviation: float = max(variance, _SMALLEST_VARIANCE) ** 0.5


class MAPPO(PPO):
    """PPO on the turns of all agents.

    The other arguments and the errors are those of :class:`PPO`.

    Args:
        model: Like a :class:`~parl_algos.models.TeamActorCritic`.
        normalize_values: Let the critic learn the returns less their running mean, in units of
            their deviation (section 5.1).
    """

    model_methods: ClassVar[tuple[str, ...]] = ("policy(obs)", "value(obs, state)")

    def __init__(
        self,
        model: paddle.nn.Layer,
        *arguments: Any,
        normalize_values: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(model, *arguments, **options)
        self._returns = ReturnMoments() if normalize_values else None

    def value(self, obs: Nest, *global_state: Nest) -> Tensor:
        """Return each agent's value, ``[B, agents]``, from its observation and the global state."""
        return self._in_units_of_reward(super().value(obs, *global_state))

    def policy_and_value(self, obs: Nest, *state: Nest) -> tuple[Any, ...]:
        """Take one step of a recurrent model. Without a global state, its values are None."""
        policy, value, next_state = super().policy_and_value(obs, *state)
        return policy, None if value is None else self._in_units_of_reward(value), next_state

    def update(self, batch: RolloutBatch) -> Update:
        """As :meth:`PPO.update`."""
        if self._returns is not None:
            self._returns.update(batch.returns.numpy())
        return super().update(batch)

    def start_from(self, state: Mapping[str, Any]) -> None:
        """Take the units in which the critic has learned."""
        if self._returns is not None and "returns" in state:
            self._returns.load_state_dict(state["returns"])

    def _value_loss(self, batch: RolloutBatch, value: Tensor, clip: float) -> Tensor:
        if self._returns is None:
            return super()._value_loss(batch, value, clip)
        deviation = self._returns.deviation
        return super()._value_loss(batch, value, clip * deviation) / deviation**2

    def _in_units_of_reward(self, value: Tensor) -> Tensor:
        if self._returns is None:
            return value
        return value * self._returns.deviation + self._returns.mean
