"""The recipes of the plain policy gradients: REINFORCE, A2C and IMPALA."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._base.checks import MOST_EPISODES
from parl_algos.errors import InputError
from parl_algos.run.recipes.base import RAW_UNITS, lr_decay_setting, setting, unused
from parl_algos.run.recipes.data import RolloutDemoSettings
from parl_algos.run.recipes.needs import optimizer_with_epsilon, part_of, same_as_initial_policy
from parl_algos.run.recipes.registry import register_recipe
from parl_algos.run.recipes.rollout import RolloutRecipe, entropy_setting
from parl_algos.run.recipes.values import (
    LEARNING_RATES,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    TRACE_DECAYS,
    count,
    names,
    number,
    size,
)

if TYPE_CHECKING:
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import RolloutAlgorithm


@register_recipe("reinforce")
@dataclass(frozen=True, kw_only=True)
class ReinforceRecipe(RolloutRecipe):
    """REINFORCE, for any action space."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {"steps": 200_000, "num_envs": 4},
    }

    rollout_steps: int = unused(1, "learns from whole episodes", acts_as_value=False)
    gae_lambda: float = unused(1.0, "learns from the returns that it has seen")
    lr: float = setting(2e-3, "The learning rate.", POSITIVE, search=LEARNING_RATES)
    episodes_per_update: int = setting(
        4, "Finished episodes in one update.", size(MOST_EPISODES), search=(2, 4, 8, 16)
    )
    baseline: bool = setting(
        False, "Subtract a learned value from the returns.", search=(False, True)
    )
    critic_only: tuple[str, ...] = setting(
        (),
        "Keys of the observation that only the baseline sees.",
        names,
        needs=(part_of("a learned baseline", "baseline", True), same_as_initial_policy),
    )
    normalize_returns: bool = setting(True, "Standardise each batch's returns, less any baseline.")

    @classmethod
    def _follow_copies(
        cls, defaults: dict[str, Any], copies: int, given: Mapping[str, Any]
    ) -> float:
        """Wait for an episode from each copy, or most would be played by older weights."""
        growth = max(copies / defaults["episodes_per_update"], 1.0)
        defaults["episodes_per_update"] = max(defaults["episodes_per_update"], copies)
        return growth

    def build_algorithm(self, model: Layer, rng: Generator) -> RolloutAlgorithm:
        """Return :class:`~parl_algos.algorithms.PolicyGradient` with these settings."""
        from parl_algos.algorithms import PolicyGradient

        return PolicyGradient(
            model,
            self.lr,
            episodes_per_update=self.episodes_per_update,
            baseline=self.baseline,
            normalize_returns=self.normalize_returns,
        )


