"""The action masks of a vector environment that is not ours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from parl_algos._base.types import Nest
from parl_algos._envs.action_masks import MaskReader
from parl_algos._envs.infos import final_info, info_row
from parl_algos._envs.legacy_gym import all_layers, layers
from parl_algos._envs.mask_names import FLAG_NAMES, NAMES, attributes_of, can_ask
from parl_algos._envs.masks import MASK, NEXT_MASK, stack_masks
from parl_algos._envs.types import Info
from parl_algos._envs.values import brief
from parl_algos.errors import InputError

# Of a copy in another process, only a call tells whether a method needs arguments.
_ASKED_OF_PROCESSES = (*FLAG_NAMES, "legal_actions")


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
