"""REINFORCE (Williams, 1992)."""

import paddle
from paddle import Tensor

from parl_algos._base.nest import Nest, NestLike, TensorLike
from parl_algos.algorithms.base import Update, check_optimizers, for_model
from parl_algos.algorithms.batch import RolloutBatch, policy_or_distribution
from parl_algos.core import Adam, Algorithm
from parl_algos.ops import (
    Distribution,
    Policy,
    mean_squared_error,
    policy_distribution,
    standardize,
)
from parl_algos.ops.tensors import as_rows

_SMALLEST_PROBABILITY = 1e-30


class PolicyGradient(Algorithm):
    """REINFORCE, for any action space.

    Args:
        model: ``model(obs)`` gives probabilities ``[B, A]``, or a mean ``[B, D]`` and a log
            standard deviation. For actions that are neither ``Discrete`` nor a ``Box``, it has
            a ``policy(obs)`` as A2C's does.
        lr: Adam's learning rate.

    Raises:
        InputTypeError: The model does not define ``forward``.
        InputError: ``lr`` is negative.
    """

    model_methods = ("forward(obs)",)

    def __init__(self, model: paddle.nn.Layer, lr: float = 1e-3) -> None:
        super().__init__(model)
        self.optimizer = Adam(model.parameters(), lr)

    def predict(self, obs: Nest) -> Policy:
        """Return probabilities ``[B, A]``, or a mean and a log standard deviation."""
        return self.model(for_model(self.model, obs))

    def policy(self, obs: Nest) -> Policy:
        """Return logits ``[B, A]``, or a mean and a log standard deviation."""
        output = self.model(for_model(self.model, obs))
        if isinstance(output, tuple | list):
            return output
        return output.clip(_SMALLEST_PROBABILITY).log()

    def update(
        self, batch: RolloutBatch, baseline: bool = False, normalize_returns: bool = True
    ) -> Update:
        """Take one step on the rows of finished episodes, and report it as ``loss``.

        ``baseline`` subtracts, and trains, the model's value. ``normalize_returns`` standardises
        the returns, less any baseline.
        """
        values = batch.outputs.value if baseline else None
        advantages = batch.returns
        if values is not None:
            advantages = advantages - values.detach().flatten()
        if normalize_returns:
            advantages = standardize(advantages)
        policy = policy_or_distribution(batch)
        loss = self.learn_from_outputs(policy, batch.action, advantages, values, batch.returns)
        return Update({"loss": loss})

    def learn(self, obs: Nest, action: NestLike, reward: TensorLike) -> Tensor:
        """Take one step on the scalar ``mean(-log_prob * reward)``, and return it.

        ``action`` is whole numbers ``[B]`` or ``[B, 1]``, or float32 ``[B, D]``. ``reward`` is the
        return that followed each action, ``[B]`` or ``[B, 1]``.

        Raises:
            InputError: A shape does not fit.
            NonFiniteError: The loss is NaN or infinite. The weights have not changed.
        """
        return self.learn_from_outputs(self.policy(obs), action, reward)

    def learn_from_outputs(
        self,
        policy: Policy | Distribution,
        action: NestLike,
        reward: TensorLike,
        values: Tensor | None = None,
        returns: TensorLike | None = None,
    ) -> Tensor:
        """As :meth:`learn`, from the output of :meth:`policy`, still with its graph.

        With a baseline, ``reward`` is the advantage, and half the mean squared error of ``values``
        to ``returns``, both ``[B]``, is added to the loss.
        """
        log_prob = policy_distribution(policy).log_prob(action)
        reward = as_rows("reward", reward, len(log_prob), place=log_prob.place).detach()
        loss = -(log_prob * reward).mean()
        if values is not None:
            loss = loss + 0.5 * mean_squared_error(values, returns)
        check_optimizers(self, "optimizer")
        self.optimizer.minimize(loss)
        return loss
