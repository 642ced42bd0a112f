"""Truncated quantile critics (Kuznetsov et al., 2020): SAC that drops its highest estimates."""

from typing import Any

import paddle
from paddle import Tensor

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Nest
from parl_algos.algorithms.sac import SAC
from parl_algos.core import Loss, pure
from parl_algos.data import Experience
from parl_algos.errors import InputError
from parl_algos.ops import quantile_huber_loss


class TQC(SAC):
    """TQC.

    The other arguments and the errors are those of :class:`SAC`.

    Args:
        model: Its ``policy`` gives a mean and a log standard deviation, and its ``value`` each
            critic's quantiles, ``[B, N]``.
        dropped_quantiles: How many of the highest a target leaves out, for each critic.
    """

    def __init__(
        self, model: paddle.nn.Layer, *arguments: Any, dropped_quantiles: int = 2, **options: Any
    ) -> None:
        super().__init__(model, *arguments, **options)
        self.dropped_quantiles = check_count("dropped_quantiles", dropped_quantiles, 0)

    @pure
    def critic_loss(
        self, batch: Experience, noise: Tensor, alpha: Tensor | float, weights: Tensor | None
    ) -> Loss:
        """Regress each critic's quantiles on the truncated mixture of all (equations 10 to 13)."""
        with paddle.no_grad():
            next_action, log_prob = self.sample(batch.next_obs, noise)
            kept = self.truncated_mixture(self.target_model.value(batch.next_obs, next_action))
            targets = self.td_targets(batch, kept - alpha * log_prob)
        critics = self.model.value(batch.obs, batch.action)
        loss = sum(quantile_huber_loss(quantiles, targets, weights) for quantiles in critics)
        return Loss(loss, td_error=targets.mean(axis=1) - critics[0].mean(axis=1))

    def truncated_mixture(self, critics: tuple[Tensor, ...]) -> Tensor:
        """Pool the critics' quantiles, each ``[B, N]``, and return all but the highest, in order.

        Raises:
            InputError: None would be left.
        """
        pooled = paddle.concat(list(critics), axis=1)
        kept = pooled.shape[1] - self.dropped_quantiles * len(critics)
        if kept < 1:
            raise InputError(
                f"dropped_quantiles must be below each critic's {critics[0].shape[1]} quantiles, "
                f"got {self.dropped_quantiles}"
            )
        return paddle.sort(pooled, axis=1)[:, :kept]

    def actors_q(self, obs: Nest, action: Tensor) -> Tensor:
        """Return the mean of all quantiles, ``[B]`` (equation 14). Only the target is truncated."""
        return paddle.concat(list(self.model.value(obs, action)), axis=1).mean(axis=1)
