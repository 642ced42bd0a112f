"""Environments: one way to make, check and resume them, and PARL's wrappers. No Paddle here."""

from typing import Any

from parl_algos._base.messages import lacking as _lacking
from parl_algos.env import atari_wrappers, mujoco_wrappers  # noqa: F401
from parl_algos.env.compat_wrappers import (
    V_GYM_CHANGED,
    V_NPRANDOM_CHANGED,
    CompatWrapper,
    is_gym_version_ge,
)
from parl_algos.env.continuous_wrappers import ActionMappingWrapper
from parl_algos.env.make import check_env, is_atari, make_env
from parl_algos.env.vector_env import VectorEnv

__all__ = [
    "V_GYM_CHANGED",
    "V_NPRANDOM_CHANGED",
    "ActionMappingWrapper",
    "CompatWrapper",
    "VectorEnv",
    "check_env",
    "is_atari",
    "is_gym_version_ge",
    "make_env",
]


def __getattr__(name: str) -> Any:
    raise AttributeError(_lacking(f"parl.env.{name}"))
