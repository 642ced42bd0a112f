"""A memory as parts that are written once, and a small summary that changes.

This is the memory's side of a run's checkpoints, and no part of the stable interface.
``docs/formats.md`` describes what is stored.

Once appended, a row changes in two ways only. Its priority is in the summary. And it becomes
``last`` if its writer's next row does not follow it, which appending that row again repeats.
"""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from parl_algos._base.checks import check_count
from parl_algos._base.nest import State
from parl_algos.errors import DamagedFileError
from parl_algos.memory.replay import ReplayMemory
from parl_algos.memory.saved import (
    Extent,
    Order,
    Share,
    adopt_generator,
    append_rows,
    as_damage,
    check_generator,
    check_priority,
    check_saved_rows,
    check_scale,
    describe_layout,
    describe_scale,
    is_same_ring,
    make_room,
    match_layout,
    restore_priorities,
)

_PART_BYTES = 16 << 20
# The newest part is written again, with the new rows, until it has a quarter of those bytes or
# this share of the memory's rows. That bounds the number of parts, however short the interval.
_SMALL_SHARE = 1 / 32


class Span(NamedTuple):
    """The rows of one part: of each writer, those numbered from its start up to its stop."""

    starts: tuple[int, ...]
    stops: tuple[int, ...]

    @property
    def size(self) -> int:
        """How many rows that is."""
        return sum(self.stops) - sum(self.starts)


