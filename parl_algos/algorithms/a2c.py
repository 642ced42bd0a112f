"""Advantage actor-critic: the synchronous form of Mnih et al. (2016)."""

from typing import Any

import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos._kernels.one_backward import one_backward
from parl_algos._paddle.tensors import as_rows
from parl_algos.core import Adam, Algorithm
from parl_algos.ops import Categorical, policy_distribution


class A2C(Algorithm):
    """A2C, for discrete and continuous actions. Losses are sums over the batch, not means.

    Args:
        model: Its ``policy`` gives logits ``[B, A]``, or a mean ``[B, D]`` and a log standard
            deviation; its ``value`` gives ``[B]`` or ``[B, 1]``.
        vf_loss_coeff: The weight of the value loss.
        max_grad_norm: Gradients are clipped to this global norm.
        adam_epsilon: Adam's epsilon.

    Raises:
        InputTypeError: The model lacks a method.
        InputError: A number is out of range.
    """

    model_methods = ("policy(obs)", "value(obs)", "policy_and_value(obs)")

    def __init__(
        self,
        model: Any,
        vf_loss_coeff: float = 0.5,
        *,
        max_grad_norm: float | None = 40.0,
        adam_epsilon: float = 1e-8,
    ) -> None:
        super().__init__(model)
        self.vf_loss_coeff = check_number("vf_loss_coeff", vf_loss_coeff, 0)
        self.optimizer = Adam(model.parameters(), epsilon=adam_epsilon, max_grad_norm=max_grad_norm)

    def learn(
        self,
        obs: Any,
        actions: Any,
        advantages: Any,
        target_values: Any,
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
        with one_backward(self):
            policy, values = self.model.policy_and_value(obs)
        return self.learn_from_outputs(
            policy, values, actions, advantages, target_values, learning_rate, entropy_coeff
        )

    def learn_from_outputs(
        self,
        policy: Any,
        values: Tensor,
        actions: Any,
        advantages: Any,
        target_values: Any,
        learning_rate: float,
        entropy_coeff: float,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As :meth:`learn`, from the outputs of ``policy_and_value``, still with their graph."""
        rows, place = len(values), values.place
        advantages = as_rows("advantages", advantages, rows, place=place).detach()
        target_values = as_rows("target_values", target_values, rows, place=place).detach()
        distribution = policy_distribution(policy)

        pi_loss = -(distribution.log_prob(actions) * advantages).sum()
        vf_loss = 0.5 * (as_rows("the model's value", values, rows) - target_values).square().sum()
        entropy = distribution.entropy().sum()
        total_loss = pi_loss + self.vf_loss_coeff * vf_loss + float(entropy_coeff) * entropy

        self.optimizer.minimize(total_loss, float(learning_rate))
        return total_loss, pi_loss, vf_loss, entropy

    def prob_and_value(self, obs: Any) -> tuple[Any, Tensor]:
        """Return probabilities ``[B, A]``, or a mean and a log deviation, and the values."""
        policy, values = self.model.policy_and_value(obs)
        return Categorical(policy).probs() if isinstance(policy, Tensor) else policy, values

    def predict(self, obs: Any) -> Tensor:
        """Return the most likely action: int64 ``[B]``, or float32 ``[B, D]``."""
        policy = self.model.policy(obs)
        return policy[0] if isinstance(policy, tuple | list) else paddle.argmax(policy, axis=-1)

    def value(self, obs: Any) -> Tensor:
        """Return the model's value of each observation."""
        return self.model.value(obs)
