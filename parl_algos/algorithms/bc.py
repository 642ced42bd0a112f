"""Behaviour cloning (Pomerleau, 1989): do what the logs did."""

import paddle
from gymnasium import Space
from paddle import Tensor

from parl_algos.algorithms.base import Update, check_optimizers
from parl_algos.algorithms.cloning import CloningAlgorithm, logged_log_prob
from parl_algos.core import Adam, pure
from parl_algos.data import Experience


class BC(CloningAlgorithm):
    """Behaviour cloning, for any action space. It reads no rewards.

    Args:
        model: Its ``policy`` gives logits ``[B, A]``, or a mean ``[B, D]`` and a log standard
            deviation, as that of an :class:`~parl_algos.models.ActorCritic` does.
        action_space: What :func:`~parl_algos.agents.action_head` takes.
        lr: Adam's learning rate.
        gamma: For the agent's statistics of the return, which a run that starts from it takes.

    Raises:
        InputTypeError: The model lacks ``policy``.
        InputError: ``lr`` is out of range, or the space is of another kind.
    """

    model_methods = ("policy(obs)",)
    needs_rewards = False

    def __init__(
        self, model: paddle.nn.Layer, action_space: Space, lr: float = 1e-3, *, gamma: float = 0.99
    ) -> None:
        super().__init__(model, action_space, gamma)
        self.optimizer = Adam(model.parameters(), lr)

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Take one step toward the batch's actions. ``weights`` are not used."""
        check_optimizers(self, "optimizer")
        return Update({"loss": self.optimizer.descend(self.loss, batch)["loss"]})

    @pure
    def loss(self, batch: Experience) -> Tensor:
        """Return minus the mean log-probability of the logged actions, under any masks."""
        return -logged_log_prob(self.head, self.model.policy(batch.obs), batch).mean()
