"""The recipe of DQN."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos.run.recipes.base import RAW_UNITS, input_options, lr_decay_setting, setting, unused
from parl_algos.run.recipes.data import ReplayDemoSettings, has_recorded_data, with_recorded_data
from parl_algos.run.recipes.games import GAME, SelfPlaySettings
from parl_algos.run.recipes.needs import SHAPES_NETWORK, optimizer_with_epsilon
from parl_algos.run.recipes.registry import register_recipe
from parl_algos.run.recipes.replay import ReplayRecipe, WithoutLSTM, algorithm_name
from parl_algos.run.recipes.rollout import CENTER_HELP
from parl_algos.run.recipes.values import (
    LEARNING_RATES,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    count,
    optional,
)

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.agents import Exploration
    from parl_algos.algorithms import ReplayAlgorithm


@register_recipe("dqn")
@dataclass(frozen=True, kw_only=True)
class DQNRecipe(ReplayDemoSettings, SelfPlaySettings, ReplayRecipe):
    """Deep Q-learning, for one discrete choice; double and dueling by default."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {
            "steps": 100_000,
            "num_envs": 4,
            "batch_size": 128,
            "updates_per_step": 0.25,
            "memory_size": 100_000,
            "n_step": 3,
            "tau": 1.0,
        },
        "classic": {"hidden_sizes": (64, 64), "n_step": 5},
        "box2d": {
            "steps": 300_000,
            "gamma": 0.995,
            "checkpoint_every": 50_000,
            "eval_every": 50_000,
        },
        "game": {
            **GAME,
            "steps": 500_000,
            "num_envs": 64,
            "hidden_sizes": (128,),
            "updates_per_step": 1 / 16,
            "gamma": 0.9,
            "n_step": 1,
            "epsilon_end": 0.2,
            "checkpoint_every": 50_000,
            "eval_every": 50_000,
        },
        "atari": {
            "steps": 10_000_000,
            "num_envs": 8,
            "batch_size": 64,
            "updates_per_step": 0.125,
            "warmup_steps": 10_000,
            "lr": 1e-4,
            "lr_decay": False,
            "adam_epsilon": 1.5e-4,
            "target_every": 500,
            "epsilon_steps": 250_000,
            "epsilon_end": 0.01,
            "center_frames": True,
            **RAW_UNITS,
            "clip_rewards": True,
            "life_ends_return": True,
            "checkpoint_every": 50_000,
            "eval_every": 500_000,
        },
        "benchmark": RAW_UNITS,
        "hindsight": {"n_step": 1, "gamma": 0.95},
        "dataset": {"normalize_obs": True, "epsilon_start": 0.01},
        "no_env": {"held_out": 0.1},
        "demos": {"uniform_warmup": False, "warmup_steps": 250, "epsilon_start": 0.05},
        "init_from": {"uniform_warmup": False, "epsilon_start": 0.05},
    }

    critic_only: tuple[str, ...] = unused((), "acts by its Q values, and has no critic beside them")
    double_q: bool = setting(True, "Let the model choose the action that the target values.")
    dueling: bool = setting(True, "Give the built-in network a dueling head.", needs=SHAPES_NETWORK)
    center_frames: bool = setting(False, CENTER_HELP, needs=SHAPES_NETWORK)
    huber: bool = setting(True, "Use Huber's loss in the place of the squared error.")
    lr: float = setting(1e-3, "The learning rate.", POSITIVE, search=LEARNING_RATES)
    lr_decay: bool = lr_decay_setting()
    adam_epsilon: float = setting(1e-8, "Adam's epsilon.", POSITIVE, needs=optimizer_with_epsilon)
    max_grad_norm: float | None = setting(
        10.0, "Clip gradients to this global norm.", optional(POSITIVE)
    )
    target_every: int = setting(
        100, "Updates between moves of the target.", count(), search=(30, 100, 300, 1000)
    )
    cql_weight: float | None = setting(
        1.0,
        "With a data set or demos: the weight of CQL's penalty on unlogged actions, or none.",
        optional(NOT_NEGATIVE),
        needs=with_recorded_data,
    )
    epsilon_start: float = setting(1.0, "The first chance of a uniformly drawn action.", SHARE)
    epsilon_end: float = setting(
        0.05, "The last one.", SHARE, search={"low": 0.005, "high": 0.2, "log": True}
    )
    epsilon_steps: int | None = setting(
        None,
        "The steps over which it falls; by default at most a fifth of all.",
        optional(count(), "auto"),
    )

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Refuse actions that are not ``Discrete``."""
        from gymnasium.spaces import Discrete

        from parl_algos.ops.heads import refusal

        if not isinstance(action_space, Discrete):
            raise refusal(action_space, algorithm_name(self), "one Discrete action")

    def build_model(self, observation_space: Space, action_space: Space, rng: Generator) -> Layer:
        """Return the built-in :class:`~parl_algos.models.QNetwork`."""
        from parl_algos.models import QNetwork

        return QNetwork(
            observation_space,
            action_space,
            self.hidden_sizes,
            dueling=self.dueling,
            quantiles=vars(self).get("quantiles", 1),
            center_frames=self.center_frames,
            any_image_layout=self.any_image_layout,
            encoder=input_options(self, observation_space)["encoder"],
            seed=rng,
        )

    def build_algorithm(self, model: Layer, rng: Generator) -> ReplayAlgorithm:
        """Return :class:`~parl_algos.algorithms.DQN` or, with ``double_q``, its double form."""
        from parl_algos.algorithms import DDQN, DQN

        kind = DDQN if self.double_q else DQN
        return kind(model, self.gamma, self.lr, huber=self.huber, **self._dqn_options())

    def _dqn_options(self) -> dict[str, Any]:
        return {
            "target_every": self.target_every,
            "tau": self.tau,
            "adam_epsilon": self.adam_epsilon,
            "max_grad_norm": self.max_grad_norm,
            "cql_weight": self.cql_weight if has_recorded_data(self) else None,
        }

    def build_exploration(self) -> Exploration:
        """Return an :class:`~parl_algos.agents.EpsilonGreedy`."""
        from parl_algos.agents import EpsilonGreedy

        steps = self.epsilon_steps or max(self.steps // 5, 1)
        return EpsilonGreedy(self.epsilon_start, self.epsilon_end, steps)

    @classmethod
    def _settle(cls, settings: dict[str, Any], given: Mapping[str, Any]) -> None:
        super()._settle(settings, given)
        # Stored as a number, so that a resume with more steps does not explore anew.
        if not given.get("epsilon_steps"):
            share = max(settings["steps"] // 5, 1)
            is_auto = "epsilon_steps" in given or settings["epsilon_steps"] is None
            settings["epsilon_steps"] = share if is_auto else min(settings["epsilon_steps"], share)


@register_recipe("qrdqn")
@dataclass(frozen=True, kw_only=True)
class QRDQNRecipe(WithoutLSTM, DQNRecipe):
    """Quantile regression DQN, for one discrete choice: it learns the return's distribution."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **DQNRecipe.defaults,
        "classic": {"hidden_sizes": (128, 128)},
        "box2d": {**DQNRecipe.defaults["box2d"], "steps": 200_000, "hidden_sizes": (128, 128)},
        "benchmark": {},
    }

    huber: bool = unused(True, "has the quantile Huber loss")
    quantiles: int = setting(32, "Of each action's return.", count(2, 1024), needs=SHAPES_NETWORK)

    def build_algorithm(self, model: Layer, rng: Generator) -> ReplayAlgorithm:
        """Return :class:`~parl_algos.algorithms.QRDQN` on ``model``, with these settings."""
        from parl_algos.algorithms import QRDQN

        return QRDQN(model, self.gamma, self.lr, double_q=self.double_q, **self._dqn_options())
