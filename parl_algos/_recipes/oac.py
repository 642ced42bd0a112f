"""The recipe of OAC."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from parl_algos._recipes.base import setting
from parl_algos._recipes.registry import register_recipe
from parl_algos._recipes.sac import SACRecipe
from parl_algos._recipes.values import (
    NOT_NEGATIVE,
)

if TYPE_CHECKING:
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import OffPolicyAlgorithm


@register_recipe("oac")
@dataclass(frozen=True, kw_only=True)
class OACRecipe(SACRecipe):
    """Optimistic actor-critic: SAC that explores where its critics disagree."""

    beta: float = setting(
        4.66, "The optimism, in deviations of the two critics.", NOT_NEGATIVE, search=(1, 2, 4.66)
    )
    delta: float = setting(
        23.53, "The KL divergence of exploring from the policy.", NOT_NEGATIVE, search=(1, 6, 23.53)
    )

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return :class:`~parl_algos.algorithms.OAC` on ``model``, with these settings."""
        from parl_algos.algorithms import OAC

        return OAC(
            model,
            gamma=self.gamma,
            tau=self.tau,
            alpha="auto" if self.alpha is None else self.alpha,
            beta=self.beta,
            delta=self.delta,
            actor_lr=self.actor_lr,
            critic_lr=self.critic_lr,
            seed=int(rng.integers(2**63)),
        )
