"""Keep the way to a copy's present place, so that it can be played again without pickle."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from parl_algos._base.nest import leaves

#: The key, in ``reset``'s options, of the journals to replay; in its info, of the outcome.
REPLAY = "parl_algos_replay"
# An episode that outgrows either limit is forgotten, which bounds memory and replay time.
MAX_STEPS = 100_000
MAX_NUMBERS = 2_000_000


class Journal(gymnasium.Wrapper):
    """Note the generator's state at each reset, and the actions since.

    It also detaches final observations from the environment, whose reset may overwrite them.
    """

    def __init__(self, env: gymnasium.Env, index: int) -> None:
        super().__init__(env)
        self._index = index
        self._start: dict[str, Any] = {}
        self._actions: list[Any] | None = None
        self._obs: Any = None
        self._copy_action = _copier(env.action_space)
        self._single_batch = batch_space(env.observation_space, 1)
        try:
            self._limit = min(MAX_STEPS, MAX_NUMBERS // max(1, spaces.flatdim(env.action_space)))
            spaces.flatdim(env.observation_space)
        except (NotImplementedError, ValueError):  # Spaces of no fixed size do not fit in arrays.
            self._limit = 0
        if hasattr(env.unwrapped, "ale"):  # The emulator has state that outlives a reset.
            self._limit = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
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

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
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

    def journal(self) -> dict[str, Any] | None:
        """Return the episode so far and where it led, or ``None`` if it was not kept."""
        if self._actions is None:
            return None
        actions = _stack(self.action_space, self._actions) if self._actions else None
        end = {"obs": self._obs_arrays(), "generator": self._generator_state()}
        return {**self._start, "steps": len(self._actions), "actions": actions, "end": end}

    def _replay(self, journal: dict[str, Any]) -> bool:
        if "seed" in journal:
            self.reset(seed=journal["seed"])
        else:
            stored, own = journal["generator"], self._generator_state()
            if stored and own and stored["bit_generator"] == own["bit_generator"]:
                self.np_random.bit_generator.state = stored
            self.reset()
        for t in range(journal["steps"]):
            _, _, terminated, truncated, _ = self.step(
                _row(self.action_space, journal["actions"], t)
            )
            if terminated or truncated:
                return False
        end = {"obs": self._obs_arrays(), "generator": self._generator_state()}
        return _same(end, journal["end"])

    def _generator_state(self) -> Any:
        generator = getattr(self.np_random, "bit_generator", None)
        return None if generator is None else generator.state

    def _batched(self, obs: Any) -> Any:
        space = self.observation_space
        out: Any = create_empty_array(space, 1)
        return concatenate(space, [obs], out)

    def _obs_arrays(self) -> list[Any]:
        return leaves(self._batched(self._obs))


def _copier(space: gymnasium.Space) -> Any:
    """Choose the cheapest way to detach an action from the caller's buffer."""
    if isinstance(space, spaces.Discrete):
        return int
    return copy.deepcopy if isinstance(space, spaces.Dict | spaces.Tuple) else np.array


def _stack(space: gymnasium.Space, actions: list[Any]) -> Any:
    # Not cast to the space's dtype: a replay needs the very numbers that were given.
    if isinstance(space, spaces.Dict):
        return [_stack(part, [a[key] for a in actions]) for key, part in space.spaces.items()]
    if isinstance(space, spaces.Tuple):
        return [_stack(part, [a[i] for a in actions]) for i, part in enumerate(space.spaces)]
    return actions.copy() if isinstance(space, spaces.Text) else np.array(actions)


def _row(space: gymnasium.Space, stacked: Any, t: int) -> Any:
    if isinstance(space, spaces.Dict):
        parts = zip(space.spaces.items(), stacked, strict=True)
        return {key: _row(part, column, t) for (key, part), column in parts}
    if isinstance(space, spaces.Tuple):
        return tuple(_row(*pair, t) for pair in zip(space.spaces, stacked, strict=True))
    return copy.copy(stacked[t])


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(np.array_equal(a, b))
