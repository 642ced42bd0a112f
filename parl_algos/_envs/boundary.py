"""The one check of what a copy of an environment returns. All code above it trusts the values."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_algos._base.notices import warn
from parl_algos._base.spaces import map_space
from parl_algos._base.types import Nest, NestLike
from parl_algos._envs.legacy_gym import all_layers, takes_options
from parl_algos._envs.old_results import as_five_values, as_pair
from parl_algos._envs.types import Info, Options
from parl_algos._envs.values import (
    LARGEST_REWARD,
    Fault,
    brief,
    observation_reader,
    read_flag,
    read_info,
    read_reward,
)
from parl_algos.errors import InputError

_FLOATS = frozenset((float, np.float32, np.float64))
_BOOLS = frozenset((bool, np.bool_))


class Inspector:
    """Reads the values of one copy, and names the copy and the step in errors and warnings.

    Attributes:
        copy: The copy's number in the whole run.
        episode: The number of its episode, from 1.
        step: That of the step in the episode; 0 is the reset.
        refuses_out_of_bounds: Whether an observation outside its bounds is an error.
    """

    def __init__(self, observation_space: gymnasium.Space, copy: int) -> None:
        self.copy, self.episode, self.step = copy, 0, 0
        self.refuses_out_of_bounds = False
        self._read_obs = observation_reader(observation_space, self)
        self._read_terminal_obs = observation_reader(observation_space, self, terminal=True)
        self._topics: set[str] = set()

    def begin_episode(self, obs: object, info: object) -> tuple[Nest, Info]:
        """Return the results of a reset: in the space's shapes and dtypes, and a dict."""
        self.episode, self.step = self.episode + 1, 0
        try:
            return self._read_obs(obs), read_info(info)
        except Fault as fault:
            raise fault.at(self.where()) from None

    def take_step(self, result: Any) -> tuple[Nest, float, bool, bool, Info]:
        """Return the results of a step, as five values of the types that Gymnasium names."""
        self.step += 1
        try:
            # This runs for every step of every copy, so sound values make no further call.
            if type(result) is not tuple or len(result) != 5:
                result = _five_values(result)
            obs, reward, terminated, truncated, info = result
            if type(reward) not in _FLOATS or not abs(reward) <= LARGEST_REWARD:
                reward = read_reward(reward, self)
            if type(terminated) not in _BOOLS:
                terminated = read_flag("terminated", terminated, self)
            if type(truncated) not in _BOOLS:
                truncated = read_flag("truncated", truncated, self)
            if type(info) is not dict:
                info = read_info(info)
            obs = self._read_terminal_obs(obs) if terminated else self._read_obs(obs)
        except Fault as fault:
            raise fault.at(self.where()) from None
        return obs, reward, terminated, truncated, info

    def where(self) -> str:
        """Name the latest call."""
        reset = "" if self.step else " (reset)"
        return f"copy {self.copy}, episode {self.episode}, step {self.step}{reset}"

    def near_miss(self, topic: str, problem: str) -> None:
        """Warn, the first time."""
        if topic not in self._topics:
            self._topics.add(topic)
            warn(topic, f"In the environment's {self.where()}: {problem}.")

    def out_of_bounds(self, topic: str, problem: str) -> None:
        """Warn the first time, or refuse."""
        if self.refuses_out_of_bounds:
            raise Fault(problem)
        remedy = "If the environment is yours, widen the space or clip the observation"
        self.near_miss(topic, f"{problem}. It is used as it is. {remedy}")


class Boundary(gymnasium.Wrapper):
    """Passes all that one copy returns through an :class:`Inspector`."""

    def __init__(self, env: gymnasium.Env, index: int) -> None:
        super().__init__(env)
        self._inspector = Inspector(env.observation_space, index)
        self._takes_options = takes_options(env)
        # A generator that the environment has set up by itself is left alone.
        self._seeds_core = _lacks_generator(env.unwrapped)
        self._seeds_space = _lacks_generator(env.observation_space)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Nest, Info]:
        if seed is not None:
            self._seed_generators(seed)
        if self._takes_options:
            result = self.env.reset(seed=seed, options=options)
        elif options:
            raise InputError("the environment's reset takes no options; leave them out")
        else:
            result = self.env.reset(seed=seed)
        return self._inspector.begin_episode(*as_pair(result, self.env.observation_space))

    def step(self, action: NestLike) -> tuple[Nest, float, bool, bool, Info]:
        if isinstance(action, dict | tuple):
            # Gymnasium's batches sort a dict's keys, and an environment may count on its own order.
            action = map_space(lambda _, leaf: leaf, self.action_space, action)
        try:
            result = self.env.step(action)
        except SystemExit as stop:
            if stop.code:
                raise
            # With that exit code, an unfinished run would pass for a finished one.
            raise InputError(
                f"the environment called exit after {self._inspector.where()}"
            ) from stop
        return self._inspector.take_step(result)

    def copy_number(self) -> int:
        """Return this copy's number in the whole run."""
        return self._inspector.copy

    def refuse_out_of_bounds(self) -> None:
        """Raise an error, where training only warns."""
        self._inspector.refuses_out_of_bounds = True

    def declared_step_limit(self) -> int | None:
        """Return the step at which a ``TimeLimit`` ends each episode, if there is one."""
        limits = [getattr(layer, "_max_episode_steps", None) for layer in all_layers(self.env)]
        return min(
            (limit for limit in limits if isinstance(limit, int) and limit > 0), default=None
        )

    def _seed_generators(self, seed: int) -> None:
        """Stand in for a forgotten ``super().reset(seed=seed)``, and for seeding the space."""
        if self._seeds_core:
            gymnasium.Env.reset(self.env.unwrapped, seed=seed)
        if self._seeds_space:
            self.env.observation_space.seed(seed + 2)  # The action space gets seed + 1.


def _lacks_generator(owner: object) -> bool:
    return getattr(owner, "_np_random", True) is None


def _five_values(result: object) -> Sequence[object]:
    result = as_five_values(result)
    if isinstance(result, tuple | list) and len(result) == 5:
        return result
    got = f"{len(result)} values" if isinstance(result, tuple | list) else brief(result)
    raise Fault(f"step must return (observation, reward, terminated, truncated, info), got {got}")
