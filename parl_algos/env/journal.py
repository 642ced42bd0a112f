"""Record a copy's episode so far, so that it can be played again without pickle.

An array for each step would cost hundreds of bytes, and would lie between Paddle's buffers, where
it keeps the heap from reusing their space.
"""

import copy
from typing import Any, Protocol, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, iterate

from parl_algos._base.nest import Nest, NestLike, State, leaves
from parl_algos.data.spaces import as_sample, parts_of, stack_samples
from parl_algos.env.draws import OwnDraws
from parl_algos.env.infos import Info, Options
from parl_algos.env.legacy_gym import is_game

#: The key, in ``reset``'s options, of the journals to replay; in its info, of the outcome.
REPLAY = "parl_algos_replay"
# An episode that outgrows either limit is forgotten, which bounds memory and replay time.
MAX_STEPS = 100_000
MAX_NUMBERS = 2_000_000


class ActionLog(Protocol):
    """A column for each leaf of an action space."""

    def append(self, action: Any, /) -> None:
        """Add a copy of one action."""

    def stacked(self) -> np.ndarray | list:
        """Return the columns, ``[T, ...]``. A dict's or a tuple's parts form a list."""


def action_log(space: Space) -> ActionLog:
    """Return an empty log."""
    if isinstance(space, spaces.Discrete):
        return _Choices()
    parts = parts_of(space)
    if parts is not None:
        return _Parts(parts)
    return _Texts() if isinstance(space, spaces.Text) else _Numbers()


def action_at(space: Space, stacked: np.ndarray | list, t: int) -> NestLike:
    """Return the action of step ``t`` from what :meth:`ActionLog.stacked` gave."""
    if isinstance(space, spaces.Discrete):
        return np.dtype(space.dtype).type(stacked[t])
    parts = parts_of(space)
    if parts is None:
        return copy.copy(stacked[t])
    columns = dict(zip(parts, stacked, strict=True))
    return as_sample(space, {key: action_at(part, columns[key], t) for key, part in parts.items()})


class _Choices:
    def __init__(self) -> None:
        self._choices: list[int] = []

    def append(self, action: int) -> None:
        self._choices.append(int(action))

    def stacked(self) -> np.ndarray:
        return np.array(self._choices)


class _Texts:
    def __init__(self) -> None:
        self._texts: list[str] = []

    def append(self, action: str) -> None:
        self._texts.append(action)

    def stacked(self) -> list[str]:
        return list(self._texts)


class _Numbers:
    """Not cast to the space's dtype: a replay needs the very numbers that were given."""

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._dtype: np.dtype = np.dtype(np.bool_)
        self._shape: tuple[int, ...] = ()
        self._count = 0

    def append(self, action: NestLike) -> None:
        row = np.asarray(action)
        if row.dtype != self._dtype:
            self._widen(np.promote_types(self._dtype, row.dtype))
            row = row.astype(self._dtype)
        self._bytes += row.tobytes()
        self._shape = row.shape
        self._count += 1

    def stacked(self) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype).reshape(self._count, *self._shape).copy()

    def _widen(self, dtype: np.dtype) -> None:
        if dtype != self._dtype:
            earlier = np.frombuffer(self._bytes, self._dtype).astype(dtype)
            self._bytes, self._dtype = bytearray(earlier.tobytes()), dtype


class _Parts:
    def __init__(self, parts: dict[Any, Space]) -> None:
        self._logs = {key: action_log(part) for key, part in parts.items()}

    def append(self, action: Any) -> None:
        for key, log in self._logs.items():
            log.append(action[key])

    def stacked(self) -> list:
        return [log.stacked() for log in self._logs.values()]


class Journal(gymnasium.Wrapper):
    """Record the generators' states at each reset, and the actions since.

    It also detaches final observations from the environment, whose reset may overwrite them.
    """

    env: OwnDraws

    def __init__(self, env: OwnDraws, index: int) -> None:
        super().__init__(env)
        self._index = index
        self._start: State = {}
        self._actions: ActionLog | None = None
        self._steps = 0
        self._obs: Nest = ()
        self._single_batch = batch_space(env.observation_space, 1)
        try:
            self._limit = min(MAX_STEPS, MAX_NUMBERS // max(1, spaces.flatdim(env.action_space)))
            spaces.flatdim(env.observation_space)
        except (NotImplementedError, ValueError):  # Spaces of no fixed size do not fit in arrays.
            self._limit = 0
        if is_game(env):  # The emulator has state that outlives a reset.
            self._limit = 0

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Nest, Info]:
        if options and REPLAY in options:
            restored = self._replay(options[REPLAY][self._index])
            return self._obs, {REPLAY: restored}
        if seed is None:
            self._start = {"generator": self._generator_state(), "draws": self.env.next_seed}
        else:
            self._start = {"seed": seed}
            self.action_space.seed(seed + 1)
        # Options may hold anything, so an episode that began with some cannot be stored.
        self._actions = action_log(self.action_space) if self._limit and not options else None
        self._steps = 0
        self._obs, info = self.env.reset(seed=seed, options=options)
        return self._obs, info

    def step(self, action: NestLike) -> tuple[Nest, SupportsFloat, bool, bool, Info]:
        if self._actions is not None:
            if self._steps < self._limit:
                self._steps += 1
                self._actions.append(action)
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
        actions = self._actions.stacked() if self._steps else None
        end = {"obs": self._obs_arrays(), "generator": self._generator_state()}
        return {**self._start, "steps": self._steps, "actions": actions, "end": end}

    def _replay(self, journal: State) -> bool:
        if "seed" in journal:
            self.reset(seed=journal["seed"])
        else:
            stored, own = journal["generator"], self._generator_state()
            if stored and own and stored["bit_generator"] == own["bit_generator"]:
                self.np_random.bit_generator.state = stored
            # Version 1 lacks it. Its copies must not all go on with the same draws.
            self.env.next_seed = journal.get("draws", self._index)
            self.reset()
        for t in range(journal["steps"]):
            action = action_at(self.action_space, journal["actions"], t)
            _, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:
                return False
        end = {"obs": self._obs_arrays(), "generator": self._generator_state()}
        return _same(end, journal["end"])

    def _generator_state(self) -> State | None:
        generator = self.np_random
        return (
            dict(generator.bit_generator.state)
            if isinstance(generator, np.random.Generator)
            else None
        )

    def _batched(self, obs: Nest) -> Nest:
        return stack_samples(self.observation_space, [obs])

    def _obs_arrays(self) -> list[np.ndarray]:
        return leaves(self._batched(self._obs))


def _same(a: object, b: object) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(np.array_equal(np.asarray(a), np.asarray(b)))
