"""A user's own vector environment, held to what ``make_env`` promises, on whole arrays."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from parl_algos._base.nest import Nest, NestLike, State, leaves, map_nest, take_rows, with_rows
from parl_algos.data.actions import MASK, choice_sizes
from parl_algos.data.spaces import check_space
from parl_algos.env.batched_checks import BatchInspector
from parl_algos.env.batched_masks import BatchMasks
from parl_algos.env.boundary import brief
from parl_algos.env.draws import Draws
from parl_algos.env.infos import Info, Options, batch_infos, snapshot
from parl_algos.env.running_statistics import Finding, find_running_statistics
from parl_algos.env.vector import ResumableVectorEnv, StepResult, check_seed
from parl_algos.errors import InputError

_STEP = ("observation", "reward", "terminated", "truncated", "info")
_FALSE_ENDINGS = 0.1
_FEWEST_FALSE_ENDINGS = 10
_MODES = "AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED"


def autoreset_mode(env: VectorEnv) -> AutoresetMode | None:
    """Return how ``env`` says that it resets, or None if it does not say.

    Raises:
        InputError: It names a mode that Gymnasium does not have.
    """
    core = env.unwrapped
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        return core.autoreset_mode  # Their metadata is their copies', which others write to.
    declared = env.metadata.get("autoreset_mode")
    try:
        return None if declared is None else AutoresetMode(declared)
    except ValueError:
        raise InputError(
            f"metadata['autoreset_mode'] of {type(core).__name__} must be {_MODES}, got "
            f"{brief(declared)}"
        ) from None


def check_says_autoreset_mode(env: VectorEnv) -> None:
    """Refuse to guess. A wrong guess would join the end of one episode to the next."""
    if autoreset_mode(env) is None:
        raise InputError(
            f"{type(env.unwrapped).__name__} does not say when it resets a copy whose episode has "
            f"ended; set its metadata['autoreset_mode'] to gymnasium.vector.{_MODES}"
        )


class BatchedEnv(ResumableVectorEnv):
    """Checks all that ``env`` returns, and gives its endings one form, whatever its mode.

    After an ending, ``info["final_obs"]`` is a batch of each copy's true successor, and
    ``info["final_info"]`` a batch of infos. A copy is reset within that step, unless ``env`` can
    only do so in the next. That one is then in :attr:`idle_rows`.

    Args:
        env: Any Gymnasium vector environment.
        seed: Of the first reset that is given none.
        draws: What ``env`` was built under.

    Raises:
        InputError: Its spaces or its mode cannot be used, or a wrapper learns running statistics.
    """

    def __init__(self, env: VectorEnv, seed: int | None = None, draws: Draws | None = None) -> None:
        for name in ("observation_space", "action_space"):
            check_space(name, getattr(env, f"single_{name}", None))
        if finding := _running_statistics(env):
            raise InputError(str(finding))
        self.env = env
        self.num_envs = env.num_envs
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        self.metadata = dict(env.metadata)
        self._first_seed = seed
        self._draws = draws
        self._mode = autoreset_mode(env)
        is_of_copies = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        if is_of_copies:
            self.env_fns = env.unwrapped.env_fns  # type: ignore[attr-defined]
            if self._mode is AutoresetMode.NEXT_STEP:  # These two can be told to reset sooner.
                self._mode = AutoresetMode.DISABLED
        self._inspector = BatchInspector(self.single_observation_space, self.num_envs)
        self._masks: BatchMasks | None = None
        self._first: tuple[NestLike, Info] = (), {}
        self._ended = np.zeros(self.num_envs, bool)
        self._every_copy = np.ones(self.num_envs, bool)
        self._resets = self._endings_in_resets = 0

    @property
    def observation_space(self) -> Any:  # type: ignore[override]
        """That of a whole batch."""
        return batch_space(self.single_observation_space, self.num_envs)

    @property
    def action_space(self) -> Any:  # type: ignore[override]
        """Likewise. Some simulators give that of one copy under this name."""
        return batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: Options = None) -> tuple[Nest, Info]:
        """Reset every copy. A ``seed`` also governs what they draw in this process."""
        seed = self._first_seed if seed is None else check_seed(seed)
        self._first_seed = None
        if seed is not None:
            self._draws = self._draws or Draws(seed)
            self._draws.seed(seed)
        self._ended[:] = False
        self._inspector.begin_episodes(self._every_copy)
        self._first = self._reset_env(seed=seed, **({"options": options} if options else {}))
        obs, info = self._first
        return self._inspector.observations(obs), info

    def step(self, actions: NestLike) -> StepResult:
        """Step every copy."""
        idle = self._ended
        inspector = self._inspector
        # A copy of them, since a simulator may scale its actions in place.
        result = self._call(self.env.step, map_nest(np.array, actions))
        inspector.begin_step(idle)
        obs, reward, terminated, truncated, info = self._unpack("step", result, _STEP)
        reward = inspector.rewards(reward, idle)
        if idle.any():
            self._check_was_reset(idle, terminated, truncated)
        terminated = inspector.flags("terminated", terminated, idle)
        truncated = inspector.flags("truncated", truncated, idle)
        over = terminated | truncated
        if not over.any():
            checked = inspector.observations(obs)
            if self._masks is not None:
                info = {**info, **self._masks.of_step(obs, info, self._every_copy)}
        elif self._mode in (AutoresetMode.SAME_STEP, None) or "final_obs" in info:
            checked, info = self._end_in_same_step(obs, info, terminated, over)
        else:
            checked, info = self._end_before_reset(obs, info, terminated, over)
        if self._mode is AutoresetMode.NEXT_STEP:
            self.idle_rows = idle
            self._ended = over
        return checked, reward, terminated, truncated, info

    def report_action_masks(self, *, final: bool, any_name: bool = True) -> np.ndarray | None:
        """After a reset: put masks in every later info, and return the first, if there are any."""
        if not choice_sizes(self.single_action_space):
            return None
        self._masks = BatchMasks(self.env, self._inspector.steps, final=final, any_name=any_name)
        return self._masks.find(*self._first)

    def render(self) -> Any:
        """Return the simulator's frames."""
        return self.env.render()

    def state_dict(self) -> State:
        """Return nothing: a simulator's episodes cannot be played again copy by copy."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Return None, which asks for a reset."""

    def close_extras(self, **kwargs: Any) -> None:
        """Close the simulator."""
        self.env.close()

    def __del__(self) -> None:
        """Leave the simulator open, since it may be the user's."""

    def _end_in_same_step(
        self, obs: NestLike, info: Info, terminated: np.ndarray, over: np.ndarray
    ) -> tuple[Nest, Info]:
        """The copies that are ``over`` have been reset, and ``info`` has how they ended."""
        self._check_final_obs_fits_mode(info)
        inspector = self._inspector
        final_obs = inspector.final_observations(info["final_obs"], over, terminated)
        final_info = _as_batch_of_infos(info.get("final_info"))
        inspector.begin_episodes(over)
        checked = inspector.observations(obs)
        successors = with_rows(checked, over, final_obs)
        # Without a final info, keys such as is_success can only be about the ending.
        last_info = final_info if "final_info" in info else snapshot(_without_final_obs(info))
        ending = {"final_obs": successors, "final_info": last_info}
        if self._masks is not None:
            final_masks = self._masks.read_final(successors, final_info, over & ~terminated, True)
            ending |= self._masks.of_step(obs, info, self._every_copy, over, final_masks)
        return checked, {**info, **ending}

    def _end_before_reset(
        self, obs: NestLike, info: Info, terminated: np.ndarray, over: np.ndarray
    ) -> tuple[Nest, Info]:
        """The copies that are ``over`` still show how they ended."""
        inspector = self._inspector
        checked = successors = inspector.observations(obs, terminated=terminated)
        ending: Info = {"final_obs": successors, "final_info": snapshot(info)}
        if self._masks is not None:
            final_masks = self._masks.read_final(obs, info, over & ~terminated, False)
            ending |= self._masks.of_step(obs, info, ~over, over, final_masks)
        if self._mode is AutoresetMode.DISABLED:
            inspector.begin_episodes(over)
            options = _WatchedOptions(reset_mask=over.copy())
            first_obs, first_info = self._reset_env(options=options)
            checked = with_rows(successors, over, inspector.observations(first_obs, over))
            if not options.was_read:
                self._check_others_go_on(first_obs, successors, ~over)
            if self._masks is not None and MASK in ending:
                ending[MASK][over] = self._masks.read(first_obs, first_info, over)[over]
        return checked, {**info, **ending}

    def _check_was_reset(self, idle: np.ndarray, terminated: object, truncated: object) -> None:
        """A copy that is reset may by chance start at its goal. One that is not ends again."""
        inspector = self._inspector
        ends_again = inspector.is_one("terminated", terminated)
        ends_again |= inspector.is_one("truncated", truncated)
        self._resets += int(idle.sum())
        self._endings_in_resets += int((ends_again & idle).sum())
        if self._endings_in_resets >= max(_FEWEST_FALSE_ENDINGS, _FALSE_ENDINGS * self._resets):
            raise InputError(
                f"step {inspector.clock}: {self._endings_in_resets} of {self._resets} episodes of "
                f"{type(self.env.unwrapped).__name__} ended again in the step after their end. "
                "Under AutoresetMode.NEXT_STEP, that step must reset the copy, and report no "
                "ending. If only reset does so, set metadata['autoreset_mode'] to DISABLED"
            )

    def _check_final_obs_fits_mode(self, info: Info) -> None:
        name = f"step {self._inspector.clock}: an episode of {type(self.env.unwrapped).__name__}"
        if "final_obs" not in info:
            raise InputError(
                f"{name} ended without info['final_obs']. Give it there or, if the copy is not "
                "reset in the same step, say so in metadata['autoreset_mode']"
            )
        if self._mode not in (AutoresetMode.SAME_STEP, None):
            raise InputError(
                f"{name} ended with info['final_obs'], as under AutoresetMode.SAME_STEP, but its "
                f"metadata['autoreset_mode'] is {self._mode}; correct one of the two"
            )

    def _check_others_go_on(self, obs: NestLike, before: Nest, others: np.ndarray) -> None:
        after = self._inspector.observations(obs, others)
        if not all(map(np.array_equal, leaves(after), leaves(take_rows(before, others)))):
            raise InputError(
                f"step {self._inspector.clock}: reset changed copies that had not ended. Under "
                "AutoresetMode.DISABLED, it must reset only those of options['reset_mask']"
            )

    def _reset_env(self, **arguments: Any) -> tuple[NestLike, Info]:
        result = self._call(self.env.reset, **arguments)
        obs, info = self._unpack("reset", result, ("observation", "info"))
        return obs, info

    def _call(
        self, method: Callable[..., object], *arguments: object, **keywords: object
    ) -> object:
        with self._draws or contextlib.nullcontext():
            return method(*arguments, **keywords)

    def _unpack(self, method: str, result: object, fields: tuple[str, ...]) -> list[Any]:
        if not isinstance(result, tuple | list) or len(result) != len(fields):
            got = f"{len(result)} values" if isinstance(result, tuple | list) else brief(result)
            raise InputError(
                f"step {self._inspector.clock}: {method} must return ({', '.join(fields)}), "
                f"got {got}"
            )
        *values, info = result
        return [*values, _as_batch_of_infos(info)]


