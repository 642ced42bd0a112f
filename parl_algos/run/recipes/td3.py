"""The recipes of the deterministic actors: DDPG, TD3 and TD7."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._base.messages import option
from parl_algos.run.recipes.base import input_options, setting, unused
from parl_algos.run.recipes.data import CloningTerm, ReplayDemoSettings
from parl_algos.run.recipes.needs import SHAPES_NETWORK, Setup
from parl_algos.run.recipes.registry import register_recipe
from parl_algos.run.recipes.replay import DeterministicRecipe, TanhActorRecipe, WithoutLSTM
from parl_algos.run.recipes.values import LEARNING_RATES, NOT_NEGATIVE, POSITIVE, count

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import OffPolicyAlgorithm


@register_recipe("ddpg")
@dataclass(frozen=True, kw_only=True)
class DDPGRecipe(CloningTerm, TanhActorRecipe):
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
            bc_alpha=self._bc_alpha(),
            saturation_penalty=self.saturation_penalty,
        )


@register_recipe("td3")
@dataclass(frozen=True, kw_only=True)
class TD3Recipe(ReplayDemoSettings, CloningTerm, TanhActorRecipe):
    """Twin delayed DDPG, for bounded continuous actions; with a data set, TD3+BC."""

    policy_noise: float = setting(0.2, "The noise on the target's action.", NOT_NEGATIVE)
    noise_clip: float = setting(0.5, "That noise is clipped to this size.", NOT_NEGATIVE)
    policy_freq: int = setting(2, "Critic updates for each actor update.", count())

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
            bc_alpha=self._bc_alpha(),
            saturation_penalty=self.saturation_penalty,
            seed=int(rng.integers(2**63)),
        )


def _played_episodes(name: str, setup: Setup) -> str | None:
    if not setup.asked[name] or vars(setup.recipe)["dataset"] is None:
        return None
    return (
        f"judges a policy by its training episodes, and a run on {option('dataset')} plays none. "
        "Leave it out."
    )


@register_recipe("td7")
@dataclass(frozen=True, kw_only=True)
class TD7Recipe(WithoutLSTM, CloningTerm, DeterministicRecipe):
    """TD3 with learned embeddings and priorities, for bounded continuous actions."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **DeterministicRecipe.defaults,
        "any": {
            **DeterministicRecipe.defaults["any"],
            "actor_lr": 3e-4,
            "critic_lr": 3e-4,
            "priority_exponent": 0.4,
        },
        "classic": {"hidden_sizes": (64, 64)},
        # Elsewhere one lucky start can set a score that no better policy ever beats.
        "mujoco": {
            **DeterministicRecipe.defaults["mujoco"],
            "warmup_steps": 25_000,
            "policy_checkpoints": True,
        },
        "dataset": {**DeterministicRecipe.defaults["dataset"], "policy_checkpoints": False},
    }

    tau: float = unused(0.005, "copies its targets whole, by target_every", acts_as_value=False)
    importance_exponent: float = unused(0.4, "does not correct for priorities", acts_as_value=False)
    any_image_layout: bool = unused(True, "takes no images")

    policy_checkpoints: bool = setting(
        False,
        "Evaluate and serve the policy whose training episodes went best, and not the latest.",
        needs=(*SHAPES_NETWORK, _played_episodes),
    )
    embedding_lr: float = setting(
        3e-4, "The embeddings' learning rate.", POSITIVE, search=LEARNING_RATES
    )
    policy_noise: float = setting(0.2, "The noise on the target's action.", NOT_NEGATIVE)
    noise_clip: float = setting(0.5, "That noise is clipped to this size.", NOT_NEGATIVE)
    policy_freq: int = setting(2, "Critic updates for each actor update.", count())
    target_every: int = setting(250, "Updates between renewals of targets and embeddings.", count())

    def build_model(self, observation_space: Space, action_space: Space, rng: Generator) -> Layer:
        """Return the built-in :class:`~parl_algos.models.EmbeddingActorQCritic`."""
        from parl_algos.models import EmbeddingActorQCritic

        sizes = (256, 256) if self.hidden_sizes is None else self.hidden_sizes
        return EmbeddingActorQCritic(
            observation_space,
            action_space,
            sizes,
            policy_checkpoints=self.policy_checkpoints,
            **input_options(self, observation_space),
            seed=rng,
        )

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return :class:`~parl_algos.algorithms.TD7` on ``model``, with these settings."""
        from parl_algos.algorithms import TD7

        return TD7(
            model,
            gamma=self.gamma,
            actor_lr=self.actor_lr,
            critic_lr=self.critic_lr,
            embedding_lr=self.embedding_lr,
            policy_noise=self.policy_noise,
            noise_clip=self.noise_clip,
            policy_freq=self.policy_freq,
            target_every=self.target_every,
            bc_alpha=self._bc_alpha(),
            seed=int(rng.integers(2**63)),
        )
