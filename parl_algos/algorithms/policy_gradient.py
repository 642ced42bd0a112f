"""REINFORCE (Williams, 1992)."""

from typing import NamedTuple

import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count, check_model_method
from parl_algos._base.nest import Nest, NestLike, TensorLike
from parl_algos.algorithms.base import (
    RolloutAlgorithm,
    Update,
    check_never_called,
    check_optimizers,
    for_model,
)
from parl_algos.algorithms.batch import RolloutBatch
from parl_algos.core import Adam, pure
from parl_algos.models.network import PolicyNetwork, traits_of
from parl_algos.ops import (
    Policy,
    mean_squared_error,
    policy_distribution,
    standardize,
)
from parl_algos.ops.tensors import as_rows

_SMALLEST_PROBABILITY = 1e-30


class PolicyGradient(RolloutAlgorithm):
    """REINFORCE, for any action space. Nothing is bootstrapped, not even at a time limit.

    Args:
        model: ``model(obs)`` gives probabilities ``[B, A]``, or a mean ``[B, D]`` and a log
            standard deviation. For actions that are neither ``Discrete`` nor a ``Box``, it has
            a ``policy(obs)`` as A2C's does.
        lr: Adam's learning rate.
        episodes_per_update: How many finished episodes an agent gathers for :meth:`update`.
        baseline: Whether that subtracts, and trains, ``model.value(obs)``.
        normalize_returns: Whether it standardises the returns, less any baseline.

    Raises:
        InputTypeError: The model does not define ``forward``.
        InputError: A number is out of range.
    """

    model_methods = ("forward(obs)",)

    def __init__(
        self,
        model: paddle.nn.Layer,
        lr: float = 1e-3,
        *,
        episodes_per_update: int = 4,
        baseline: bool = False,
        normalize_returns: bool = True,
    ) -> None:
        super().__init__(model)
        self.episodes_per_update = check_count("episodes_per_update", episodes_per_update)
        self.baseline = baseline
        self.normalize_returns = normalize_returns
        self.optimizer = Adam(model.parameters(), lr)
        check_never_called(self, "learn_from_outputs")

    def predict(self, obs: Nest) -> Policy:
        """Return probabilities ``[B, A]``, or a mean and a log standard deviation."""
        return self.model(for_model(self.model, obs))

    def policy(self, obs: Nest) -> Policy:
        """Return logits ``[B, A]``, or a mean and a log standard deviation."""
        output = self.model(for_model(self.model, obs))
        if isinstance(output, tuple | list):
            return output
        return output.clip(_SMALLEST_PROBABILITY).log()

    def network(self, action_space: spaces.Space) -> PolicyNetwork:
        """Return what an agent calls: the value is asked for only if there is a baseline."""
        if traits_of(self.model).state_size:
            return self.model
        if self.baseline:
            check_model_method(self.model, "value(obs)", "a baseline")
        if isinstance(action_space, spaces.Discrete | spaces.Box):
            return _Network(self, self)
        check_model_method(self.model, "policy(obs)", f"REINFORCE on {action_space}")
        return _Network(self.model, self)

    def update(self, batch: RolloutBatch) -> Update:
        """Take one step on the rows of finished episodes, and report it as ``loss``."""
        check_optimizers(self, "optimizer")
        return Update(self.optimizer.descend(self.loss, batch))

    @pure
    def loss(self, batch: RolloutBatch) -> Tensor:
        """Return the scalar ``mean(-log_prob * return)``, plus any baseline's error."""
        policy, value, _ = batch.outputs
        baseline = value if self.baseline else None
        advantage = batch.returns
        if baseline is not None:
            advantage = advantage - baseline.detach().flatten()
        if self.normalize_returns:
            advantage = standardize(advantage)
        loss = -(batch.distribution(policy).log_prob(batch.action) * advantage).mean()
        if baseline is not None:
            loss = loss + 0.5 * mean_squared_error(baseline, batch.returns)
        return loss

    def learn(self, obs: Nest, action: NestLike, reward: TensorLike) -> Tensor:
        """Take one step on the scalar ``mean(-log_prob * reward)``, and return it.

        ``action`` is whole numbers ``[B]`` or ``[B, 1]``, or float32 ``[B, D]``. ``reward`` is the
        return that followed each action, ``[B]`` or ``[B, 1]``.

        Raises:
            InputError: A shape does not fit.
            NonFiniteError: The loss is NaN or infinite. The weights have not changed.
        """
        log_prob = policy_distribution(self.policy(obs)).log_prob(action)
        reward = as_rows("reward", reward, len(log_prob), place=log_prob.place).detach()
        loss = -(log_prob * reward).mean()
        check_optimizers(self, "optimizer")
        self.optimizer.minimize(loss)
        return loss


class _Network(NamedTuple):
    """Takes the policy from one object and, only for a baseline, the value from the algorithm."""

    policy_source: PolicyNetwork
    algorithm: PolicyGradient

    def policy(self, obs: Nest) -> Policy:
        return self.policy_source.policy(obs)

    def value(self, obs: Nest, *global_state: Nest) -> Tensor | None:
        return self.algorithm.value(obs) if self.algorithm.baseline else None

    def policy_and_value(self, obs: Nest, *states: Nest) -> tuple[Policy, Tensor | None]:
        return self.policy(obs), self.value(obs)