class MemoryParts:
    """Cuts ``memory`` into parts, and fills it from them.

    Attributes:
        lock: To be held from :meth:`plan` until the last :meth:`rows` and :meth:`summary`.
    """

    def __init__(self, memory: ReplayMemory) -> None:
        self._memory, self._storage, self._priorities = memory, memory._storage, memory._priorities
        self.lock = self._storage.arena.lock
        self._clearings = self._storage.clearings.item()

    def is_current(self, memory: ReplayMemory) -> bool:
        """Say whether earlier parts still count: it is that memory, and nothing was loaded."""
        return memory is self._memory and self._storage.clearings.item() == self._clearings

    def plan(self, written: Sequence[Span]) -> tuple[set[Span], list[Span]]:
        """Return which of the ``written`` parts, oldest first, to keep, and which to add."""
        ring = self._storage.ring
        heads, tails = ring.heads, ring.tails()
        kept = [span for span in written if (np.maximum(span.starts, tails) < span.stops).any()]

        def first_unwritten() -> np.ndarray:
            return np.maximum(kept[-1].stops, tails) if kept else tails

        if (first_unwritten() == heads).all():
            return set(kept), []
        part_rows = max(int(_PART_BYTES / self._bytes_per_row()), 1)
        if kept and kept[-1].size < min(part_rows / 4, self._memory.max_size * _SMALL_SHARE):
            kept.pop()
        starts = first_unwritten()
        counts = heads - starts
        # Each part takes a slice of time from all writers, so that its rows are dropped together.
        parts = min(math.ceil(counts.sum() / part_rows), int(counts.max()))
        cuts = [tuple((starts + counts * index // parts).tolist()) for index in range(parts + 1)]
        return set(kept), [Span(*pair) for pair in itertools.pairwise(cuts)]

    def rows(self, span: Span) -> State:
        """Return a copy of the rows, writer after writer, with each of their frames once."""
        storage = self._storage
        numbers = [np.arange(start, stop) for start, stop in zip(*span, strict=True)]
        slots = np.concatenate([storage.ring.slots(*lane) for lane in enumerate(numbers)])
        part: State = {"frames": [], "obs": [], "next_obs": []}
        for frames in storage.frames:
            pointers = np.stack([frames.obs[slots], frames.next_obs[slots]])
            used, renumbered = np.unique(pointers, return_inverse=True)
            obs, next_obs = renumbered.reshape(pointers.shape).astype(np.int32)
            part["frames"].append(frames.pool.take(used, axis=0))
            part["obs"].append(obs)
            part["next_obs"].append(next_obs)
        part["action"] = [column[slots] for column in storage.columns]
        part |= {name: column[slots] for name, column in storage.scalars.items()}
        return part

    def summary(self) -> State:
        """Return all but the rows: which of them are held, their priorities, and the generator."""
        ring, priorities = self._storage.ring, self._priorities
        scale = describe_scale(priorities)
        lanes: list[State] = []
        for index, size in enumerate(ring.sizes().tolist()):
            extent = Extent(ring.capacities.item(index), ring.heads.item(index), size)
            lanes.append(extent._asdict())
            if priorities is not None:
                values = [priorities.values[slots] for slots in ring.spans(index)]
                lanes[-1]["priority"] = np.concatenate(values)
        return {
            **describe_layout(self._storage),
            "generator": self._memory._rng.bit_generator.state,
            "lanes": lanes,
            "priorities": scale,
        }

    def restore(
        self, summary: Mapping[str, Any], spans: Sequence[Span], read: Callable[[Span], State]
    ) -> bool:
        """Replace the contents. ``read`` gives what :meth:`rows` gave for each of ``spans``.

        Returns:
            Whether later checkpoints can keep those parts. They cannot if the memory has another
            size or number of writers, since its rows are then numbered anew; or if they have an
            earlier release's layout.

        Raises:
            InputError: The memory has other shapes.
            DamagedFileError: Something is unusable. The memory may then hold some of the rows.
        """
        memory, storage = self._memory, self._storage
        with self.lock, as_damage():
            order = match_layout(summary, storage)
            scale = check_scale(summary)
            bits = check_generator(summary["generator"])
            extents = [_check_extent(lane) for lane in summary["lanes"]]
            values = [
                check_priority(lane["priority"], lane["size"]) if scale else None
                for lane in summary["lanes"]
            ]
            shares = make_room(storage, extents)
            # Saved writers that are laid end to end must each be done before the next begins.
            same_writers = len(extents) == memory.num_writers
            for group in [shares] if same_writers else [[share] for share in shares]:
                self._append(group, extents, spans, read, order)
            if self._priorities is not None:
                restore_priorities(storage, self._priorities, shares, values, scale)
            self._clearings = storage.clearings.item()
        memory._rng, memory._process = adopt_generator(memory._rng, bits), os.getpid()
        is_same_layout = all(summary[key] == own for key, own in describe_layout(storage).items())
        return is_same_layout and is_same_ring(storage, extents)

    def _append(
        self,
        shares: Sequence[Share],
        extents: Sequence[Extent],
        spans: Sequence[Span],
        read: Callable[[Span], State],
        order: Order,
    ) -> None:
        """Append the rows of ``shares``, in one pass over the parts."""
        lacking = sum(share.stop - share.start for share in shares)
        for span in spans:
            part = read(span)
            pools = [{"frames": frames, "offset": 0} for frames in part["frames"]]
            rows = check_saved_rows(pools, [part], self._storage, order)
            if len(rows.first) != span.size:
                raise DamagedFileError(f"a part holds {len(rows.first)} rows, not {span.size}")
            counts = np.subtract(span.stops, span.starts)
            # What to add to a row's number to get its index in the part.
            shifts = counts.cumsum() - span.stops
            for target, source, start, stop in shares:
                tail = extents[source].appended - extents[source].size
                begin = max(tail + start, span.starts[source]) + shifts[source]
                end = min(tail + stop, span.stops[source]) + shifts[source]
                if begin < end:
                    append_rows(self._storage, target, rows, begin, end)
                    lacking -= end - begin
        if lacking:
            raise DamagedFileError("its parts do not hold the memory's rows")

    def _bytes_per_row(self) -> float:
        """Estimate a row's size in a part, from how well the rows so far share their frames."""
        storage, ring = self._storage, self._storage.ring
        columns = [*storage.columns, storage.reward, storage.discount, storage.first, storage.last]
        size = float(sum(column[:1].nbytes for column in columns))
        for frames in storage.frames:
            used = sum(frames.pool[frames.used(lane)].nbytes for lane in range(ring.lanes))
            size += used / ring.size() + 2 * frames.obs[0].nbytes
        return size


def _check_extent(lane: Mapping[str, Any]) -> Extent:
    size = check_count("size", lane["size"], 0)
    capacity = check_count("capacity", lane["capacity"], max(size, 1))
    return Extent(capacity, check_count("appended", lane["appended"], size, 2**53), size)
