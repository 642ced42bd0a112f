"""Follow the action masks of a user's own vector environment, wherever it offers them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from parl_algos._base.nest import NestLike, map_nest
from parl_algos.data.actions import MASK, NEXT_MASK, MaskLayout
from parl_algos.env.boundary import brief
from parl_algos.env.infos import Info, info_row
from parl_algos.env.legacy_gym import all_layers, layers
from parl_algos.env.mask_names import FLAG_NAMES, NAMES, attributes_of, can_ask
from parl_algos.env.masks import MaskReader
from parl_algos.env.vector import report_action_masks, stack_masks
from parl_algos.errors import InputError

# Of a copy in another process, only a call tells whether a method needs arguments.
_ASKED_OF_PROCESSES = (*FLAG_NAMES, "legal_actions")


class BatchMasks:
    """Reads masks as one array where they come as one, and otherwise copy by copy.

    What the vector environment gives for all copies at once counts as part of their infos.

    Args:
        env: It has just been reset.
        steps: Each copy's step in its episode, for errors. The caller keeps it up to date.
        final: Whether the masks at time limits are needed.
        any_name: As for :class:`MaskReader`.
    """

    def __init__(self, env: VectorEnv, steps: np.ndarray, *, final: bool, any_name: bool) -> None:
        self._core: Any = env.unwrapped
        self._steps = steps
        self._reports_final = final
        self._layout = MaskLayout(env.single_action_space)
        # One from make_env knows its copies better, and puts their masks into its infos.
        self._reported = report_action_masks(self._core, final=final, any_name=any_name)
        local_copies = self._core.envs if isinstance(self._core, SyncVectorEnv) else []
        self._readers = []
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

    def find(self, obs: NestLike, info: Info) -> np.ndarray | None:
        """Return the masks after a reset, ``[N, M]``, or None if none are offered."""
        if self._reported is not None:
            info = {**info, MASK: self._reported}
        rows = self._by_copy(obs, self._columns(info), np.arange(len(self._readers)))
        return stack_masks(
            [reader.find(its_obs, its_info) for reader, _, its_obs, its_info in rows]
        )

    def of_step(
        self,
        obs: NestLike,
        info: Info,
        acting: np.ndarray,
        over: np.ndarray | None = None,
        final_masks: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """Return a step's two masks by name, or nothing if none are offered.

        ``obs`` and ``info`` tell of the copies that are ``acting`` next. The true successors of
        those that are ``over`` have the ``final_masks``.
        """
        if self._readers[0].place is None:
            self._refuse_late_masks(obs, info, np.flatnonzero(acting))
            return {}
        masks = self.read(obs, info, acting)
        if over is None or final_masks is None:
            return {MASK: masks, NEXT_MASK: masks}
        return {MASK: masks, NEXT_MASK: np.where(over[:, None], final_masks, masks)}

    def read(self, obs: NestLike, info: Info, chosen: np.ndarray) -> np.ndarray:
        """Return bool ``[N, M]``. In the copies that are not ``chosen``, all is legal."""
        return self._read(obs, self._columns(info), chosen, is_final=False)

    def read_final(
        self, obs: NestLike, info: Info, chosen: np.ndarray, were_reset: bool
    ) -> np.ndarray:
        """As :meth:`read`, where a time limit has ended the episode."""
        place = self._readers[0].place
        # After a reset, an attribute tells of the next episode.
        is_known = place is not None and not (were_reset and place.owner is not None)
        if not (is_known and self._reports_final and chosen.any()):
            return np.ones((len(chosen), self._layout.size), bool)
        return self._read(obs, info if were_reset else self._columns(info), chosen, is_final=True)

    def _read(self, obs: NestLike, columns: Info, chosen: np.ndarray, is_final: bool) -> np.ndarray:
        masks = np.ones((len(chosen), self._layout.size), bool)
        copies = np.flatnonzero(chosen)
        place: Any = self._readers[0].place
        has_all = np.all(np.broadcast_to(columns.get(f"_{place.name}", True), chosen.shape)[copies])
        if place.owner is None and place.name in FLAG_NAMES and has_all:
            # If this fails, the copy that is at fault is found below.
            with contextlib.suppress(LookupError, ValueError):
                flags = map_nest(lambda leaf: np.asarray(leaf)[chosen], place.value(obs, columns))
                read_all = self._layout.read_final if is_final else self._layout.read
                masks[copies] = read_all(MASK, flags, copies.shape)
                return masks
        for reader, copy, its_obs, its_info in self._by_copy(obs, columns, copies):
            read = reader.read_final if is_final else reader.read
            masks[copy] = read(its_obs, its_info, int(self._steps[copy]))
        return masks

    def _refuse_late_masks(self, obs: NestLike, info: Info, copies: np.ndarray) -> None:
        if not isinstance(self._core, SyncVectorEnv | AsyncVectorEnv):
            copies = copies[:1]  # What a simulator gives one copy, it gives all.
        for reader, copy, its_obs, its_info in self._by_copy(obs, self._columns(info), copies):
            reader.refuse_late_mask(its_obs, its_info, int(self._steps[copy]))

    def _columns(self, info: Info) -> Info:
        """Return the entries that may be masks, each for all copies."""
        columns = {name: list(self._core.call(name)) for name in self._remote_names}
        columns |= {place.name: place.value(None, None) for place in self._attributes}  # type: ignore[misc]
        for name in NAMES.intersection(info):
            columns |= {key: info[key] for key in (name, f"_{name}") if key in info}
        return columns

    def _by_copy(
        self, obs: NestLike, columns: Info, copies: np.ndarray
    ) -> Iterator[tuple[MaskReader, int, Any, Any]]:
        """Yield each copy's reader and number, and what may be its mask in ``obs`` and ``info``."""
        in_obs = self._with_rows(obs) if isinstance(obs, Mapping) else {}
        in_info = self._with_rows(columns)
        for copy in copies.tolist():
            yield self._readers[copy], copy, info_row(in_obs, copy), info_row(in_info, copy)

    def _with_rows(self, entries: Mapping[str, Any]) -> Info:
        """Return those that may be masks in Gymnasium's layout, with ``_name`` for who has one."""
        count = len(self._readers)
        marked: Info = {}
        for name in NAMES.intersection(entries):
            column: Any = entries[name]
            is_sequence = np.iterable(column) and not isinstance(column, Mapping)
            has_rows = is_sequence and len(column) == count
            if f"_{name}" in entries:
                marked |= {name: column, f"_{name}": entries[f"_{name}"]}
            elif isinstance(column, Mapping | tuple) and name in FLAG_NAMES and not has_rows:
                rows = [map_nest(lambda leaf, i=i: leaf[i], column) for i in range(count)]
                marked |= {name: rows, f"_{name}": np.ones(count, bool)}
            elif has_rows:
                marked |= {name: column, f"_{name}": np.ones(count, bool)}
            elif name in FLAG_NAMES and column is not None:
                raise InputError(
                    f"{name} must have a row for each of {count} copies, got {brief(column)}"
                )
        return marked
