"""REINFORCE (Williams, 1992)."""

from typing import Any

import paddle
from paddle import Tensor

from parl_algos._paddle.tensors import as_rows
from parl_algos.core import Adam, Algorithm
from parl_algos.errors import InputTypeError
from parl_algos.ops import mean_squared_error, policy_distribution

_SMALLEST_PROBABILITY = 1e-30


class PolicyGradient(Algorithm):
    """REINFORCE, for discrete and continuous actions.

    Args:
        model: ``model(obs)`` gives probabilities ``[B, A]``, or a mean ``[B, D]`` and a log
            standard deviation.
        lr: Adam's learning rate.

    Raises:
        InputTypeError: The model does not define ``forward``.
        InputError: ``lr`` is negative.
    """

    model_methods = ("forward(obs)",)

    def __init__(self, model: Any, lr: float = 1e-3) -> None:
        super().__init__(model)
        if type(model).forward is paddle.nn.Layer.forward:
            name = type(model).__name__
            raise InputTypeError(
                f"PolicyGradient needs model.forward(obs), which {name} does not define"
            )
        self.optimizer = Adam(model.parameters(), lr)

    def predict(self, obs: Any) -> Any:
        """Return probabilities ``[B, A]``, or a mean and a log standard deviation."""
        return self.model(obs)

    def policy(self, obs: Any) -> Any:
        """Return logits ``[B, A]``, or a mean and a log standard deviation."""
        output = self.model(obs)
        return (
            output if isinstance(output, tuple | list) else output.clip(_SMALLEST_PROBABILITY).log()
        )

    def learn(self, obs: Any, action: Any, reward: Any) -> Tensor:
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
        policy: Any,
        action: Any,
        reward: Any,
        values: Tensor | None = None,
        returns: Any = None,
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
        self.optimizer.minimize(loss)
        return loss
