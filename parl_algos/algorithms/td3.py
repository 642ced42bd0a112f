"""Twin delayed DDPG (Fujimoto et al., 2018), with the cloning term of Fujimoto and Gu (2021)."""

from typing import Any

import paddle
from paddle import Tensor

from parl_algos._base.checks import check_count, check_number
from parl_algos.algorithms.base import check_actor_critic
from parl_algos.algorithms.off_policy import OffPolicyAlgorithm, Update, saturation
from parl_algos.core import Loss, pure
from parl_algos.data import Experience
from parl_algos.ops import mean_squared_error, smoothed_action


class TD3(OffPolicyAlgorithm):
    """TD3. The model's ``policy`` acts in [-1, 1]; ``value`` gives two tensors, ``Q1`` one.

    The other arguments and the errors are those of :class:`OffPolicyAlgorithm`.

    Args:
        policy_noise: The standard deviation of the noise on the target's action.
        noise_clip: That noise is clipped to this size.
        policy_freq: The actor and the targets are updated once in this many calls.
        saturation_penalty: The weight of a loss that keeps the actor's tanh from getting stuck at
            a bound. The paper has none.
    """

    model_methods = (*OffPolicyAlgorithm.model_methods, "Q1(obs, action)")
    counters = ("updates",)

    def __init__(
        self,
        model: Any,
        gamma: float = 0.99,
        tau: float = 0.005,
        actor_lr: float = 1e-3,
        critic_lr: float = 1e-3,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        policy_freq: int = 2,
        *,
        bc_alpha: float | None = None,
        saturation_penalty: float = 0.0,
        seed: Any = None,
    ) -> None:
        super().__init__(model, gamma, tau, actor_lr, critic_lr, bc_alpha=bc_alpha, seed=seed)
        self.policy_noise = check_number("policy_noise", policy_noise, 0)
        self.noise_clip = check_number("noise_clip", noise_clip, 0)
        self.policy_freq = check_count("policy_freq", policy_freq)
        self.saturation_penalty = check_number("saturation_penalty", saturation_penalty, 0)
        self.updates = 0

    def learn(self, obs: Any, action: Any, reward: Any, next_obs: Any, terminal: Any) -> Tensor:
        """As :meth:`OffPolicyAlgorithm.learn`, but return only the scalar critic loss."""
        return super().learn(obs, action, reward, next_obs, terminal)[0]

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step both critics and, on every ``policy_freq``-th call, the actor and the targets."""
        check_actor_critic(self)
        noise = self.normal_noise(batch.action)
        critic = self.critic_optimizer.descend(self.critic_loss, batch, noise, weights)
        losses = {"critic_loss": critic["loss"]}
        self.updates += 1
        if self.updates % self.policy_freq == 0:
            with self.critic_optimizer.frozen(but=self.actor_optimizer):
                losses["actor_loss"] = self.actor_optimizer.descend(self.actor_loss, batch)["loss"]
            self.sync_target()
        return Update(losses, critic["td_error"])

    @pure
    def critic_loss(self, batch: Experience, noise: Tensor, weights: Tensor | None) -> Loss:
        """Regress both critics on the smaller of two smoothed targets; report ``td_error`` ``[B]``.

        ``noise`` is standard normal, and shaped like the actions.
        """
        with paddle.no_grad():
            action = self.target_model.policy(batch.next_obs)
            action = smoothed_action(action, noise, self.policy_noise, self.noise_clip)
            next_q = paddle.minimum(*self.twin_values(self.target_model, batch.next_obs, action))
            target = self.td_target(batch, next_q)
        q1, q2 = self.twin_values(self.model, batch.obs, batch.action)
        loss = mean_squared_error(q1, target, weights) + mean_squared_error(q2, target, weights)
        return Loss(loss, td_error=target - q1)

    @pure
    def actor_loss(self, batch: Experience) -> Tensor:
        """Return minus the first critic's mean value of the actor's actions, with any penalties."""
        action = self.model.policy(batch.obs)
        q = self.model.Q1(batch.obs, action)
        return self.actor_loss_from(q, action, batch) + self.saturation_penalty * saturation(action)
