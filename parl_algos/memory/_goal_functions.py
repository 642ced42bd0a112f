"""Ask a goal environment's ``compute_reward`` and ``compute_terminated``, and leave no trace."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_algos._base.spelling import option
from parl_algos._envs.legacy_gym import all_layers
from parl_algos.errors import InputError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_MADE_UP_VALUES = (True, 0.5)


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
        holder = next((layer for layer in layers if hasattr(layer, name)), None)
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