@register_recipe("a2c")
@dataclass(frozen=True, kw_only=True)
class A2CRecipe(RolloutDemoSettings, RolloutRecipe):
    """Advantage actor-critic, for any action space."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {"steps": 300_000, "num_envs": 8},
        "continuous": {
            "steps": 1_000_000,
            "rollout_steps": 8,
            "gae_lambda": 0.9,
            "checkpoint_every": 100_000,
            "eval_every": 100_000,
        },
        "box2d": {
            "steps": 1_000_000,
            "num_envs": 16,
            "rollout_steps": 32,
            "gamma": 0.999,
            "gae_lambda": 0.98,
            "lr": 4e-3,
            "entropy_coeff": -0.01,
            "checkpoint_every": 100_000,
            "eval_every": 100_000,
        },
        "atari": {
            "steps": 10_000_000,
            "num_envs": 16,
            "center_frames": True,
            "lr_decay": False,
            "adam_epsilon": 3e-3,
            "entropy_coeff": -0.01,
            **RAW_UNITS,
            "clip_rewards": True,
            "life_ends_return": True,
            "checkpoint_every": 100_000,
            "eval_every": 500_000,
        },
        "recurrent": {"rollout_steps": 16},
    }

    rollout_steps: int = setting(
        5, "Steps of each copy in one update.", count(), search=(5, 8, 16, 32, 64)
    )
    lr: float = setting(7e-4, "The learning rate.", POSITIVE, search=LEARNING_RATES)
    lr_decay: bool = lr_decay_setting()
    adam_epsilon: float = setting(
        1e-3,
        "Adam's epsilon, for losses summed over the batch.",
        POSITIVE,
        needs=optimizer_with_epsilon,
    )
    max_grad_norm: float = setting(40.0, "Clip gradients to this global norm.", POSITIVE)
    gae_lambda: float = setting(
        1.0, "The decay of the advantage's trace.", SHARE, search=TRACE_DECAYS
    )
    vf_loss_coeff: float = setting(0.5, "The weight of the value loss.", NOT_NEGATIVE)
    entropy_coeff: float = entropy_setting()
    normalize_advantages: bool = setting(
        False, "Standardise each rollout's advantages.", search=(False, True)
    )

    def build_algorithm(self, model: Layer, rng: Generator) -> RolloutAlgorithm:
        """Return :class:`~parl_algos.algorithms.A2C` on ``model``, with these settings."""
        from parl_algos.algorithms import A2C

        return A2C(
            model,
            self.vf_loss_coeff,
            lr=self.lr,
            entropy_coeff=self.entropy_coeff,
            normalize_advantages=self.normalize_advantages,
            max_grad_norm=self.max_grad_norm,
            adam_epsilon=self.adam_epsilon,
        )


@register_recipe("impala")
@dataclass(frozen=True, kw_only=True)
class IMPALARecipe(RolloutRecipe):
    """IMPALA, for any action space; its collectors run ahead of the learner."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {"steps": 300_000},
        "continuous": {
            "steps": 1_000_000,
            "lr": 7e-4,
            "checkpoint_every": 100_000,
            "eval_every": 100_000,
        },
        "atari": {
            "steps": 10_000_000,
            "num_envs": 16,
            "rollout_steps": 20,
            "lr": 6e-4,
            "entropy_coeff": -0.01,
            "center_frames": True,
            **RAW_UNITS,
            "clip_rewards": True,
            "life_ends_return": True,
            "checkpoint_every": 100_000,
            "eval_every": 500_000,
        },
    }

    rollout_steps: int = setting(
        16, "Steps of each copy in a fragment; at least 2.", count(), search=(8, 16, 32, 64)
    )
    gae_lambda: float = setting(1.0, "Must be 1: V-trace's ratios cut the trace.", number(1, 1))
    max_policy_lag: int = setting(
        3, "With collectors: the most updates that their weights lack; 1 to 64.", count(1, 64)
    )
    lr: float = setting(1e-3, "The learning rate.", POSITIVE, search=LEARNING_RATES)
    lr_decay: bool = lr_decay_setting()
    adam_epsilon: float = setting(
        1e-3,
        "Adam's epsilon, for losses summed over the batch.",
        POSITIVE,
        needs=optimizer_with_epsilon,
    )
    max_grad_norm: float = setting(40.0, "Clip gradients to this global norm.", POSITIVE)
    vf_loss_coeff: float = setting(0.5, "The weight of the value loss.", NOT_NEGATIVE)
    entropy_coeff: float = entropy_setting()
    clip_rho_threshold: float = setting(1.0, "The largest ratio in the value's targets.", POSITIVE)
    clip_pg_rho_threshold: float = setting(1.0, "The largest ratio in the advantages.", POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rollout_steps < 2:
            raise InputError(
                "rollout_steps must be at least 2 for IMPALA, got 1: a fragment of one step has "
                "no trace. Raise it, or use a2c"
            )

    def _is_lagged(self) -> bool:
        return self.collectors > 0

    def build_algorithm(self, model: Layer, rng: Generator) -> RolloutAlgorithm:
        """Return :class:`~parl_algos.algorithms.IMPALA` on ``model``, with these settings."""
        from parl_algos.algorithms import IMPALA

        return IMPALA(
            model,
            sample_batch_steps=self.rollout_steps,
            gamma=self.gamma,
            vf_loss_coeff=self.vf_loss_coeff,
            clip_rho_threshold=self.clip_rho_threshold,
            clip_pg_rho_threshold=self.clip_pg_rho_threshold,
            lr=self.lr,
            entropy_coeff=self.entropy_coeff,
            max_grad_norm=self.max_grad_norm,
            adam_epsilon=self.adam_epsilon,
        )
