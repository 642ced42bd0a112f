"""Start an on-policy algorithm from demonstrations: clone them, and fit the value to them.

Cloning that prefers the better actions is advantage-weighted regression (Peng et al., 2019).
"""

import math

import numpy as np
import paddle
from paddle import Tensor

from parl_algos.algorithms.cloning import logged_log_prob
from parl_algos.core import Adam, pure
from parl_algos.data import Experience
from parl_algos.models.network import PolicyNetwork
from parl_algos.ops import mean_squared_error
from parl_algos.ops.heads import ActionHead

_LOWEST_LOG_STD = math.log(0.1)  # With less, the run that follows would hardly explore.
_SMALL_NETWORK = 50_000
_SMALL_NETWORKS_RATE = 5e-3
_LARGE_NETWORKS_RATE = 5e-4  # A CNN would lose its units at the other.
_TEMPERATURE = 3.0
_MAX_WEIGHT = 100.0


class Pretraining:
    """Trains the ``model`` behind a ``network``, with an optimiser of its own."""

    def __init__(self, model: paddle.nn.Layer, network: PolicyNetwork, head: ActionHead) -> None:
        weights = sum(math.prod(parameter.shape) for parameter in model.parameters())
        lr = _SMALL_NETWORKS_RATE if weights <= _SMALL_NETWORK else _LARGE_NETWORKS_RATE
        self.network = network
        self.head = head
        self.optimizer = Adam(model.parameters(), lr, name="loss on the demos")

    def update(self, batch: Experience, returns: Tensor | None, weights: Tensor | None) -> None:
        """Clone a batch, by any ``weights`` ``[B]``; and regress the value on any ``returns``."""
        self.optimizer.descend(self.loss, batch, returns, weights)

    @pure
    def loss(self, batch: Experience, returns: Tensor | None, weights: Tensor | None) -> Tensor:
        """Return minus the actions' mean log-probability, plus the value's squared error."""
        policy = self.head.checked(self.network.policy(batch.obs))
        if weights is not None and isinstance(policy, tuple):
            # The run is to explore as widely as the demonstrations did.
            policy = policy[0], policy[1].detach()
        log_prob = logged_log_prob(self.head, policy, batch, _LOWEST_LOG_STD)
        loss = -(log_prob if weights is None else weights * log_prob).mean()
        if returns is None:
            return loss
        return loss + mean_squared_error(self.network.value(batch.obs), returns)


def advantage_weights(advantages: np.ndarray) -> np.ndarray:
    """Return a weight for each row, with a mean of 1, whatever the advantages' units."""
    scores = (advantages - advantages.mean()) / (advantages.std() or 1.0)
    weights = np.exp(np.minimum(_TEMPERATURE * scores, math.log(_MAX_WEIGHT)))
    return weights / weights.mean()
