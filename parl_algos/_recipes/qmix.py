"""The recipe of QMIX."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._recipes.base import setting, unused
from parl_algos._recipes.needs import SHAPES_NETWORK
from parl_algos._recipes.registry import register_recipe
from parl_algos._recipes.team import TeamReplayRecipe
from parl_algos._recipes.values import LEARNING_RATES, POSITIVE, SHARE, count, optional
from parl_algos.errors import InputError

if TYPE_CHECKING:
    from gymnasium import Space, spaces
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.agents import Exploration
    from parl_algos.algorithms import ReplayAlgorithm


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

    tau: float = unused(0.005, "copies its target whole, by target_every", acts_as_value=False)
    batch_size: int = setting(32, "Episodes in one update.", count(), search=(16, 32, 64))
    mixer_size: int = setting(
        32, "The width of the ready mixer.", count(1, 4096), needs=SHAPES_NETWORK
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
        """Return the ready :class:`~parl_algos.models.TeamQNetwork`."""
        from parl_algos.models import TeamQNetwork

        sizes = (64,) if self.hidden_sizes is None else self.hidden_sizes
        return TeamQNetwork(
            observation_space, action_space, sizes, mixer_size=self.mixer_size, seed=rng
        )

    def build_algorithm(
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
