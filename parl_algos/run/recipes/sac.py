"""The recipes of SAC and its variants, OAC and CQL."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._base.messages import option
from parl_algos.errors import InputError
from parl_algos.run.recipes.base import setting, unused
from parl_algos.run.recipes.data import CloningTerm, ReplayDemoSettings
from parl_algos.run.recipes.registry import register_recipe
from parl_algos.run.recipes.replay import OffPolicyRecipe, WithoutLSTM
from parl_algos.run.recipes.values import NOT_NEGATIVE, number, optional

if TYPE_CHECKING:
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import OffPolicyAlgorithm


@register_recipe("sac")
@dataclass(frozen=True, kw_only=True)
class SACRecipe(ReplayDemoSettings, CloningTerm, OffPolicyRecipe):
    """Soft actor-critic, for bounded continuous actions."""

    model_options: ClassVar[Mapping[str, Any]] = {"stochastic": True}

    alpha: float | None = setting(
        None, "A fixed temperature; unset or auto learns it.", optional(NOT_NEGATIVE, "auto")
    )

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return :class:`~parl_algos.algorithms.SAC` on ``model``, with these settings."""
        from parl_algos.algorithms import SAC

        return SAC(
            model,
            gamma=self.gamma,
            tau=self.tau,
            alpha="auto" if self.alpha is None else self.alpha,
            actor_lr=self.actor_lr,
            critic_lr=self.critic_lr,
            bc_alpha=self._bc_alpha(),
            seed=int(rng.integers(2**63)),
        )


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
            bc_alpha=self._bc_alpha(),
            actor_lr=self.actor_lr,
            critic_lr=self.critic_lr,
            seed=int(rng.integers(2**63)),
        )


@register_recipe("cql")
@dataclass(frozen=True, kw_only=True)
class CQLRecipe(WithoutLSTM, SACRecipe):
    """Conservative Q-learning, for bounded continuous actions, from a data set."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **SACRecipe.defaults,
        "classic": {"steps": 10_000, "hidden_sizes": (64, 64)},
        "mujoco": {
            **SACRecipe.defaults["mujoco"],
            "hidden_sizes": (256, 256, 256),
            "actor_lr": 1e-4,
            "critic_lr": 3e-4,
            "policy_eval_start": 40_000,
        },
    }

    bc_alpha: float | None = unused(None, "stays near the data by its critics")
    demos: str | None = unused(None, "plays no steps")
    demo_updates: int = unused(0, "takes no demos")
    demo_half_life: int = unused(1, "takes no demos", acts_as_value=False)

    min_q_weight: float = setting(
        5.0, "The weight of the penalty on unseen actions.", NOT_NEGATIVE, search=(0.2, 1, 5, 10)
    )
    lagrange_thresh: float | None = setting(
        None, "Learn a multiplier that holds the penalty at this size.", optional(number())
    )
    policy_eval_start: int = setting(
        0, "Before this update, the actor only clones; by default at most a fifth of all."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset is None:
            raise InputError(
                f"cql learns from recorded data alone: add {option('dataset', 'FILE')}. To learn "
                "online, use sac"
            )

    @classmethod
    def _settle(cls, settings: dict[str, Any], given: Mapping[str, Any]) -> None:
        super()._settle(settings, given)
        if "policy_eval_start" not in given:  # Or a short run would do nothing but clone.
            share = settings["steps"] // 5
            settings["policy_eval_start"] = min(settings["policy_eval_start"], share)

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return :class:`~parl_algos.algorithms.CQL` on ``model``, with these settings."""
        from parl_algos.algorithms import CQL

        return CQL(
            model,
            gamma=self.gamma,
            tau=self.tau,
            actor_lr=self.actor_lr,
            critic_lr=self.critic_lr,
            policy_eval_start=self.policy_eval_start,
            with_automatic_entropy_tuning=self.alpha is None,
            with_lagrange=self.lagrange_thresh is not None,
            lagrange_thresh=self.lagrange_thresh or 0.0,
            min_q_weight=self.min_q_weight,
            alpha=self.alpha or 0.0,
            seed=int(rng.integers(2**63)),
        )
