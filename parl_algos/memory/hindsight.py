"""Hindsight replay (Andrychowicz et al., 2017): what a step would have given under another goal."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_algos._base.checks import check_count
from parl_algos._base.messages import held_back
from parl_algos._base.nest import leaves, named_leaves
from parl_algos.data import Experience
from parl_algos.data.convert import fold_steps
from parl_algos.env.legacy_gym import all_layers
from parl_algos.errors import InputError
from parl_algos.memory.goal_rule import (
    ACHIEVED,
    DESIRED,
    FalseRowsError,
    GoalFunction,
    GoalRows,
    GoalRule,
    PlainAttributes,
    global_generators_kept,
    leave_it_out,
)
from parl_algos.memory.goal_trial import Trial, fit_to_trial, fit_to_wrappers
from parl_algos.memory.storage import NEXT, Storage
from parl_algos.memory.windows import n_step_window

_log = logging.getLogger(__name__)
_MOST_INFOS = 50

_FEWEST_TO_CHECK = 32
_MOST_TO_CHECK = 4096


class Hindsight:
    """Makes :meth:`ReplayMemory.sample` replace goals by ones that were reached later on.

    A relabelled row is the one that the task would have given under that goal. Penalties, a
    wrapper's shift and scale, and endings that are not the goal's doing stay. To learn what those
    are, it plays some short episodes on a copy of its own.

    Those are 24 episodes of up to 64 random steps. It repeats some under other goals, by setting
    the attribute that holds ``desired_goal``, and later checks the memory's new rows. It can judge
    only what it meets. It refuses:

    - a wrapper that clips or bends the reward, or changes the goals. Give that its own
      ``compute_reward``.
    - a ``step`` that pays for the goal in a way that ``compute_reward`` does not.
    - a method whose result depends on ``info``. Put that value into ``achieved_goal``.
    - another part of the observation that depends on the goal.
    - a goal that moves at most steps, or a threshold that changes during the run.

    ``train`` makes these warnings with ``strict_rows=False``.

    Args:
        env: An environment, which is copied and never touched; or a function that makes a new
            one. Its observations are dicts with ``achieved_goal`` and ``desired_goal``. It has
            ``compute_reward(achieved, desired, info)`` and perhaps ``compute_terminated``, which
            are given batches if they take them, and empty infos.
        goals: K. A share ``K / (K + 1)`` of each batch gets another goal.
        strict: Whether rows that would be false are an error, and not only a warning.

    Raises:
        InputError: The environment lacks goals or a usable ``compute_reward``, cannot be copied,
            or would give other rows. A later sample raises it if only the memory's rows show that.
    """

    def __init__(
        self,
        env: gymnasium.Env | Callable[[], gymnasium.Env],
        goals: int = 4,
        *,
        strict: bool = True,
    ) -> None:
        self.goals = check_count("goals", goals)
        self._is_strict = strict
        self._has_warned = False
        # What the copy has to say of itself, the copies that are trained on say too.
        with global_generators_kept(), held_back():
            self._study(self._own_copy(env))

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Return ``compute_reward`` as float32 ``[B]``, for goals ``[B, ...]``.

        Raises:
            InputError: A reward is not finite.
        """
        return self._reward(achieved, desired).astype(np.float32)

    def terminations(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray | None:
        """Return ``compute_terminated`` as bool ``[B]``, or None if there is no such method."""
        if self._terminated is None:
            return None
        return self._terminated(achieved, desired).astype(bool)

    def relabel(self, rows: GoalRows, goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the float32 rewards and the bool terminations, ``[B]``, under ``goal``."""
        with global_generators_kept():
            return self._rule.relabel(rows, goal)

    def take_in(self, rows: GoalRows) -> None:
        """Hold real steps against what is known of the task.

        Raises:
            InputError: They show that relabelled rows are false.
        """
        with global_generators_kept(), self._refusing():
            self._rule.take_in(rows)

    def _own_copy(self, env: gymnasium.Env | Callable[[], gymnasium.Env]) -> gymnasium.Env:
        if not isinstance(env, gymnasium.Env) and callable(env):
            return env()
        try:
            return copy.deepcopy(env)
        except Exception as error:
            raise InputError(
                f"hindsight needs a copy of the environment for itself, and this one cannot be "
                f"copied ({error!r:.200}). Give a function that makes a new one each time. "
                f"{leave_it_out()}"
            ) from error

    def _study(self, env: gymnasium.Env) -> None:
        """Find the two methods, and the rule by which steps follow them."""
        achieved, desired = _sample_goals(env.observation_space)
        # The methods may read what a reset sets. A class that has nothing but them need not reset.
        with contextlib.suppress(Exception):
            env.reset(seed=0)
        try:
            self._reward = GoalFunction(env, "compute_reward", achieved, desired)
        except NotImplementedError:
            raise InputError(
                "hindsight needs the environment's compute_reward(achieved_goal, desired_goal, "
                f"info), which {type(env.unwrapped).__name__} does not define. Add it. "
                f"{leave_it_out()}"
            ) from None
        self._terminated: GoalFunction | None = None
        with contextlib.suppress(NotImplementedError):
            self._terminated = GoalFunction(env, "compute_terminated", achieved, desired)
        self._rule = GoalRule(self._reward, self._terminated, desired.dtype.kind != "f")
        self._rule.note_levels(self._reward(achieved, desired))

        attributes = PlainAttributes(all_layers(env))
        try:
            trial = Trial(env, self._reward.owner)
        except Exception:  # It cannot be played, so the memory's rows must tell the most.
            trial = None
        attributes.restore()
        with self._refusing():
            infos = [] if trial is None else [step.info for step in trial.steps]
            self._check_infos(achieved, desired, infos[:: len(infos) // _MOST_INFOS + 1])
            if trial is None:
                fit_to_wrappers(self._rule, env, self._reward)
            else:
                fit_to_trial(self._rule, trial, self._reward, self._terminated)

    def _check_infos(
        self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Mapping[str, Any]]
    ) -> None:
        for function in filter(None, (self._reward, self._terminated)):
            if (key := function.info_that_matters(achieved, desired, infos)) is not None:
                raise FalseRowsError.because(
                    f"what {function.name} makes of a goal depends on info[{key!r}], and infos "
                    "are not stored",
                    f"Put what it needs into {ACHIEVED}, or add that part in step",
                )

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except FalseRowsError as error:
            if self._is_strict:
                raise
            if not self._has_warned:
                self._has_warned = True
                _log.warning("The run goes on, though %s", error)


def _sample_goals(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Return some pairs of goals, of which only the first has surely been reached."""
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {}
    shapes = {parts[key].shape if key in parts else None for key in (ACHIEVED, DESIRED)}
    if None in shapes or len(shapes) > 1:
        raise InputError(
            f"hindsight needs dict observations whose {ACHIEVED!r} and {DESIRED!r} are arrays of "
            f"one shape, got {space!r:.200}. Use a goal environment. {leave_it_out()}"
        )
    goal_space = copy.deepcopy(parts[DESIRED])
    goal_space.seed(0)
    achieved, desired = (np.array([goal_space.sample() for _ in range(7)]) for _ in range(2))
    desired[0] = achieved[0]
    return achieved, desired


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
            for old, new in zip(_after_step(rows), _after_step(successors), strict=True):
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


def _after_step(rows: Experience) -> list[np.ndarray]:
    """Return the arrays of the successors: their observations, and any masks."""
    extras = {name: column for name, column in dict(rows.extras).items() if name.startswith(NEXT)}
    return leaves((rows.next_obs, extras))


def _goal_leaves(storage: Storage) -> tuple[int, int]:
    """Return the positions of both goals among the observation's leaves."""
    names = [name for name, _ in named_leaves(storage.layout.obs)]
    if ACHIEVED in names and DESIRED in names:
        return names.index(ACHIEVED), names.index(DESIRED)
    raise InputError(
        f"hindsight needs a memory whose observations have {ACHIEVED!r} and {DESIRED!r}, "
        f"got {', '.join(names) or 'one array'}"
    )
