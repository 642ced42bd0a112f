"""Fitted Q evaluation (Le et al., 2019): the value of a fixed policy, from another's steps."""

import paddle
from paddle import Tensor

from parl_algos.algorithms.base import ReplayAlgorithm, Update
from parl_algos.core import Adam, pure
from parl_algos.data import Experience
from parl_algos.ops import mean_squared_error

NEXT_ACTION = "next_action"
"""In a batch's extras: what the policy that is being valued does at ``next_obs``."""


class FQE(ReplayAlgorithm):
    """Fits the model's ``value(obs, action)``, ``[B, 1]``, to a policy's Q."""

    model_methods = ("value(obs, action)",)

    def __init__(self, model: paddle.nn.Layer, gamma: float, tau: float, lr: float) -> None:
        super().__init__(model, gamma, tau, seed=0)  # It draws no noise.
        self.optimizer = Adam(model.parameters(), lr)

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step the critic, and then its target."""
        report = self.optimizer.descend(self.loss, batch)
        self.sync_target()
        return Update({"loss": report["loss"]})

    @pure
    def loss(self, batch: Experience) -> Tensor:
        """Regress the logged action's Q on the reward and the Q of the policy's next action."""
        with paddle.no_grad():
            next_q = self.target_model.value(batch.next_obs, batch.extras[NEXT_ACTION])
            target = self.td_target(batch, next_q)
        return mean_squared_error(self.model.value(batch.obs, batch.action), target)
