"""Deep Q-learning (Mnih et al., 2015), and its double form (van Hasselt et al., 2016)."""

from typing import ClassVar

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import Nest, TensorLike
from parl_algos.algorithms.base import (
    ReplayAlgorithm,
    Update,
    as_scalars,
    as_transitions,
    check_optimizers,
    for_model,
)
from parl_algos.core import Adam, Loss, pure
from parl_algos.data import Experience
from parl_algos.data.actions import MASK, NEXT_MASK
from parl_algos.ops import Categorical, huber_loss, mean_squared_error, select_values, value_of_best


class DQN(ReplayAlgorithm):
    """DQN. The model's ``forward`` gives a Q value for each of A actions, ``[B, A]``.

    Args:
        model: Any Paddle layer with such a ``forward``.
        gamma: The discount, from 0 to 1.
        lr: Adam's learning rate.
        huber: Use Huber's loss in the place of the squared error.
        target_every: :meth:`update` moves the target once in this many calls.
        tau: How far it then moves toward the model; 1 copies the model.
        adam_epsilon: Added to the root of Adam's second moment.
        max_grad_norm: If given, gradients are scaled down to this global norm.
        cql_weight: For offline data: the weight of CQL's penalty on the values of actions that the
            data does not take (Kumar et al., 2020, equation 4).

    Raises:
        InputTypeError: The model lacks ``forward``.
        InputError: A number is out of range.
    """

    model_methods: ClassVar[tuple[str, ...]] = ("forward(obs)",)
    counters = ("updates",)

    def __init__(
        self,
        model: paddle.nn.Layer,
        gamma: float = 0.99,
        lr: float = 1e-3,
        *,
        huber: bool = False,
        target_every: int = 500,
        tau: float = 1.0,
        adam_epsilon: float = 1e-8,
        max_grad_norm: float | None = None,
        cql_weight: float | None = None,
    ) -> None:
        super().__init__(model, gamma, tau, seed=0)  # It draws no noise.
        self.huber = huber
        self.cql_weight = None if cql_weight is None else check_number("cql_weight", cql_weight, 0)
        self.target_every = check_count("target_every", target_every)
        self.optimizer = Adam(
            model.parameters(), lr, epsilon=adam_epsilon, max_grad_norm=max_grad_norm
        )
        self.updates = 0

    @property
    def lr(self) -> float:
        """The optimiser's learning rate, which may be changed between updates."""
        return self.optimizer.get_lr()

    @lr.setter
    def lr(self, value: float) -> None:
        self.optimizer.set_lr(value)

    def predict(self, obs: Nest) -> Tensor:
        """Return the Q values, float32 ``[B, A]``."""
        return self.model(for_model(self.model, obs))

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Take one step and, on every ``target_every``-th call, move the target."""
        check_optimizers(self, "optimizer")
        report = self.optimizer.descend(self.loss, batch, weights)
        self.updates += 1
        if self.updates % self.target_every == 0:
            self.sync_target()
        return Update({"loss": report["loss"]}, report["td_error"])

    def clone(self, batch: Experience) -> Update:
        """Take one step on CQL's penalty alone, which makes the batch's actions the best."""
        return Update({"cloning_loss": self.optimizer.descend(self.cloning_loss, batch)["loss"]})

    def learn(
        self,
        obs: Nest,
        action: TensorLike,
        reward: TensorLike,
        next_obs: Nest,
        terminal: TensorLike,
    ) -> Tensor:
        """Take one step, and return the scalar loss. Only :meth:`sync_target` moves the target.

        ``obs`` and ``next_obs`` are ``[B, ...]``. The whole numbers ``action``, and ``reward`` and
        ``terminal``, are ``[B]`` or ``[B, 1]``; a time limit is not terminal.

        Raises:
            InputError: A shape does not fit, or an action is out of range.
        """
        check_optimizers(self, "optimizer")
        actions = np.asarray(action) if isinstance(action, list) else action
        batch = as_transitions(self.model, obs, actions, reward, next_obs, terminal)
        return as_scalars(self.model, self.optimizer.descend(self.loss, batch, None)["loss"])[0]

    @pure
    def loss(self, batch: Experience, weights: Tensor | None) -> Loss:
        """Regress each taken action's Q value on its target, and report ``td_error`` ``[B]``."""
        with paddle.no_grad():
            next_mask = dict(batch.extras).get(NEXT_MASK)
            target = self.td_target(batch, self._next_value(batch.next_obs, next_mask))
        all_q = self.model(batch.obs)
        q = select_values(all_q, batch.action)
        regression = huber_loss if self.huber else mean_squared_error
        loss = self.with_cql_penalty(regression(q, target, weights), all_q, batch)
        return Loss(loss, td_error=target - q)

    def with_cql_penalty(self, loss: Tensor, all_q: Tensor, batch: Experience) -> Tensor:
        """Add that penalty to a loss, if there is a ``cql_weight``. ``all_q`` is ``[B, A]``."""
        if self.cql_weight is None:
            return loss
        return loss + self.cql_weight * self.cloning_weight * _cql_penalty(all_q, batch)

    @pure
    def cloning_loss(self, batch: Experience) -> Tensor:
        """Return CQL's penalty."""
        return _cql_penalty(self.model(batch.obs), batch)

    def _next_value(self, next_obs: Nest, next_mask: Tensor | None) -> Tensor:
        """Return the target network's highest Q value among the legal actions."""
        next_q = self.target_model(next_obs)
        return value_of_best(next_q, next_q, next_mask)


def _cql_penalty(all_q: Tensor, batch: Experience) -> Tensor:
    """Return by how much the soft maximum of the legal actions' Q exceeds that of the data's."""
    return -Categorical(all_q, dict(batch.extras).get(MASK)).log_prob(batch.action).mean()


class DDQN(DQN):
    """Double DQN: the model chooses the next action, and the target network values it.

    Arguments and errors are those of :class:`DQN`.
    """

    def _next_value(self, next_obs: Nest, next_mask: Tensor | None) -> Tensor:
        return value_of_best(self.target_model(next_obs), self.model(next_obs), next_mask)
