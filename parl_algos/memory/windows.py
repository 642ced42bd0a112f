"""Samples that span several rows: n-step transitions, agents' turns, sequences and episodes."""

from typing import NamedTuple

import numpy as np

from parl_algos._base.nest import Nest
from parl_algos.data import Experience
from parl_algos.data.convert import fold_steps
from parl_algos.data.experience import RECURRENT_STATE
from parl_algos.data.teams import NEXT_PRESENT, PRESENT, REWARDS, TERMINATED, has_future
from parl_algos.errors import InputError
from parl_algos.memory.storage import Storage


def read_n_step(
    storage: Storage, lanes: np.ndarray, numbers: np.ndarray, n: int, gamma: float
) -> Experience:
    """Read the transitions of up to ``n`` steps that start at the given rows."""
    if n == 1:
        return storage.read(storage.ring.slots(lanes, numbers))
    return _read_folded(storage, lanes, numbers, n, gamma)[0]


def _read_folded(
    storage: Storage, lanes: np.ndarray, numbers: np.ndarray, n: int, gamma: float
) -> tuple[Experience, np.ndarray]:
    """Also return how many steps after its first each transition's final step comes."""
    slots, stops = n_step_window(storage, lanes, numbers, n)
    reward, discount, final = fold_steps(
        storage.reward.take(slots), storage.discount.take(slots), stops, gamma
    )
    rows = storage.read(slots[:, 0], slots[np.arange(len(slots)), final])
    return rows._replace(reward=reward, discount=discount), final


