"""The recipe of DDPG."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._recipes.registry import register_recipe
from parl_algos._recipes.replay import TanhActorRecipe

if TYPE_CHECKING:
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import OffPolicyAlgorithm


@register_recipe("ddpg")
@dataclass(frozen=True, kw_only=True)
class DDPGRecipe(TanhActorRecipe):
    """Deep deterministic policy gradient, for bounded continuous actions."""

    model_options: ClassVar[Mapping[str, Any]] = {"critics": 1}

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return :class:`~parl_algos.algorithms.DDPG` on ``model``, with these settings."""
        from parl_algos.algorithms import DDPG

        return DDPG(
            model,
            self.gamma,
            self.tau,
            self.actor_lr,
            self.critic_lr,
            saturation_penalty=self.saturation_penalty,
        )
