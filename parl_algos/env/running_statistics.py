"""Refuse wrappers that learn statistics, which no checkpoint holds and no evaluation shares.

Gymnasium's and gym's are known by name. Any other wrapper that may hold statistics is tried out,
apart from its environment: does what it makes of an episode depend on the values in the last one?
"""

import collections
import copy
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from parl_algos._base.attributes import own_attributes
from parl_algos._base.checks import has_method
from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, leaves
from parl_algos.data.spaces import kind_of, map_space
from parl_algos.env.draws import Draws
from parl_algos.env.legacy_gym import all_layers, as_five_values

_OBSERVATIONS = "observations"
_REWARDS = "rewards"
_KNOWN = {"NormalizeObservation": _OBSERVATIONS, "NormalizeReward": _REWARDS}
_LIBRARIES = ("gymnasium", "gym", "ale_py")
_TRANSFORMS = {"ObservationWrapper", "RewardWrapper"}
# A wrapper that may do anything, such as write a log, is tried only if its names hint at this.
_HINTS = re.compile(
    r"norm|standardi|scal|whiten|running|moving|mean|averag|varian|moment|welford|"
    r"(?<![a-z])(mu|var|std|sigma|rms|m2|avg|ema|stats?)(?![a-z])"
)
_HOLDS_NUMBERS = (int, float, np.number, np.ndarray, list, dict, collections.deque)
_STEPS = 24
_LARGE_OBSERVATION = 1000
_WARM_UP = 1200  # Some wrappers use their statistics only once they have so many samples.
# Each episode's numbers are drawn from [low, high). The first two are the earlier episodes.
_SMALL = (3, 5)
_LARGE = (20, 100)
_COMPARED = (0, 2)


class Finding(NamedTuple):
    """A wrapper that learns statistics of ``observations`` or ``rewards``."""

    wrapper: str
    subject: str

    def __str__(self) -> str:
        harm = "the policy would be scored on other inputs than it learnt on"
        setting = "normalize_obs"
        if self.subject == _REWARDS:
            harm = "returns would not be the true ones"
            setting = "normalize_reward"
        return (
            f"the wrapper {self.wrapper} learns statistics of the {self.subject}, which start anew "
            f"in each copy, evaluation and resume, so {harm}. Leave it out, or freeze its "
            f"statistics: {option(setting, True)} does its job, and is saved with the policy"
        )


def find_running_statistics(env: Any) -> Finding | None:
    """Return the outermost such wrapper of one copy or of a vector environment, if there is one."""
    seen: set[int] = set()
    while env is not None and id(env) not in seen:
        for layer in all_layers(env):
            seen.add(id(layer))
            env = own_attributes(layer).get("env")
            if has_method(env, "step") and (subject := _what_it_learns(layer)):
                return Finding(type(layer).__name__, subject)
        # The innermost layer may be no wrapper, and yet pass its calls on to an `env` of its own.
    return None


def _what_it_learns(wrapper: Any) -> str | None:
    for kind in type(wrapper).__mro__:
        if kind.__name__ in _KNOWN and _is_from_library(kind):
            is_frozen = vars(wrapper).get("_update_running_mean") is False
            return None if is_frozen else _KNOWN[kind.__name__]
    if not _may_hold_statistics(wrapper):
        return None
    for is_old_gym in (False, True):
        try:
            return _try_out(wrapper, is_old_gym)
        except Exception:  # It needs more than a stand-in gives, which is no evidence against it.
            continue
    return None


def _is_from_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES


def _may_hold_statistics(wrapper: Any) -> bool:
    kind = type(wrapper)
    if _is_from_library(kind):  # TransformObservation and the like, around an object of the user's.
        func = vars(wrapper).get("func")
        return func is not None and not isinstance(func, types.FunctionType | np.ufunc)
    is_transform = _TRANSFORMS & {base.__name__.removeprefix("Vector") for base in kind.__mro__}
    if is_transform and any(isinstance(value, _HOLDS_NUMBERS) for _, value in _state(wrapper)):
        return True
    return _has_telling_name(wrapper)


def _has_telling_name(wrapper: Any) -> bool:
    names = [type(wrapper).__name__, *(name for name, _ in _state(wrapper))]
    return any(_HINTS.search(str(name).lower()) for name in names)


def _state(wrapper: Any) -> list[tuple[str, object]]:
    """Return the wrapper's attributes, and those of the objects that it holds."""
    own = [item for item in _attributes(wrapper).items() if item[1] is not wrapper.env]
    return own + [item for _, value in own for item in own_attributes(value).items()]


