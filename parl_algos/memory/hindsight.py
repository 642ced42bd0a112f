"""What hindsight replay (Andrychowicz et al., 2017) needs from a goal environment."""

import copy
import logging
from collections.abc import Callable

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_algos._base.checks import check_count
from parl_algos._envs.legacy_gym import layers
from parl_algos.errors import InputError

__all__ = ["Hindsight"]

_log = logging.getLogger(__name__)
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_COMPARE_EVERY = 100
_REMEDY = "Or leave out her_goals."

_GoalFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Hindsight:
    """Makes :meth:`ReplayMemory.sample` replace goals by ones that were reached later on.

    Args:
        env: One copy of the environment. Its observations are dicts with ``achieved_goal`` and
            ``desired_goal``. It has ``compute_reward(achieved, desired, info)`` and perhaps
            ``compute_terminated``, which are given batches if they take them, and empty infos.
            It is never stepped.
        goals: K. A share ``K / (K + 1)`` of each batch gets another goal.

    Raises:
        InputError: The environment lacks goals or a usable ``compute_reward``.
    """

    def __init__(self, env: gymnasium.Env, goals: int = 4) -> None:
        self.goals = check_count("goals", goals)
        achieved, desired = _trial_goals(env.observation_space)
        reward = _goal_function(env, "compute_reward", achieved, desired)
        if reward is None:
            raise InputError(
                "hindsight needs the environment's compute_reward(achieved_goal, desired_goal, "
                f"info), which {type(env.unwrapped).__name__} does not define. Add it. {_REMEDY}"
            )
        self._reward = reward
        self._terminated = _goal_function(env, "compute_terminated", achieved, desired)
        self._batches, self._has_warned = 0, False

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Return float32 ``[B]`` for goals ``[B, ...]``.

        Raises:
            InputError: A reward is not finite.
        """
        rewards = self._reward(achieved, desired).astype(np.float32)
        if not np.isfinite(rewards).all():
            raise InputError("compute_reward must give finite numbers, got NaN or infinity")
        return rewards

    def terminations(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray | None:
        """Return bool ``[B]``, or None if the environment cannot compute them."""
        if self._terminated is None:
            return None
        return self._terminated(achieved, desired).astype(bool)

    def is_due_to_compare(self) -> bool:
        """Count a batch, and say whether to :meth:`compare` it: the first, and some later ones."""
        self._batches += 1
        return not self._has_warned and self._batches % _COMPARE_EVERY == 1

    def compare(self, achieved: np.ndarray, desired: np.ndarray, stored: np.ndarray) -> None:
        """Warn if real steps were not paid as ``compute_reward`` says."""
        differs = ~np.isclose(self.rewards(achieved, desired), stored, rtol=1e-3, atol=1e-4)
        if differs.mean() > 0.1:  # Goals are stored in float32, which can tip a threshold.
            self._has_warned = True
            _log.warning(
                "compute_reward disagrees with %.0f%% of the rewards that step gave, so hindsight "
                "teaches another task. Does a wrapper change the rewards or goals, or do they "
                "change as the run goes on?",
                100 * differs.mean(),
            )


def _trial_goals(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Return three pairs of goals, of which only the first has surely been reached."""
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {}
    shapes = {parts[key].shape if key in parts else None for key in (ACHIEVED, DESIRED)}
    if None in shapes or len(shapes) > 1:
        raise InputError(
            f"hindsight needs dict observations whose {ACHIEVED!r} and {DESIRED!r} are arrays of "
            f"one shape, got {space!r:.200}. Use a goal environment. {_REMEDY}"
        )
    goal_space = copy.deepcopy(parts[DESIRED])
    goal_space.seed(0)
    goals = np.array([goal_space.sample() for _ in range(5)])
    return goals[:3], goals[[0, 3, 4]]


def _goal_function(
    env: gymnasium.Env, name: str, achieved: np.ndarray, desired: np.ndarray
) -> _GoalFunction | None:
    """Return the method ``name`` as a function of batches, having tried it on these goals."""
    owners = [*layers(env), *layers(getattr(env.unwrapped, "legacy", env.unwrapped))]
    method = next((getattr(each, name) for each in owners if hasattr(each, name)), None)
    if method is None:
        return None

    # Each gets copies, which it may write to.
    def at_once(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        results = method(achieved.copy(), desired.copy(), [{} for _ in achieved])
        return np.asarray(results, np.float64).reshape(len(achieved))

    def row_by_row(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        results = [
            method(*goals, {}) for goals in zip(achieved.copy(), desired.copy(), strict=True)
        ]
        return np.asarray(results, np.float64).reshape(len(achieved))

    # Even Gymnasium-Robotics' mazes have a compute_terminated that takes no batch.
    results: dict[_GoalFunction, np.ndarray] = {}
    failure: Exception | None = None
    for form in (at_once, row_by_row):
        try:
            results[form] = form(achieved, desired)
        except NotImplementedError:
            return None
        except Exception as error:
            failure = failure or error
    if not results:
        raise InputError(
            f"hindsight needs {name}(achieved_goal, desired_goal, info) to give a number for each "
            f"goal from the goals alone, since infos are not stored; it gave {failure!r}. {_REMEDY}"
        ) from failure
    if len(results) == 2 and not np.allclose(results[at_once], results[row_by_row], 1e-4, 1e-6):
        return row_by_row
    return next(iter(results))
