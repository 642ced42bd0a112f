"""The interface of gym before 0.26, for any environment."""

import sys
from typing import Any

import gymnasium
from packaging.version import Version

from parl_algos._base.nest import NestLike
from parl_algos.env.infos import EitherEnv
from parl_algos.env.legacy_gym import ForwardingWrapper, LegacyGymAdapter
from parl_algos.env.render import prepare_rendering
from parl_algos.env.vector import check_seed

__all__ = ["V_GYM_CHANGED", "V_NPRANDOM_CHANGED", "CompatWrapper", "is_gym_version_ge"]

V_GYM_CHANGED = "0.26.0"
"""The release of gym whose ``step`` first gave five values."""
V_NPRANDOM_CHANGED = "0.22.0"
"""The release of gym whose ``np_random`` was first a ``Generator``."""


def is_gym_version_ge(compare_version: str) -> bool:
    """Say whether the ``gym`` that the program has imported, or else Gymnasium, is that new."""
    library = sys.modules.get("gym", gymnasium)
    return Version(library.__version__) >= Version(compare_version)


class CompatWrapper(ForwardingWrapper):
    """Give a Gymnasium or gym environment the interface that PARL programs expect.

    ``reset`` returns the observation alone and ``step`` four values. Attributes of the wrapped
    environment, ``_max_episode_steps`` among them, show through.
    """

    _four_values = True

    def __init__(self, env: EitherEnv) -> None:
        super().__init__(env)
        self._adapter = LegacyGymAdapter(env)
        self._next_seed: int | None = None

    def seed(self, random_seed: int | None = None) -> list[int | None]:
        """Seed the action space and the next ``reset``. Later resets go on with new starts."""
        self._next_seed = None if random_seed is None else check_seed(random_seed)
        self.action_space.seed(self._next_seed)
        return [self._next_seed]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:  # type: ignore[override]
        """Start an episode, and return its first observation."""
        seed = self._next_seed if seed is None else check_seed(seed)
        self._next_seed = None
        return self._adapter.reset(seed=seed, options=options)[0]

    def step(self, action: NestLike) -> Any:
        """Give ``(obs, reward, done, info)``; a time limit sets info's ``TimeLimit.truncated``."""
        obs, reward, terminated, truncated, info = self._adapter.step(action)
        if truncated:
            info = {**info, "TimeLimit.truncated": not terminated}
        return obs, reward, bool(terminated or truncated), info

    def render(self, mode: str | None = None) -> Any:
        """Render as the environment was made to, or return a frame with ``mode="rgb_array"``."""
        if mode == "rgb_array":
            prepare_rendering(self._adapter)
        return self._adapter.render()
