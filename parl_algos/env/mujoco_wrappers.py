"""PARL's normalisation by running statistics. ``train`` has ``normalize_obs`` for that."""

import time
from typing import Any

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from parl_algos._base.checks import check_number, has_method
from parl_algos._base.nest import NestLike
from parl_algos.env.compat_wrappers import CompatWrapper
from parl_algos.env.infos import EitherEnv
from parl_algos.errors import InputError

__all__ = ["get_ob_rms", "wrap_rms"]

_CLIP, _EPSILON = 10.0, 1e-8


def wrap_rms(
    env: EitherEnv, gamma: float, test: bool = False, ob_rms: RunningMeanStd | None = None
) -> CompatWrapper:
    """Standardise observations, and divide rewards by the deviation of the discounted return.

    Both are clipped at 10. The result has :class:`CompatWrapper`'s interface, and ``get_ob_rms()``
    and ``set_ob_rms(ob_rms)``. An episode's last info holds ``episode``, with its true return
    ``r``, its length ``l`` and the seconds ``t``; and ``bad_transition`` at a time limit.

    Args:
        env: Its observations are one array.
        gamma: The discount of that return.
        test: Leave rewards as they are, and standardise by ``ob_rms`` without changing it.
        ob_rms: With ``test``, the training environment's ``get_ob_rms()``. None leaves the
            observations as they are.

    Raises:
        InputError: ``gamma`` is out of range, or the observations are not one array.
    """
    wrapped = _Normalized(env, None if test else check_number("gamma", gamma, 0, 1))
    if test:
        wrapped.set_ob_rms(ob_rms)
    return wrapped


def get_ob_rms(env: Any) -> RunningMeanStd | None:
    """Return the observations' statistics, or None if ``env`` is not from :func:`wrap_rms`."""
    return env.get_ob_rms() if has_method(env, "get_ob_rms") else None


class _Normalized(CompatWrapper):
    """Without a ``gamma``, it learns nothing and leaves the rewards alone."""

    def __init__(self, env: EitherEnv, gamma: float | None) -> None:
        super().__init__(env)
        shape = env.observation_space.shape
        if shape is None:
            raise InputError(f"wrap_rms needs one array to observe, got {env.observation_space}")
        self.ob_rms: RunningMeanStd | None = RunningMeanStd(shape=shape)
        self.ret_rms = RunningMeanStd()
        self._gamma, self._started = gamma, time.monotonic()
        self._discounted, self._score, self._length = 0.0, 0.0, 0

    def get_ob_rms(self) -> RunningMeanStd | None:
        return self.ob_rms

    def set_ob_rms(self, ob_rms: RunningMeanStd | None) -> None:
        self.ob_rms = ob_rms

    def reset(self, **options: Any) -> np.ndarray:  # type: ignore[override]
        self._discounted, self._score, self._length = 0.0, 0.0, 0
        return self._standardized(super().reset(**options))

    def step(self, action: NestLike) -> Any:
        obs, reward, done, info = super().step(action)
        self._score += float(reward)
        self._length += 1
        if done:
            seconds = time.monotonic() - self._started
            info = {**info, "episode": {"r": self._score, "l": self._length, "t": seconds}}
        if "TimeLimit.truncated" in info:
            info["bad_transition"] = True
        return self._standardized(obs), self._scaled(reward), done, info

    def _standardized(self, obs: np.ndarray) -> np.ndarray:
        if self.ob_rms is None:
            return obs
        if self._gamma is not None:
            self.ob_rms.update(np.asarray(obs)[None])
        deviation = np.sqrt(self.ob_rms.var + _EPSILON)
        return np.clip((obs - self.ob_rms.mean) / deviation, -_CLIP, _CLIP)

    def _scaled(self, reward: float) -> float:
        if self._gamma is None:
            return reward
        self._discounted = self._gamma * self._discounted + reward
        self.ret_rms.update(np.array([self._discounted]))
        return np.clip(reward / np.sqrt(self.ret_rms.var + _EPSILON), -_CLIP, _CLIP)
