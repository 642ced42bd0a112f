"""Which rows a memory holds, and where: a ring of slots for each lane."""

import numpy as np

from parl_algos.memory._arena import Arena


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
