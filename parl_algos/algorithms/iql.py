"""Implicit Q-learning (Kostrikov et al., 2021): improve on logs, and value only their actions."""

import math

import paddle
from gymnasium import Space
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos.algorithms.base import Update, check_optimizers
from parl_algos.algorithms.cloning import CloningAlgorithm, logged_log_prob
from parl_algos.core import Adam, Loss, pure
from parl_algos.data import Experience
from parl_algos.ops import expectile_loss, mean_squared_error

_EPSILON = 1e-8


class IQL(CloningAlgorithm):
    """IQL, for any action space.

    Args:
        model: Like an :class:`~parl_algos.models.ActorValueQCritic`.
        action_space: What :func:`~parl_algos.agents.action_head` takes.
        gamma: The discount, from 0 to 1.
        tau: How far each target update moves toward the model, from 0 to 1.
        actor_lr: The policy's learning rate.
        critic_lr: That of Q and of V.
        expectile: V is this expectile of the logged actions' Q. At 0.5 it is their mean, and
            toward 1 it nears their best.
        temperature: The paper's inverse temperature. At 0 the policy clones; the higher, the more
            it prefers the logs' better actions.
        max_weight: The most that one row may weigh in the policy's loss.
        normalize_advantages: Whether to divide each batch's advantages by their root mean square,
            so that one temperature suits every task. The paper scales each task's rewards instead.

    Raises:
        InputTypeError: The model lacks a method.
        InputError: A number is out of range, or the space is of another kind.
    """

    model_methods = (
        "policy(obs)",
        "state_value(obs)",
        "value(obs, action)",
        "get_actor_params()",
        "get_value_params()",
        "get_critic_params()",
    )

    def __init__(
        self,
        model: paddle.nn.Layer,
        action_space: Space,
        gamma: float = 0.99,
        tau: float = 0.005,
        actor_lr: float = 3e-4,
        critic_lr: float = 3e-4,
        *,
        expectile: float = 0.7,
        temperature: float = 3.0,
        max_weight: float = 100.0,
        normalize_advantages: bool = False,
    ) -> None:
        super().__init__(model, action_space, gamma, tau)
        self.expectile = check_number("expectile", expectile, 0, 1)
        self.temperature = check_number("temperature", temperature, 0)
        self.max_weight = check_number("max_weight", max_weight, 0, above=True)
        self.normalize_advantages = normalize_advantages
        actor_lr = check_number("actor_lr", actor_lr, 0)
        critic_lr = check_number("critic_lr", critic_lr, 0)
        self.actor_optimizer = Adam(model.get_actor_params(), actor_lr, name="actor loss")
        self.value_optimizer = Adam(model.get_value_params(), critic_lr, name="value loss")
        self.critic_optimizer = Adam(model.get_critic_params(), critic_lr, name="critic loss")

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step V, the policy, both Q and then the targets."""
        check_optimizers(self, "actor_optimizer", "value_optimizer", "critic_optimizer")
        value = self.value_optimizer.descend(self.value_loss, batch)
        highest = math.log(self.max_weight)
        actor = self.actor_optimizer.descend(self.actor_loss, batch, value["advantage"], highest)
        critic = self.critic_optimizer.descend(self.critic_loss, batch, weights)
        self.sync_target()
        losses = {
            "value_loss": value["loss"],
            "actor_loss": actor["loss"],
            "critic_loss": critic["loss"],
        }
        return Update(losses, critic["td_error"])

    @pure
    def value_loss(self, batch: Experience) -> Loss:
        """Regress V on an expectile of the targets' Q (equation 5); report ``advantage`` [B]."""
        with paddle.no_grad():
            q = paddle.minimum(*self.twin_values(self.target_model, batch.obs, batch.action))
        advantage = q - self.model.state_value(batch.obs).flatten()
        return Loss(expectile_loss(advantage, self.expectile), advantage=advantage)

    @pure
    def actor_loss(self, batch: Experience, advantage: Tensor, log_max_weight: float) -> Tensor:
        """Clone each action, weighed by the exponential of its advantage (equation 7)."""
        if self.normalize_advantages:
            advantage = advantage / (advantage.square().mean().sqrt() + _EPSILON)
        weight = (self.temperature * advantage).clip(max=log_max_weight).exp()
        log_prob = logged_log_prob(self.head, self.model.policy(batch.obs), batch)
        return -(weight * log_prob).mean()

    @pure
    def critic_loss(self, batch: Experience, weights: Tensor | None) -> Loss:
        """Regress both Q on the reward and the next V (equation 6); report ``td_error`` [B]."""
        with paddle.no_grad():
            target = self.td_target(batch, self.model.state_value(batch.next_obs))
        q1, q2 = self.twin_values(self.model, batch.obs, batch.action)
        loss = mean_squared_error(q1, target, weights) + mean_squared_error(q2, target, weights)
        return Loss(loss, td_error=target - q1)
