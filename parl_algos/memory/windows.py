"""Samples that span several rows: n-step transitions, sequences and episodes."""

import numpy as np

from parl_algos.data import Experience
from parl_algos.data.convert import fold_steps
from parl_algos.errors import InputError
from parl_algos.memory.storage import Storage


def read_n_step(
    storage: Storage, lanes: np.ndarray, numbers: np.ndarray, n: int, gamma: float
) -> Experience:
    """Read the transitions of up to ``n`` steps that start at the given rows."""
    ring = storage.ring
    if n == 1:
        return storage.read(ring.slots(lanes, numbers))
    slots, stops = n_step_window(storage, lanes, numbers, n)
    reward, discount, final = fold_steps(
        storage.reward.take(slots), storage.discount.take(slots), stops, gamma
    )
    rows = storage.read(slots[:, 0], slots[np.arange(len(slots)), final])
    return rows._replace(reward=reward, discount=discount)


def n_step_window(
    storage: Storage, lanes: np.ndarray, numbers: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots ``[B, n]`` from each row on, and which of them no transition may pass."""
    ring = storage.ring
    newest = ring.heads[lanes, None] - 1
    window = np.minimum(numbers[:, None] + np.arange(min(n, ring.lane_slots)), newest)
    slots = ring.slots(lanes[:, None], window)
    return slots, storage.last.take(slots) | (window == newest)


def sample_sequences(
    storage: Storage, rng: np.random.Generator, batch_size: int, length: int
) -> Experience:
    """Draw uniformly among all windows of ``length`` rows that lie within one episode."""
    lanes, starts, lengths = _stretches(storage)
    counts = np.maximum(lengths - length + 1, 0)
    ends = counts.cumsum()
    if not ends[-1]:
        raise InputError(
            f"length is {length}, but the longest run of one episode in the memory has "
            f"{lengths.max()} rows; lower length, or append more"
        )
    draws = rng.integers(ends[-1], size=batch_size)
    chosen = ends.searchsorted(draws, side="right")
    numbers = starts[chosen] + draws - (ends - counts)[chosen]
    window = numbers[:, None] + np.arange(length)
    return storage.read(storage.ring.slots(lanes[chosen, None], window))


def sample_episodes(
    storage: Storage, rng: np.random.Generator, batch_size: int
) -> list[Experience]:
    """Draw uniformly among the episodes that are held from beginning to end."""
    lanes, starts, lengths = _stretches(storage)
    slots = storage.ring.slots
    whole = storage.first[slots(lanes, starts)] & storage.last[slots(lanes, starts + lengths - 1)]
    if not whole.any():
        raise InputError(
            "the memory holds no whole episode; append until one ends, and keep "
            "max_size / num_writers at twice an episode's length or more"
        )
    return [
        storage.read(slots(lanes[i], starts[i] + np.arange(lengths[i])))
        for i in rng.choice(np.flatnonzero(whole), batch_size)
    ]


def _stretches(storage: Storage) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the lane, first number and length of what is held of each episode."""
    ring = storage.ring
    sizes = ring.sizes()
    ends = sizes.cumsum()
    last = np.concatenate(
        [storage.last[span] for lane in range(ring.lanes) for span in ring.spans(lane)]
    )
    last[ends[sizes > 0] - 1] = True
    stops = np.flatnonzero(last) + 1
    lengths = np.diff(stops, prepend=0)
    lanes = ends.searchsorted(stops)
    return lanes, stops - lengths + (ring.heads - ends)[lanes], lengths
