"""The recipe of MAPPO."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._recipes.base import agent_options, setting, unused
from parl_algos._recipes.needs import SHAPES_NETWORK
from parl_algos._recipes.ppo import PPORecipe
from parl_algos._recipes.registry import register_recipe
from parl_algos._recipes.team import TeamSettings

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.agents import PolicyAgent
    from parl_algos.algorithms import PPO


@register_recipe("mappo")
@dataclass(frozen=True, kw_only=True)
class MAPPORecipe(TeamSettings, PPORecipe):
    """PPO with a central critic, for several agents with any action spaces."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {
            "steps": 200_000,
            "num_envs": 16,
            "rollout_steps": 64,
            "hidden_sizes": (64, 64),
            "gamma": 0.95,
            "entropy_coeff": -0.01,
            "checkpoint_every": 50_000,
            "eval_every": 50_000,
            "eval_episodes": 100,
        },
    }

    recurrent: bool = unused(False, "has no recurrent network")
    lstm_size: int = unused(64, "has no recurrent network", acts_as_value=False)
    sequence_length: int = unused(16, "has no recurrent network", acts_as_value=False)
    center_frames: bool = unused(False, "does not centre frames")
    central_critic: bool = setting(
        True,
        "Let each critic see the global state, and not only its agent's observation.",
        needs=SHAPES_NETWORK,
    )

    def build_model(self, observation_space: Space, action_space: Any, rng: Generator) -> Layer:
        """Return the ready :class:`~parl_algos.models.TeamActorCritic`."""
        from parl_algos.models import TeamActorCritic

        return TeamActorCritic(
            observation_space,
            action_space,
            (64, 64) if self.hidden_sizes is None else self.hidden_sizes,
            central_critic=self.central_critic,
            initial_log_std=self.initial_log_std,
            seed=rng,
        )

    def build_agent(
        self, model: Layer, observation_space: Any, action_space: Any, rng: Generator
    ) -> PolicyAgent:
        """Return a :class:`~parl_algos.agents.TeamRolloutAgent` around MAPPO."""
        from parl_algos.agents import TeamRolloutAgent

        return TeamRolloutAgent(
            self.build_algorithm(model, rng),
            observation_space,
            action_space,
            rollout_steps=self.rollout_steps,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            action_masks=self.action_masks,
            **agent_options(self, rng),
        )

    def _algorithm_class(self) -> type[PPO]:
        from parl_algos.algorithms import MAPPO

        return MAPPO
