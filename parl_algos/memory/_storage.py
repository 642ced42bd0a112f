"""The one storage: columns over a ring of lanes. Callers check the rows and hold the lock."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parl_algos._base.fit import FLAG, SCALAR, Spec
from parl_algos._base.nest import leaves, pack
from parl_algos.data import ArraySpec, Experience
from parl_algos.data.specs import SpecNest
from parl_algos.memory._arena import Arena
from parl_algos.memory._frames import Frames, bytes_per_row
from parl_algos.memory._ring import Ring

_BLOCK_BYTES = 16 << 20


def storage_bytes(max_size: int, obs_spec: SpecNest, action_spec: SpecNest) -> int:
    """Estimate the RAM that a full storage takes."""
    others = sum(_bytes(spec) for spec in [*leaves(action_spec), SCALAR, SCALAR, FLAG, FLAG])
    return int(max_size * (others + sum(map(bytes_per_row, leaves(obs_spec)))))


def cut_rows(rows: Experience, part: int | slice) -> Experience:
    """Index the first axis of rows whose ``obs``, ``action`` and ``next_obs`` are leaf lists."""
    return Experience(
        [leaf[part] for leaf in rows.obs],
        [leaf[part] for leaf in rows.action],
        rows.reward[part],
        rows.discount[part],
        [leaf[part] for leaf in rows.next_obs],
        rows.last[part],
    )


class Storage:
    """Takes rows whose nests are lists of leaves, and gives rows in the nests of the specs."""

    def __init__(
        self, arena: Arena, max_size: int, lanes: int, obs_spec: SpecNest, action_spec: SpecNest
    ) -> None:
        self.arena, self.obs_spec, self.action_spec = arena, obs_spec, action_spec
        ring = self.ring = Ring(arena, max_size, lanes)

        def column(spec: Spec) -> np.ndarray:
            by_lane = arena.zeros(lanes, (ring.lane_slots, *spec.shape), spec.dtype)
            return by_lane.reshape(lanes * ring.lane_slots, *spec.shape)

        self.frames = [Frames(arena, ring, spec) for spec in leaves(obs_spec)]
        self.actions = [column(spec) for spec in leaves(action_spec)]
        self.reward, self.discount = column(SCALAR), column(SCALAR)
        # `first` says that a row begins an episode, also once the row before it is gone.
        self.first, self.last = column(FLAG), column(FLAG)
        self.clearings = arena.zeros(1, (), np.int64)  # Tells an index that it is out of date.
        self.block_rows = max(_BLOCK_BYTES // (sum(map(_bytes, leaves(obs_spec))) + 32), 1)

    def write_row(self, lane: int, row: Experience) -> None:
        """Add one row to a lane."""
        slot, previous = self.ring.next_slots(lane)
        follows = True
        for frames, obs, next_obs in zip(self.frames, row.obs, row.next_obs, strict=True):
            follows &= frames.write_row(lane, slot, previous, obs, next_obs)
        for column, action in zip(self.actions, row.action, strict=True):
            column[slot] = action
        self.reward[slot], self.discount[slot] = row.reward, row.discount
        self.last[slot] = row.last or not row.discount
        if previous is not None and not follows:
            self.last[previous] = True
        self.first[slot] = previous is None or self.last[previous]
        self.ring.heads[lane] += 1

    def write_rows(self, lane: int, rows: Experience, first: np.ndarray | None = None) -> None:
        """Add consecutive rows to a lane. Saved rows bring their own ``first``."""
        step = min(self.block_rows, self.ring.capacities.item(lane))
        for start in range(0, len(rows.reward), step):
            part = slice(start, start + step)
            self._write_block(lane, cut_rows(rows, part), None if first is None else first[part])

    def _write_block(self, lane: int, rows: Experience, first: np.ndarray | None) -> None:
        ring, count = self.ring, len(rows.reward)
        head, (_, previous) = ring.heads.item(lane), ring.next_slots(lane)
        ring.floors[lane] = max(ring.floors[lane], head + count - ring.capacities[lane] - 1)
        slots = ring.slots(lane, np.arange(head, head + count))
        follows = np.ones(count, bool)
        for frames, obs, next_obs in zip(self.frames, rows.obs, rows.next_obs, strict=True):
            follows &= frames.write_rows(lane, slots, previous, obs, next_obs)
        for column, action in zip(self.actions, rows.action, strict=True):
            column[slots] = action
        self.reward[slots], self.discount[slots] = rows.reward, rows.discount
        last = rows.last | (rows.discount == 0)
        last[:-1] |= ~follows[1:]
        self.last[slots] = last
        if previous is not None and not follows[0]:
            self.last[previous] = True
        if first is None:
            first = np.append(previous is None or self.last[previous], last[:-1])
        self.first[slots] = first
        ring.heads[lane] = head + count

    def read(self, slots: np.ndarray, final_slots: np.ndarray | None = None) -> Experience:
        """Copy rows out; ``next_obs`` and ``last`` come from ``final_slots`` if given."""
        final = slots if final_slots is None else final_slots
        return Experience(
            _nest(self.obs_spec, [frames.read(frames.obs, slots) for frames in self.frames]),
            _nest(self.action_spec, [column.take(slots, axis=0) for column in self.actions]),
            self.reward.take(slots),
            self.discount.take(slots),
            _nest(self.obs_spec, [frames.read(frames.next_obs, final) for frames in self.frames]),
            self.last.take(final),
        )

    def clear(self, numbers: Sequence[int]) -> None:
        """Drop every row, and give each lane's next row the number in ``numbers``."""
        self.clearings[0] += 1
        self.ring.heads[:] = self.ring.floors[:] = numbers
        for frames in self.frames:
            frames.forget_free_frames()


def _nest(spec: SpecNest, arrays: list[np.ndarray]) -> Any:
    return arrays[0] if isinstance(spec, ArraySpec) else pack(spec, arrays)


def _bytes(spec: Spec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize
