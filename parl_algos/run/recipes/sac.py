"""The recipes of SAC and its variants: TQC, CrossQ, OAC and CQL."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._base.messages import option
from parl_algos.errors import InputError
from parl_algos.run.recipes.base import input_options, setting, unused
from parl_algos.run.recipes.data import CloningTerm, ReplayDemoSettings
from parl_algos.run.recipes.needs import SHAPES_NETWORK, Setup
from parl_algos.run.recipes.registry import register_recipe
from parl_algos.run.recipes.replay import OffPolicyRecipe, WithoutLSTM
from parl_algos.run.recipes.rollout import MASKS_HELP
from parl_algos.run.recipes.values import NOT_NEGATIVE, SHARE, count, number, optional, sizes

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.algorithms import OffPolicyAlgorithm, ReplayAlgorithm


def _discrete_choices(name: str, setup: Setup) -> str | None:
    if setup.agent is None or setup.agent.as_actor().head.mask_size:
        return None
    return "would do nothing: this task has no discrete actions. Leave it out."


@register_recipe("sac")
@dataclass(frozen=True, kw_only=True)
class SACRecipe(ReplayDemoSettings, CloningTerm, OffPolicyRecipe):
    """Soft actor-critic, for any action space whose continuous parts are bounded."""

    model_options: ClassVar[Mapping[str, Any]] = {"stochastic": True}
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **OffPolicyRecipe.defaults,
        "discrete": {
            "steps": 100_000,
            "num_envs": 4,
            "updates_per_step": 0.25,
            "n_step": 3,
            "batch_size": 128,
            "hidden_sizes": (128, 128),
            "checkpoint_every": 25_000,
            "eval_every": 25_000,
        },
        "box2d": {"steps": 200_000, "checkpoint_every": 25_000, "eval_every": 25_000},
        "discrete_benchmark": {"normalize_obs": True, "normalize_reward": True},
    }

    alpha: float | None = setting(
        None, "A fixed temperature; unset or auto learns it.", optional(NOT_NEGATIVE, "auto")
    )
    action_masks: bool = setting(True, MASKS_HELP, needs=_discrete_choices)
    entropy_share: float = setting(
        0.3,
        "With discrete choices: the share of their most entropy that the temperature aims at.",
        SHARE,
        needs=_discrete_choices,
    )

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Refuse continuous actions without bounds. A subclass's own algorithm gets one ``Box``."""
        from parl_algos._base.nest import leaves
        from parl_algos.data.actions import choice_sizes
        from parl_algos.data.spaces import nest_of_space
        from parl_algos.ops.heads import action_head, is_bounded_box, refusal

        if type(self).build_algorithm is not SACRecipe.build_algorithm:
            super().check_spaces(observation_space, action_space)
        action_head(action_space)
        parts = leaves(nest_of_space(action_space))
        if not all(choice_sizes(part) or is_bounded_box(part) for part in parts):
            raise refusal(action_space, "SAC", "finite bounds on every Box of actions")

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return :class:`~parl_algos.algorithms.SAC` on ``model``, for a ``Box`` of actions."""
        from parl_algos.algorithms import SAC

        return SAC(model, tau=self.tau, **self._sac_options(rng))

    def _build_algorithm(
        self, model: Layer, action_space: Space, rng: Generator
    ) -> ReplayAlgorithm:
        from gymnasium.spaces import Box

        from parl_algos.algorithms import DiscreteSAC

        if isinstance(action_space, Box):
            return self.build_algorithm(model, rng)
        options = {"tau": self.tau, "entropy_share": self.entropy_share, **self._sac_options(rng)}
        return DiscreteSAC(model, action_space, **options)

    def _sac_options(self, rng: Generator) -> dict[str, Any]:
        return {
            "gamma": self.gamma,
            "alpha": "auto" if self.alpha is None else self.alpha,
            "actor_lr": self.actor_lr,
            "critic_lr": self.critic_lr,
            "bc_alpha": self._bc_alpha(),
            "seed": int(rng.integers(2**63)),
        }


@dataclass(frozen=True, kw_only=True)
class ContinuousSACRecipe(SACRecipe):
    """The base of SAC's variants, which take one bounded ``Box``."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = OffPolicyRecipe.defaults

    action_masks: bool = unused(True, "has no discrete actions", acts_as_value=False)
    entropy_share: float = unused(0.3, "has no discrete actions", acts_as_value=False)


@register_recipe("tqc")
@dataclass(frozen=True, kw_only=True)
class TQCRecipe(ContinuousSACRecipe):
    """Truncated quantile critics: SAC whose critics learn the return's distribution."""

    quantiles: int = setting(25, "The outputs of each critic.", count(2, 128), needs=SHAPES_NETWORK)
    dropped_quantiles: int = setting(
        2, "The highest that a target leaves out, for each critic.", search=(0, 1, 2, 5)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped_quantiles >= self.quantiles:
            raise InputError(
                f"{option('dropped_quantiles')} must be below {option('quantiles', self.quantiles)}"
                f", got {self.dropped_quantiles}"
            )

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return :class:`~parl_algos.algorithms.TQC` on ``model``, with these settings."""
        from parl_algos.algorithms import TQC

        options = self._sac_options(rng)
        return TQC(model, tau=self.tau, dropped_quantiles=self.dropped_quantiles, **options)

    def _model_options(self) -> Mapping[str, Any]:
        return {**self.model_options, "quantiles": self.quantiles}


@register_recipe("crossq")
@dataclass(frozen=True, kw_only=True)
class CrossQRecipe(WithoutLSTM, ContinuousSACRecipe):
    """CrossQ: SAC with wide, normalised critics and no target network."""

    tau: float = unused(0.005, "has no target network", acts_as_value=False)
    critic_sizes: tuple[int, ...] = setting(
        (512, 512),
        "The critics' hidden layers; the paper has 2048,2048.",
        sizes,
        needs=SHAPES_NETWORK,
    )
    policy_freq: int = setting(3, "Critic updates for each actor update.", count())
    renormalize_after: int = setting(100_000, "Updates with plain batch normalisation at first.")

    def build_model(self, observation_space: Space, action_space: Space, rng: Generator) -> Layer:
        """Return a :class:`~parl_algos.models.RenormalizedActorQCritic`."""
        from parl_algos.models import RenormalizedActorQCritic

        return RenormalizedActorQCritic(
            observation_space,
            action_space,
            (256, 256) if self.hidden_sizes is None else self.hidden_sizes,
            self.critic_sizes,
            any_image_layout=self.any_image_layout,
            **input_options(self, observation_space),
            seed=rng,
        )

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return :class:`~parl_algos.algorithms.CrossQ` on ``model``, with these settings."""
        from parl_algos.algorithms import CrossQ

        return CrossQ(
            model,
            policy_freq=self.policy_freq,
            renormalize_after=self.renormalize_after,
            **self._sac_options(rng),
        )


@register_recipe("oac")
@dataclass(frozen=True, kw_only=True)
class OACRecipe(ContinuousSACRecipe):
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
class CQLRecipe(WithoutLSTM, ContinuousSACRecipe):
    """Conservative Q-learning, for bounded continuous actions, from a data set."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **ContinuousSACRecipe.defaults,
        "classic": {"steps": 10_000, "hidden_sizes": (64, 64)},
        "mujoco": {
            **ContinuousSACRecipe.defaults["mujoco"],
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
