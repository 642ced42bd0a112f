"""Observations, each stored once: a pool of frames, and rows that point into it."""

import math

import numpy as np

from parl_algos._base.ram import check_fits_in_ram
from parl_algos.data import ArraySpec
from parl_algos.memory._arena import Arena
from parl_algos.memory._ring import Ring

_DEEPEST_STACK = 16
_SMALLEST_FRAME = 32  # Bytes. Below that, a pointer for each frame eats what sharing saves.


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
        self.pool = arena.zeros(ring.lanes, (self.lane_frames, *frame), spec.dtype).reshape(
            ring.lanes * self.lane_frames, *frame
        )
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

    def write_rows(
        self,
        lane: int,
        slots: np.ndarray,
        previous: int | None,
        obs: np.ndarray,
        next_obs: np.ndarray,
    ) -> np.ndarray:
        """Do what ``write_row`` does for consecutive rows."""
        depth, count = self._depth, len(slots)
        obs, next_obs = (part.reshape(count, *self._stack_shape) for part in (obs, next_obs))
        before = self.next_obs[slots[0] if previous is None else previous]
        follows = np.empty(count, bool)
        follows[0] = previous is not None and self.pool[before].tobytes() == obs[0].tobytes()
        follows[1:] = same_bits(obs[1:], next_obs[:-1])
        shifted = same_bits(next_obs[:, :-1], obs[:, 1:])

        # Lay the new frames end to end, after the previous row's: each observation is then a
        # window of that line.
        added = np.where(shifted, 1, depth)
        ends = (added + np.where(follows, 0, depth)).cumsum()
        top = self._reserve(lane, int(ends[-1]))
        bottom = self._free_counts[lane] = top - ends[-1]
        line = np.concatenate([before, self._free[lane, bottom:top][::-1]])
        window = ends[:, None] + np.arange(depth)
        obs_frames, next_frames = line[window - added[:, None]], line[window]
        self.pool[obs_frames[~follows]] = obs[~follows]
        self.pool[next_frames[~shifted]] = next_obs[~shifted]
        self.pool[next_frames[:, -1]] = next_obs[:, -1]
        self.obs[slots], self.next_obs[slots] = obs_frames, next_frames
        return follows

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
        used, wanted = self.used(lane), needed + max(self._ring.lane_slots // 64, 32)
        extent = used.stop - used.start
        free = np.ones(min(extent + wanted, self.lane_frames), bool)
        for part in self._pointers(lane):
            free[np.subtract(part, used.start, dtype=np.intp)] = False
        found = np.flatnonzero(free)[:wanted]
        growth = (int(found[-1]) + 1 - extent) * self.pool[0].nbytes
        if extent > self._ring.lane_slots and growth > 1 << 20:
            what = "the next part of a memory whose observations share fewer frames than expected"
            check_fits_in_ram(what, growth * self._ring.lanes, "lower max_size")
        self._free_counts[lane] = 0
        self._free[lane, : len(found)] = found[::-1] + used.start
        self._free_counts[lane] = len(found)
        return len(found)


def same_bits(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compare rows as ``tobytes`` would: 0.0 must not stand in for -0.0."""
    bits = f"u{left.itemsize}"
    return (left.view(bits) == right.view(bits)).all(axis=tuple(range(1, left.ndim)))
