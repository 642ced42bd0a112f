"""The recipes that learn from logs alone: BC and IQL."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._base.messages import option
from parl_algos.errors import InputError
from parl_algos.run.recipes.base import input_options, lr_decay_setting, setting, unused
from parl_algos.run.recipes.registry import register_recipe
from parl_algos.run.recipes.replay import ReplayRecipe, WithoutLSTM, algorithm_name
from parl_algos.run.recipes.values import LEARNING_RATES, NOT_NEGATIVE, POSITIVE, SHARE

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import ReplayAlgorithm

_PLAYS_NOTHING = "plays no steps"


@dataclass(frozen=True, kw_only=True)
class OfflineRecipe(WithoutLSTM, ReplayRecipe):
    """The settings of an algorithm that needs a data set, and takes any action space."""

    num_envs: int = unused(1, _PLAYS_NOTHING)
    subprocesses: bool = unused(False, _PLAYS_NOTHING)
    collectors: int = unused(0, _PLAYS_NOTHING)
    max_policy_lag: int | None = unused(None, _PLAYS_NOTHING)
    warmup_steps: int = unused(0, _PLAYS_NOTHING)
    uniform_warmup: bool = unused(False, _PLAYS_NOTHING)
    updates_per_step: float = unused(1.0, "takes one update for a step")
    memory_size: int = unused(1, "holds the whole data set", acts_as_value=False)
    her_goals: int = unused(0, "relabels no goals")
    clip_rewards: bool = unused(False, "learns the rows as they are")
    life_ends_return: bool = unused(False, "learns the rows as they are")
    any_image_layout: bool = unused(True, "gives every image a CNN")
    lr_decay: bool = lr_decay_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset is None:
            raise InputError(
                f"{algorithm_name(self).lower()} learns from recorded data alone: add "
                f"{option('dataset', 'FILE')}"
            )

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Refuse an action space that has no :class:`~parl_algos.agents.ActionHead`."""
        from parl_algos.agents import action_head

        action_head(action_space)

    def build_algorithm(  # type: ignore[override]
        self, model: Layer, action_space: Space, rng: Generator
    ) -> ReplayAlgorithm:
        """Return the algorithm on ``model``, for these actions."""
        raise NotImplementedError(f"{type(self).__name__} does not define build_algorithm")

    def _build_algorithm(
        self, model: Layer, action_space: Space, rng: Generator
    ) -> ReplayAlgorithm:
        return self.build_algorithm(model, action_space, rng)


@register_recipe("bc")
@dataclass(frozen=True, kw_only=True)
class BCRecipe(OfflineRecipe):
    """Behaviour cloning, for any action space, from a data set that needs no rewards."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {"steps": 10_000, "held_out": 0.1, "eval_every": 5000},
    }

    tau: float = unused(0.005, "has no critic", acts_as_value=False)
    n_step: int = unused(1, "has no critic")
    priority_exponent: float = unused(0.0, "has no TD errors")
    importance_exponent: float = unused(0.4, "has no TD errors", acts_as_value=False)
    lr: float = setting(1e-3, "The learning rate.", POSITIVE, search=LEARNING_RATES)

    def build_model(self, observation_space: Space, action_space: Space, rng: Generator) -> Layer:
        """Return an :class:`~parl_algos.models.ActorCritic`, so that PPO or A2C can go on."""
        from parl_algos.models import ActorCritic

        return ActorCritic(
            observation_space,
            action_space,
            self.hidden_sizes,
            any_image_layout=True,
            **input_options(self, observation_space),
            seed=rng,
        )

    def build_algorithm(  # type: ignore[override]
        self, model: Layer, action_space: Space, rng: Generator
    ) -> ReplayAlgorithm:
        """Return :class:`~parl_algos.algorithms.BC` on ``model``, with these settings."""
        from parl_algos.algorithms import BC

        return BC(model, action_space, self.lr, gamma=self.gamma)


@register_recipe("iql")
@dataclass(frozen=True, kw_only=True)
class IQLRecipe(OfflineRecipe):
    """Implicit Q-learning, for any action space: a better policy than that of a data set."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {
            "steps": 30_000,
            "hidden_sizes": (64, 64),
            "tau": 0.02,
            "held_out": 0.1,
            "eval_every": 5000,
        },
        "mujoco": {
            "steps": 1_000_000,
            "hidden_sizes": (256, 256),
            "tau": 0.005,
            "actor_lr": 3e-4,
            "critic_lr": 3e-4,
            "eval_every": 10_000,
        },
    }

    actor_lr: float = setting(2e-3, "The policy's learning rate.", POSITIVE, search=LEARNING_RATES)
    critic_lr: float = setting(2e-3, "That of Q and of V.", POSITIVE, search=LEARNING_RATES)
    expectile: float = setting(
        0.7, "Of the logged actions' Q, which V learns.", SHARE, search=(0.7, 0.8, 0.9)
    )
    temperature: float = setting(
        3.0, "How strongly better actions are preferred; 0 clones.", NOT_NEGATIVE, search=(1, 3, 10)
    )
    normalize_advantages: bool = setting(True, "Divide each batch's advantages by their size.")
    max_weight: float = setting(100.0, "The most that a row weighs in the policy's loss.", POSITIVE)

    def build_model(self, observation_space: Space, action_space: Space, rng: Generator) -> Layer:
        """Return an :class:`~parl_algos.models.ActorValueQCritic`."""
        from parl_algos.models import ActorValueQCritic

        sizes = (256, 256) if self.hidden_sizes is None else self.hidden_sizes
        return ActorValueQCritic(
            observation_space,
            action_space,
            sizes,
            **input_options(self, observation_space),
            seed=rng,
        )

    def build_algorithm(  # type: ignore[override]
        self, model: Layer, action_space: Space, rng: Generator
    ) -> ReplayAlgorithm:
        """Return :class:`~parl_algos.algorithms.IQL` on ``model``, with these settings."""
        from parl_algos.algorithms import IQL

        return IQL(
            model,
            action_space,
            self.gamma,
            self.tau,
            self.actor_lr,
            self.critic_lr,
            expectile=self.expectile,
            temperature=self.temperature,
            max_weight=self.max_weight,
            normalize_advantages=self.normalize_advantages,
        )
