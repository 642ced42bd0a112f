"""What all our vector environments share: seeding, and saving and restoring their episodes."""

import atexit
import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import create_empty_array, iterate

from parl_algos._base.checks import check_count, check_version
from parl_algos._base.spaces import stack_samples, subspaces
from parl_algos._base.types import Nest, NestLike, State
from parl_algos._envs.copies import open_copies
from parl_algos._envs.infos import batch_infos, snapshot
from parl_algos._envs.journal import REPLAY
from parl_algos._envs.types import Info, Options
from parl_algos.errors import InputError, InputTypeError

_VERSION = 2
StepResult = tuple[Nest, np.ndarray, np.ndarray, np.ndarray, Info]


def check_seed(seed: object) -> int:
    """Return ``seed`` as a Python int that is not negative."""
    return check_count("seed", seed, low=0)


class ResumableVectorEnv(VectorEnv):
    """The type of ``make_env``'s result. It precedes Gymnasium's or ALE's class among the bases."""

    _first_seed: int | None
    env_fns: Sequence[Callable[[], gymnasium.Env]]

    def _start(self, seed: int | None) -> None:
        """Finish construction."""
        # Gymnasium lends out the first copy's space, which that copy may draw from itself.
        self.single_action_space = copy.deepcopy(self.single_action_space)
        self._first_seed = int(np.random.default_rng().integers(2**63)) if seed is None else seed
        self._spread(self._first_seed)

    def _close_at_exit(self) -> None:
        """Spare a program that forgets ``close()`` the noise of a late clean-up."""
        atexit.register(_close_if_alive, weakref.ref(self))

    def _spread(self, seed: int) -> list[int]:
        """Seed the action spaces, and return a seed for each copy."""
        # Not seed + i, or runs with seeds 0 and 1 would share most copies. ALE takes 31 bits.
        words = np.random.SeedSequence(seed).generate_state(self.num_envs + 2) >> 1
        batch_seed, single_seed, *seeds = words.tolist()
        self.action_space.seed(batch_seed)
        self.single_action_space.seed(single_seed)
        return seeds

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start new episodes. One seed is spread over the copies; a list gives each its own."""
        seed = self._first_seed if seed is None else seed
        seeds = None
        if isinstance(seed, Sequence | np.ndarray):
            seeds = [check_seed(each) for each in seed]
            if len(seeds) != self.num_envs:
                raise InputError(f"seed must be one number or {self.num_envs}, got {len(seeds)}")
        elif seed is not None:
            seeds = self._spread(check_seed(seed))
        result = self._reset(seeds, options)
        self._first_seed = None
        return result

    def _reset(self, seeds: list[int] | None, options: Options) -> tuple[Nest, Info]:
        return super().reset(seed=seeds, options=options)  # type: ignore[arg-type]

    def _check_one_each(self, name: str, values: Sequence[object]) -> None:
        if len(values) != self.num_envs:
            raise InputError(
                f"{name} must have one item for each of {self.num_envs} copies, got {len(values)}"
            )

    def _stack(self, rows: Sequence["Nest | None"]) -> Nest:
        """Return the copies' observations as a new batch."""
        space = self.single_observation_space
        if any(row is None for row in rows):
            # A copy that a reset mask has left out of the first reset shows zeros.
            zeros = iterate(self.observation_space, create_empty_array(space, self.num_envs))
            rows = [next(zeros) if row is None else row for row in rows]
        if isinstance(space, gymnasium.spaces.Box):
            return np.array(rows)  # Checked rows have the space's shape and dtype.
        return stack_samples(space, rows)

    def _journals(self) -> list[Any]:
        return list(self.call("journal"))  # type: ignore[attr-defined]

    def state_dict(self) -> State:
        """Return each copy's episode so far, as arrays and JSON values."""
        return {
            "version": _VERSION,
            "copies": self._journals(),
            "action_spaces": [rng.bit_generator.state for rng in self._action_generators()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> Any:
        """Replay the stored episodes, and return the current batch of observations.

        Returns ``None`` if some copy's episode cannot be restored. Call ``reset`` then.

        Raises:
            InputError: The state is of a later version, or of another number of copies.
        """
        if not isinstance(state, Mapping) or {"version", "copies", "action_spaces"} - set(state):
            raise InputTypeError(f"state must come from an env's state_dict(), got {state!r:.80}")
        check_version("the environment's state", state["version"], _VERSION)
        copies = state["copies"]
        if len(copies) != self.num_envs:
            raise InputError(
                f"the state holds {len(copies)} copies and the environment {self.num_envs}; "
                f"make it with num_envs={len(copies)}"
            )
        if any(journal is None for journal in copies):
            return None
        obs, info = self._reset(None, {REPLAY: copies})
        if not info[REPLAY].all():
            return None
        self._first_seed = None
        for rng, stored in zip(self._action_generators(), state["action_spaces"], strict=True):
            rng.bit_generator.state = stored
        return obs

    def _action_generators(self) -> list[np.random.Generator]:
        spaces = [*subspaces(self.action_space), *subspaces(self.single_action_space)]
        return [space.np_random for space in spaces]

    def __enter__(self) -> "ResumableVectorEnv":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class InProcessVectorEnv(ResumableVectorEnv, SyncVectorEnv):  # type: ignore[misc]
    """Copies that are stepped one after another in this process."""

    def __init__(self, factories: Sequence[Callable[[], gymnasium.Env]], seed: int | None) -> None:
        copies = open_copies(factories)
        check_same_spaces({i: (c.observation_space, c.action_space) for i, c in enumerate(copies)})
        made = iter(copies)
        super().__init__([made.__next__] * len(factories), autoreset_mode=AutoresetMode.SAME_STEP)
        if self.render_mode is not None:
            self._close_at_exit()
        self._rows: list[Nest | None] = [None] * self.num_envs
        self._start(seed)

    def _reset(self, seeds: list[int] | None, options: Options) -> tuple[Nest, Info]:
        mask, options = split_reset_mask(options, self.num_envs)
        infos: list[Info] = [{}] * self.num_envs
        for index in np.flatnonzero(mask).tolist():
            seed = None if seeds is None else seeds[index]
            self._rows[index], infos[index] = self.envs[index].reset(seed=seed, options=options)
        return self._stack(self._rows), batch_infos(infos)

    def step(self, actions: NestLike) -> StepResult:
        """Step every copy, and reset those whose episode ends."""
        own_actions = list(iterate(self.action_space, actions))
        self._check_one_each("actions", own_actions)
        results = map(step_and_reset, self.envs, own_actions)
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        self._rows = list(observations)
        return (
            self._stack(self._rows),
            np.array(rewards, np.float64),
            np.array(terminated, np.bool_),
            np.array(truncated, np.bool_),
            batch_infos(infos),
        )


def check_same_spaces(spaces: Mapping[int, tuple[gymnasium.Space, gymnasium.Space]]) -> None:
    """Refuse a copy whose observation or action space is not that of copy 0."""
    names = "observation_space", "action_space"
    for index, own in spaces.items():
        for name, first, other in zip(names, spaces[0], own, strict=True):
            if other != first:
                raise InputError(
                    f"every copy must have the same {name}, but copy 0 has {first!s:.80} and "
                    f"copy {index} has {other!s:.80}"
                )


def step_and_reset(
    env: gymnasium.Env, action: NestLike
) -> tuple[Nest, SupportsFloat, bool, bool, Info]:
    """Step one copy. If its episode ends, begin the next, and put the last results in the info."""
    obs, reward, terminated, truncated, info = env.step(action)
    if terminated or truncated:
        final = {"final_obs": obs, "final_info": snapshot(info)}  # The reset may reuse the dict.
        obs, info = env.reset()
        info = {**info, **final}
    return obs, reward, terminated, truncated, info


def split_reset_mask(options: Options, count: int) -> tuple[np.ndarray, Options]:
    """Return which of ``count`` copies a reset is for, and the options that they get."""
    if options is None or "reset_mask" not in options:
        return np.ones(count, bool), options
    options = dict(options)
    mask, name = options.pop("reset_mask"), "options['reset_mask']"
    if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
        raise InputTypeError(f"{name} must be a NumPy array of bools, got {mask!r:.80}")
    if mask.shape != (count,) or not mask.any():
        raise InputError(f"{name} must have the shape ({count},) and a True, got {mask!r:.80}")
    return mask, options


def _close_if_alive(reference: "weakref.ref[ResumableVectorEnv]") -> None:
    if (env := reference()) is not None:
        env.close()
