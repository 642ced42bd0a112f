"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from typing import Any

import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos.algorithms.base import check_actor_critic
from parl_algos.algorithms.off_policy import OffPolicyAlgorithm, Update, saturation
from parl_algos.core import Loss, pure
from parl_algos.data import Experience
from parl_algos.errors import InputTypeError
from parl_algos.ops import mean_squared_error


class DDPG(OffPolicyAlgorithm):
    """DDPG. The model's ``policy`` gives ``[B, D]``, and its ``value`` ``[B]`` or ``[B, 1]``.

    The other arguments and the errors are those of :class:`OffPolicyAlgorithm`.

    Args:
        saturation_penalty: The weight of a loss that keeps the actor's tanh from getting stuck at
            a bound. The paper has none.
    """

    def __init__(
        self,
        model: Any,
        gamma: float = 0.99,
        tau: float = 0.001,
        actor_lr: float = 1e-4,
        critic_lr: float = 1e-3,
        *,
        bc_alpha: float | None = None,
        saturation_penalty: float = 0.0,
    ) -> None:
        # It draws no noise, so any seed will do.
        super().__init__(model, gamma, tau, actor_lr, critic_lr, bc_alpha=bc_alpha, seed=0)
        self.saturation_penalty = check_number("saturation_penalty", saturation_penalty, 0)

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step the critic, then the actor under the new critic, then the targets."""
        check_actor_critic(self)
        critic = self.critic_optimizer.descend(self.critic_loss, batch, weights)
        with self.critic_optimizer.frozen(but=self.actor_optimizer):
            actor = self.actor_optimizer.descend(self.actor_loss, batch)
        self.sync_target()
        losses = {"critic_loss": critic["loss"], "actor_loss": actor["loss"]}
        return Update(losses, critic["td_error"])

    @pure
    def critic_loss(self, batch: Experience, weights: Tensor | None) -> Loss:
        """Regress the critic on the target networks' value, and report ``td_error`` ``[B]``."""
        with paddle.no_grad():
            next_action = self.target_model.policy(batch.next_obs)
            next_q = self.target_model.value(batch.next_obs, next_action)
            if isinstance(next_q, tuple):
                raise InputTypeError(
                    "DDPG needs model.value(obs, action) to return one tensor, got several; an "
                    "ActorQCritic needs critics=1"
                )
            target = self.td_target(batch, next_q)
        q = self.model.value(batch.obs, batch.action)
        return Loss(mean_squared_error(q, target, weights), td_error=target - q.flatten())

    @pure
    def actor_loss(self, batch: Experience) -> Tensor:
        """Return minus the critic's mean value of the actor's actions, with any penalty."""
        action = self.model.policy(batch.obs)
        q = self.model.value(batch.obs, action)
        return self.actor_loss_from(q, action, batch) + self.saturation_penalty * saturation(action)
