"""What the recipes for several agents share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._recipes.base import setting, unused
from parl_algos._recipes.replay import MemoryRecipe, algorithm_name, replay_options
from parl_algos._recipes.rollout import MASKS_HELP

if TYPE_CHECKING:
    from gymnasium import Space, spaces
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.agents import Exploration, PolicyAgent
    from parl_algos.algorithms import ReplayAlgorithm


@dataclass(frozen=True, kw_only=True)
class TeamSettings:
    """Makes a recipe one for several agents. It goes first among the bases."""

    _for_teams: ClassVar[bool] = True

    clip_rewards: bool = unused(False, "learns from each agent's reward as it is")
    life_ends_return: bool = unused(False, "counts no lives")
    any_image_layout: bool = unused(True, "gives every image a CNN")


@dataclass(frozen=True, kw_only=True)
class TeamReplayRecipe(TeamSettings, MemoryRecipe):
    """The settings of a team that learns from one replay memory."""

    n_step: int = unused(1, "sums no rewards of several steps")
    priority_exponent: float = unused(0.0, "samples uniformly")
    importance_exponent: float = unused(0.4, "samples uniformly", acts_as_value=False)
    her_goals: int = unused(0, "relabels no goals")
    dataset: str | None = unused(None, "learns only from its own play")
    strict_rows: bool = unused(True, "has no data set or hindsight", acts_as_value=False)
    action_masks: bool = setting(True, MASKS_HELP)

    def build_algorithm(
        self, model: Layer, action_space: spaces.Dict, rng: Generator
    ) -> ReplayAlgorithm:
        """Return the algorithm on ``model``."""
        raise NotImplementedError(f"{type(self).__name__} does not define build_algorithm")

    def build_exploration(self) -> Exploration | None:
        """Return the exploration, or None to sample from the policy."""
        return None

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        from parl_algos.agents import TeamReplayAgent

        TeamReplayAgent.check_action_space(action_space, algorithm_name(self))

    def build_agent(
        self, model: Layer, observation_space: Any, action_space: Any, rng: Generator
    ) -> PolicyAgent:
        from parl_algos.agents import TeamReplayAgent

        return TeamReplayAgent(
            self.build_algorithm(model, action_space, rng),
            observation_space,
            action_space,
            exploration=self.build_exploration(),
            action_masks=self.action_masks,
            **replay_options(self, rng),
        )