def _attributes(wrapper: Any) -> dict[str, object]:
    """Return ``vars(wrapper)``, and the numbers that start out in its class."""
    users_classes = [kind for kind in type(wrapper).__mro__ if not _is_from_library(kind)]
    in_class = {
        name: value
        for kind in reversed(users_classes)
        for name, value in vars(kind).items()
        if not name.startswith("__") and (value is None or isinstance(value, _HOLDS_NUMBERS))
    }
    return in_class | vars(wrapper)


def _try_out(wrapper: Any, is_old_gym: bool) -> str | None:
    """Return what depends on an earlier episode's values, by much more than on chance."""
    usual = _results_after(_SMALL, wrapper, is_old_gym)
    other = _results_after(_LARGE, wrapper, is_old_gym)
    for subject in (_OBSERVATIONS, _REWARDS):
        by_history = np.abs(other[subject] - usual[subject]).sum()
        if by_history > 1e-3 * np.abs(usual[subject]).sum():
            again = _results_after(_SMALL, wrapper, is_old_gym)
            by_chance = np.abs(again[subject] - usual[subject]).sum()
            if by_history > 10 * by_chance:
                return subject
    return None


def _results_after(
    history: tuple[int, int], wrapper: Any, is_old_gym: bool
) -> dict[str, np.ndarray]:
    """Play two episodes through a copy of the wrapper, and return what it made of the second."""
    with Draws("trial of a wrapper"), np.errstate(all="ignore"):
        stand_in = _StandIn(wrapper.env, is_old_gym)
        replaced = {id(layer): stand_in for layer in all_layers(wrapper.env)}
        twin = object.__new__(type(wrapper))  # Not copy.copy: Gymnasium may pickle by arguments.
        vars(twin).update(copy.deepcopy(_attributes(wrapper), {**replaced, id(wrapper): twin}))
        is_cheap = sum(map(np.size, leaves(stand_in.observe()))) < _LARGE_OBSERVATION
        length = _WARM_UP if is_cheap and _has_telling_name(wrapper) else _STEPS
        list(_play(twin, stand_in, history, length))
        # A wrapper that stacks or delays steps may begin with those of the last episode.
        steps = list(_play(twin, stand_in, _COMPARED, _STEPS))[_STEPS // 2 :]
    observations, rewards = zip(*steps, strict=True)
    return {_OBSERVATIONS: np.array(observations), _REWARDS: np.array(rewards)}


def _play(
    wrapper: Any, stand_in: "_StandIn", bounds: tuple[int, int], length: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    stand_in.bounds = bounds
    action_space = copy.deepcopy(wrapper.action_space)
    action_space.seed(0)
    wrapper.reset()
    for _ in range(length):
        obs, reward, *_ = as_five_values(wrapper.step(action_space.sample()))
        numbers = np.concatenate([np.ravel(leaf) for leaf in leaves(obs)], dtype=np.float64)
        yield numbers, np.array(reward, np.float64)


class _StandIn:
    """Has the spaces of an environment, and gives numbers within ``bounds``, for ever."""

    def __init__(self, env: Any, is_old_gym: bool) -> None:
        self.observation_space = copy.deepcopy(env.observation_space)
        self.action_space = copy.deepcopy(env.action_space)
        self.unwrapped = self
        self.np_random = np.random.default_rng(0)
        self.bounds = _COMPARED
        self._is_old_gym = is_old_gym
        self._values = np.random.default_rng(0)
        self._copies: tuple[int, ...] = ()
        if isinstance(env, gymnasium.vector.VectorEnv):
            self.num_envs = env.num_envs
            self._copies = (env.num_envs,)

    def reset(self, **_: object) -> Any:
        self._values = np.random.default_rng(0)
        obs = self.observe()
        return obs if self._is_old_gym else (obs, {})

    def step(self, action: object) -> tuple[Any, ...]:
        reward = self._values.uniform(*self.bounds, self._copies)[()]
        ended = np.zeros(self._copies, bool)[()]
        flags = (ended,) if self._is_old_gym else (ended, ended)
        return self.observe(), reward, *flags, {}

    def observe(self) -> Nest:
        return map_space(self._leaf, self.observation_space)

    def _leaf(self, space: Any) -> object:
        if kind_of(space) != "Box":
            return space.sample()
        return self._values.uniform(*self.bounds, space.shape).astype(space.dtype)
