"""QR-DQN (Dabney et al., 2018): DQN that learns quantiles of the return, and acts by their mean."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos.algorithms.dqn import DQN
from parl_algos.core import Loss, pure
from parl_algos.data import Experience
from parl_algos.data.actions import NEXT_MASK
from parl_algos.ops import best_legal, quantile_huber_loss


class QRDQN(DQN):
    """QR-DQN. ``huber`` is always on.

    The other arguments and the errors are those of :class:`DQN`.

    Args:
        model: Its ``quantiles`` gives ``[B, A, N]``, and its ``forward`` their mean ``[B, A]``, as
            a :class:`~parl_algos.models.QNetwork` with ``quantiles`` does.
        gamma: The discount, from 0 to 1.
        lr: Adam's learning rate.
        double_q: Let the model choose the action whose quantiles the target network gives.
    """

    model_methods = ("forward(obs)", "quantiles(obs)")

    def __init__(
        self,
        model: paddle.nn.Layer,
        gamma: float = 0.99,
        lr: float = 1e-3,
        *,
        double_q: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(model, gamma, lr, **options)
        self.double_q = double_q

    @pure
    def loss(self, batch: Experience, weights: Tensor | None) -> Loss:
        """Regress the taken action's quantiles on those of the target (algorithm 1).

        It reports the ``td_error`` of their means, ``[B]``.
        """
        with paddle.no_grad():
            next_quantiles = self.target_model.quantiles(batch.next_obs)
            next_q = self.model(batch.next_obs) if self.double_q else next_quantiles.mean(axis=2)
            next_action = best_legal(next_q, dict(batch.extras).get(NEXT_MASK))
            targets = self.td_targets(batch, _of_action(next_quantiles, next_action))
        all_quantiles = self.model.quantiles(batch.obs)
        quantiles = _of_action(all_quantiles, batch.action)
        loss = quantile_huber_loss(quantiles, targets, weights)
        loss = self.with_cql_penalty(loss, all_quantiles.mean(axis=2), batch)
        return Loss(loss, td_error=targets.mean(axis=1) - quantiles.mean(axis=1))


def _of_action(quantiles: Tensor, action: Tensor) -> Tensor:
    """Return ``[B, N]``, from ``[B, A, N]``."""
    is_taken = functional.one_hot(action.flatten(), quantiles.shape[1])
    return (is_taken.unsqueeze(2) * quantiles).sum(axis=1)
