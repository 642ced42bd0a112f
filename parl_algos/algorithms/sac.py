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
from parl_algos.core import Adam, Loss, pure
from parl_algos.data import Experience
from parl_algos.errors import InputError
from parl_algos.ops import DiagonalNormal, mean_squared_error
from parl_algos.ops.device import place_of

_CLONES_LOG_STD = math.log(0.1)
_CLONES_TEMPERATURE = 0.1  # At 1, it would soon make the clone random.
_DEVIATION_WEIGHT = 0.1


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
        bc_alpha: float | None = None,
        seed: Any = None,
    ) -> None:
        super().__init__(model, gamma, tau, actor_lr, critic_lr, bc_alpha=bc_alpha, seed=seed)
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

    def sample(
        self, obs: Any, rng: np.random.Generator | Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw actions ``[B, D]`` and log-probabilities ``[B, 1]``, by ``rng`` or ``.rng``.

        ``rng`` may also be the standard normal noise itself, ``[B, D]``.
        """
        mean, log_std = self._mean_and_log_std(obs)
        action, log_prob = DiagonalNormal(mean, log_std).squashed_sample(
            self.normal_noise(mean, rng)
        )
        return action, log_prob.unsqueeze(1)

    @pure
    def exploring_action(self, obs: Any, rng: np.random.Generator | Tensor) -> Tensor:
        """Return the actions of :meth:`sample`."""
        return self.sample(obs, rng)[0]

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step both critics, the actor and any learned temperature, and then the targets."""
        check_actor_critic(self)
        alpha = self._temperature()
        noise = self._action_noise(batch)
        critic = self.critic_optimizer.descend(self.critic_loss, batch, noise, alpha, weights)

        losses = {"critic_loss": critic["loss"], **self._step_actor(batch, alpha)}
        self.sync_target()
        return Update(losses, critic["td_error"])

    def _step_actor(self, batch: Experience, alpha: Tensor | float) -> dict[str, float]:
        """Step the actor and any learned temperature, and return their losses."""
        noise = self._action_noise(batch)
        with self.critic_optimizer.frozen(but=self.actor_optimizer):
            actor = self.actor_optimizer.descend(self.actor_loss, batch, noise, alpha)
        losses = {"actor_loss": actor["loss"]}
        # Heavy cloning holds the entropy down, and the temperature would rise without end.
        if self._fixed_alpha is None and self.cloning_weight <= 1:
            losses["alpha_loss"] = self._step_temperature(batch, actor["entropy"])
        return losses

    def clone(self, batch: Experience) -> Update:
        """As :meth:`OffPolicyAlgorithm.clone`. A learned temperature starts low after this."""
        self._start_cloning()
        return super().clone(batch)

    @pure
    def critic_loss(
        self, batch: Experience, noise: Tensor, alpha: Tensor | float, weights: Tensor | None
    ) -> Loss:
        """Regress both critics on the soft target (equation 5), and report ``td_error`` ``[B]``.

        ``noise`` is standard normal, and shaped like the actions.
        """
        with paddle.no_grad():
            next_action, log_prob = self.sample(batch.next_obs, noise)
            next_q = paddle.minimum(
                *self.twin_values(self.target_model, batch.next_obs, next_action)
            )
            next_value = next_q - alpha * log_prob.flatten()
            target = self.td_target(batch, next_value)
        q1, q2 = self.twin_values(self.model, batch.obs, batch.action)
        loss = mean_squared_error(q1, target, weights) + mean_squared_error(q2, target, weights)
        return Loss(loss, td_error=target - q1)

    @pure
    def actor_loss(self, batch: Experience, noise: Tensor, alpha: Tensor | float) -> Loss:
        """Return minus the mean soft value (equation 9), and report the policy's ``entropy``."""
        action, log_prob = self.sample(batch.obs, noise)
        soft_value = self.actors_q(batch.obs, action) - alpha * log_prob.flatten()
        return Loss(self.actor_loss_from(soft_value, action, batch), entropy=-log_prob.mean())

    def actors_q(self, obs: Any, action: Tensor) -> Tensor:
        """Return the value that the actor climbs, ``[B]``: the lower of the two critics'."""
        return paddle.minimum(*self.twin_values(self.model, obs, action))

    @pure
    def cloning_loss(self, batch: Experience) -> Tensor:
        """Bring the mean to the batch's actions, and the deviation to a size that explores."""
        mean, log_std = self._mean_and_log_std(batch.obs)
        distance = (paddle.tanh(mean) - batch.action).square().mean()
        return distance + _DEVIATION_WEIGHT * (log_std - _CLONES_LOG_STD).square().mean()

    @pure
    def temperature_loss(self, entropy: float, target_entropy: float) -> Tensor:
        """Return a loss that lowers the temperature while the entropy is above its target."""
        return (self._log_alpha * (entropy - target_entropy)).sum()

    def start_from(self, state: Mapping[str, Any]) -> None:
        """Take a learned temperature: a fresh one would soon make the policy random again."""
        if self._fixed_alpha is None and "log_alpha" in state:
            self._log_alpha.set_value(state["log_alpha"])

    def _start_cloning(self) -> None:
        if self._fixed_alpha is None:
            self.alpha = _CLONES_TEMPERATURE

    def _action_noise(self, batch: Experience) -> Tensor | None:
        return self.normal_noise(batch.action)

    def _target_entropy(self, batch: Experience) -> float:
        return -float(batch.action.shape[1])

    def _temperature(self) -> Tensor | float:
        """Return :attr:`alpha`, without reading it from a device."""
        return self._log_alpha.detach().exp() if self._fixed_alpha is None else self._fixed_alpha

    def _step_temperature(self, batch: Experience, entropy: float) -> float:
        target_entropy = self._target_entropy(batch)
        return self._alpha_optimizer.descend(self.temperature_loss, entropy, target_entropy)["loss"]

    def _mean_and_log_std(self, obs: Any) -> Any:
        policy = self.model.policy(for_model(self.model, obs))
        if not isinstance(policy, tuple | list):
            raise InputError(
                "SAC needs model.policy(obs) to return a mean and a log deviation; an ActorQCritic "
                "needs stochastic=True"
            )
        return policy
