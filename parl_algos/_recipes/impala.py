"""The recipe of IMPALA."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._recipes.base import RAW_UNITS, lr_decay_setting, setting
from parl_algos._recipes.needs import optimizer_with_epsilon
from parl_algos._recipes.registry import register_recipe
from parl_algos._recipes.rollout import RolloutRecipe, entropy_setting
from parl_algos._recipes.values import (
    LEARNING_RATES,
    NOT_NEGATIVE,
    POSITIVE,
    count,
    number,
)
from parl_algos.errors import InputError

if TYPE_CHECKING:
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import RolloutAlgorithm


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
            lr_decay=self.lr_decay,
            entropy_coeff=self.entropy_coeff,
            max_grad_norm=self.max_grad_norm,
            adam_epsilon=self.adam_epsilon,
        )
