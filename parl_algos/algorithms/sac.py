"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and no value network."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos.algorithms.base import check_actor_critic, for_model
from parl_algos.algorithms.off_policy import OffPolicyAlgorithm, Update
from parl_algos.core import Adam
from parl_algos.data import Experience
from parl_algos.errors import InputError
from parl_algos.ops import DiagonalNormal, mean_squared_error
from parl_algos.ops.device import place_of
from parl_algos.ops.tensors import read_along


class SAC(OffPolicyAlgorithm):
    """SAC. The model's ``policy`` gives a mean and a log deviation, and its ``value`` two tensors.

    The other arguments and the errors are those of :class:`OffPolicyAlgorithm`.

    Args:
        alpha: The temperature. ``"auto"`` learns it, from 1 and at the actor's rate, toward an
            entropy of minus the action's size.
    """

    def __init__(
        self,
        model: Any,
        gamma: float = 0.99,
        tau: float = 0.005,
        alpha: float | str = 0.2,
        actor_lr: float = 3e-4,
        critic_lr: float = 3e-4,
        *,
        seed: Any = None,
    ) -> None:
        super().__init__(model, gamma, tau, actor_lr, critic_lr, seed=seed)
        if isinstance(alpha, str) and alpha != "auto":
            raise InputError(f"alpha must be a number or 'auto', got {alpha!r}")
        self._fixed_alpha = None if alpha == "auto" else check_number("alpha", alpha, 0)
        if self._fixed_alpha is None:
            self._log_alpha = paddle.to_tensor([0.0], place=place_of(model), stop_gradient=False)
            self._alpha_optimizer = Adam([self._log_alpha], actor_lr, name="temperature loss")

    @property
    def alpha(self) -> float:
        """The current temperature. One that is learned goes on from a value that is set."""
        return self._log_alpha.exp().item() if self._fixed_alpha is None else self._fixed_alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        if self._fixed_alpha is None:
            log_alpha = math.log(check_number("alpha", value, 0, above=True))
            self._log_alpha.set_value(np.array([log_alpha], np.float32))
        else:
            self._fixed_alpha = check_number("alpha", value, 0)

    def predict(self, obs: Any) -> Tensor:
        """Return the squashed mean, float32 ``[B, D]`` in [-1, 1]."""
        return paddle.tanh(self._mean_and_log_std(obs)[0])

    def sample(self, obs: Any, rng: np.random.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Draw actions ``[B, D]`` and log-probabilities ``[B, 1]``, by ``rng`` or ``.rng``."""
        mean, log_std = self._mean_and_log_std(obs)
        action, log_prob = DiagonalNormal(mean, log_std).squashed_sample(
            self.normal_noise(mean, rng)
        )
        return action, log_prob.unsqueeze(1)

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step both critics, the actor and any learned temperature, and then the targets."""
        check_actor_critic(self)
        alpha = self.alpha
        with paddle.no_grad():
            next_value, _ = self._soft_value(self.target_model, batch.next_obs, alpha)
            target = self.td_target(batch, next_value)
        q1, q2 = self.twin_values(self.model, batch.obs, batch.action)
        critic_loss = mean_squared_error(q1, target, weights) + mean_squared_error(
            q2, target, weights
        )
        self.critic_optimizer.minimize(critic_loss)
        losses = {"critic_loss": critic_loss}

        with self.critic_optimizer.frozen(but=self.actor_optimizer):
            soft_value, log_prob = self._soft_value(self.model, batch.obs, alpha)
            losses["actor_loss"] = -soft_value.mean()
            if self._fixed_alpha is None:
                losses["alpha_loss"] = self._temperature_loss(batch, log_prob)
                read_along(losses["actor_loss"], [losses["alpha_loss"]])
            self.actor_optimizer.minimize(losses["actor_loss"])
        if self._fixed_alpha is None:
            self._alpha_optimizer.minimize(losses["alpha_loss"])
        self.sync_target()
        return Update(losses, target - q1.detach())

    def start_from(self, state: Mapping[str, Any]) -> None:
        """Take a learned temperature: a fresh one would soon make the policy random again."""
        if self._fixed_alpha is None and "log_alpha" in state:
            self._log_alpha.set_value(state["log_alpha"])

    def _soft_value(self, critics: Any, obs: Any, alpha: float) -> tuple[Tensor, Tensor]:
        """Return ``min Q(obs, a) - alpha * log_prob`` for a fresh action a, and that log_prob."""
        action, log_prob = self.sample(obs)
        q = paddle.minimum(*self.twin_values(critics, obs, action))
        return q - alpha * log_prob.flatten(), log_prob

    def _temperature_loss(self, batch: Experience, log_prob: Tensor) -> Tensor:
        target_entropy = -batch.action.shape[1]
        return -(self._log_alpha * (log_prob.detach() + target_entropy)).mean()

    def _mean_and_log_std(self, obs: Any) -> Any:
        policy = self.model.policy(for_model(self.model, obs))
        if isinstance(policy, Tensor):
            raise InputError(
                "SAC needs model.policy(obs) to return a mean and a log deviation; an ActorQCritic "
                "needs stochastic=True"
            )
        return policy
