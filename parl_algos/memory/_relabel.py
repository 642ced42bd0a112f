"""Give sampled rows the goals that their episodes reached later. The memory stays as it is."""

import numpy as np

from parl_algos._base.n_step import fold_steps
from parl_algos._base.nest import leaves, named_leaves
from parl_algos.data import Experience
from parl_algos.errors import InputError
from parl_algos.memory._goal_functions import ACHIEVED, DESIRED
from parl_algos.memory._goal_rule import GoalRows
from parl_algos.memory._storage import Storage
from parl_algos.memory._windows import n_step_window
from parl_algos.memory.hindsight import Hindsight

_FEWEST_TO_CHECK = 32
_MOST_TO_CHECK = 4096


class EpisodeEnds:
    """Knows where each row's episode ends, so that no sample searches for it.

    Writers never touch it: each row is looked at once, by the next sample after it came.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.clearings = storage.clearings.item()
        self._ends = np.zeros(len(storage.last), np.int64)
        # For each lane: where its unfinished episode starts, and the first row yet to be looked at.
        self._open = np.zeros(storage.ring.lanes, np.int64)
        self._unseen = np.zeros(storage.ring.lanes, np.int64)

    def newest_of_episode(self, lanes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Return the number of the newest row of each row's episode."""
        ring = self._storage.ring
        for lane, tail in enumerate(ring.tails().tolist()):
            self._catch_up(lane, tail, ring.heads.item(lane))
        is_open = numbers >= self._open[lanes]
        return np.where(is_open, ring.heads[lanes] - 1, self._ends[ring.slots(lanes, numbers)])

    def _catch_up(self, lane: int, tail: int, head: int) -> None:
        ring = self._storage.ring
        unseen = np.arange(max(self._unseen[lane], tail), head)
        ends = unseen[self._storage.last[ring.slots(lane, unseen)]]
        # The next append may still mark the newest row as a last one.
        self._unseen[lane] = max(head - 1, 0)
        if len(ends) and ends[-1] >= self._open[lane]:
            finished = np.arange(max(self._open[lane], tail), ends[-1] + 1)
            self._ends[ring.slots(lane, finished)] = ends[ends.searchsorted(finished)]
            self._open[lane] = ends[-1] + 1


class Relabeller:
    """Hindsight over one storage."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._ends: EpisodeEnds | None = None
        self._checked_by: Hindsight | None = None
        self._unchecked = np.zeros(storage.ring.lanes, np.int64)  # Each lane's first such row.

    def apply(
        self,
        rows: Experience,
        lanes: np.ndarray,
        numbers: np.ndarray,
        hindsight: Hindsight,
        rng: np.random.Generator,
        n_step: int,
        gamma: float,
    ) -> None:
        """Change the first of ``rows``, which were read from these lanes and numbers, in place."""
        storage = self._storage
        if self._ends is None or self._ends.clearings != storage.clearings.item():
            self._ends = EpisodeEnds(storage)
            self._checked_by = None
        achieved, desired = _goal_leaves(storage)
        self._check_new_rows(hindsight, achieved, desired)

        count = round(len(lanes) * hindsight.goals / (hindsight.goals + 1))
        if not count:
            return
        lanes, numbers = lanes[:count], numbers[:count]
        future = rng.integers(numbers, self._ends.newest_of_episode(lanes, numbers), endpoint=True)
        achieved_frames = storage.frames[achieved]
        goal = achieved_frames.read(achieved_frames.next_obs, storage.ring.slots(lanes, future))

        window, stops = n_step_window(storage, lanes, numbers, n_step)
        steps = self._goal_rows(window.ravel(), achieved, desired)
        rewards, terminated = hindsight.relabel(steps, goal.repeat(window.shape[1], axis=0))
        rewards = rewards.reshape(window.shape)
        # A discount between 0 and 1, as a data set may have, is the step's own.
        discounts = np.where(steps.terminated, 1, storage.discount[window.ravel()]) * ~terminated
        discounts = discounts.astype(np.float32).reshape(window.shape)
        reward, discount, final = fold_steps(rewards, discounts, stops | (discounts == 0), gamma)

        if n_step > 1:  # The new goal may end the window sooner.
            successors = storage.read(window[np.arange(count), final])
            for old, new in zip(leaves(rows.next_obs), leaves(successors.next_obs), strict=True):
                old[:count] = new
            rows.last[:count] = successors.last
        leaves(rows.obs)[desired][:count] = goal
        leaves(rows.next_obs)[desired][:count] = goal
        rows.reward[:count] = reward
        rows.discount[:count] = discount
        rows.last[:count] |= discount == 0

    def _check_new_rows(self, hindsight: Hindsight, achieved: int, desired: int) -> None:
        """Show ``hindsight`` the rows that it has not seen, or of very many the newest."""
        ring = self._storage.ring
        if hindsight is not self._checked_by:
            self._unchecked[:] = 0
        elif (ring.heads - self._unchecked).sum() < _FEWEST_TO_CHECK:
            return
        newest = ring.heads - max(_MOST_TO_CHECK // ring.lanes, 1)
        starts = np.maximum.reduce([self._unchecked, ring.tails(), newest])
        slots = [
            ring.slots(lane, np.arange(start, ring.heads[lane]))
            for lane, start in enumerate(starts)
        ]
        hindsight.take_in(self._goal_rows(np.concatenate(slots), achieved, desired))
        self._checked_by = hindsight
        self._unchecked[:] = ring.heads

    def _goal_rows(self, slots: np.ndarray, achieved: int, desired: int) -> GoalRows:
        storage = self._storage
        achieved_frames, desired_frames = storage.frames[achieved], storage.frames[desired]
        return GoalRows(
            achieved=achieved_frames.read(achieved_frames.next_obs, slots),
            desired=desired_frames.read(desired_frames.obs, slots),
            next_desired=desired_frames.read(desired_frames.next_obs, slots),
            reward=storage.reward[slots],
            terminated=storage.discount[slots] == 0,
        )


def _goal_leaves(storage: Storage) -> tuple[int, int]:
    """Return the positions of both goals among the observation's leaves."""
    names = [name for name, _ in named_leaves(storage.obs_spec)]
    for prefix in ("", "observation."):  # An agent with discrete actions stores a mask beside it.
        if prefix + ACHIEVED in names and prefix + DESIRED in names:
            return names.index(prefix + ACHIEVED), names.index(prefix + DESIRED)
    raise InputError(
        f"hindsight needs a memory whose observations have {ACHIEVED!r} and {DESIRED!r}, "
        f"got {', '.join(names) or 'one array'}"
    )
