"""The recipes for several agents: MAPPO, MADDPG and QMIX."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos.errors import InputError
from parl_algos.run.recipes.base import input_options, setting, unused
from parl_algos.run.recipes.needs import SHAPES_NETWORK, same_as_initial_policy
from parl_algos.run.recipes.ppo import PPORecipe
from parl_algos.run.recipes.registry import register_recipe
from parl_algos.run.recipes.replay import ReplayRecipe, WithoutLSTM
from parl_algos.run.recipes.rollout import RolloutRecipe
from parl_algos.run.recipes.values import LEARNING_RATES, POSITIVE, SHARE, count, optional

if TYPE_CHECKING:
    from gymnasium import Space, spaces
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.agents import Exploration
    from parl_algos.algorithms import ReplayAlgorithm, RolloutAlgorithm


@dataclass(frozen=True, kw_only=True)
class TeamSettings:
    """Makes a recipe one for several agents. It goes first among the bases."""

    _for_teams: ClassVar[bool] = True

    clip_rewards: bool = unused(False, "learns from each agent's reward as it is")
    life_ends_return: bool = unused(False, "counts no lives")
    any_image_layout: bool = unused(True, "gives every image a CNN")


@dataclass(frozen=True, kw_only=True)
class TeamRolloutRecipe(TeamSettings, RolloutRecipe):
    """The settings of an algorithm that learns from the rollouts of several agents.

    A subclass defines :meth:`build_algorithm`. The built-in network is a
    :class:`~parl_algos.models.TeamActorCritic`.
    """

    center_frames: bool = unused(False, "does not centre frames")
    central_critic: bool = setting(
        True,
        "Let each critic see the global state, and not only its agent's observation.",
        needs=SHAPES_NETWORK,
    )

    def build_model(self, observation_space: Space, action_space: Any, rng: Generator) -> Layer:
        """Return a :class:`~parl_algos.models.TeamActorCritic`."""
        from parl_algos.models import TeamActorCritic

        return TeamActorCritic(
            observation_space,
            action_space,
            (64, 64) if self.hidden_sizes is None else self.hidden_sizes,
            central_critic=self.central_critic,
            initial_log_std=self.initial_log_std,
            lstm_size=self.lstm_size if self.recurrent else None,
            **input_options(self, observation_space),
            seed=rng,
        )


@dataclass(frozen=True, kw_only=True)
class TeamReplayRecipe(TeamSettings, WithoutLSTM, ReplayRecipe):
    """The settings of an algorithm for several agents that learns from one replay memory.

    A subclass defines :meth:`build_model` and :meth:`build_algorithm`.
    """

    her_goals: int = unused(0, "relabels no goals")
    dataset: str | None = unused(None, "learns only from its own play")
    action_space: str | None = unused(None, "has no data set")
    held_out: float = unused(0.0, "has no data set")
    strict_rows: bool = unused(True, "has no data set or hindsight", acts_as_value=False)

    def build_algorithm(  # type: ignore[override]
        self, model: Layer, action_space: spaces.Dict, rng: Generator
    ) -> ReplayAlgorithm:
        """Return the algorithm on ``model``, for these actions by agent."""
        raise NotImplementedError(f"{type(self).__name__} does not define build_algorithm")

    def _build_algorithm(self, model: Layer, action_space: Any, rng: Generator) -> ReplayAlgorithm:
        return self.build_algorithm(model, action_space, rng)


@register_recipe("mappo")
@dataclass(frozen=True, kw_only=True)
class MAPPORecipe(TeamRolloutRecipe, PPORecipe):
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
        "game": {"gamma": 0.99, "board_channels": 32},
    }

    pool_size: int = unused(
        12, "gives each player a policy, and keeps no pool", acts_as_value=False
    )
    pool_share: float = unused(0.25, "keeps no pool of opponents", acts_as_value=False)
    snapshot_every: int = unused(50_000, "keeps no pool of opponents", acts_as_value=False)
    demos: str | None = unused(None, "learns only from its own play")
    demo_updates: int = unused(0, "takes no demos")
    normalize_values: bool = setting(
        True, "Let the critic learn standardised returns.", needs=same_as_initial_policy
    )

    def build_algorithm(self, model: Layer, rng: Generator) -> RolloutAlgorithm:
        """Return :class:`~parl_algos.algorithms.MAPPO` on ``model``, with these settings."""
        from parl_algos.algorithms import MAPPO

        return MAPPO(model, normalize_values=self.normalize_values, **self._ppo_options(rng))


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
        """Return the built-in :class:`~parl_algos.models.TeamActorQCritic`."""
        from parl_algos.models import TeamActorQCritic

        sizes = (64, 64) if self.hidden_sizes is None else self.hidden_sizes
        return TeamActorQCritic(
            observation_space,
            action_space,
            sizes,
            **input_options(self, observation_space),
            seed=rng,
        )

    def build_algorithm(  # type: ignore[override]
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


@register_recipe("qmix")
@dataclass(frozen=True, kw_only=True)
class QMIXRecipe(TeamReplayRecipe):
    """QMIX, for several recurrent agents with discrete actions and one common goal."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {
            "steps": 200_000,
            "num_envs": 8,
            "hidden_sizes": (64,),
            "gamma": 0.95,
            "updates_per_step": 0.02,
            "memory_size": 125_000,
            "checkpoint_every": 50_000,
            "eval_every": 50_000,
            "eval_episodes": 100,
        },
        "init_from": {"uniform_warmup": False, "epsilon_start": 0.05},
    }

    recurrent: bool = unused(True, "is always recurrent")
    n_step: int = unused(1, "learns from whole episodes, by td_lambda")
    priority_exponent: float = unused(0.0, "samples episodes uniformly")
    importance_exponent: float = unused(0.4, "samples episodes uniformly", acts_as_value=False)
    tau: float = unused(0.005, "copies its target whole, by target_every", acts_as_value=False)
    batch_size: int = setting(32, "Episodes in one update.", count(), search=(16, 32, 64))
    mixer_size: int = setting(
        32, "The width of the built-in mixer.", count(1, 4096), needs=SHAPES_NETWORK
    )
    double_q: bool = setting(True, "Let the model choose the actions that the target values.")
    td_lambda: float = setting(
        0.7, "The targets are λ-returns with this λ.", SHARE, search=(0.0, 0.4, 0.7, 0.9)
    )
    lr: float = setting(1e-3, "The learning rate.", POSITIVE, search=LEARNING_RATES)
    max_grad_norm: float | None = setting(
        10.0, "Clip gradients to this global norm.", optional(POSITIVE)
    )
    target_every: int = setting(
        100, "Updates between copies to the target.", count(), search=(30, 100, 300)
    )
    epsilon_start: float = setting(1.0, "Each agent's first chance of a uniform action.", SHARE)
    epsilon_end: float = setting(0.05, "The last one.", SHARE)
    epsilon_steps: int | None = setting(
        None, "The steps over which it falls; by default a fifth of all.", optional(count(), "auto")
    )

    @classmethod
    def _settle(cls, settings: dict[str, Any], given: Mapping[str, Any]) -> None:
        super()._settle(settings, given)
        # Stored as a number, so that a resume with more steps does not explore anew.
        settings["epsilon_steps"] = settings["epsilon_steps"] or max(settings["steps"] // 5, 1)

    def check_spaces(self, observation_space: Space, action_space: Any) -> None:
        """Refuse an agent whose actions are not ``Discrete``."""
        from gymnasium.spaces import Discrete

        for name, part in action_space.items():
            if not isinstance(part, Discrete):
                raise InputError(
                    f"QMIX needs one Discrete action for each agent, but {name!r} has {part}. "
                    "Use mappo or, for a bounded Box, maddpg."
                )

    def build_model(self, observation_space: Space, action_space: Any, rng: Generator) -> Layer:
        """Return the built-in :class:`~parl_algos.models.TeamQNetwork`."""
        from parl_algos.models import TeamQNetwork

        sizes = (64,) if self.hidden_sizes is None else self.hidden_sizes
        return TeamQNetwork(
            observation_space,
            action_space,
            sizes,
            mixer_size=self.mixer_size,
            **input_options(self, observation_space),
            seed=rng,
        )

    def build_algorithm(  # type: ignore[override]
        self, model: Layer, action_space: spaces.Dict, rng: Generator
    ) -> ReplayAlgorithm:
        """Return :class:`~parl_algos.algorithms.TeamQMIX` on ``model``, with these settings."""
        from parl_algos.algorithms import TeamQMIX

        return TeamQMIX(
            model,
            action_space,
            double_q=self.double_q,
            gamma=self.gamma,
            lr=self.lr,
            clip_grad_norm=self.max_grad_norm,
            target_every=self.target_every,
            td_lambda=self.td_lambda,
        )

    def build_exploration(self) -> Exploration:
        """Return an :class:`~parl_algos.agents.EpsilonGreedy` in which each agent decides alone."""
        from parl_algos.agents import EpsilonGreedy

        steps = self.epsilon_steps or max(self.steps // 5, 1)
        return EpsilonGreedy(self.epsilon_start, self.epsilon_end, steps, each_part=True)
