"""Actions in [-1, 1] for an environment that has other bounds."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from parl_algos.data.actions import ActionScaler
from parl_algos.env.infos import EitherEnv
from parl_algos.env.legacy_gym import ForwardingWrapper, convert_space
from parl_algos.errors import InputError

__all__ = ["ActionMappingWrapper"]


class ActionMappingWrapper(ForwardingWrapper):
    """Take actions in [-1, 1], and map each dimension to its own bounds; beyond them, clip.

    ``reset`` and ``step`` return what those of ``env`` do, in gym's form or Gymnasium's.

    Attributes:
        low_bound: The wrapped environment's lower bounds, float32.
        high_bound: Its upper bounds.

    Raises:
        InputError: The action space is not a Box with finite bounds.
    """

    def __init__(self, env: EitherEnv) -> None:
        super().__init__(env)
        space = convert_space(env.action_space)
        if not isinstance(space, spaces.Box) or not ActionScaler(space).bounded:
            raise InputError(
                f"ActionMappingWrapper needs a Box action space with finite bounds, got {space}; "
                "use this environment without the wrapper, with A2C or PolicyGradient"
            )
        self._scaler = ActionScaler(space)
        self.low_bound, self.high_bound = self._scaler.low, self._scaler.high
        self.action_space = spaces.Box(-1.0, 1.0, space.shape, np.float32)

    def seed(self, seed: int | None = None) -> Any:
        """Seed the action space and, through its ``seed`` method, the wrapped environment."""
        seeds = super().seed(seed)
        self.action_space.seed(None if seed is None else int(seed))
        return seeds

    def step(self, model_output_act: ArrayLike) -> Any:
        """Step with the action mapped to the environment's units."""
        action = np.asarray(model_output_act)
        shape = self._scaler.center.shape
        if action.size != self._scaler.center.size:
            raise InputError(f"action must have the shape {shape}, got {action.shape}")
        return self.env.step(self._scaler.to_env(action.reshape(shape)))
