"""The recipe of REINFORCE."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._base.limits import MOST_EPISODES
from parl_algos._recipes.base import agent_options, setting
from parl_algos._recipes.registry import register_recipe
from parl_algos._recipes.rollout import StochasticRecipe
from parl_algos._recipes.values import (
    LEARNING_RATES,
    POSITIVE,
    size,
)

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.agents import PolicyAgent


@register_recipe("reinforce")
@dataclass(frozen=True, kw_only=True)
class ReinforceRecipe(StochasticRecipe):
    """REINFORCE, for any action space."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {"steps": 200_000, "num_envs": 4},
    }

    lr: float = setting(2e-3, "The learning rate.", POSITIVE, search=LEARNING_RATES)
    episodes_per_update: int = setting(
        4, "Finished episodes in one update.", size(MOST_EPISODES), search=(2, 4, 8, 16)
    )
    baseline: bool = setting(
        False, "Subtract a learned value from the returns.", search=(False, True)
    )
    normalize_returns: bool = setting(True, "Standardise each batch's returns, less any baseline.")

    def build_agent(
        self, model: Layer, observation_space: Space, action_space: Space, rng: Generator
    ) -> PolicyAgent:
        """Return a :class:`~parl_algos.agents.ReinforceAgent`."""
        from parl_algos.agents import ReinforceAgent
        from parl_algos.algorithms import PolicyGradient

        return ReinforceAgent(
            PolicyGradient(model, self.lr),
            observation_space,
            action_space,
            gamma=self.gamma,
            episodes_per_update=self.episodes_per_update,
            baseline=self.baseline,
            normalize_returns=self.normalize_returns,
            action_masks=self.action_masks,
            **agent_options(self, rng),
        )
