"""What BC and IQL share: a policy of any action space that is fitted to logged actions."""

import math

import numpy as np
import paddle
from gymnasium import Space, spaces
from paddle import Tensor

from parl_algos._base.nest import Nest, Seed
from parl_algos.algorithms.base import ReplayAlgorithm, for_model
from parl_algos.data import Experience
from parl_algos.data.actions import MASK
from parl_algos.ops import DiagonalNormal, Policy
from parl_algos.ops.heads import ActionHead, action_head
from parl_algos.ops.tensors import as_tensor

_LOWEST_LOG_STD = math.log(0.01)


def logged_log_prob(
    head: ActionHead, policy: Policy, batch: Experience, lowest_log_std: float = _LOWEST_LOG_STD
) -> Tensor:
    """Return the log-probability ``[B]`` of the batch's actions, under any masks in its extras.

    The deviation has a floor, since a controller without noise would drive it to zero.
    """
    policy = head.checked(policy)
    if isinstance(policy, tuple):
        mean, log_std = policy
        policy = mean, log_std.clip(min=lowest_log_std)
    mask = dict(batch.extras).get(MASK)
    return head.distribution(policy, mask).log_prob(batch.action)


class CloningAlgorithm(ReplayAlgorithm):
    """The base of :class:`BC` and :class:`IQL`.

    Args:
        model: Its ``policy`` gives what :meth:`~parl_algos.agents.ActionHead.distribution` takes.
        action_space: What :func:`~parl_algos.agents.action_head` takes.
    """

    takes_any_action_space = True

    def __init__(
        self,
        model: paddle.nn.Layer,
        action_space: Space,
        gamma: float = 0.99,
        tau: float = 0.005,
        *,
        seed: Seed = None,
    ) -> None:
        super().__init__(model, gamma, tau, seed=seed)
        self.head = action_head(action_space)
        self._is_box = isinstance(action_space, spaces.Box)

    def predict(self, obs: Nest) -> Policy:
        """Return the mean action ``[B, D]`` for a ``Box``, and otherwise the model's policy."""
        policy = self.head.checked(self.model.policy(for_model(self.model, obs)))
        return policy[0] if self._is_box else policy

    def sample(self, obs: Nest, rng: np.random.Generator | None = None) -> tuple[Tensor, Tensor]:
        """For a ``Box``, draw actions ``[B, D]`` and their log-probabilities ``[B]``."""
        mean, log_std = self.head.checked(self.model.policy(for_model(self.model, obs)))
        distribution = DiagonalNormal(mean, log_std)
        action = as_tensor("action", distribution.sample(rng or self.rng), like=mean)
        return action, distribution.log_prob(action)
