"""Multi-agent PPO (Yu et al., 2022): each agent acts alone, and its critic sees the whole state."""

from typing import ClassVar

from paddle import Tensor

from parl_algos._base.nest import Nest
from parl_algos.algorithms.base import for_model
from parl_algos.algorithms.ppo import PPO


class MAPPO(PPO):
    """PPO on the turns of all agents, which a :class:`~parl_algos.agents.TeamRolloutAgent` drives.

    The model is like a :class:`~parl_algos.models.TeamActorCritic`. The other arguments and the
    errors are those of :class:`PPO`.
    """

    model_methods: ClassVar[tuple[str, ...]] = ("policy(obs)", "value(obs, state)")

    def value(self, obs: Nest, state: Nest) -> Tensor:  # type: ignore[override]
        """Return each agent's value, ``[B, agents]``, from its observation and the global state."""
        return self.model.value(*for_model(self.model, (obs, state)))
