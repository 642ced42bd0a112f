"""``check_env``: play random episodes, and hold an environment to its declared spaces."""

import contextlib
import numbers
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_algos._base.checks import check_count
from parl_algos._envs.source import EnvLike, Source, check_env_kwargs, resolve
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
    """Play random episodes, and raise at the first value that breaks the environment's word.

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
    episodes, max_steps = check_count("episodes", episodes), check_count("max_steps", max_steps)
    seed, env_kwargs, source = check_seed(seed), check_env_kwargs(env_kwargs), resolve(env)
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
            result: Any = single.reset(seed=seed if episode == 1 else None)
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

    def __init__(self, vector: Any) -> None:
        self._vector = vector
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = self._vector.reset(seed=seed)
        return obs[0], info

    def step(self, action: Any) -> Any:
        *columns, info = self._vector.step([action])
        return *(column[0] for column in columns), info

    def close(self) -> None:
        self._vector.close()


def _check(env: gymnasium.Env, result: Any, fields: tuple[str, ...], where: str) -> None:
    if not isinstance(result, tuple) or len(result) != len(fields):
        got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise InputError(f"{where}: expected a tuple ({', '.join(fields)}), got {got}")
    for name, value in zip(fields, result, strict=True):
        if name == "observation":
            fault = _fault(name, value, env.observation_space)
        elif name == "reward":
            number = isinstance(value, numbers.Real | np.ndarray) and not getattr(value, "ndim", 0)
            fine = number and np.isfinite(value)
            fault = None if fine else f"reward must be a finite number, got {value!r:.80}"
        else:
            kind, word = (dict, "dict") if name == "info" else (bool | np.bool_, "bool")
            fault = (
                None if isinstance(value, kind) else f"{name} must be a {word}, got {value!r:.80}"
            )
        if fault:
            raise InputError(f"{where}: {fault}")


def _fault(path: str, value: Any, space: gymnasium.Space) -> str | None:
    parts: Any
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or set(value) != set(space.spaces):
            got = list(value) if isinstance(value, Mapping) else type(value).__name__
            return f"{path} must be a dict with the keys {list(space.spaces)}, got {got}"
        parts = space.spaces.items()
    elif isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            return f"{path} must be a tuple of {len(space)}, got {value!r:.80}"
        parts = enumerate(space.spaces)
    elif isinstance(space, spaces.Box):
        return _box_fault(path, value, space)
    else:
        return None if value in space else f"{path} must lie in {space}, got {value!r:.80}"
    faults = (_fault(f"{path}[{key!r}]", value[key], part) for key, part in parts)
    return next(filter(None, faults), None)


def _box_fault(path: str, value: Any, space: spaces.Box) -> str | None:
    if not isinstance(value, np.ndarray | np.generic):
        return f"{path} must be a {space.dtype} array of shape {space.shape}, got {value!r:.80}"
    value = np.asarray(value)
    if value.shape != space.shape:
        return f"{path} must have the shape {space.shape}, got {value.shape}"
    if not np.can_cast(value.dtype, space.low.dtype):
        return f"{path} must have the dtype {space.dtype}, got {value.dtype}"
    inside = np.isfinite(value) & (value >= space.low) & (value <= space.high)
    if inside.all():
        return None
    index = tuple(np.argwhere(~inside)[0].tolist())
    return (
        f"{path}{list(index) or ''} must be finite and within [{space.low[index]:g}, "
        f"{space.high[index]:g}], got {value[index]!s}"
    )
