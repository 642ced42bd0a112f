"""Proportional priorities over the slots of a ring, in a wide tree of sums."""

import numpy as np

from parl_algos.memory.arena import Arena
from parl_algos.memory.storage import Ring

# A level costs a few NumPy calls whatever its width, so the tree is wide and shallow.
_FAN_OUT = 16
_WIDEST_TOP = 4096
_FLOOR = 1e-6  # Added to each error, so that no row is shut out for good.
_RANGE = (1e-200, 1e200)  # Sums of priorities must neither vanish nor overflow.
BYTES_PER_ROW = 9


class Priorities:
    """Holds ``(|error| + 1e-6) ** exponent`` for each row; a new row gets the highest so far.

    Writers never touch the tree: whoever uses it first enters the rows that came and went. Sums
    are always recomputed from their parts, so they do not drift and need not be saved.
    """

    def __init__(self, arena: Arena, ring: Ring, exponent: float) -> None:
        self.exponent, self._ring = exponent, ring
        widths = [ring.lanes * ring.lane_slots]
        while widths[-1] > _WIDEST_TOP:
            widths.append(-(-widths[-1] // _FAN_OUT))
        self._levels = [arena.zeros(1, (n + -n % _FAN_OUT,), np.float64)[0] for n in widths]
        self.values = self._levels[0]
        self._highest = arena.zeros(1, (), np.float64)
        self._heads, self._tails = (arena.zeros(ring.lanes, (), np.int64) for _ in range(2))
        self._interrupted = arena.zeros(1, (), np.bool_)

    @property
    def highest(self) -> float:
        """The priority that new rows get."""
        return max(self._highest.item(), 1.0)

    def draw(
        self, rng: np.random.Generator, count: int, importance_exponent: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return slots drawn in proportion to priority, and weights whose largest is 1."""
        self.catch_up()
        # A fresh number for each level, so that rounding can never lead to an empty slot.
        shares = rng.random((len(self._levels), count))
        sums = self._levels[-1].cumsum()
        nodes = sums.searchsorted(shares[-1] * sums[-1], side="right")
        for level, share in zip(self._levels[-2::-1], shares, strict=False):
            sums = level.reshape(-1, _FAN_OUT).take(nodes, axis=0).cumsum(axis=1)
            nodes = nodes * _FAN_OUT + (sums > (share * sums[:, -1])[:, None]).argmax(axis=1)
        chosen = self.values.take(nodes)
        return nodes, ((chosen.min() / chosen) ** importance_exponent).astype(np.float32)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities of rows that the ring holds."""
        self.catch_up()
        values = bounded_power(np.abs(errors) + _FLOOR, self.exponent)
        self._highest[0] = values.max(initial=self.highest)
        self._interrupted[0] = True
        self._set(slots, values)
        self._interrupted[0] = False

    def restore(self, slots: np.ndarray, values: np.ndarray, highest: float) -> None:
        """Replace everything, after the ring was filled anew with the rows in ``slots``."""
        self._interrupted[0] = True
        for level in self._levels:
            level[level != 0] = 0  # Writing everywhere would take RAM for unused rows.
        self._set(slots, values)
        self._highest[0] = highest
        self._heads[:], self._tails[:] = self._ring.heads, self._ring.tails()
        self._interrupted[0] = False

    def catch_up(self) -> None:
        """Enter the rows that were added or dropped since the last call."""
        if self._interrupted[0]:
            self._repair()
        heads, tails = self._ring.heads, self._ring.tails()
        if heads.tobytes() == self._heads.tobytes() and tails.tobytes() == self._tails.tobytes():
            return
        starts = np.concatenate([self._tails, np.maximum(self._heads, tails)])
        counts = np.concatenate([np.minimum(tails, self._heads), heads]) - starts
        # One range of dropped rows for each lane, then one of new rows, which may reuse slots.
        ranges = np.arange(len(counts)).repeat(counts)
        numbers = np.arange(len(ranges)) + (starts + counts - counts.cumsum())[ranges]
        is_new, lanes = np.divmod(ranges, len(heads))
        self._interrupted[0] = True
        self._set(self._ring.slots(lanes, numbers), is_new * self.highest)
        self._heads[:], self._tails[:] = heads, tails
        self._interrupted[0] = False

    def _repair(self) -> None:
        """Rebuild the tree that a process was changing when it was killed."""
        ring = self._ring
        slots = np.arange(ring.lanes * ring.lane_slots)
        lanes, numbers = ring.rows(slots)
        held = numbers < ring.heads[lanes]
        slots, values = slots[held], self.values[slots[held]]
        is_new = (numbers >= self._heads[lanes])[held] | (values == 0)
        self.restore(slots, np.where(is_new, self.highest, values), self.highest)

    def _set(self, nodes: np.ndarray, values: np.ndarray) -> None:
        self.values[nodes] = values
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            nodes = nodes // _FAN_OUT
            if len(nodes) > len(level):
                nodes = np.flatnonzero(np.bincount(nodes))
            level[nodes] = below.reshape(-1, _FAN_OUT).take(nodes, axis=0).sum(axis=1)


def bounded_power(values: np.ndarray, exponent: float) -> np.ndarray:
    """Raise to a power, staying within what the tree can sum."""
    with np.errstate(over="ignore", under="ignore"):
        return np.minimum(np.maximum(values**exponent, _RANGE[0]), _RANGE[1])
