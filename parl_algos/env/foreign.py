"""A user's own vector environment and its masks, held to what ``make_env`` promises."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from parl_algos._base.nest import Nest, NestLike
from parl_algos.data.actions import MASK, NEXT_MASK, choice_sizes
from parl_algos.data.spaces import check_space, map_space, stack_samples
from parl_algos.env.boundary import Inspector, brief
from parl_algos.env.draws import Draws
from parl_algos.env.infos import Info, final_info, info_row
from parl_algos.env.legacy_gym import all_layers, layers
from parl_algos.env.mask_names import FLAG_NAMES, NAMES, attributes_of, can_ask
from parl_algos.env.masks import MaskReader
from parl_algos.env.running_statistics import Finding, find_running_statistics
from parl_algos.env.vector import StepResult, stack_masks
from parl_algos.errors import InputError

# Of a copy in another process, only a call tells whether a method needs arguments.
_ASKED_OF_PROCESSES = (*FLAG_NAMES, "legal_actions")

_STEP = ("observation", "reward", "terminated", "truncated", "info")


class ForeignMasks:
    """Reads each copy's masks, as ``ActionMasks`` does beside a copy of ours.

    What the vector environment gives for all copies at once counts as part of their infos.
    """

    def __init__(self, env: VectorEnv, *, final: bool, any_name: bool) -> None:
        self._core: Any = env.unwrapped
        self._reports_final = final
        self._readers = []
        local_copies = self._core.envs if isinstance(self._core, SyncVectorEnv) else []
        for copy in range(env.num_envs):
            owners = list(all_layers(local_copies[copy])) if local_copies else []
            reader = MaskReader(env.single_action_space, owners, copy, any_name=any_name)
            self._readers.append(reader)
        places = [place for layer in layers(env) for place in attributes_of(layer)]
        self._attributes = [p for p in places if p.name in FLAG_NAMES and can_ask(p)]
        self._remote_names = []
        if isinstance(self._core, AsyncVectorEnv):
            ask = self._core.call
            self._remote_names = [n for n in _ASKED_OF_PROCESSES if all(ask("has_wrapper_attr", n))]
        self._steps = np.zeros(env.num_envs, np.int64)
        self._next_masks = np.stack([reader.all_legal() for reader in self._readers])

    def find(self, obs: Sequence[Nest], info: Info) -> np.ndarray | None:
        """Return the masks after a reset, ``[N, M]``, or None if none are offered."""
        infos = self._infos(info)
        return stack_masks([r.find(obs[i], infos[i]) for i, r in enumerate(self._readers)])

    def take_step(
        self, successors: Sequence[Nest], info: Info, terminated: np.ndarray, over: np.ndarray
    ) -> None:
        """Read the masks of a step's true successors, before any further reset."""
        self._steps += 1
        infos = self._infos(info)
        has_reset = "final_obs" in info
        self._next_masks = np.ones_like(self._next_masks)
        for copy, reader in enumerate(self._readers):
            obs = successors[copy]
            step = int(self._steps[copy])
            if reader.place is None:
                if not over[copy]:
                    reader.refuse_late_mask(obs, infos[copy], step)
            elif not over[copy]:
                self._next_masks[copy] = reader.read(obs, infos[copy], step)
            elif self._reports_final and not terminated[copy]:
                if not has_reset:
                    self._next_masks[copy] = reader.read_final(obs, infos[copy], step)
                elif reader.place.owner is None:  # An attribute tells of the next episode already.
                    self._next_masks[copy] = reader.read_final(obs, final_info(info, copy), step)

    def after_resets(self, obs: Sequence[Nest], info: Info, over: np.ndarray) -> Info:
        """Return the step's two masks by name, where the copies that were ``over`` begin anew."""
        masks = self._next_masks.copy()
        infos = self._infos(info) if over.any() else []
        for copy in np.flatnonzero(over).tolist():
            self._steps[copy] = 0
            reader = self._readers[copy]
            if reader.place is None:
                reader.refuse_late_mask(obs[copy], infos[copy], 0)
            else:
                masks[copy] = reader.read(obs[copy], infos[copy], 0)
        return {} if self._readers[0].place is None else {MASK: masks, NEXT_MASK: self._next_masks}

    def _infos(self, info: Info) -> list[Info]:
        """Return, for each copy, the entries that may be its mask."""
        count = len(self._readers)
        columns = {name: self._core.call(name) for name in self._remote_names}
        columns |= {place.name: place.value(None, None) for place in self._attributes}
        marked: Info = {}  # Gymnasium's own batches say, under `_name`, which copies have an entry.
        for name in NAMES.intersection(info):
            if f"_{name}" in info:
                marked |= {name: info[name], f"_{name}": info[f"_{name}"]}
            elif name in FLAG_NAMES or (np.iterable(info[name]) and len(info[name]) == count):
                columns[name] = info[name]
        infos = [info_row(marked, copy) for copy in range(count)]
        for name, column in columns.items():
            if column is None:
                continue
            rows = list(column) if np.iterable(column) else []
            if len(rows) != count:
                raise InputError(
                    f"{name} must have a row for each of {count} copies, got {brief(column)}"
                )
            for its_info, row in zip(infos, rows, strict=True):
                its_info.setdefault(name, row)
        return infos


