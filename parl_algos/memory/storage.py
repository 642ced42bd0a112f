"""The one storage: columns over a ring of lanes, with each observation stored once.

Callers check the rows and hold the lock.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from parl_algos._base.machine import check_fits_in_ram
from parl_algos._base.nest import named_leaves, pack
from parl_algos.data import Experience
from parl_algos.data.actions import MASK, NEXT_MASK
from parl_algos.data.specs import FLAG, SCALAR, ArraySpec, SpecNest
from parl_algos.errors import InputError
from parl_algos.memory.arena import Arena, SharedArena

NEXT = "next_"
_DEEPEST_STACK = 16
_SMALLEST_FRAME = 32  # Bytes. Below that, a pointer for each frame eats what sharing saves.

_BLOCK_BYTES = 16 << 20
_MANY_LANES = 64
_SPARE_BYTES = 8192


class Ring:
    """Counts rows. A row's *number* is how many its lane took before it; its *slot* is its index.

    A lane holds the numbers from its tail up to its head. It has a slot to spare, so a new row
    is written where no reader looks, and one store to ``heads`` then adds it and drops the
    oldest. A writer that dies at any point leaves only whole rows.
    """

    def __init__(self, arena: Arena, max_size: int, lanes: int) -> None:
        self.lanes = lanes
        self.capacities = max_size // lanes + (np.arange(lanes) < max_size % lanes)
        self.lane_slots = int(self.capacities[0]) + 1
        self.heads = arena.zeros(lanes, (), np.int64)
        # A block of rows needs more than the spare slot: it raises the tail before it is written.
        self.floors = arena.zeros(lanes, (), np.int64)

    def tails(self) -> np.ndarray:
        """Return the number of each lane's oldest row."""
        return np.maximum(self.floors, self.heads - self.capacities)

    def sizes(self) -> np.ndarray:
        """Return how many rows each lane holds."""
        return np.minimum(self.heads - self.floors, self.capacities)

    def size(self) -> int:
        """Return how many rows all lanes hold."""
        return sum(self.sizes().tolist())

    def slots(self, lanes: np.ndarray | int, numbers: np.ndarray) -> np.ndarray:
        """Return the indices of rows in the columns."""
        return numbers % self.lane_slots + lanes * self.lane_slots

    def rows(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lanes and numbers of the rows in ``slots``."""
        lanes = slots // self.lane_slots
        tails = self.tails()[lanes]
        return lanes, tails + (slots - tails) % self.lane_slots

    def next_slots(self, lane: int) -> tuple[int, int | None]:
        """Return the slot of a lane's next row, and that of its newest if it has one."""
        head, start = self.heads.item(lane), lane * self.lane_slots
        newest = start + (head - 1) % self.lane_slots if head > self.floors.item(lane) else None
        return start + head % self.lane_slots, newest

    def newest_slots(self, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the slot before each lane's head, and whether it holds a row."""
        heads = self.heads[lanes]
        return self.slots(lanes, heads - 1), heads > self.floors[lanes]

    def spans(self, lane: int) -> tuple[slice, slice]:
        """Return the slots of a lane's rows, oldest first: before the wrap, and after it."""
        head, start = self.heads.item(lane), lane * self.lane_slots
        tail = max(self.floors.item(lane), head - self.capacities.item(lane))
        first = tail % self.lane_slots
        before = min(head - tail, self.lane_slots - first)
        after = head - tail - before
        return slice(start + first, start + first + before), slice(start, start + after)

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lanes and numbers of rows by index, from 0 up to the memory's size.

        In a lane, a new row takes the index of the row that it drops, as in PARL's memory.
        """
        tails = self.tails()
        sizes = self.heads - tails
        ends = sizes.cumsum()
        lanes = ends.searchsorted(indices, side="right")
        return lanes, tails[lanes] + (indices - (ends - sizes + tails)[lanes]) % sizes[lanes]


def stack_depth(spec: ArraySpec) -> int:
    """Return how many frames an observation is split into, along its first axis.

    A wrong guess costs only pointers, since frames are shared only where their bytes are equal.
    """
    frame_bytes = math.prod(spec.shape[1:]) * spec.dtype.itemsize
    stacked = len(spec.shape) > 1 and 1 < spec.shape[0] <= _DEEPEST_STACK
    return spec.shape[0] if stacked and frame_bytes >= _SMALLEST_FRAME else 1


def bytes_per_row(spec: ArraySpec) -> float:
    """Estimate what a row in mid-episode adds: a frame, its share of spare ones, and pointers."""
    depth = stack_depth(spec)
    # Three planes are more likely colours than a stack, and colours share nothing.
    frames = 3 if depth == 3 else 1
    return frames * math.prod(spec.shape) // depth * spec.dtype.itemsize * 65 / 64 + 8 * depth


class Frames:
    """The ``obs`` and ``next_obs`` of all rows, for one array of the observation.

    The pool has address space for rows that share nothing, but its lowest free frames are used
    first, so only what is needed takes RAM. Free frames are found by marking those that rows
    point to: there are no reference counts for a killed writer to leave wrong.
    """

    def __init__(self, arena: Arena, ring: Ring, spec: ArraySpec) -> None:
        self.spec, self._ring = spec, ring
        depth = self._depth = stack_depth(spec)
        frame = spec.shape[1:] if depth > 1 else spec.shape
        self._stack_shape = (depth, *frame)
        self.lane_frames = 2 * depth * ring.lane_slots
        pointer = np.int32 if ring.lanes * self.lane_frames < 2**31 else np.int64
        by_lane = arena.reserve(ring.lanes, (self.lane_frames, *frame), spec.dtype)
        self.pool = by_lane.reshape(ring.lanes * self.lane_frames, *frame)
        self._commit = arena.commit
        self._commit(self.pool[:1])  # Slots that hold no row point here.
        self.obs, self.next_obs = (
            arena.zeros(ring.lanes, (ring.lane_slots, depth), pointer).reshape(-1, depth)
            for _ in range(2)
        )
        self._free = arena.zeros(ring.lanes, (self.lane_frames,), np.intp)
        self._free_counts = arena.zeros(ring.lanes, (), np.int64)

    def read(self, pointers: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Return new arrays of what ``pointers``, either ``obs`` or ``next_obs``, has in slots."""
        frames = self.pool.take(pointers.take(slots, axis=0), axis=0)
        return frames.reshape(slots.shape + self.spec.shape)

    def write_row(
        self, lane: int, slot: int, previous: int | None, obs: np.ndarray, next_obs: np.ndarray
    ) -> bool:
        """Store one row, and say whether its ``obs`` is the previous row's ``next_obs``."""
        depth, pool, seen = self._depth, self.pool, obs.tobytes()
        top = self._reserve(lane, 2 * depth)
        before = None if previous is None else self.next_obs[previous]
        follows = before is not None and pool.take(before, axis=0).tobytes() == seen
        shifted = depth == 1 or next_obs[:-1].tobytes() == seen[len(seen) // depth :]
        bottom = top - (0 if follows else depth) - (1 if shifted else depth)
        self._free_counts[lane] = bottom
        if not follows:
            before = self._free[lane, top - depth : top]
            pool[before] = obs
        self.obs[slot] = before
        if shifted:
            newest = self._free.item(lane, bottom)
            self.next_obs[slot, -1] = newest
            if depth > 1:
                self.next_obs[slot, :-1] = self.obs[slot, 1:]
            pool[newest] = next_obs[-1] if depth > 1 else next_obs
        else:
            self.next_obs[slot] = fresh = self._free[lane, bottom : bottom + depth]
            pool[fresh] = next_obs
        return follows

    def write_block(
        self, lanes: np.ndarray, slots: np.ndarray, obs: np.ndarray, next_obs: np.ndarray
    ) -> np.ndarray:
        """Do what ``write_row`` does for T consecutive rows in each of L lanes.

        ``slots`` and the result are ``[L, T]``, and the observations ``[L * T, ...]``.
        """
        depth = self._depth
        obs = obs.reshape(*slots.shape, *self._stack_shape)
        next_obs = next_obs.reshape(obs.shape)
        previous, has_previous = self._ring.newest_slots(lanes)
        before = self.next_obs[previous]
        follows = np.empty(slots.shape, bool)
        follows[:, 0] = has_previous & same_bits(self.pool[before], obs[:, 0], outer_axes=1)
        follows[:, 1:] = same_bits(obs[:, 1:], next_obs[:, :-1], outer_axes=2)
        shifted = same_bits(next_obs[:, :, :-1], obs[:, :, 1:], outer_axes=2)

        # Lay a lane's new frames end to end, after its previous row's: each observation is then a
        # window of that line.
        added = np.where(shifted, 1, depth)
        ends = (added + np.where(follows, 0, depth)).cumsum(axis=1)
        line = np.concatenate([before, self._take_free(lanes, ends[:, -1])], axis=1)
        window = ends[:, :, None] + np.arange(depth)
        own_line = np.arange(len(lanes))[:, None, None]
        obs_frames = line[own_line, window - added[:, :, None]]
        next_frames = line[own_line, window]
        self.pool[obs_frames[~follows]] = obs[~follows]
        self.pool[next_frames[~shifted]] = next_obs[~shifted]
        self.pool[next_frames[:, :, -1]] = next_obs[:, :, -1]
        self.obs[slots] = obs_frames
        self.next_obs[slots] = next_frames
        return follows

    def _take_free(self, lanes: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return ``[L, counts.max()]``, where each lane's first ``counts`` frames are its own."""
        is_short = self._free_counts[lanes] < counts
        for lane, count in zip(lanes[is_short].tolist(), counts[is_short].tolist(), strict=True):
            self._reserve(lane, count)
        tops = self._free_counts[lanes]
        self._free_counts[lanes] = tops - counts
        heights = np.maximum(tops[:, None] - 1 - np.arange(counts.max()), 0)
        return self._free[lanes[:, None], heights]

    def fill(self, value: np.ndarray) -> None:
        """Give every row that is held this value. It must be the first that is written."""
        for lane in range(self._ring.lanes):
            frame = lane * self.lane_frames
            self._commit(self.pool[frame : frame + 1])
            self.pool[frame] = value
            for pointers in self._pointers(lane):
                pointers[:] = frame

    def forget_free_frames(self) -> None:
        """Start again from the bottom of the pool, once the lanes have been emptied."""
        self._free_counts[:] = 0

    def used(self, lane: int) -> slice:
        """Return the part of the pool up to the highest frame that a lane's rows point to."""
        start = lane * self.lane_frames
        highest = max(int(part.max(initial=start - 1)) for part in self._pointers(lane))
        return slice(start, highest + 1)

    def _pointers(self, lane: int) -> list[np.ndarray]:
        return [part[span] for span in self._ring.spans(lane) for part in (self.obs, self.next_obs)]

    def _reserve(self, lane: int, needed: int) -> int:
        """Make sure that the lane's stack of free frames holds ``needed``; return its height."""
        height = self._free_counts.item(lane)
        if height >= needed:
            return height
        used = self.used(lane)
        spare = max(self._ring.lane_slots // 64, 32)
        if self._ring.lanes > _MANY_LANES:  # Their rows cost no Python, and so must their searches.
            spare = max(spare, _SPARE_BYTES // max(self.pool[0].nbytes, 16))
        wanted = needed + spare
        extent = used.stop - used.start
        free = np.ones(min(extent + wanted, self.lane_frames), bool)
        for part in self._pointers(lane):
            free[np.subtract(part, used.start, dtype=np.intp)] = False
        found = np.flatnonzero(free)[:wanted]
        growth = (int(found[-1]) + 1 - extent) * self.pool[0].nbytes
        if extent > self._ring.lane_slots and growth > 1 << 20:
            what = "the next part of a memory whose observations share fewer frames than expected"
            check_fits_in_ram(what, growth * self._ring.lanes, "lower max_size")
        self._commit(self.pool[used.start : used.start + int(found[-1]) + 1])
        self._free_counts[lane] = 0
        self._free[lane, : len(found)] = found[::-1] + used.start
        self._free_counts[lane] = len(found)
        return len(found)


def same_bits(left: np.ndarray, right: np.ndarray, outer_axes: int = 1) -> np.ndarray:
    """Compare rows as ``tobytes`` would: 0.0 must not stand in for -0.0."""
    bits = f"u{left.itemsize}"
    return (left.view(bits) == right.view(bits)).all(axis=tuple(range(outer_axes, left.ndim)))


def storage_bytes(max_size: int, layout: "Layout") -> int:
    """Estimate the RAM that a full storage takes."""
    frames = sum(bytes_per_row(spec) for _, spec in layout.frames)
    columns = sum(_bytes(spec) for _, spec in layout.columns)
    return int(max_size * (frames + columns + 2 * _bytes(SCALAR) + 2 * _bytes(FLAG)))


class Layout:
    """What a row holds, besides its reward and its ending.

    Attributes:
        paired: The extras ``x`` that have a ``next_x``. Like observations, each is stored once.
        single: The other extras.
        frames: The name and spec of each leaf of the observation, and then of ``paired``.
        columns: The same for the action and ``single``.
    """

    def __init__(self, obs: SpecNest, action: SpecNest, extras: Mapping[str, SpecNest]) -> None:
        self.obs = obs
        self.action = action
        self.extras = dict(extras)
        self.paired = {name: spec for name, spec in extras.items() if NEXT + name in extras}
        successors = {NEXT + name for name in self.paired}
        self.single = {
            name: spec
            for name, spec in extras.items()
            if name not in self.paired and name not in successors
        }
        self.frames = _named("observation", obs, self.paired)
        self.columns = _named("action", action, self.single)


def _named(
    name: str, nest: SpecNest, extras: Mapping[str, SpecNest]
) -> list[tuple[str, ArraySpec]]:
    named = list(named_leaves(nest, name))
    for key, spec in extras.items():
        named += named_leaves(spec, f"extras.{key}")
    return named


def cut_rows(rows: Experience, part: int | slice | np.ndarray) -> Experience:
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
    """Takes rows whose nests are lists of the layout's leaves, and gives them as nests."""

    def __init__(self, arena: Arena, max_size: int, lanes: int, layout: Layout) -> None:
        self.arena = arena
        self.layout = layout
        ring = self.ring = Ring(arena, max_size, lanes)

        def column(spec: ArraySpec) -> np.ndarray:
            by_lane = arena.zeros(lanes, (ring.lane_slots, *spec.shape), spec.dtype)
            return by_lane.reshape(lanes * ring.lane_slots, *spec.shape)

        self.frames = [Frames(arena, ring, spec) for _, spec in layout.frames]
        self.columns = [column(spec) for _, spec in layout.columns]
        self.reward = column(SCALAR)
        self.discount = column(SCALAR)
        # `first` says that a row begins an episode, also once the row before it is gone.
        self.first = column(FLAG)
        self.last = column(FLAG)
        self.scalars = {
            "reward": self.reward,
            "discount": self.discount,
            "first": self.first,
            "last": self.last,
        }
        self.clearings = arena.zeros(1, (), np.int64)  # Tells an index that it is out of date.
        row_bytes = sum(_bytes(spec) for _, spec in layout.frames) + 32
        self.block_rows = max(_BLOCK_BYTES // row_bytes, 1)

    def add_masks(self, size: int) -> None:
        """Add the columns of action masks. In the rows so far, every action was legal."""
        if isinstance(self.arena, SharedArena):
            raise InputError(f"a shared memory cannot gain columns; give {MASK!r} in its extras")
        spec = ArraySpec(size, np.bool_)
        extras = {**self.layout.extras, MASK: spec, NEXT_MASK: spec}
        self.layout = Layout(self.layout.obs, self.layout.action, extras)
        self.frames.append(Frames(self.arena, self.ring, spec))
        self.frames[-1].fill(np.ones(size, bool))
        self.clearings[0] += 1

    def write_row(self, lane: int, row: Experience) -> None:
        """Add one row to a lane."""
        slot, previous = self.ring.next_slots(lane)
        follows = True
        for frames, obs, next_obs in zip(self.frames, row.obs, row.next_obs, strict=True):
            follows &= frames.write_row(lane, slot, previous, obs, next_obs)
        for column, action in zip(self.columns, row.action, strict=True):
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
            its_first = None if first is None else first[None, part]
            self._write_block(np.array([lane]), cut_rows(rows, part), its_first)

    def write_step(self, lanes: np.ndarray, rows: Experience) -> None:
        """Add one row to each of several lanes."""
        self._write_block(lanes, rows, None)

    def _write_block(self, lanes: np.ndarray, rows: Experience, first: np.ndarray | None) -> None:
        """Add ``[L * T, ...]``, which are T consecutive rows for each of L lanes."""
        ring = self.ring
        length = len(rows.reward) // len(lanes)
        heads = ring.heads[lanes]
        oldest_kept = heads + length - ring.capacities[lanes] - 1
        slots = ring.slots(lanes[:, None], heads[:, None] + np.arange(length))
        previous, has_previous = ring.newest_slots(lanes)
        ring.floors[lanes] = np.maximum(ring.floors[lanes], oldest_kept)
        follows = np.ones(slots.shape, bool)
        for frames, obs, next_obs in zip(self.frames, rows.obs, rows.next_obs, strict=True):
            follows &= frames.write_block(lanes, slots, obs, next_obs)
        for column, action in zip(self.columns, rows.action, strict=True):
            column[slots.ravel()] = action
        self.reward[slots.ravel()] = rows.reward
        self.discount[slots.ravel()] = rows.discount
        last = (rows.last | (rows.discount == 0)).reshape(slots.shape)
        last[:, :-1] |= ~follows[:, 1:]
        self.last[slots] = last
        begins_anew = ~follows[:, 0] if first is None else ~follows[:, 0] | first[:, 0]
        self.last[previous[has_previous & begins_anew]] = True
        if first is None:
            first = np.column_stack([~has_previous | self.last[previous], last[:, :-1]])
        self.first[slots] = first
        ring.heads[lanes] = heads + length

    def read(self, slots: np.ndarray, final_slots: np.ndarray | None = None) -> Experience:
        """Copy rows out. What follows a step, and ``last``, come from ``final_slots`` if given."""
        final = slots if final_slots is None else final_slots
        layout = self.layout
        before = (frames.read(frames.obs, slots) for frames in self.frames)
        after = (frames.read(frames.next_obs, final) for frames in self.frames)
        columns = (column.take(slots, axis=0) for column in self.columns)
        obs = _nest(layout.obs, before)
        next_obs = _nest(layout.obs, after)
        action = _nest(layout.action, columns)
        extras = {name: _nest(spec, columns) for name, spec in layout.single.items()}
        for name, spec in layout.paired.items():
            extras[name] = _nest(spec, before)
            extras[NEXT + name] = _nest(spec, after)
        reward = self.reward.take(slots)
        discount = self.discount.take(slots)
        last = self.last.take(final)
        return Experience(obs, action, reward, discount, next_obs, last, extras or ())

    def read_obs(self, slots: np.ndarray) -> Any:
        """Copy out only the observations."""
        return _nest(self.layout.obs, (frames.read(frames.obs, slots) for frames in self.frames))

    def read_extra(self, name: str, slots: np.ndarray) -> np.ndarray:
        """Copy out one of the extras, which must be a single array."""
        for (its_name, _), column in zip(self.layout.columns, self.columns, strict=True):
            if its_name == f"extras.{name}":
                return column.take(slots, axis=0)
        names = [its_name for its_name, _ in self.layout.frames]
        frames = self.frames[names.index(f"extras.{name.removeprefix(NEXT)}")]
        return frames.read(frames.next_obs if name.startswith(NEXT) else frames.obs, slots)

    def clear(self, numbers: Sequence[int]) -> None:
        """Drop every row, and give each lane's next row the number in ``numbers``."""
        self.clearings[0] += 1
        self.ring.heads[:] = self.ring.floors[:] = numbers
        for frames in self.frames:
            frames.forget_free_frames()


def _nest(spec: SpecNest, arrays: Iterator[np.ndarray]) -> Any:
    """Take as many of ``arrays`` as ``spec`` has leaves."""
    return next(arrays) if isinstance(spec, ArraySpec) else pack(spec, arrays)


def _bytes(spec: ArraySpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize
