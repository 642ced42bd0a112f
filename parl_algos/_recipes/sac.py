"""The recipe of SAC."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._recipes.base import setting
from parl_algos._recipes.registry import register_recipe
from parl_algos._recipes.replay import OffPolicyRecipe
from parl_algos._recipes.values import (
    NOT_NEGATIVE,
    optional,
)

if TYPE_CHECKING:
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import OffPolicyAlgorithm


@register_recipe("sac")
@dataclass(frozen=True, kw_only=True)
class SACRecipe(OffPolicyRecipe):
    """Soft actor-critic, for bounded continuous actions."""

    model_options: ClassVar[Mapping[str, Any]] = {"stochastic": True}

    alpha: float | None = setting(
        None, "A fixed temperature; unset or auto learns it.", optional(NOT_NEGATIVE, "auto")
    )

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return :class:`~parl_algos.algorithms.SAC` on ``model``, with these settings."""
        from parl_algos.algorithms import SAC

        alpha: float | str = "auto" if self.alpha is None else self.alpha
        seed = int(rng.integers(2**63))
        return SAC(model, self.gamma, self.tau, alpha, self.actor_lr, self.critic_lr, seed=seed)
