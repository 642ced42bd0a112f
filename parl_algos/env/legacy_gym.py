"""The one adapter from gym 0.23 to 0.26, and from older forms of ``reset`` and ``step``."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from types import ModuleType
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from parl_algos._base.attributes import close_if_possible, own_attributes
from parl_algos._base.checks import has_method
from parl_algos._base.nest import Nest, NestLike
from parl_algos.data.spaces import check_space, kind_of, map_space, parts_of, start_of
from parl_algos.env.infos import EitherEnv, Info, Options
from parl_algos.errors import InputTypeError

# The modules whose `seed` methods do nothing that `reset(seed=...)` would not.
_STOCK_SEED = ("gym.core", "parl_algos.compat.old_gym")

_PRIVATE_BUT_USED = ("_max_episode_steps", "_elapsed_steps")


def as_five_values(result: Any) -> Any:
    """Split the ``done`` of a step that gave four values. Return any other result as it is."""
    if not isinstance(result, tuple | list) or len(result) != 4:
        return result
    obs, reward, done, info = result
    if isinstance(info, Mapping) and info.get("TimeLimit.truncated", False):
        return obs, reward, False, done, info
    return obs, reward, done, False, info


def as_pair(result: object, space: Space) -> tuple[Any, Any]:
    """Return the observation and the info of a reset, which may have given only the first."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        return result, {}
    if isinstance(space, spaces.Tuple):
        is_bare = not isinstance(result[1], Mapping | None) or _is_sample(result, space)
    else:
        is_bare = isinstance(result[1], Number | np.generic | np.ndarray) or _is_rows(result)
    return (result, {}) if is_bare else (result[0], result[1])


def _is_sample(result: tuple | list, space: spaces.Tuple) -> bool:
    """Tell a pair that ends in a dict from an observation that does."""
    ends_in_dict = len(space) == 2 and isinstance(space[1], spaces.Dict)
    return (
        ends_in_dict and set(result[1] or ()) == set(parts_of(space[1]) or ()) and result in space
    )


def _is_rows(result: tuple | list) -> bool:
    return all(isinstance(row, tuple | list) and row for row in result)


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
    needed = ("reset", "step", "observation_space", "action_space")
    is_one_instance = not isinstance(env, type) and not hasattr(env, "num_envs")
    is_env = isinstance(env, gymnasium.Env)
    if not is_env and not (is_one_instance and all(hasattr(env, name) for name in needed)):
        raise InputTypeError(
            f"env must give one Gymnasium or gym environment, with {', '.join(needed)}; "
            f"got {env!r:.80}"
        )
    for name in ("observation_space", "action_space"):
        check_space(name, getattr(env, name, None))
    _check_reset_signature(env)
    if isinstance(env, gymnasium.Env) and all(map(_is_current, layers(env))):
        declared = env.observation_space, env.action_space
        if all(isinstance(space, gymnasium.Space) for space in declared):
            return env
    return LegacyGymAdapter(env)


def _check_reset_signature(env: Any) -> None:
    for parameter in inspect.signature(env.reset).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_required = parameter.default is parameter.empty and not is_variadic
        if is_required and parameter.name not in ("seed", "options"):
            raise InputTypeError(
                f"the environment's reset needs the argument {parameter.name!r}; define it as "
                "reset(self, *, seed=None, options=None)"
            )


def _is_current(layer: object) -> bool:
    """Our wrappers for PARL programs are Gymnasium classes, whatever they wrap or return."""
    old = getattr(layer, "_four_values", False)
    return isinstance(layer, gymnasium.Env) and accepts(layer.reset, "seed") and not old


def accepts(function: Callable[..., object], keyword: str) -> bool:
    """Say whether ``function`` can be called with ``keyword``."""
    parameters = inspect.signature(function).parameters.values()
    return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in parameters)


