"""Advantage actor-critic: the synchronous form of Mnih et al. (2016)."""

import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos._base.nest import Nest, NestLike, TensorLike
from parl_algos.algorithms.base import (
    RolloutAlgorithm,
    Update,
    as_rollout_rows,
    as_scalars,
    check_never_called,
    check_optimizers,
    for_model,
)
from parl_algos.algorithms.batch import RolloutBatch
from parl_algos.core import Adam, Loss, pure
from parl_algos.ops import (
    Categorical,
    Policy,
    actor_critic_loss,
    standardize,
)
from parl_algos.ops.tensors import as_rows

_LOSSES = ("total_loss", "pi_loss", "vf_loss", "entropy")


class A2C(RolloutAlgorithm):
    """A2C, for any action space. Losses are sums over the batch, not means.

    Args:
        model: Its ``policy`` gives logits ``[B, A]``, or a mean ``[B, D]`` and a log standard
            deviation; its ``value`` gives ``[B]`` or ``[B, 1]``.
        vf_loss_coeff: The weight of the value loss.
        lr: Adam's learning rate, in :meth:`update`.
        entropy_coeff: The entropy's weight in the loss of :meth:`update`: negative to reward it.
        normalize_advantages: Whether :meth:`update` standardises each rollout's advantages.
        max_grad_norm: Gradients are clipped to this global norm.
        adam_epsilon: Adam's epsilon.

    Raises:
        InputTypeError: The model lacks a method.
        InputError: A number is out of range.
    """

    model_methods = ("policy(obs)", "value(obs)", "policy_and_value(obs)")
    steps_once = True

    def __init__(
        self,
        model: paddle.nn.Layer,
        vf_loss_coeff: float = 0.5,
        *,
        lr: float = 7e-4,
        entropy_coeff: float = -0.01,
        normalize_advantages: bool = False,
        max_grad_norm: float | None = 40.0,
        adam_epsilon: float = 1e-8,
    ) -> None:
        super().__init__(model)
        self.vf_loss_coeff = check_number("vf_loss_coeff", vf_loss_coeff, 0)
        self.entropy_coeff = check_number("entropy_coeff", entropy_coeff)
        self.normalize_advantages = normalize_advantages
        self.optimizer = Adam(
            model.parameters(), lr, epsilon=adam_epsilon, max_grad_norm=max_grad_norm
        )
        check_never_called(self, "learn_from_outputs")

    def update(self, batch: RolloutBatch) -> Update:
        """Take one step on a whole rollout, and report the four losses of :meth:`learn` by name."""
        check_optimizers(self, "optimizer")
        report = self.optimizer.descend(
            self.loss, batch, self.entropy_coeff, self.normalize_advantages
        )
        return Update({name: report[name] for name in _LOSSES})

    @pure
    def loss(self, batch: RolloutBatch, entropy_coeff: float, normalizes: bool = False) -> Loss:
        """Return the loss of a whole rollout, and its terms. ``normalizes`` is for advantages."""
        policy, value, _ = batch.outputs
        distribution = batch.distribution(policy)
        total_loss, pi_loss, vf_loss, entropy = actor_critic_loss(
            log_prob=distribution.log_prob(batch.action),
            advantage=standardize(batch.advantage) if normalizes else batch.advantage,
            value=as_rows("the model's value", value, len(batch.advantage)),
            target=batch.returns,
            entropy=distribution.entropy(),
            value_weight=self.vf_loss_coeff,
            entropy_weight=entropy_coeff,
        )
        return Loss(
            total_loss, total_loss=total_loss, pi_loss=pi_loss, vf_loss=vf_loss, entropy=entropy
        )

    def learn(
        self,
        obs: Nest,
        actions: NestLike,
        advantages: TensorLike,
        target_values: TensorLike,
        learning_rate: float,
        entropy_coeff: float,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Take one step, and return the scalars ``(total_loss, pi_loss, vf_loss, entropy)``.

        Args:
            obs: ``[B, ...]``, as the model takes it.
            actions: Whole numbers ``[B]``, or float32 ``[B, D]`` before any clipping.
            advantages: ``[B]`` or ``[B, 1]``.
            target_values: ``[B]`` or ``[B, 1]``.
            learning_rate: Adam's rate for this step.
            entropy_coeff: The weight of the entropy in the loss: negative to reward it.

        Raises:
            InputError: A shape does not fit.
            NonFiniteError: The loss is NaN or infinite. The weights have not changed.
        """
        batch = as_rollout_rows(
            self,
            obs,
            actions,
            advantage=("advantages", advantages),
            returns=("target_values", target_values),
        )
        check_optimizers(self, "optimizer")
        report = self.optimizer.descend(
            self.loss, batch, float(entropy_coeff), lr=float(learning_rate)
        )
        return as_scalars(self.model, *(report[name] for name in _LOSSES))

    def prob_and_value(self, obs: Nest) -> tuple[Policy, Tensor]:
        """Return probabilities ``[B, A]``, or a mean and a log deviation, and the values."""
        policy, values = self.model.policy_and_value(for_model(self.model, obs))
        return Categorical(policy).probs() if isinstance(policy, Tensor) else policy, values
