"""What the recipes of on-policy algorithms share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parl_algos._base.checks import MOST_COPIES
from parl_algos._base.messages import option
from parl_algos.run.recipes.base import RAW_UNITS, Recipe, agent_options, input_options, setting
from parl_algos.run.recipes.needs import HAS_LSTM, SHAPES_LSTM, SHAPES_NETWORK, Setup
from parl_algos.run.recipes.values import ENTROPY_WEIGHTS, SHARE, TRACE_DECAYS, count, size

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.agents import PolicyAgent
    from parl_algos.algorithms import RolloutAlgorithm

_SHORTEST_ROLLOUT = 32

CENTER_HELP = "Let the built-in CNN subtract the game's background."
RECURRENT_HELP = "Give the built-in network an LSTM."
MASKS_HELP = "Use the action masks that the environment offers."


def entropy_setting() -> Any:
    """Declare ``entropy_coeff``."""

    def not_positive(name: str, setup: Setup) -> str | None:
        # Such a weight was copied, with its sign, from a library where positive rewards.
        weight = setup.asked[name]
        if weight <= 0:
            return None
        return (
            "would punish entropy, and the policy would stop exploring. To reward it, give "
            f"{option(name, -weight)}."
        )

    meaning = "The entropy's weight in the loss: 0, or negative to reward it."
    return setting(0.0, meaning, search=ENTROPY_WEIGHTS, needs=not_positive)


@dataclass(frozen=True, kw_only=True)
class RolloutRecipe(Recipe):
    """The settings of an algorithm that learns from rollouts.

    A subclass defines :meth:`build_algorithm`. The built-in network is an
    :class:`~parl_algos.models.ActorCritic` or, with ``recurrent``, its recurrent form.
    """

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "atari": {
            "center_frames": True,
            **RAW_UNITS,
            "clip_rewards": True,
            "life_ends_return": True,
        },
    }

    num_envs: int = setting(8, "Copies of the environment.", size(MOST_COPIES))
    recurrent: bool = setting(False, RECURRENT_HELP, needs=HAS_LSTM)
    lstm_size: int = setting(64, "The width of that LSTM.", count(), needs=SHAPES_LSTM)
    center_frames: bool = setting(False, CENTER_HELP, needs=SHAPES_NETWORK)
    initial_log_std: float = setting(
        0.0, "The built-in network's first log standard deviation.", needs=SHAPES_NETWORK
    )
    action_masks: bool = setting(True, MASKS_HELP)
    rollout_steps: int = setting(
        128, "Steps of each copy in one update.", count(), search=(32, 128, 256, 512)
    )
    gae_lambda: float = setting(
        0.95, "The decay of the advantage's trace.", SHARE, search=TRACE_DECAYS
    )

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Refuse an action space that has no :class:`~parl_algos.agents.ActionHead`."""
        from parl_algos.agents import action_head

        action_head(action_space)

    def build_model(self, observation_space: Space, action_space: Space, rng: Generator) -> Layer:
        """Return an :class:`~parl_algos.models.ActorCritic`, or its recurrent form."""
        from parl_algos.models import ActorCritic, RecurrentActorCritic

        options: dict[str, Any] = {
            "hidden_sizes": self.hidden_sizes,
            "center_frames": self.center_frames,
            "any_image_layout": self.any_image_layout,
            "initial_log_std": self.initial_log_std,
            "seed": rng,
            **input_options(self, observation_space),
        }
        if self.recurrent:
            options["lstm_size"] = self.lstm_size
            return RecurrentActorCritic(observation_space, action_space, **options)
        return ActorCritic(observation_space, action_space, **options)

    def build_algorithm(self, model: Layer, rng: Generator) -> RolloutAlgorithm:
        """Return the :class:`~parl_algos.algorithms.RolloutAlgorithm` on ``model``."""
        raise NotImplementedError(f"{type(self).__name__} does not define build_algorithm")

    def build_agent(
        self, model: Layer, observation_space: Space, action_space: Space, rng: Generator
    ) -> PolicyAgent:
        """Return a :class:`~parl_algos.agents.RolloutAgent` around that algorithm."""
        from parl_algos.agents import RolloutAgent

        return RolloutAgent(
            self.build_algorithm(model, rng),
            observation_space,
            action_space,
            rollout_steps=self.rollout_steps,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            action_masks=self.action_masks,
            lagged=self._is_lagged(),
            **agent_options(self, rng),
        )

    @classmethod
    def _follow_copies(
        cls, defaults: dict[str, Any], copies: int, given: Mapping[str, Any]
    ) -> float:
        """Keep a rollout's rows, until it would become too short for its advantages."""
        usual_rows = defaults["num_envs"] * defaults["rollout_steps"]
        shortest = min(defaults["rollout_steps"], _SHORTEST_ROLLOUT)
        defaults["rollout_steps"] = max(round(usual_rows / copies), shortest)
        rows = copies * given.get("rollout_steps", defaults["rollout_steps"])
        return max(rows / usual_rows, 1.0)

    def _is_lagged(self) -> bool:
        return False