class CheckedVectorEnv:
    """Checks each copy's row, and resets a copy in the step that ends its episode."""

    def __init__(self, env: VectorEnv) -> None:
        self._env, self._space = env, env.single_observation_space
        check_space("observation_space", self._space)
        self._inspectors = [Inspector(self._space, copy) for copy in range(env.num_envs)]
        if finding := _running_statistics(env):
            raise InputError(str(finding))
        self._steps = 0
        self._draws: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self._first: tuple[list[Nest], Info] = [], {}
        self._masks: ForeignMasks | None = None

    def report_action_masks(self, *, final: bool, any_name: bool) -> np.ndarray | None:
        """After a reset: put masks in every later info, and return the first, if there are any."""
        if not choice_sizes(self._env.single_action_space):
            return None
        self._masks = ForeignMasks(self._env, final=final, any_name=any_name)
        return self._masks.find(*self._first)

    def reset(self, *, seed: int | None = None) -> tuple[Nest, Info]:
        """Reset every copy. A ``seed`` also governs what they draw in this process."""
        self._steps = 0
        if seed is not None:
            self._draws = Draws(seed)
        obs, info = self._reset(seed=seed)
        self._first = obs, info
        pairs = zip(self._inspectors, obs, strict=True)
        rows = [inspector.begin_episode(row, {})[0] for inspector, row in pairs]
        return stack_samples(self._space, rows), info

    def step(self, actions: NestLike) -> StepResult:
        """Step every copy; ``info["final_obs"]`` has the last observation of those that ended."""
        self._steps += 1
        with self._draws:
            result = self._env.step(actions)
        obs, *columns, info = self._unpack("step", result, _STEP)
        rows = self._observation_rows(obs)
        rewards, terminated, truncated = map(self._rows, _STEP[1:4], columns)
        final_obs = info.get("final_obs")

        results = []
        for copy, inspector in enumerate(self._inspectors):
            ended = np.any(terminated[copy]) or np.any(truncated[copy])
            successor = final_obs[copy] if ended and final_obs is not None else rows[copy]
            flags = terminated[copy], truncated[copy]
            results.append(inspector.take_step((successor, rewards[copy], *flags, {})))
        successors, rewards, terminated, truncated, _ = map(list, zip(*results, strict=True))
        over = np.logical_or(terminated, truncated)

        if self._masks is not None:
            self._masks.take_step(successors, info, np.array(terminated), over)

        observations = list(successors)
        reset_info = info
        if over.any():
            detach = functools.partial(map_space, lambda _, leaf: np.array(leaf), self._space)
            info = {**info, "final_obs": list(map(detach, successors))}
            if final_obs is None:
                info["final_info"] = dict(info, final_obs=None)
                observations = list(info["final_obs"])
                rows, reset_info = self._reset_copies(over)
            for copy in np.flatnonzero(over).tolist():
                observations[copy], _ = self._inspectors[copy].begin_episode(rows[copy], {})
        if self._masks is not None:
            info = {**info, **self._masks.after_resets(observations, reset_info, over)}
        return (
            stack_samples(self._space, observations),
            np.array(rewards, np.float64),
            np.array(terminated, np.bool_),
            np.array(truncated, np.bool_),
            info,
        )

    def _reset_copies(self, chosen: np.ndarray) -> tuple[list[Nest], Info]:
        """Reset now what the environment would reset in its next step, or never."""
        mode = self._env.metadata.get("autoreset_mode")
        takes_mask = isinstance(self._env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        if not takes_mask and mode not in (AutoresetMode.DISABLED, AutoresetMode.DISABLED.value):
            raise InputError(
                f"step {self._steps}: an episode of {type(self._env.unwrapped).__name__} ended "
                "without info['final_obs']; give it AutoresetMode.SAME_STEP, or use make_env"
            )
        return self._reset(options={"reset_mask": chosen})

    def _reset(self, **arguments: Any) -> tuple[list[Nest], Info]:
        with self._draws:
            result = self._env.reset(**arguments)
        obs, info = self._unpack("reset", result, ("observation", "info"))
        return self._observation_rows(obs), info

    def _unpack(self, method: str, result: object, fields: tuple[str, ...]) -> list[Any]:
        if not isinstance(result, tuple | list) or len(result) != len(fields):
            got = f"{len(result)} values" if isinstance(result, tuple | list) else brief(result)
            raise InputError(
                f"step {self._steps}: {method} must return ({', '.join(fields)}), got {got}"
            )
        *values, info = result
        return [*values, info if isinstance(info, dict) else {}]

    def _observation_rows(self, batch: object) -> list[Nest]:
        try:
            columns = map_space(lambda _, leaf: self._rows("observation", leaf), self._space, batch)
        except (LookupError, TypeError):
            raise InputError(
                f"step {self._steps}: observation must be a batch of {self._space!s:.80}, "
                f"got {brief(batch)}"
            ) from None
        return [
            map_space(lambda _, rows, copy=copy: rows[copy], self._space, columns)
            for copy in range(len(self._inspectors))
        ]

    def _rows(self, name: str, column: Any) -> list[Any]:
        count = len(self._inspectors)
        rows = list(column) if np.iterable(column) else []
        if len(rows) != count:
            raise InputError(
                f"step {self._steps}: {name} must have a row for each of {count} copies, "
                f"got {brief(column)}"
            )
        return rows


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
