"""The one adapter from the environments of gym 0.23 to 0.26 to Gymnasium's interface."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_algos._base.spaces import kind_of, map_space
from parl_algos._base.types import Nest, NestLike
from parl_algos._envs.types import Info, Options
from parl_algos.errors import InputTypeError

# The modules whose `seed` methods do nothing that `reset(seed=...)` would not.
_STOCK_SEED = ("gym.core", "parl_algos.compat._old_gym")


def legacy_gym() -> ModuleType | None:
    """Return the real ``gym`` if the program has imported it, else ``None``."""
    gym = sys.modules.get("gym")
    return None if getattr(gym, "Env", gymnasium.Env) is gymnasium.Env else gym


def restore_numpy_aliases() -> None:
    """Put back two names that NumPy 2 dropped, and that gym's checker and Acrobot use."""
    for name, value in (("bool8", np.bool_), ("float_", np.float64)):
        vars(np).setdefault(name, value)


def as_gymnasium(env: object) -> gymnasium.Env:
    """Return ``env``, adapted if it follows an older interface."""
    if isinstance(env, gymnasium.Env) and all(map(_is_current, layers(env))):
        return env
    needed = ("reset", "step", "observation_space", "action_space")
    is_one_instance = not isinstance(env, type) and not hasattr(env, "num_envs")
    if not is_one_instance or not all(hasattr(env, name) for name in needed):
        raise InputTypeError(
            f"env must give one Gymnasium or gym environment, with {', '.join(needed)}; "
            f"got {env!r:.80}"
        )
    return LegacyGymAdapter(env)


def _is_current(layer: object) -> bool:
    """Our wrappers for PARL programs are Gymnasium classes, whatever they wrap or return."""
    old = getattr(layer, "_four_values", False)
    return isinstance(layer, gymnasium.Env) and accepts(layer.reset, "seed") and not old


def accepts(function: Callable[..., object], keyword: str) -> bool:
    """Say whether ``function`` can be called with ``keyword``."""
    parameters = inspect.signature(function).parameters.values()
    return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in parameters)


def convert_space(space: gymnasium.Space) -> gymnasium.Space:
    """Return the Gymnasium space that equals a gym space."""
    if isinstance(space, gymnasium.Space):
        return space
    return map_space(_convert_leaf, space, join=_convert_container)


def _convert_container(space: object, parts: dict[str, gymnasium.Space]) -> gymnasium.Space:
    if kind_of(space) == "Tuple":
        return spaces.Tuple(parts.values())
    return spaces.Dict(list(parts.items()))  # As pairs, or Gymnasium would sort the keys.


def _convert_leaf(space: Any) -> gymnasium.Space:
    if isinstance(space, gymnasium.Space):
        return space
    kind = kind_of(space)
    if kind == "Box":
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if kind == "Discrete":
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if kind == "MultiBinary":
        return spaces.MultiBinary(space.n)
    raise InputTypeError(
        f"the space {space!r} is not supported; wrap the environment so that it uses Box, "
        "Discrete, MultiDiscrete, MultiBinary, Tuple or Dict"
    )


class LegacyGymAdapter(gymnasium.Env):
    """Goes by what an environment takes and returns, not by gym's version.

    One release can hold both styles: a ``seed`` method or ``reset(seed=...)``, and four or five
    values from ``step``.
    """

    def __init__(self, env: Any) -> None:
        restore_numpy_aliases()
        self.legacy = env
        self._layers = list(layers(env))
        self._core = self._layers[-1]
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)
        old = getattr(env, "metadata", None) or {}
        self.metadata = {
            "render_modes": list(old.get("render_modes") or old.get("render.modes") or ()),
            "render_fps": old.get("render_fps") or old.get("video.frames_per_second"),
        }
        self.render_mode = getattr(env, "render_mode", None)
        for mark in ("ale", "mujoco_renderer"):  # By these we tell Atari and MuJoCo.
            if hasattr(self._core, mark):
                setattr(self, mark, getattr(self._core, mark))
        self._reset_takes_seed = all(accepts(layer.reset, "seed") for layer in self._layers)

    @property
    def np_random(self) -> Any:
        """The generator that the old environment draws from, if it has one."""
        return getattr(self._core, "np_random", None)

    @np_random.setter
    def np_random(self, value: np.random.Generator) -> None:
        self._core.np_random = value

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Nest, Info]:
        arguments: dict[str, Any] = {"options": options} if options else {}
        if seed is not None:
            self._seed(seed)
            if self._reset_takes_seed:
                arguments["seed"] = seed
        result = self.legacy.reset(**arguments)
        paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if paired and isinstance(self.observation_space, spaces.Tuple):
            paired = result not in self.observation_space
        return result if paired else (result, {})

    def step(self, action: NestLike) -> tuple[Nest, SupportsFloat, bool, bool, Info]:
        result = self.legacy.step(action)
        if len(result) == 5:
            return result
        obs, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated", False))
        return obs, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        if getattr(self._core, "render_mode", None) is None and accepts(self._core.render, "mode"):
            return self.legacy.render(mode=self.render_mode or "human")
        if self.render_mode != getattr(self._core, "render_mode", None):
            self._core.render_mode = self.render_mode
        frame = self.legacy.render()
        return frame[-1] if isinstance(frame, list) else frame  # 0.25 gives all since the last.

    def close(self) -> None:
        if hasattr(self.legacy, "close"):
            self.legacy.close()

    def _seed(self, seed: int) -> None:
        """Seed by the older means, as far as ``reset`` will not."""
        own = getattr(type(self._core), "seed", None)
        if callable(own) and own.__module__ not in _STOCK_SEED:
            (self.legacy if hasattr(self.legacy, "seed") else self._core).seed(seed)
        elif not self._reset_takes_seed:
            gym = legacy_gym() or gymnasium
            self.np_random = gym.utils.seeding.np_random(seed)[0]


def layers(env: object) -> Iterator[Any]:
    """Yield the wrappers from the outside in, and last the environment itself."""
    yield env
    if getattr(env, "unwrapped", env) is not env and hasattr(env, "env"):
        yield from layers(env.env)
