"""CrossQ (Bhatt et al., 2024): SAC with batch renormalisation in the place of a target network."""

from typing import Any

import paddle
from paddle import Tensor

from parl_algos._base.checks import check_count
from parl_algos.algorithms.base import Update, check_actor_critic
from parl_algos.algorithms.sac import SAC
from parl_algos.core import Loss, pure
from parl_algos.data import Experience
from parl_algos.ops import mean_squared_error


class CrossQ(SAC):
    """CrossQ.

    The other arguments and the errors are those of :class:`SAC`.

    Args:
        model: Like a :class:`~parl_algos.models.RenormalizedActorQCritic`.
        policy_freq: The actor is updated once in this many calls.
        renormalize_after: For so many updates the critics use plain batch normalisation.
        tau: Not taken, since there is no target network.
    """

    model_methods = (*SAC.model_methods, "joint_values(obs, action, next_obs, next_action, r)")
    counters = ("updates",)
    has_target = False

    def __init__(
        self,
        model: paddle.nn.Layer,
        *,
        policy_freq: int = 3,
        renormalize_after: int = 100_000,
        **options: Any,
    ) -> None:
        super().__init__(model, tau=0.0, **options)
        self.policy_freq = check_count("policy_freq", policy_freq)
        self.renormalize_after = check_count("renormalize_after", renormalize_after, 0)
        self.updates = 0
        self.correction = 0.0

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step both critics and their statistics and, at times, the actor and the temperature."""
        check_actor_critic(self)
        self.correction = float(self.updates >= self.renormalize_after)
        self.updates += 1
        alpha = self._temperature()
        noise = self._action_noise(batch)
        critic = self.critic_optimizer.descend(self.critic_loss, batch, noise, alpha, weights)
        self.model.follow(critic["moments"])
        losses = {"critic_loss": critic["loss"]}
        if self.updates % self.policy_freq == 0:
            losses |= self._step_actor(batch, alpha)
        return Update(losses, critic["td_error"])

    @pure
    def critic_loss(
        self, batch: Experience, noise: Tensor, alpha: Tensor | float, weights: Tensor | None
    ) -> Loss:
        """Regress both critics on their own soft target, from one pass over both halves (figure 2).

        It reports ``td_error`` ``[B]``, and the batch's ``moments``.
        """
        with paddle.no_grad():
            next_action, log_prob = self.sample(batch.next_obs, noise)
        values, moments = self.model.joint_values(
            batch.obs, batch.action, batch.next_obs, next_action, self.correction
        )
        (q1, next_q1), (q2, next_q2) = (value.split(2) for value in values)
        next_value = paddle.minimum(next_q1, next_q2).detach() - alpha * log_prob.flatten()
        target = self.td_target(batch, next_value)
        loss = mean_squared_error(q1, target, weights) + mean_squared_error(q2, target, weights)
        return Loss(loss, td_error=target - q1, moments=moments)
