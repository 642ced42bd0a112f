"""PARL's vector of environments, which deals in lists."""

import copy
from collections.abc import Sequence
from typing import Any

from parl_algos._base.nest import NestLike
from parl_algos.env.compat_wrappers import CompatWrapper
from parl_algos.env.infos import EitherEnv
from parl_algos.errors import InputError

__all__ = ["VectorEnv"]


class VectorEnv:
    """Step a list of Gymnasium or gym environments in turn. New code is better off with make_env.

    Attributes:
        envs: The environments, as given.
        envs_num: Their number.
    """

    def __init__(self, envs: Sequence[EitherEnv]) -> None:
        self.envs, self.envs_num = envs, len(envs)
        if not envs:
            raise InputError("envs must hold at least one environment")
        self._wrapped = [CompatWrapper(env) for env in envs]

    def reset(self) -> list[Any]:
        """Return the first observation of each environment."""
        return [env.reset() for env in self._wrapped]

    def step(self, actions: Sequence[Any]) -> tuple[list[Any], ...]:
        """Return lists of observations, rewards, ``done`` flags and infos.

        An environment that is done is reset at once. Its observation begins the next episode, and
        its info has the last of the old one as ``"final_obs"``.

        Raises:
            InputError: There is not one action for each environment.
        """
        if len(actions) != self.envs_num:
            raise InputError(f"actions must have the length {self.envs_num}, got {len(actions)}")
        rows = map(_step_and_reset, self._wrapped, actions)
        return tuple(list(column) for column in zip(*rows, strict=True))


def _step_and_reset(env: CompatWrapper, action: NestLike) -> tuple[Any, ...]:
    obs, reward, done, info = env.step(action)
    if not done:
        return obs, reward, done, info
    info = {**info, "final_obs": copy.deepcopy(obs)}
    return env.reset(), reward, done, info
