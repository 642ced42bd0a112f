"""The recipe of TD3."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from parl_algos._recipes.base import setting
from parl_algos._recipes.needs import part_of
from parl_algos._recipes.registry import register_recipe
from parl_algos._recipes.replay import TanhActorRecipe
from parl_algos._recipes.values import (
    NOT_NEGATIVE,
    count,
)

if TYPE_CHECKING:
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import OffPolicyAlgorithm


@register_recipe("td3")
@dataclass(frozen=True, kw_only=True)
class TD3Recipe(TanhActorRecipe):
    """Twin delayed DDPG, for bounded continuous actions; with a data set, TD3+BC."""

    policy_noise: float = setting(0.2, "The noise on the target's action.", NOT_NEGATIVE)
    noise_clip: float = setting(0.5, "That noise is clipped to this size.", NOT_NEGATIVE)
    policy_freq: int = setting(2, "Critic updates for each actor update.", count())
    bc_alpha: float = setting(
        2.5,
        "With a data set: the critic's weight against cloning.",
        NOT_NEGATIVE,
        needs=part_of("learning from a data set", "dataset", "data.npz"),
    )

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return :class:`~parl_algos.algorithms.TD3` on ``model``, with these settings."""
        from parl_algos.algorithms import TD3

        return TD3(
            model,
            gamma=self.gamma,
            tau=self.tau,
            actor_lr=self.actor_lr,
            critic_lr=self.critic_lr,
            policy_noise=self.policy_noise,
            noise_clip=self.noise_clip,
            policy_freq=self.policy_freq,
            bc_alpha=self.bc_alpha if self.dataset else None,
            saturation_penalty=self.saturation_penalty,
            seed=int(rng.integers(2**63)),
        )
