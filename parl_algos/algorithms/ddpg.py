"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from typing import Any

import paddle
from paddle import Tensor

from parl_algos.algorithms._changes import check_actor_critic
from parl_algos.algorithms.off_policy import OffPolicyAlgorithm, Update
from parl_algos.data import Experience
from parl_algos.ops import mean_squared_error


class DDPG(OffPolicyAlgorithm):
    """DDPG. The model's ``policy`` gives ``[B, D]``, and its ``value`` ``[B]`` or ``[B, 1]``.

    Arguments and errors are those of :class:`OffPolicyAlgorithm`.
    """

    def __init__(
        self,
        model: Any,
        gamma: float = 0.99,
        tau: float = 0.001,
        actor_lr: float = 1e-4,
        critic_lr: float = 1e-3,
    ) -> None:
        super().__init__(model, gamma, tau, actor_lr, critic_lr, seed=0)  # It draws no noise.

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step the critic, then the actor under the new critic, then the targets."""
        check_actor_critic(self)
        critic_loss, td_error = self._critic_loss(batch, weights)
        self.critic_optimizer.minimize(critic_loss)
        with self.critic_optimizer.frozen(but=self.actor_optimizer):
            actor_loss = -self.model.value(batch.obs, self.model.policy(batch.obs)).mean()
            self.actor_optimizer.minimize(actor_loss)
        self.sync_target()
        return Update({"critic_loss": critic_loss, "actor_loss": actor_loss}, td_error)

    def _critic_loss(self, batch: Experience, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        with paddle.no_grad():
            next_action = self.target_model.policy(batch.next_obs)
            target = self.td_target(batch, self.target_model.value(batch.next_obs, next_action))
        q = self.model.value(batch.obs, batch.action)
        return mean_squared_error(q, target, weights), target - q.detach().flatten()
