"""PARL's particle environments, which deal in lists. They need the extra ``pettingzoo``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from parl_algos._base.checks import require
from parl_algos.data.actions import ActionScaler
from parl_algos.errors import InputError

__all__ = ["MAenv"]

_VERSIONS = {
    "simple": 3,
    "simple_adversary": 3,
    "simple_crypto": 3,
    "simple_push": 3,
    "simple_speaker_listener": 4,
    "simple_spread": 4,
    "simple_tag": 4,
    "simple_world_comm": 3,
}


class MAenv:
    """A scenario of ``mpe2``, with episodes of 25 steps. ``simple_spread`` has ``local_ratio=0``.

    Args:
        scenario_name: Such as ``"simple_speaker_listener"``.
        continuous_actions: Whether actions are numbers in [-1, 1], or a score for each option.

    Attributes:
        n: The number of agents.
        observation_space: A list, with a space for each agent.
        action_space: Likewise.
        obs_shape_n: The size of each agent's observation.
        act_shape_n: That of its action, or its number of options.

    Raises:
        InputError: There is no such scenario.
        MissingPackageError: ``mpe2`` is not installed.
    """

    def __init__(self, scenario_name: str, continuous_actions: bool = False) -> None:
        if scenario_name not in _VERSIONS:
            raise InputError(
                f"scenario_name must be one of {', '.join(_VERSIONS)}, got {scenario_name!r}"
            )
        module = require(f"mpe2.{scenario_name}_v{_VERSIONS[scenario_name]}", "pettingzoo", "MAenv")
        options = {"local_ratio": 0} if scenario_name == "simple_spread" else {}
        self.env = module.parallel_env(
            max_cycles=25, continuous_actions=continuous_actions, **options
        )
        self._is_seeded = False
        self.continuous_actions = continuous_actions
        self.agents_name = list(self.env.possible_agents)
        self.n = len(self.agents_name)
        self.observation_space = [self.env.observation_space(name) for name in self.agents_name]
        self.action_space = [self.env.action_space(name) for name in self.agents_name]
        self.obs_shape_n = [spaces.flatdim(space) for space in self.observation_space]
        self.act_shape_n = [spaces.flatdim(space) for space in self.action_space]

    def reset(self, seed: int | None = None) -> list[np.ndarray]:
        """Start an episode, and return each agent's observation.

        Without a ``seed``, the first takes one from ``np.random``, which a program may have seeded.
        """
        if seed is None and not self._is_seeded:
            seed = int(np.random.randint(2**31 - 1))
        self._is_seeded = True
        return self._listed(self.env.reset(seed=seed)[0])

    def step(self, actions: Sequence[ArrayLike]) -> tuple[list[Any], ...]:
        """Return lists of observations, rewards, ``done`` flags and infos.

        Raises:
            InputError: There is not one action of the right size for each agent.
        """
        sizes = [np.size(action) for action in actions]
        if sizes != self.act_shape_n:
            raise InputError(f"actions must have the sizes {self.act_shape_n}, got {sizes}")
        chosen = map(self._to_env, self.action_space, actions)
        obs, rewards, terminated, truncated, infos = self.env.step(
            dict(zip(self.agents_name, chosen, strict=True))
        )
        done = [terminated[name] or truncated[name] for name in self.agents_name]
        return self._listed(obs), self._listed(rewards), done, self._listed(infos)

    def render(self) -> Any:
        """Show the scenario in a window."""
        self.env.unwrapped.render_mode = "human"
        return self.env.render()

    def close(self) -> None:
        """Close the environment."""
        self.env.close()

    def _to_env(self, space: Any, action: ArrayLike) -> Any:
        if self.continuous_actions:
            return ActionScaler(space).to_env(np.ravel(action))
        return np.argmax(action)

    def _listed(self, by_agent: dict[str, Any]) -> list[Any]:
        return [by_agent[name] for name in self.agents_name]
