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
from parl_algos._base.notices import held_back
from parl_algos._envs.legacy_gym import all_layers
from parl_algos.errors import InputError
from parl_algos.memory._goal_fit import fit_to_trial, fit_to_wrappers
from parl_algos.memory._goal_functions import (
    ACHIEVED,
    DESIRED,
    FalseRowsError,
    GoalFunction,
    PlainAttributes,
    global_generators_kept,
    leave_it_out,
)
from parl_algos.memory._goal_rule import GoalRows, GoalRule
from parl_algos.memory._goal_trial import Trial

__all__ = ["Hindsight"]

_log = logging.getLogger(__name__)
_MOST_INFOS = 50


class Hindsight:
    """Makes :meth:`ReplayMemory.sample` replace goals by ones that were reached later on.

    A relabelled row is the one that the task would have given under that goal. Penalties, a
    wrapper's shift and scale, and endings that are not the goal's doing stay. To learn what those
    are, it plays some short episodes on a copy of its own.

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
