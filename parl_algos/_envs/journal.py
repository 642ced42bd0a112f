"""Record a copy's episode so far, so that it can be played again without pickle."""

import copy
from collections.abc import Callable
from typing import SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from numpy.typing import ArrayLike

from parl_algos._base.nest import leaves
from parl_algos._base.spaces import as_sample, map_space, parts_of, stack_samples
from parl_algos._base.types import Nest, NestLike, State
from parl_algos._envs.types import Info, Options

#: The key, in ``reset``'s options, of the journals to replay; in its info, of the outcome.
REPLAY = "parl_algos_replay"
# An episode that outgrows either limit is forgotten, which bounds memory and replay time.
MAX_STEPS = 100_000
MAX_NUMBERS = 2_000_000


class Journal(gymnasium.Wrapper):
    """Record the generator's state at each reset, and the actions since.

    It also detaches final observations from the environment, whose reset may overwrite them.
    """

    def __init__(self, env: gymnasium.Env, index: int) -> None:
        super().__init__(env)
        self._index = index
        self._start: State = {}
        self._actions: list[NestLike] | None = None
        self._obs: Nest = ()
        self._copy_action = _copier(env.action_space)
        self._single_batch = batch_space(env.observation_space, 1)
        try:
            self._limit = min(MAX_STEPS, MAX_NUMBERS // max(1, spaces.flatdim(env.action_space)))
            spaces.flatdim(env.observation_space)
        except (NotImplementedError, ValueError):  # Spaces of no fixed size do not fit in arrays.
            self._limit = 0
        if hasattr(env.unwrapped, "ale"):  # The emulator has state that outlives a reset.
            self._limit = 0

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Nest, Info]:
        if options and REPLAY in options:
            restored = self._replay(options[REPLAY][self._index])
            return self._obs, {REPLAY: restored}
        if seed is None:
            self._start = {"generator": self._generator_state()}
        else:
            self._start = {"seed": seed}
            self.action_space.seed(seed + 1)
        # Options may hold anything, so an episode that began with some cannot be stored.
        self._actions = [] if self._limit and not options else None
        self._obs, info = self.env.reset(seed=seed, options=options)
        return self._obs, info

    def step(self, action: NestLike) -> tuple[Nest, SupportsFloat, bool, bool, Info]:
        actions = self._actions
        if actions is not None:
            if len(actions) < self._limit:
                actions.append(self._copy_action(action))
            else:
                self._actions = None
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs = next(iterate(self._single_batch, self._batched(obs)))
        self._obs = obs
        return obs, reward, terminated, truncated, info

    def journal(self) -> State | None:
        """Return the episode so far and where it led, or ``None`` if it was not kept."""
        if self._actions is None:
            return None
        actions = _stack(self.action_space, self._actions) if self._actions else None
        end = {"obs": self._obs_arrays(), "generator": self._generator_state()}
        return {**self._start, "steps": len(self._actions), "actions": actions, "end": end}

    def _replay(self, journal: State) -> bool:
        if "seed" in journal:
            self.reset(seed=journal["seed"])
        else:
            stored, own = journal["generator"], self._generator_state()
            if stored and own and stored["bit_generator"] == own["bit_generator"]:
                self.np_random.bit_generator.state = stored
            self.reset()
        for t in range(journal["steps"]):
            action = _row(self.action_space, journal["actions"], t)
            _, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:
                return False
        end = {"obs": self._obs_arrays(), "generator": self._generator_state()}
        return _same(end, journal["end"])

    def _generator_state(self) -> State | None:
        generator = getattr(self.np_random, "bit_generator", None)
        return None if generator is None else generator.state

    def _batched(self, obs: Nest) -> Nest:
        return stack_samples(self.observation_space, [obs])

    def _obs_arrays(self) -> list[np.ndarray]:
        return leaves(self._batched(self._obs))


def _copier(space: gymnasium.Space) -> Callable[..., NestLike]:
    """Choose the cheapest way to detach an action from the caller's buffer."""
    if isinstance(space, spaces.Discrete):
        return int
    return np.array if parts_of(space) is None else copy.deepcopy


def _stack(space: gymnasium.Space, actions: list[NestLike]) -> np.ndarray | list:
    """Return a column for each leaf of the space. A dict's or a tuple's parts form a list."""

    def column(leaf: gymnasium.Space, *values: ArrayLike) -> np.ndarray | list:
        # Not cast to the space's dtype: a replay needs the very numbers that were given.
        return list(values) if isinstance(leaf, spaces.Text) else np.array(values)

    return map_space(column, space, *actions, join=lambda _, parts: list(parts.values()))


def _row(space: gymnasium.Space, stacked: np.ndarray | list, t: int) -> NestLike:
    """Return the action of step ``t`` from what ``_stack`` made."""
    parts = parts_of(space)
    if parts is None:
        return copy.copy(stacked[t])
    columns = dict(zip(parts, stacked, strict=True))
    return as_sample(space, {key: _row(part, columns[key], t) for key, part in parts.items()})


def _same(a: object, b: object) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(np.array_equal(np.asarray(a), np.asarray(b)))
