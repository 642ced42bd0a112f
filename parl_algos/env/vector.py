"""What all our vector environments share: opening copies, seeding, and restoring episodes."""

import atexit
import contextlib
import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
import psutil
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import create_empty_array, iterate

from parl_algos._base.checks import check_count, check_version, has_method
from parl_algos._base.machine import check_fits_in_ram
from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, NestLike, State
from parl_algos.data.spaces import ARRAY_KINDS, kind_of, stack_samples, subspaces
from parl_algos.env.infos import Info, Options, batch_infos, snapshot
from parl_algos.env.journal import REPLAY
from parl_algos.env.legacy_gym import all_layers, core_of
from parl_algos.errors import InputError, InputTypeError

# After this many copies, their memory tells what the rest will take.
_SAMPLE = 256

_VERSION = 2
StepResult = tuple[Nest, np.ndarray, np.ndarray, np.ndarray, Info]


class OneCopyError(InputError):
    """The environment can be made once, but not a second time beside the first."""


def open_copies(factories: Sequence[Callable[[], gymnasium.Env]]) -> list[gymnasium.Env]:
    """Call each factory. After an error, the copies made so far are closed."""
    copies: list[gymnasium.Env] = []
    with contextlib.ExitStack() as stack:
        copies.append(factories[0]())
        stack.callback(copies[0].close)
        process = psutil.Process()
        used_at_first = process.memory_info().rss
        for factory in factories[1:]:
            copies.append(_open_another(factory, len(copies)))
            if is_same_env(copies[-1], copies[-2]) or is_same_env(copies[-1], copies[0]):
                raise OneCopyError(
                    "env returned the same object twice; it must make a new environment each "
                    "time, as `lambda: MyEnv()` does"
                )
            stack.callback(copies[-1].close)
            if len(copies) == _SAMPLE:
                each = (process.memory_info().rss - used_at_first) // _SAMPLE
                needed = each * (len(factories) - _SAMPLE)
                check_fits_in_ram(f"num_envs={len(factories)}", needed, "use fewer copies")
        stack.pop_all()
    return copies


def local_copies(vector: object) -> list[gymnasium.Env]:
    """Return the copies that a vector environment steps in this process, if it says so."""
    return getattr(vector, "envs", [])


def spare_copy(vector: gymnasium.vector.VectorEnv) -> gymnasium.Env | Callable[[], gymnasium.Env]:
    """Return a function that gives a further copy in this process, which ends with ``vector``.

    Where there can be no further one, return the first of ``vector``'s own, to be cloned.
    """
    if not hasattr(vector, "env_fns"):
        raise InputError(
            "hindsight needs one copy of a goal environment to compute rewards with, and an Atari "
            "game or a batched simulator has none"
        )
    in_process = local_copies(vector)
    try:
        spare = vector.env_fns[0]()
    except Exception:
        if not in_process:
            raise
        return in_process[0]
    if any(is_same_env(spare, each) for each in in_process):
        return in_process[0]
    weakref.finalize(vector, spare.close)
    return lambda: spare


def spaces_of(env: gymnasium.Env | VectorEnv) -> tuple[gymnasium.Space, gymnasium.Space]:
    """Return the observation space and the action space of one copy."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def is_same_env(first: gymnasium.Env | VectorEnv, second: gymnasium.Env | VectorEnv) -> bool:
    """Say whether two environments wrap one object."""
    return innermost(first) is innermost(second)


def innermost(env: gymnasium.Env | VectorEnv) -> object:
    """Return the user's own object, beneath all wrappers and adapters."""
    if hasattr(env.unwrapped, "parallel_env"):
        return core_of(env.unwrapped.parallel_env)
    return list(all_layers(env.unwrapped))[-1]


def _open_another(factory: Callable[[], gymnasium.Env], opened: int) -> gymnasium.Env:
    try:
        return factory()
    except Exception as error:
        raise OneCopyError(
            f"the environment cannot be made again while {opened} of it are open "
            f"({type(error).__name__}: {error}). If only one may be open, train with "
            f"{option('num_envs', 1)} and {option('eval_every', 0)}."
        ) from error


def check_seed(seed: object) -> int:
    """Return ``seed`` as a Python int that is not negative."""
    return check_count("seed", seed, low=0)


class ResumableVectorEnv(VectorEnv):
    """The type of ``make_env``'s result. It precedes Gymnasium's or ALE's class among the bases."""

    idle_rows: np.ndarray | None = None
    """If copies spend a step on their reset: bool ``[N]``, those for which the latest was none."""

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

    def step_lean(self, actions: NestLike) -> StepResult:
        """As ``step``, for a caller that reads the infos only where an episode has ended."""
        return self.step(actions)  # type: ignore[return-value]

    def report_action_masks(self, *, final: bool, any_name: bool = True) -> np.ndarray | None:
        """Put masks in every later info; return the current ones, ``[N, M]``, if there are any."""
        return stack_masks(call_copies(self, "report_action_masks", final, any_name))

    def _check_one_each(self, name: str, values: Sequence[object]) -> None:
        if len(values) != self.num_envs:
            raise InputError(
                f"{name} must have one item for each of {self.num_envs} copies, got {len(values)}"
            )

    def _stack(self, rows: Sequence["Nest | None"]) -> Nest:
        """Return the copies' observations as a new batch."""
        space = self.single_observation_space
        if NoneType in map(type, rows):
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
        self._takes_arrays = kind_of(self.action_space) in ARRAY_KINDS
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
        return self._step(actions, always_gives_infos=True)

    def step_lean(self, actions: NestLike) -> StepResult:
        return self._step(actions, always_gives_infos=False)

    def _step(self, actions: NestLike, always_gives_infos: bool) -> StepResult:
        is_array = isinstance(actions, np.ndarray) and actions.ndim and self._takes_arrays
        own_actions: Any = actions if is_array else list(iterate(self.action_space, actions))
        self._check_one_each("actions", own_actions)
        results = map(step_and_reset, self.envs, own_actions)
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        self._rows = list(observations)
        gives_infos = always_gives_infos or any(terminated) or any(truncated)
        return (
            self._stack(self._rows),
            np.array(rewards, np.float64),
            np.array(terminated, np.bool_),
            np.array(truncated, np.bool_),
            batch_infos(infos) if gives_infos else {},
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


def call_copies(env: gymnasium.vector.VectorEnv, method: str, *arguments: object) -> list[Any]:
    """Call a method of each copy's wrappers. Atari and foreign vectors have none."""
    if isinstance(env, ResumableVectorEnv) and has_method(env, "call"):
        return list(env.call(method, *arguments))  # type: ignore[attr-defined]
    return []


def report_action_masks(
    env: gymnasium.vector.VectorEnv, *, final: bool, any_name: bool = True
) -> np.ndarray | None:
    """Have ``env`` put masks in its infos; return the current ones, ``[N, M]``, if it has any."""
    if not isinstance(env, ResumableVectorEnv):
        return None
    return env.report_action_masks(final=final, any_name=any_name)


def stack_masks(masks: list[Any]) -> np.ndarray | None:
    """Return the copies' first masks as ``[N, M]``, or None if no copy has one."""
    lacking = [index for index, mask in enumerate(masks) if mask is None]
    if len(lacking) == len(masks):
        return None
    if lacking:
        raise InputError(
            f"copy {lacking[0]} has no action mask after its reset, though other copies do; give "
            "a mask with every observation"
        )
    return np.stack(masks)
