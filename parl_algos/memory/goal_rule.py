"""How a step's reward and ending follow its goal, and whether real steps bear that out."""

import collections
import contextlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from parl_algos._base.checks import has_method
from parl_algos._base.messages import option
from parl_algos.env.legacy_gym import all_layers
from parl_algos.errors import InputError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_MADE_UP_VALUES = (True, 0.5)

_ENOUGH_ROWS = 10
"""Fewer rows than this may be a coincidence."""
_MOST_SLOPES = 1000
ADD_TERMINATED = (
    "Define compute_terminated(achieved_goal, desired_goal, info) to say whether that goal ends "
    "the episode"
)
MATCH_REWARD = (
    "Let compute_reward give all of the reward that depends on the goal, from the goals alone; "
    "step may add to it, and a wrapper may shift and scale it"
)


class FalseRowsError(InputError):
    """Relabelled rows would not be those that the task gives under their goal."""

    @classmethod
    def because(cls, cause: str, remedy: str) -> "FalseRowsError":
        """Return the error for a ``cause``, with what the environment must offer."""
        return cls(f"hindsight cannot give true rows: {cause}. {remedy}. {leave_it_out()}")


def leave_it_out() -> str:
    """Return the remedy that always works."""
    return f"Or leave out {option('her_goals')}."


@contextlib.contextmanager
def global_generators_kept() -> Iterator[None]:
    """Undo the block's draws from ``np.random`` and ``random``, which training may depend on."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _is_plain(value: object) -> bool:
    # Not a flag: it often says what other attributes hold, and those are not put back.
    return isinstance(value, int | float | np.number | np.ndarray) and not isinstance(value, bool)


class PlainAttributes:
    """The numbers and arrays that some objects hold now, such as a goal, a radius or a counter."""

    def __init__(self, holders: Iterable[object]) -> None:
        self._saved = [
            (
                holder,
                {key: value for key, value in vars(holder).items() if _is_plain(value)},
            )
            for holder in holders
        ]

    def restore(self) -> None:
        """Give each attribute the object that it had."""
        for holder, attributes in self._saved:
            vars(holder).update(attributes)


class GoalFunction:
    """One of the two methods, as a function of batches of goals.

    Attributes:
        owner: The wrapper or the environment that defines it.

    Raises:
        NotImplementedError: The environment lacks the method.
        InputError: It fails on the goals given, with which it is tried.
    """

    def __init__(
        self, env: gymnasium.Env, name: str, achieved: np.ndarray, desired: np.ndarray
    ) -> None:
        self.name = name
        layers = list(all_layers(env))
        holder = next((layer for layer in layers if has_method(layer, name)), None)
        self._method: Any = getattr(holder, name, None)
        if self._method is None:
            raise NotImplementedError
        # An older wrapper hands out the method of the environment inside it.
        bound_to = getattr(self._method, "__self__", None)
        self.owner = next((layer for layer in layers if layer is bound_to), holder)
        self._attributes = PlainAttributes(layers)

        # Even Gymnasium-Robotics' mazes have a compute_terminated that takes no batch.
        results = {}
        failures = []
        for form in (self._at_once, self._row_by_row):
            try:
                results[form] = form(achieved, desired, {})
            except NotImplementedError:
                raise
            except Exception as error:
                failures.append(error)
        if not results:
            raise InputError(
                f"hindsight needs {name}(achieved_goal, desired_goal, info) to give a number for "
                f"each goal from the goals alone, since infos are not stored; it gave "
                f"{failures[-1]!r}. {leave_it_out()}"
            ) from failures[-1]
        self._form = next(iter(results))
        self._form_for_infos = list(results)[-1]  # Many methods ignore a batch of infos.
        if not np.allclose(results[self._form], results[self._form_for_infos], 1e-4, 1e-6):
            self._form = self._row_by_row

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Return float64 ``[B]`` for goals ``[B, ...]``."""
        if not len(achieved):
            return np.zeros(0)
        results = self._form(achieved, desired, {})
        if not np.isfinite(results).all():
            raise InputError(f"{self.name} must give finite numbers, got NaN or infinity")
        return results

    def info_that_matters(
        self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Mapping[str, Any]]
    ) -> str | None:
        """Return a key of ``info`` whose effect depends on the goal, if the method reads one.

        A penalty that ``info`` adds to the reward is kept like any other, and so is an ending.
        """
        watched = _WatchedInfo()
        plain = self._form_for_infos(achieved, desired, watched)
        is_reward = self.name == "compute_reward"
        for key in watched.asked:
            if is_reward and np.ptp(plain) == 0:  # Only info can tell it that the goal is reached.
                return key
            seen = [info[key] for info in infos if key in info]
            for value in [*seen, *_MADE_UP_VALUES]:
                try:
                    results = self._form_for_infos(achieved, desired, {key: value})
                except Exception:  # The value is of another kind, or needs other keys beside it.
                    continue
                if is_reward:
                    is_harmless = np.ptp(results - plain) <= 1e-5 * abs(results).max()
                else:
                    is_harmless = results.all() or np.array_equal(results, plain)
                if not is_harmless:
                    return key
        return None

    # Each call gets copies of the goals, which it may write to. What it sets in the environment,
    # such as a new goal or a harder level, is undone.
    def _at_once(
        self, achieved: np.ndarray, desired: np.ndarray, info: dict[str, Any]
    ) -> np.ndarray:
        try:
            results = self._method(achieved.copy(), desired.copy(), [info] * len(achieved))
        finally:
            self._attributes.restore()
        return np.asarray(results, np.float64).reshape(len(achieved))

    def _row_by_row(
        self, achieved: np.ndarray, desired: np.ndarray, info: dict[str, Any]
    ) -> np.ndarray:
        results = []
        for goals in zip(achieved.copy(), desired.copy(), strict=True):
            try:
                results.append(self._method(*goals, info))
            finally:
                self._attributes.restore()
        return np.asarray(results, np.float64).reshape(len(achieved))


