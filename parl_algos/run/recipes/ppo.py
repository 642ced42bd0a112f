"""The recipe of PPO."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._base.checks import MOST_REPEATS
from parl_algos._base.messages import option
from parl_algos.errors import InputError
from parl_algos.run.recipes.base import RAW_UNITS, lr_decay_setting, setting
from parl_algos.run.recipes.data import RolloutDemoSettings
from parl_algos.run.recipes.games import GAME, SelfPlaySettings
from parl_algos.run.recipes.needs import Setup, optimizer_with_epsilon
from parl_algos.run.recipes.registry import register_recipe
from parl_algos.run.recipes.rollout import RolloutRecipe, entropy_setting
from parl_algos.run.recipes.values import (
    LEARNING_RATES,
    NOT_NEGATIVE,
    POSITIVE,
    count,
    optional,
    size,
)

if TYPE_CHECKING:
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import RolloutAlgorithm


def _whole_sequences(name: str, setup: Setup) -> str | None:
    if setup.agent is None:
        return None
    if not setup.agent.as_actor().state_size:
        if "recurrent" in setup.asked:
            return None
        return (
            f"is for a network with a state, and this run has none. Add {option('recurrent', True)}"
            ", or leave it out."
        )
    for limit in ("rollout_steps", "batch_size"):
        most = vars(setup.recipe)[limit]
        if setup.asked[name] > most:
            return f"would be cut to {option(limit, most)}. Lower it, or raise {option(limit)}."
    return None


@register_recipe("ppo")
@dataclass(frozen=True, kw_only=True)
class PPORecipe(RolloutDemoSettings, SelfPlaySettings, RolloutRecipe):
    """Proximal policy optimisation, for any action space."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {"steps": 200_000},
        # With less, a choice is often settled by noise, before its reward has been found.
        "discrete": {"entropy_coeff": -0.1},
        "classic": {"steps": 100_000, "entropy_coeff": 0.0},
        "box2d": {
            "steps": 1_000_000,
            "num_envs": 16,
            "rollout_steps": 256,
            "gamma": 0.999,
            "gae_lambda": 0.98,
            "entropy_coeff": -0.01,
            "checkpoint_every": 100_000,
            "eval_every": 100_000,
        },
        "mujoco": {
            "steps": 1_000_000,
            "rollout_steps": 256,
            "batch_size": 64,
            "lr": 3e-4,
            "initial_log_std": -1.0,  # With more noise, HalfCheetah often settles on a slow gait.
            "normalize_advantages": False,
            "recompute_advantages": True,
            "checkpoint_every": 100_000,
            "eval_every": 100_000,
        },
        # Moves are judged mostly by the position after them, and kept varied: a policy that has
        # seen only its own favourite lines loses to any beginner who leaves them.
        "game": {
            **GAME,
            "steps": 600_000,
            "num_envs": 64,
            "rollout_steps": 32,
            "epochs": 3,
            "hidden_sizes": (128,),
            "lr": 2e-3,
            "gamma": 0.9,
            "gae_lambda": 0.5,
            "entropy_coeff": -0.2,
            "checkpoint_every": 50_000,
            "eval_every": 50_000,
        },
        "atari": {
            "steps": 10_000_000,
            "epochs": 4,
            "lr": 2.5e-4,
            "clip_param": 0.1,
            "clip_value_loss": True,
            "entropy_coeff": -0.01,
            "center_frames": True,
            **RAW_UNITS,
            "clip_rewards": True,
            "life_ends_return": True,
            "checkpoint_every": 100_000,
            "eval_every": 500_000,
        },
        "demos": {"gae_lambda": 0.8},  # The value is fitted from the start, so trust it sooner.
    }

    batch_size: int = setting(
        256, "Rows in one minibatch; at most the rollout's.", count(), search=(64, 128, 256)
    )
    epochs: int = setting(10, "Passes over each rollout.", size(MOST_REPEATS), search=(4, 10, 20))
    sequence_length: int = setting(
        16, "With an LSTM: steps that gradients flow back.", count(), needs=_whole_sequences
    )
    lr: float = setting(1e-3, "The learning rate.", POSITIVE, search=LEARNING_RATES)
    lr_decay: bool = lr_decay_setting()
    adam_epsilon: float = setting(1e-5, "Adam's epsilon.", POSITIVE, needs=optimizer_with_epsilon)
    max_grad_norm: float = setting(0.5, "Clip gradients to this global norm.", POSITIVE)
    clip_param: float = setting(
        0.2, "How far the probability ratio may leave 1.", POSITIVE, search=(0.1, 0.2, 0.3)
    )
    clip_decay: bool = setting(False, "Let that range fall linearly to 0.")
    clip_value_loss: bool = setting(False, "Clip the value's change to that range too.")
    target_kl: float | None = setting(
        None, "End an update once the approximate KL exceeds 1.5 times this.", optional(POSITIVE)
    )
    vf_loss_coeff: float = setting(0.5, "The weight of the value loss.", NOT_NEGATIVE)
    entropy_coeff: float = entropy_setting()
    normalize_advantages: bool = setting(True, "Standardise each minibatch's advantages.")
    recompute_advantages: bool = setting(False, "Estimate the advantages anew in each epoch.")

    def __post_init__(self) -> None:
        super().__post_init__()
        rows = self.num_envs * self.rollout_steps
        if self.batch_size > rows:
            raise InputError(
                f"batch_size must be at most the rollout's {rows} rows (num_envs {self.num_envs} "
                f"times rollout_steps {self.rollout_steps}), got {self.batch_size}"
            )

    @classmethod
    def _follow_copies(
        cls, defaults: dict[str, Any], copies: int, given: Mapping[str, Any]
    ) -> float:
        """Double the minibatch for each fourfold rollout. A large one needs fewer passes."""
        growth = super()._follow_copies(defaults, copies, given)
        doublings = int(math.log2(growth) / 2)
        defaults["batch_size"] *= 2**doublings
        if doublings:
            defaults["epochs"] = min(defaults["epochs"], 4)
        return growth

    @classmethod
    def _settle(cls, settings: dict[str, Any], given: Mapping[str, Any]) -> None:
        if "batch_size" not in given:
            rows = settings["num_envs"] * settings["rollout_steps"]
            settings["batch_size"] = min(settings["batch_size"], rows)

    def build_algorithm(self, model: Layer, rng: Generator) -> RolloutAlgorithm:
        """Return :class:`~parl_algos.algorithms.PPO` on ``model``, with these settings."""
        from parl_algos.algorithms import PPO

        return PPO(model, **self._ppo_options(rng))

    def _ppo_options(self, rng: Generator) -> dict[str, Any]:
        return {
            "clip_param": self.clip_param,
            "value_loss_coef": self.vf_loss_coeff,
            "entropy_coef": -self.entropy_coeff,
            "initial_lr": self.lr,
            "eps": self.adam_epsilon,
            "max_grad_norm": self.max_grad_norm,
            "use_clipped_value_loss": self.clip_value_loss,
            "norm_adv": self.normalize_advantages,
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "sequence_length": self.sequence_length,
            "target_kl": self.target_kl,
            "clip_global_norm": True,
            "clip_decay": self.clip_decay,
            "recompute_advantages": self.recompute_advantages,
            "seed": int(rng.integers(2**63)),
        }