def takes_options(env: gymnasium.Env) -> bool:
    """Say whether ``reset`` takes ``options``, past the layers that only pass it on."""
    for layer in layers(env):
        if "options" in inspect.signature(layer.reset).parameters:
            return True
        if not accepts(layer.reset, "options"):
            return False
    return True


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
        return spaces.Discrete(space.n, start=start_of(space))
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
        self.render_mode = render_mode_of(env)
        for mark in ("ale", "mujoco_renderer"):  # By these we tell Atari and MuJoCo.
            with contextlib.suppress(AttributeError):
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
        return as_pair(self.legacy.reset(**arguments), self.observation_space)

    def step(self, action: NestLike) -> tuple[Nest, SupportsFloat, bool, bool, Info]:
        return as_five_values(self.legacy.step(action))

    def render(self) -> Any:
        if render_mode_of(self._core) is None and accepts(self._core.render, "mode"):
            return self.legacy.render(mode=self.render_mode or "human")
        if self.render_mode != render_mode_of(self._core):
            self._core.render_mode = self.render_mode
        frame = self.legacy.render()
        return frame[-1] if isinstance(frame, list) else frame  # 0.25 gives all since the last.

    def close(self) -> None:
        close_if_possible(self.legacy)

    def _seed(self, seed: int) -> None:
        """Seed by the older means, as far as ``reset`` will not."""
        own = getattr(type(self._core), "seed", None)
        if callable(own) and own.__module__ not in _STOCK_SEED:
            (self.legacy if has_method(self.legacy, "seed") else self._core).seed(seed)
        elif not self._reset_takes_seed:
            gym = legacy_gym() or gymnasium
            self.np_random = gym.utils.seeding.np_random(seed)[0]


def core_of(env: Any) -> Any:
    """Return the environment inside any wrappers. One of the user's own need not say so."""
    return getattr(env, "unwrapped", env)


def is_game(env: object) -> bool:
    """Say whether an environment, or a vector of them, runs on the Atari emulator."""
    return hasattr(core_of(env), "ale")


def render_mode_of(env: object) -> str | None:
    """Return the mode in which an environment renders. Older ones have none."""
    return getattr(env, "render_mode", None)


def layers(env: object) -> Iterator[Any]:
    """Yield the wrappers from the outside in, and last the environment itself."""
    yield env
    if core_of(env) is not env and hasattr(env, "env"):
        yield from layers(env.env)


def all_layers(env: object) -> Iterator[Any]:
    """As :func:`layers`, and then those of the old environment inside an adapter."""
    for layer in layers(env):
        yield layer
    if isinstance(layer, LegacyGymAdapter):
        yield from all_layers(layer.legacy)


class ForwardingWrapper(gymnasium.Wrapper):
    """Passes calls on as they are, and looks up unknown attributes inside, as gym's did."""

    env: Any

    def __init__(self, env: EitherEnv) -> None:
        super().__init__(gymnasium.Env())  # It refuses to be given any other kind.
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name != "env" and (name in _PRIVATE_BUT_USED or not name.startswith("_")):
            return getattr(_owner(self.env, name), name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        """Set an attribute in the layer that has it, not in one through which it only shows."""
        owner = _owner(self, name)
        found = hasattr(owner, name)
        if found or force:
            setattr(owner if found else self, name, value)
        return found or force

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The registry's entry for the wrapped environment."""
        return getattr(self.env, "spec", None)

    def reset(self, **kwargs: object) -> Any:
        """Reset the wrapped environment."""
        return self.env.reset(**{key: value for key, value in kwargs.items() if value is not None})

    def seed(self, seed: int | None = None) -> Any:
        """Seed the wrapped environment, if it has such a method."""
        return self.env.seed(seed)

    def render(self, *args: Any, **kwargs: Any) -> Any:
        """Render the wrapped environment."""
        return self.env.render(*args, **kwargs)


def _owner(env: object, name: str) -> object:
    """Return the outermost layer that itself has ``name``, or else the innermost."""
    for layer in layers(env):
        if name in own_attributes(layer) or hasattr(type(layer), name):
            break
    return layer


def adapt_core(env: object) -> None:
    """Put an adapter under the wrappers that ``gymnasium.make`` adds, which unpack five values."""
    *wrappers, core = layers(env)
    if wrappers and _is_stock(wrappers[-1]) and not _is_stock(core):
        wrappers[-1].env = _CurrentResults(core)


def _is_stock(layer: object) -> bool:
    return type(layer).__module__.startswith(("gymnasium.", "ale_py."))


class _CurrentResults(ForwardingWrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._refused = [name for name in ("seed", "options") if not accepts(env.reset, name)]

    def reset(self, **kwargs: object) -> Any:
        for name in self._refused:
            if kwargs.get(name) is None:
                kwargs.pop(name, None)
        return as_pair(self.env.reset(**kwargs), self.env.observation_space)

    def step(self, action: NestLike) -> Any:
        return as_five_values(self.env.step(action))