class _WatchedInfo(dict[str, Any]):
    """An empty info that notes which keys it is asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: dict[str, None] = {}

    def get(self, key: str, default: Any = None) -> Any:
        self.asked[key] = None
        return default

    def __contains__(self, key: Any) -> bool:
        self.asked[key] = None
        return False

    def __missing__(self, key: str) -> None:
        self.asked[key] = None
        raise KeyError(key)

    def __bool__(self) -> bool:
        return True  # So that `if info and ...` goes on to ask.


class GoalRows(NamedTuple):
    """Real steps: their goals ``[N, ...]``, their rewards, and whether they terminated."""

    achieved: np.ndarray
    desired: np.ndarray
    next_desired: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def is_close(first: np.ndarray, second: np.ndarray, size: float) -> np.ndarray:
    """Compare rewards as far as float32 can, where they were summed from terms of ``size``."""
    return np.isclose(first, second, rtol=1e-5, atol=1e-4 * size)


class GoalRule:
    """A step pays ``scale * compute_reward``, and an extra that does not depend on the goal.

    Attributes:
        scale: What wrappers, or ``step``, multiply ``compute_reward`` by.
        flat_rewards: Rewards that take the place of all that, as that of a crash may.
        is_verified: Whether steps under other goals have borne out those two.
        levels: The distinct values that ``compute_reward`` is known to give.
    """

    def __init__(
        self, reward: GoalFunction, terminated: GoalFunction | None, has_whole_goals: bool
    ) -> None:
        self._has_whole_goals = has_whole_goals
        self._reward = reward
        self._terminated = terminated
        self.scale = 1.0
        self.flat_rewards = np.zeros(0, np.float32)
        self.is_verified = False
        self.levels = np.zeros(0)
        self._usual_extra: float | None = None
        self._slopes: collections.deque[float] = collections.deque(maxlen=_MOST_SLOPES)
        self._counts: collections.Counter[str] = collections.Counter()

    @property
    def goal_ends_episode(self) -> bool:
        """What most steps at the goal did; before there are any, what the environment declares."""
        ended, went_on = self._counts["ended at goal"], self._counts["went on at goal"]
        return ended > went_on if ended or went_on else self._terminated is not None

    def relabel(self, rows: GoalRows, goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards, float32, and the terminations that ``rows`` have under ``goal``."""
        real_goal = self._goal_that_paid(rows)
        extra = rows.reward.astype(np.float32) - self._goal_reward(rows.achieved, real_goal)
        reward = extra + self._goal_reward(rows.achieved, goal)
        reward = np.where(
            np.isin(rows.reward.astype(np.float32), self.flat_rewards), rows.reward, reward
        )
        terminated = rows.terminated.copy()
        if self.goal_ends_episode:
            ended = rows.terminated
            terminated[ended] = ~self._is_reached(rows.achieved[ended], real_goal[ended])
            terminated |= self._is_reached(rows.achieved, goal)
        return reward.astype(np.float32), terminated

    def note_levels(self, values: np.ndarray) -> None:
        """Take in values of ``compute_reward``. Three are enough to know that it is not sparse."""
        if len(self.levels) < 3:
            self.levels = np.union1d(self.levels, values.astype(np.float32))

    def take_in(self, rows: GoalRows) -> None:
        """Learn from real steps whether the goal ends an episode, and hold them to the rule.

        Raises:
            FalseRowsError: They contradict it.
        """
        real_goal = self._goal_that_paid(rows)
        values = self._reward(rows.achieved, real_goal)
        self.note_levels(values)
        is_reached = self._is_reached(rows.achieved, real_goal)
        self._counts["missed"] += int((~is_reached).sum())
        self._counts["goal moved"] += int((_has_moved(rows) & ~is_reached).sum())
        self._count_endings(is_reached, rows.terminated)
        if self._usual_extra is None:
            self._usual_extra = float(np.median(rows.reward - self.scale * values))

        if self._counts["goal moved"] > max(_ENOUGH_ROWS, self._counts["missed"] / 2):
            raise FalseRowsError.because(
                "desired_goal changes at most steps, and a relabelled goal stands still",
                "Give the goal in terms that stay the same until it is reached",
            )
        self._check_endings()
        if not self.is_verified:
            self._check_scale(values, rows.reward)
        if len(self.levels) == 2:
            self._check_threshold(rows, real_goal, values)

    def take_in_endings(self, achieved: np.ndarray, goal: np.ndarray, ended: np.ndarray) -> None:
        """Learn from steps that were played under ``goal`` whether reaching it ends an episode."""
        is_reached = self._is_reached(achieved, goal)
        self._count_endings(is_reached[is_reached], ended[is_reached])

    def _count_endings(self, is_reached: np.ndarray, terminated: np.ndarray) -> None:
        """Count how steps at the goal, and elsewhere, ended."""
        self._counts["ended at goal"] += int((is_reached & terminated).sum())
        self._counts["went on at goal"] += int((is_reached & ~terminated).sum())
        self._counts["ended elsewhere"] += int((~is_reached & terminated).sum())

    def _check_endings(self) -> None:
        """Refuse endings that may be the goal's doing, and that the rule cannot tell."""
        ended, went_on = self._counts["ended at goal"], self._counts["went on at goal"]
        elsewhere = self._counts["ended elsewhere"]
        ends_only_at_goal = ended >= _ENOUGH_ROWS and not elsewhere
        is_mixed = went_on > 0.05 * ended if self.goal_ends_episode else ends_only_at_goal
        if is_mixed and ended + went_on >= _ENOUGH_ROWS:
            raise FalseRowsError.because(
                f"of the steps that reached the goal, {ended} ended the episode and {went_on} did "
                "not",
                ADD_TERMINATED,
            )
        if self._terminated is not None:
            return
        # A sparse reward says when the goal is reached. A dense one says so only of whole numbers.
        is_telling = len(self.levels) == 2 or (len(self.levels) > 2 and self._has_whole_goals)
        may_end_at_goal = self.goal_ends_episode or (elsewhere and not went_on)
        if may_end_at_goal and not is_telling:
            raise FalseRowsError.because(
                "episodes terminate, and the reward does not tell whether the goal ended them",
                ADD_TERMINATED,
            )

    def _goal_reward(self, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
        # Rounded as a stored reward is, so that a step without an extra has exactly none.
        return (self.scale * self._reward(achieved, goal)).astype(np.float32).astype(np.float64)

    def _is_reached(self, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
        if self._terminated is not None:
            return self._terminated(achieved, goal).astype(bool)
        return self._reward(achieved, goal) == self._reward(goal, goal)

    def _goal_that_paid(self, rows: GoalRows) -> np.ndarray:
        """Return each step's goal. Of a step that changed it, the one that explains its reward."""
        moved = np.flatnonzero(_has_moved(rows))
        if not len(moved):
            return rows.desired
        paid = rows.reward[moved] - (self._usual_extra or 0.0)
        by_old = self._goal_reward(rows.achieved[moved], rows.desired[moved])
        by_new = self._goal_reward(rows.achieved[moved], rows.next_desired[moved])
        paid_by_new = moved[is_close(paid, by_new, 0) & ~is_close(paid, by_old, 0)]
        goal = rows.desired.copy()
        goal[paid_by_new] = rows.next_desired[paid_by_new]
        return goal

    def _check_scale(self, values: np.ndarray, rewards: np.ndarray) -> None:
        """Refuse rewards that rise with ``compute_reward`` at one rate, which is not the scale."""
        order = np.argsort(values, kind="stable")
        half = len(order) // 2
        low, high = order[:half], order[::-1][:half]
        rise = values[high] - values[low]
        differs = ~is_close(values[high], values[low], abs(values).max())
        self._slopes.extend((rewards[high] - rewards[low])[differs] / rise[differs])
        if len(self._slopes) < _ENOUGH_ROWS:
            return
        slope = float(np.median(self._slopes))
        is_usual = np.isclose(self._slopes, slope, rtol=1e-3).mean() > 0.75
        if is_usual and not np.isclose(slope, self.scale, rtol=1e-2):
            raise FalseRowsError.because(
                f"where compute_reward rises by 1, step's reward rises by {slope:.3g}, and not by "
                f"{self.scale:.3g}",
                MATCH_REWARD,
            )

    def _check_threshold(self, rows: GoalRows, real_goal: np.ndarray, values: np.ndarray) -> None:
        """Refuse a sparse reward whose threshold is not that of ``compute_reward`` any more.

        The nearest misses are then paid as hits, or the farthest hits as misses. A bonus or a
        penalty of that same size would fall on any row.
        """
        gap = self.scale * float(np.ptp(self.levels))
        extra = rows.reward - self.scale * values - (self._usual_extra or 0.0)
        is_top = values > self.levels.mean()
        is_plain = is_close(extra, np.zeros(1), abs(gap))
        is_swapped = is_close(extra, np.where(is_top, -gap, gap), abs(gap))
        is_hit = values == self._reward(real_goal, real_goal)
        difference = rows.achieved.astype(np.float64) - real_goal
        distance = np.linalg.norm(difference.reshape(len(values), -1), axis=1)
        nearest_miss = distance[is_plain & ~is_hit].min(initial=np.inf)
        farthest_hit = distance[is_plain & is_hit].max(initial=-np.inf)
        is_at_edge = np.where(is_hit, distance > farthest_hit, distance < nearest_miss)
        is_flat = np.isin(rows.reward.astype(np.float32), self.flat_rewards)
        self._counts["swapped"] += int((is_swapped & is_at_edge).sum())
        self._counts["other extra"] += int((is_swapped & ~is_at_edge).sum())
        # Where a hit can lose the gap to a penalty, a miss can too.
        is_penalty = is_close(extra, np.where(is_top, gap, -gap), abs(gap)) & ~is_flat
        self._counts["other extra"] += int(is_penalty.sum())
        if self._counts["swapped"] >= max(_ENOUGH_ROWS, 4 * self._counts["other extra"]):
            raise FalseRowsError.because(
                "compute_reward disagrees with step on which goals are reached, as when a "
                "threshold changes during the run",
                "Let compute_reward depend on the goals alone",
            )


def _has_moved(rows: GoalRows) -> np.ndarray:
    return (rows.desired != rows.next_desired).reshape(len(rows.reward), -1).any(axis=1)
