"""``check_env``: play random episodes, and hold an environment to its declared spaces."""

import contextlib
import math
import numbers
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from parl_algos._base.checks import check_count
from parl_algos._base.spaces import parts_of
from parl_algos._base.types import Nest
from parl_algos._envs.source import EnvLike, Source, check_env_kwargs, resolve
from parl_algos._envs.types import Info, Options
from parl_algos._envs.vector import check_seed
from parl_algos.env._make import make_env
from parl_algos.errors import InputError


def check_env(
    env: EnvLike,
    episodes: int = 5,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    max_steps: int = 10_000,
) -> int:
    """Play random episodes, and raise at the first value that breaks the environment's spaces.

    Observations must lie in the observation space, with its structure, shapes and dtypes, and hold
    no NaN or infinity. Rewards must be finite numbers, flags bools, and infos dicts.

    Args:
        env: An id or a factory, as for :func:`make_env`.
        episodes: How many to play.
        seed: Seeds the first reset and the actions.
        env_kwargs: As for :func:`make_env`.
        max_steps: An episode is left after this many steps, so that an endless one ends.

    Returns:
        The number of steps played.

    Raises:
        InputError: Names the value, the episode (from 1) and the step (0 is the reset).
    """
    episodes = check_count("episodes", episodes)
    max_steps = check_count("max_steps", max_steps)
    seed = check_seed(seed)
    env_kwargs = check_env_kwargs(env_kwargs)
    source = resolve(env)
    if isinstance(source, Source):
        single = source.build(env_kwargs)
    else:
        single = _OnlyCopy(make_env(env, env_kwargs=env_kwargs))
    played = 0
    with contextlib.closing(single):
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(single, name, None), gymnasium.Space):
                raise InputError(f"the environment must set {name} to a Gymnasium space")
        single.action_space.seed(seed + 1)
        for episode in range(1, episodes + 1):
            result: tuple = single.reset(seed=seed if episode == 1 else None)
            _check(single, result, ("observation", "info"), f"episode {episode}, step 0 (reset)")
            for step in range(1, max_steps + 1):
                result = single.step(single.action_space.sample())
                fields = ("observation", "reward", "terminated", "truncated", "info")
                _check(single, result, fields, f"episode {episode}, step {step}")
                played += 1
                if result[2] or result[3]:
                    break
    return played


class _OnlyCopy(gymnasium.Env):
    """A vector of one Atari game, seen as a plain environment."""

    def __init__(self, vector: VectorEnv) -> None:
        self._vector = vector
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Nest, Info]:
        obs, info = self._vector.reset(seed=seed)
        return obs[0], info

    def step(self, action: int) -> tuple:
        *columns, info = self._vector.step([action])
        return *(column[0] for column in columns), info

    def close(self) -> None:
        self._vector.close()


def _check(env: gymnasium.Env, result: object, fields: tuple[str, ...], where: str) -> None:
    if not isinstance(result, tuple) or len(result) != len(fields):
        got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise InputError(f"{where}: expected a tuple ({', '.join(fields)}), got {got}")
    for name, value in zip(fields, result, strict=True):
        fault = _field_fault(name, value, env.observation_space)
        if fault:
            raise InputError(f"{where}: {fault}")


def _field_fault(name: str, value: object, observation_space: gymnasium.Space) -> str | None:
    if name == "observation":
        return _space_fault(name, value, observation_space)
    if name == "reward":
        expected, fits = "a finite number", _is_finite_number(value)
    elif name == "info":
        expected, fits = "a dict", isinstance(value, dict)
    else:
        expected, fits = "a bool", isinstance(value, bool | np.bool_)
    return None if fits else f"{name} must be {expected}, got {value!r:.80}"


def _is_finite_number(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and bool(np.isfinite(value))
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _space_fault(path: str, value: object, space: gymnasium.Space) -> str | None:
    if isinstance(space, spaces.Box):
        return _box_fault(path, value, space)
    parts = parts_of(space)
    if parts is None:
        return None if value in space else f"{path} must lie in {space}, got {value!r:.80}"
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(parts):
            return f"{path} must be a tuple of {len(parts)}, got {value!r:.80}"
    elif not isinstance(value, Mapping) or set(value) != set(parts):
        got = list(value) if isinstance(value, Mapping) else type(value).__name__
        return f"{path} must be a dict with the keys {list(parts)}, got {got}"
    faults = (_space_fault(f"{path}[{key!r}]", value[key], part) for key, part in parts.items())
    return next(filter(None, faults), None)


def _box_fault(path: str, value: object, space: spaces.Box) -> str | None:
    if not isinstance(value, np.ndarray | np.generic):
        return f"{path} must be a {space.dtype} array of shape {space.shape}, got {value!r:.80}"
    array: np.ndarray = np.asarray(value)
    if array.shape != space.shape:
        return f"{path} must have the shape {space.shape}, got {array.shape}"
    if not np.can_cast(array.dtype, space.low.dtype):
        return f"{path} must have the dtype {space.dtype}, got {array.dtype}"
    inside = np.isfinite(array) & (array >= space.low) & (array <= space.high)
    if inside.all():
        return None
    index = tuple(np.argwhere(~inside)[0].tolist())
    return (
        f"{path}{list(index) or ''} must be finite and within [{space.low[index]:g}, "
        f"{space.high[index]:g}], got {array[index]!s}"
    )