class _WatchedOptions(dict[str, np.ndarray]):
    """Tells a reset that reads its mask from one that may ignore it, and reset every copy."""

    was_read = False

    def __getitem__(self, key: str) -> np.ndarray:
        self.was_read = True
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self.was_read = True
        return super().pop(key, *default)


def _as_batch_of_infos(infos: Any) -> Info:
    """Return Gymnasium's dict of columns, also for a dict or None for each copy."""
    if isinstance(infos, Mapping):
        return dict(infos)
    if not np.iterable(infos):
        return {}
    return batch_infos([each if isinstance(each, dict) else {} for each in infos])


def _running_statistics(env: VectorEnv) -> Finding | None:
    """Look at the vector's wrappers, and at those of its first copy."""
    if finding := find_running_statistics(env):
        return finding
    core = env.unwrapped
    if isinstance(core, SyncVectorEnv):
        return find_running_statistics(core.envs[0])
    if isinstance(core, AsyncVectorEnv):  # Its copies are out of reach, so make one more.
        with Draws("trial copy").building(), contextlib.closing(core.env_fns[0]()) as trial:
            return find_running_statistics(trial)
    return None


def _without_final_obs(info: Info) -> Info:
    return {key: column for key, column in info.items() if key not in ("final_obs", "_final_obs")}
