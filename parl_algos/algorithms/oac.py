"""Optimistic actor-critic (Ciosek et al., 2019): SAC that explores toward an upper bound of Q."""

import math

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos._base.nest import Nest, Seed
from parl_algos.algorithms.base import for_model
from parl_algos.algorithms.sac import SAC


class OAC(SAC):
    """OAC. It learns as :class:`SAC` does, on the same model.

    The other arguments and the errors are those of :class:`SAC`.

    Args:
        beta: The upper bound is the critics' mean plus this many of their deviations.
        delta: The KL divergence of the exploring policy from the policy.
    """

    def __init__(
        self,
        model: paddle.nn.Layer,
        gamma: float = 0.99,
        tau: float = 0.005,
        alpha: float | str = 0.2,
        beta: float = 4.66,
        delta: float = 23.53,
        actor_lr: float = 3e-4,
        critic_lr: float = 3e-4,
        *,
        bc_alpha: float | None = None,
        seed: Seed = None,
    ) -> None:
        super().__init__(
            model, gamma, tau, alpha, actor_lr, critic_lr, bc_alpha=bc_alpha, seed=seed
        )
        self.beta = check_number("beta", beta, 0)
        self.delta = check_number("delta", delta, 0)

    def exploring_action(self, obs: Nest, rng: np.random.Generator | None = None) -> Tensor:
        """Draw actions ``[B, D]`` in [-1, 1] from the optimistic policy, by ``rng`` or ``.rng``."""
        obs = for_model(self.model, obs)
        with paddle.no_grad():
            mean, log_std = self._mean_and_log_std(obs)
        std = log_std.exp()
        gradient = self._upper_bound_gradient(obs, mean)
        # Proposition 1: the step up that gradient which moves the policy by a KL of delta.
        norm = (std * gradient).square().sum(-1, keepdim=True).sqrt()
        shift = math.sqrt(2 * self.delta) * std.square() * gradient / (norm + 1e-5)
        return paddle.tanh(mean + shift + std * self.normal_noise(mean, rng))

    def get_optimistic_exploration_action(self, obs: Nest) -> Tensor:
        """PARL's name for :meth:`exploring_action`."""
        return self.exploring_action(obs)

    def _upper_bound_gradient(self, obs: Nest, mean: Tensor) -> Tensor:
        """Return the gradient of the optimistic Q value by the action before its squashing."""
        unsquashed = mean.detach()
        unsquashed.stop_gradient = False
        with paddle.set_grad_enabled(True), self.critic_optimizer.frozen():
            q1, q2 = self.twin_values(self.model, obs, paddle.tanh(unsquashed))
            upper_bound = (q1 + q2) / 2 + self.beta * (q1 - q2).abs() / 2
            return paddle.grad(upper_bound.sum(), unsquashed)[0]
