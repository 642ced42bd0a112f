"""The recipe of MADDPG."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._recipes.base import setting
from parl_algos._recipes.registry import register_recipe
from parl_algos._recipes.team import TeamReplayRecipe
from parl_algos._recipes.values import LEARNING_RATES, POSITIVE

if TYPE_CHECKING:
    from gymnasium import Space, spaces
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import ReplayAlgorithm


@register_recipe("maddpg")
@dataclass(frozen=True, kw_only=True)
class MADDPGRecipe(TeamReplayRecipe):
    """Multi-agent DDPG, for several agents with discrete or bounded continuous actions."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {
            "steps": 200_000,
            "num_envs": 8,
            "hidden_sizes": (64, 64),
            "gamma": 0.95,
            "tau": 0.01,
            "batch_size": 512,
            "warmup_steps": 10_000,
            "updates_per_step": 0.025,
            "memory_size": 300_000,
            "checkpoint_every": 50_000,
            "eval_every": 50_000,
            "eval_episodes": 100,
        },
        "init_from": {"uniform_warmup": False},
    }

    actor_lr: float = setting(3e-3, "Each actor's learning rate.", POSITIVE, search=LEARNING_RATES)
    critic_lr: float = setting(5e-3, "Each critic's.", POSITIVE, search=LEARNING_RATES)
    noise_sigma: float = setting(
        0.3, "The exploration noise of continuous actions, where they span [-1, 1].", POSITIVE
    )

    def build_model(self, observation_space: Space, action_space: Any, rng: Generator) -> Layer:
        """Return the ready :class:`~parl_algos.models.TeamActorQCritic`."""
        from parl_algos.models import TeamActorQCritic

        sizes = (64, 64) if self.hidden_sizes is None else self.hidden_sizes
        return TeamActorQCritic(observation_space, action_space, sizes, seed=rng)

    def build_algorithm(
        self, model: Layer, action_space: spaces.Dict, rng: Generator
    ) -> ReplayAlgorithm:
        """Return :class:`~parl_algos.algorithms.TeamMADDPG` on ``model``, with these settings."""
        from parl_algos.algorithms import TeamMADDPG

        return TeamMADDPG(
            model,
            action_space,
            gamma=self.gamma,
            tau=self.tau,
            actor_lr=self.actor_lr,
            critic_lr=self.critic_lr,
            noise_sigma=self.noise_sigma,
            seed=int(rng.integers(2**63)),
        )