def n_step_window(
    storage: Storage, lanes: np.ndarray, numbers: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots ``[B, n]`` from each row on, and which of them no transition may pass."""
    ring = storage.ring
    newest = ring.heads[lanes, None] - 1
    window = np.minimum(numbers[:, None] + np.arange(min(n, ring.lane_slots)), newest)
    slots = ring.slots(lanes[:, None], window)
    return slots, storage.last.take(slots) | (window == newest)


class _Turns(NamedTuple):
    """For each of B rows and each agent: the transition that begins there, if it acted."""

    reward: np.ndarray
    discount: np.ndarray
    successor: np.ndarray
    """How many rows later the step comes whose ``next_obs`` it goes on from."""
    is_whole: np.ndarray
    """False while the agent is away, and the window has no more rows."""


def read_turns(
    storage: Storage, lanes: np.ndarray, numbers: np.ndarray, n: int, gamma: float
) -> tuple[Experience, np.ndarray]:
    """Read each agent's transition of up to ``n`` of its own turns, from the given rows on.

    Where agents go on from different successors, a row comes once for each of those.

    Returns:
        The rows, and for each its position in ``lanes``.
    """
    ring = storage.ring
    acted = storage.read_extra(PRESENT, ring.slots(lanes, numbers))
    width = n
    turns = _follow_turns(storage, lanes, numbers, n, gamma, width)
    # Most turns end within a few rows, so only the others are followed further.
    rows_left = ring.heads[lanes] - numbers
    while (further := (acted & ~turns.is_whole).any(axis=1) & (rows_left > width)).any():
        width *= 4
        longer = _follow_turns(storage, lanes[further], numbers[further], n, gamma, width)
        for column, values in zip(turns, longer, strict=True):
            column[further] = values

    learns = acted & turns.is_whole
    bootstraps = learns & (turns.discount > 0)
    # A transition that has terminated needs no successor, so it joins another agent's.
    any_successor = (turns.successor * bootstraps).max(axis=1, keepdims=True)
    successor = np.where(bootstraps, turns.successor, any_successor)
    pairs = np.unique(np.arange(len(lanes))[:, None] * width + successor)
    origins, offsets = np.divmod(pairs, width)

    first = ring.slots(lanes[origins], numbers[origins])
    final = ring.slots(lanes[origins], numbers[origins] + offsets)
    rows = storage.read(first, final)
    at_final = {name: storage.read_extra(name, final) for name in (PRESENT, TERMINATED)}
    extras = {
        **rows.extras,
        REWARDS: turns.reward[origins],
        "discounts": turns.discount[origins],
        "learns": learns[origins] & (successor[origins] == offsets[:, None]),
        NEXT_PRESENT: has_future({**rows.extras, **at_final}),
    }
    return rows._replace(extras=extras), origins


def _follow_turns(
    storage: Storage, lanes: np.ndarray, numbers: np.ndarray, n: int, gamma: float, width: int
) -> _Turns:
    """Look through ``width`` rows. Arrays in here are ``[B, width, agents]``."""
    slots, stops = n_step_window(storage, lanes, numbers, width)
    acted = storage.read_extra(PRESENT, slots)
    acts_next = storage.read_extra(NEXT_PRESENT, slots)
    has_terminated = np.logical_or.accumulate(storage.read_extra(TERMINATED, slots), axis=1)
    step = np.arange(slots.shape[1])[:, None]
    earlier_turns = np.maximum(acted.cumsum(axis=1) - 1, 0)

    is_enough = (earlier_turns == n - 1) | has_terminated | stops[..., None]
    closes = storage.last.take(slots)[..., None] | (acts_next & is_enough)
    final = closes.argmax(axis=1)[:, None]

    def at_final(column: np.ndarray) -> np.ndarray:
        return np.take_along_axis(column, final, axis=1)[:, 0]

    weight = gamma**earlier_turns
    reward = (weight * storage.read_extra(REWARDS, slots) * (step <= final)).sum(axis=1)
    discount = at_final(weight * ~has_terminated)
    # One that never came back goes on from the observation with which it left.
    latest_turn = at_final(np.maximum.accumulate(step * acted, axis=1))
    successor = np.where(at_final(acts_next), final[:, 0], latest_turn)
    is_whole = closes.any(axis=1)
    return _Turns(reward.astype(np.float32), discount.astype(np.float32), successor, is_whole)


class History(NamedTuple):
    """The T steps of S sequences, from which a recurrent network remembers.

    Attributes:
        obs: ``[T * S, ...]``, with time first.
        state: Float32 ``[T, S, state_size]``, as it was stored.
        first: Bool ``[T, S]``: where the stored state takes the place of the one so far.
        burn_in: How many of the T steps come before the transitions.
        rows: For each transition, the index of its first step among the later steps' rows.
        final_rows: The same for its final step.
    """

    obs: Nest
    state: np.ndarray
    first: np.ndarray
    burn_in: int
    rows: np.ndarray
    final_rows: np.ndarray


def read_history(
    storage: Storage,
    lanes: np.ndarray,
    numbers: np.ndarray,
    length: int,
    burn_in: int,
    n: int,
    gamma: float,
) -> tuple[Experience, History]:
    """Read ``length`` transitions of up to ``n`` steps from each given row on, and their past."""
    ring = storage.ring
    count = len(lanes)
    oldest = ring.tails()[lanes]
    newest = ring.heads[lanes] - 1
    wanted = numbers + np.arange(-burn_in, length + n - 1)[:, None]
    slots = ring.slots(lanes, wanted.clip(oldest, newest))

    learned = wanted[burn_in : burn_in + length]
    rows = np.flatnonzero(learned <= newest)
    transitions, final = _read_folded(storage, lanes[rows % count], learned.ravel()[rows], n, gamma)
    history = History(
        obs=storage.read_obs(slots.ravel()),
        state=storage.read_extra(RECURRENT_STATE, slots),
        first=storage.first.take(slots) | (wanted <= oldest),
        burn_in=burn_in,
        rows=rows,
        final_rows=rows + final * count,
    )
    return transitions, history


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
    number_less_index = (ring.heads - ends)[lanes]
    starts = stops - lengths + number_less_index
    return lanes, starts, lengths
