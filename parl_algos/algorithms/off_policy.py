"""What the off-policy actor-critics share: two optimisers, twin critics and PARL's learn."""

from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.checks import check_number
from parl_algos._base.nest import Nest, Seed, TensorLike
from parl_algos.algorithms.base import (
    ReplayAlgorithm,
    Update,
    as_scalars,
    as_transitions,
    for_model,
)
from parl_algos.core import Adam, pure
from parl_algos.data import Experience
from parl_algos.ops.tensors import as_tensor, is_traced

__all__ = ["OffPolicyAlgorithm", "Update"]

_SATURATED = 3.0  # Its tanh is 0.995.
_BELOW_ONE = 1 - 2**-24  # The largest float32 that is.


class OffPolicyAlgorithm(ReplayAlgorithm):
    """The base of DDPG, TD3 and SAC. A subclass defines :meth:`update`.

    Args:
        model: Has the methods in ``model_methods``.
        gamma: The discount, from 0 to 1.
        tau: How far each target update moves toward the model, from 0 to 1.
        actor_lr: The actor's learning rate.
        critic_lr: The critic's.
        bc_alpha: For offline data: if given, the actor also clones the data's actions, and this
            weighs the critic against that. TD3+BC's paper uses 2.5.
        seed: For ``.rng``, which draws the noise of updates. By default Paddle's generator gives
            one, so that ``paddle.seed`` makes a program repeat.

    Raises:
        InputTypeError: The model lacks a method.
        InputError: A number is out of range.
    """

    model_methods: ClassVar[tuple[str, ...]] = (
        "policy(obs)",
        "value(obs, action)",
        "get_actor_params()",
        "get_critic_params()",
    )

    def __init__(
        self,
        model: paddle.nn.Layer,
        gamma: float,
        tau: float,
        actor_lr: float,
        critic_lr: float,
        *,
        bc_alpha: float | None = None,
        seed: Seed = None,
    ) -> None:
        super().__init__(model, gamma, tau, seed=seed)
        self.bc_alpha = None if bc_alpha is None else check_number("bc_alpha", bc_alpha, 0)
        self.actor_optimizer = Adam(
            model.get_actor_params(), check_number("actor_lr", actor_lr, 0), name="actor loss"
        )
        self.critic_optimizer = Adam(
            model.get_critic_params(), check_number("critic_lr", critic_lr, 0), name="critic loss"
        )

    def learn(
        self,
        obs: Nest,
        action: TensorLike,
        reward: TensorLike,
        next_obs: Nest,
        terminal: TensorLike,
    ) -> Any:
        """Call :meth:`update`, and return the scalars ``(critic_loss, actor_loss)``.

        ``obs`` and ``next_obs`` are ``[B, ...]`` and ``action`` is ``[B, D]``. ``reward`` and
        ``terminal`` are ``[B]`` or ``[B, 1]``; a time limit is not terminal.
        """
        losses = self.update(self._as_batch(obs, action, reward, next_obs, terminal)).losses
        return self._as_tensor(losses["critic_loss"]), self._as_tensor(losses.get("actor_loss"))

    def predict(self, obs: Nest) -> Tensor:
        """Return the policy's action, float32 ``[B, D]``."""
        return self.model.policy(for_model(self.model, obs))

    def clone(self, batch: Experience) -> Update:
        """Step the actor toward the batch's actions, and leave the critics alone."""
        report = self.actor_optimizer.descend(self.cloning_loss, batch)
        return Update({"cloning_loss": report["loss"]})

    @pure
    def cloning_loss(self, batch: Experience) -> Tensor:
        """Return the mean squared distance of the actor's actions from the batch's."""
        return (self.predict(batch.obs) - batch.action).square().mean()

    def actor_loss_from(self, value: Tensor, action: Any, batch: Experience) -> Tensor:
        """Return minus the mean ``value`` of the actor's ``action``.

        With ``bc_alpha`` that is scaled, and gains a cloning term (Fujimoto and Gu, 2021).
        """
        if self.bc_alpha is None:
            return -value.mean()
        scale = self.bc_alpha / value.detach().abs().mean().clip(min=1e-8)
        cloning = self._distance_from_data(action, batch)
        loss = self.cloning_weight * cloning - scale * value.mean()
        # Its size stays the same while the weight fades, since Adam would remember a large one.
        return loss * (2 / (1 + self.cloning_weight))

    def normal_noise(self, like: Tensor, rng: np.random.Generator | Tensor | None = None) -> Tensor:
        """Draw standard normal float32 noise like ``like``, from ``rng`` or else ``.rng``.

        A pure loss draws nothing, so ``rng`` may also be such noise, which is returned.
        """
        if isinstance(rng, Tensor) or is_traced(rng):
            return rng
        noise = (rng or self.rng).standard_normal(like.shape, dtype=np.float32)
        return as_tensor("noise", noise, place=like.place)

    def _distance_from_data(self, action: Any, batch: Experience) -> Tensor:
        return (action - batch.action).square().mean()

    def _as_tensor(self, loss: float | Tensor | None) -> Tensor | None:
        return as_scalars(self.model, loss)[0] if isinstance(loss, float) else loss

    def _as_batch(
        self,
        obs: Nest,
        action: TensorLike,
        reward: TensorLike,
        next_obs: Nest,
        terminal: TensorLike,
    ) -> Experience:
        batch = as_transitions(self.model, obs, action, reward, next_obs, terminal)
        return batch._replace(action=as_tensor("action", action, place=batch.reward.place))


def saturation(action: Tensor) -> Tensor:
    """Return the mean square by which the inputs of a policy's tanh lie beyond ±3.

    Far out there the critic's gradient vanishes, and an actor that a young critic has driven to a
    bound would never come back.
    """
    size = action.abs().clip(max=_BELOW_ONE)
    before_tanh = 0.5 * paddle.log((1 + size) / (1 - size))
    return functional.relu(before_tanh - _SATURATED).square().mean()
