"""Proximal policy optimisation (Schulman et al., 2017), with the clipped objective."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import Nest, Seed, TensorLike
from parl_algos.algorithms.base import RolloutAlgorithm, Update, as_rollout_rows, check_optimizers
from parl_algos.algorithms.batch import RolloutBatch
from parl_algos.core import Adam, Loss, pure
from parl_algos.errors import InputError
from parl_algos.models.network import traits_of
from parl_algos.ops import (
    Policy,
    clipped_surrogate_loss,
    clipped_value_loss,
    mean_squared_error,
    policy_distribution,
    standardize,
)
from parl_algos.ops.device import seeded_generator
from parl_algos.ops.tensors import as_tensor, read

# An update stops at this multiple of the target, as in Spinning Up and Stable-Baselines3.
_KL_TOLERANCE = 1.5
_AVERAGED = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")


class PPO(RolloutAlgorithm):
    """PPO. The positional arguments are PARL's, and the keywords shape :meth:`update`.

    Args:
        model: As :class:`RolloutAlgorithm` takes it.
        clip_param: How far the probability ratio may leave 1 before it is clipped.
        value_loss_coef: The weight of the value loss, which is half the mean squared error.
        entropy_coef: The weight of the entropy bonus: positive to reward entropy.
        initial_lr: Adam's learning rate.
        eps: Adam's epsilon.
        max_grad_norm: Each tensor's gradient is clipped to this norm.
        use_clipped_value_loss: Whether the value, too, is clipped, by ``clip_param``.
        norm_adv: Whether to standardise each minibatch's advantages.
        continuous_action: Whether the model gives PARL's ``(mean, std)``. Otherwise a pair is a
            mean and a log standard deviation, as it always is from the built-in models.
        epochs: The passes over each rollout.
        batch_size: The rows of one minibatch.
        sequence_length: For a recurrent model, the steps that gradients flow back through.
        target_kl: If given, an update ends once the approximate KL exceeds 1.5 times this.
        clip_global_norm: Whether ``max_grad_norm`` bounds all gradients together.
        clip_decay: Whether ``clip_param`` falls linearly to 0 over the run.
        recompute_advantages: Whether each epoch estimates the advantages anew.
        seed: For ``.rng``, which :meth:`sample` uses. By default Paddle's generator gives one.

    Raises:
        InputTypeError: The model lacks a method.
        InputError: A number is out of range.
    """

    def __init__(
        self,
        model: paddle.nn.Layer,
        clip_param: float = 0.1,
        value_loss_coef: float = 0.5,
        entropy_coef: float = 0.01,
        initial_lr: float = 2.5e-4,
        eps: float = 1e-5,
        max_grad_norm: float = 0.5,
        use_clipped_value_loss: bool = True,
        norm_adv: bool = True,
        continuous_action: bool = False,
        *,
        epochs: int = 4,
        batch_size: int = 64,
        sequence_length: int = 16,
        target_kl: float | None = None,
        clip_global_norm: bool = False,
        clip_decay: bool = False,
        recompute_advantages: bool = False,
        seed: Seed = None,
    ) -> None:
        super().__init__(model)
        self.clip_param = check_number("clip_param", clip_param, 0, above=True)
        self.value_loss_coef = check_number("value_loss_coef", value_loss_coef, 0)
        self.entropy_coef = check_number("entropy_coef", entropy_coef)
        self.use_clipped_value_loss = use_clipped_value_loss
        self.norm_adv = norm_adv
        self.continuous_action = continuous_action
        self.epochs = check_count("epochs", epochs)
        self.batch_size = check_count("batch_size", batch_size)
        self.sequence_length = check_count("sequence_length", sequence_length)
        if target_kl is not None:
            target_kl = check_number("target_kl", target_kl, 0, above=True)
        self.target_kl = target_kl
        self.clip_decay = clip_decay
        self.recompute_advantages = recompute_advantages
        self.rng = seeded_generator(seed)
        self.optimizer = Adam(
            model.parameters(),
            check_number("initial_lr", initial_lr, 0),
            epsilon=check_number("eps", eps, 0, above=True),
            max_grad_norm=max_grad_norm,
            clip_each=not clip_global_norm,
        )

    @property
    def max_grad_norm(self) -> float | None:
        """The optimiser's bound on the gradient, which may be changed between updates."""
        return self.optimizer.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float) -> None:
        self.optimizer.max_grad_norm = check_number("max_grad_norm", value, 0, above=True)

    def update(self, batch: RolloutBatch) -> Update:
        """Take a step on each minibatch of each epoch, and report the means over those.

        The report holds ``policy_loss``, ``value_loss``, ``entropy``, ``approx_kl`` and
        ``clip_fraction``; ``explained_variance``, of the returns by the rollout's values; and
        ``minibatch_steps``, which is lower when the stop on KL came.

        Raises:
            InputError: ``batch_size`` is larger than the rollout.
            NonFiniteError: A loss is NaN or infinite. Its step has not been taken.
        """
        remaining = 1 - batch.progress
        check_optimizers(self, "optimizer")
        clip = self.clip_param * (remaining if self.clip_decay else 1)
        explained_variance = _explained_variance(*read([batch.value, batch.returns]))

        reports = []
        steps = 0
        for minibatch in self._minibatches(batch):
            reports.append(self.optimizer.descend(self.loss, minibatch, clip, self.target_kl))
            if reports[-1].get("skips_step"):
                break
            steps += 1

        means = {name: np.mean([report[name] for report in reports]) for name in _AVERAGED}
        return Update({**means, "explained_variance": explained_variance, "minibatch_steps": steps})

    def _minibatches(self, batch: RolloutBatch) -> Iterator[RolloutBatch]:
        for epoch in range(self.epochs):
            if self.recompute_advantages and epoch > 0:
                batch.recompute_advantages()
            yield from batch.minibatches(self.batch_size, self.sequence_length)

    @pure
    def loss(self, batch: RolloutBatch, clip: float, target_kl: float | None = None) -> Loss:
        """Return the loss of one minibatch (equation 9), with its terms and the policy's change."""
        distribution, value = batch.evaluate(self)
        log_ratio = distribution.log_prob(batch.action) - batch.log_prob
        policy_loss = self._policy_loss(batch, log_ratio, clip)
        value_loss = self._value_loss(batch, value, clip)
        entropy = distribution.entropy().mean()

        change = paddle.expm1(log_ratio.detach())
        approx_kl = (change - log_ratio.detach()).mean()
        return Loss(
            policy_loss + self.value_loss_coef * value_loss - self.entropy_coef * entropy,
            skips_step=None if target_kl is None else approx_kl > _KL_TOLERANCE * target_kl,
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=entropy,
            approx_kl=approx_kl,
            clip_fraction=(change.abs() > clip).astype("float32").mean(),
        )

    def _policy_loss(self, batch: RolloutBatch, log_ratio: Tensor, clip: float) -> Tensor:
        """Return minus the clipped surrogate objective (equation 7)."""
        advantage = batch.advantage
        if self.norm_adv:
            advantage = standardize(advantage, unbiased=True)
        return clipped_surrogate_loss(log_ratio, advantage, clip)

    def _value_loss(self, batch: RolloutBatch, value: Tensor, clip: float) -> Tensor:
        if self.use_clipped_value_loss:
            return 0.5 * clipped_value_loss(value, batch.value, batch.returns, clip)
        return 0.5 * mean_squared_error(value, batch.returns)

    def learn(
        self,
        batch_obs: Nest,
        batch_action: TensorLike,
        batch_value: TensorLike,
        batch_return: TensorLike,
        batch_logprob: TensorLike,
        batch_adv: TensorLike,
        lr: float | None = None,
    ) -> tuple[float, float, float]:
        """Take one step on a minibatch, and return ``(value_loss, policy_loss, entropy)``.

        Args:
            batch_obs: ``[B, ...]``, as the model takes it.
            batch_action: Whole numbers ``[B]``, or float32 ``[B, D]``.
            batch_value: The values when the actions were chosen, ``[B]`` or ``[B, 1]``.
            batch_return: The value's targets, likewise.
            batch_logprob: The actions' log-probabilities when they were chosen, likewise.
            batch_adv: Their advantages, likewise.
            lr: If given, the learning rate of this step and the later ones.

        Raises:
            InputError: A shape does not fit.
            NonFiniteError: The loss is NaN or infinite. The weights have not changed.
        """
        batch = as_rollout_rows(
            self,
            batch_obs,
            batch_action,
            log_prob=("batch_logprob", batch_logprob),
            advantage=("batch_adv", batch_adv),
            value=("batch_value", batch_value),
            returns=("batch_return", batch_return),
        )
        check_optimizers(self, "optimizer")
        if lr is not None:
            self.optimizer.lr = check_number("lr", lr, 0)
        report = self.optimizer.descend(self.loss, batch, self.clip_param)
        return report["value_loss"], report["policy_loss"], report["entropy"]

    def sample(self, obs: Nest) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Draw by ``.rng``, and return ``(value, action, log_prob, entropy)`` in PARL's shapes.

        The value is the model's. Actions are int64 ``[1, B]`` or float32 ``[1, B, D]``, and
        log-probabilities ``[1, B]``. The entropy is ``[B]``, or its mean if actions are continuous.
        """
        policy, value = self.policy_and_value(obs)
        is_continuous = isinstance(policy, tuple | list)
        distribution = policy_distribution(policy)
        dtype = "float32" if is_continuous else "int64"
        action = as_tensor("action", distribution.sample(self.rng), dtype, like=value)
        log_prob = distribution.log_prob(action)
        entropy = distribution.entropy().mean() if is_continuous else distribution.entropy()
        return value, action.unsqueeze(0), log_prob.unsqueeze(0), entropy

    def policy(self, obs: Nest) -> Policy:
        """Return logits, or a mean and a log standard deviation, whichever pair the model gives."""
        return self._with_log_std(super().policy(obs))

    def policy_and_value(self, obs: Nest, *state: Nest) -> tuple[Any, ...]:
        """Return :meth:`policy`, the values and, from a recurrent model, the next state."""
        policy, *rest = super().policy_and_value(obs, *state)
        return self._with_log_std(policy), *rest

    def _with_log_std(self, policy: Policy) -> Policy:
        if not self.continuous_action or traits_of(self.model).gives_log_std:
            return policy
        if not isinstance(policy, tuple | list):
            raise InputError("continuous_action needs model.policy(obs) to return (mean, std)")
        mean, std = policy
        return mean, paddle.log(std)


def _explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """Return 1 for values that match the returns, and 0 for a constant or for equal returns."""
    variance = returns.var()
    return float(1 - (returns - values).var() / variance) if variance > 0 else 0.0
