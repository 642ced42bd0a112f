"""The one training loop."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parl_algos._backend import paddle
from parl_algos._base.signals import deferred_signals, exit_for
from parl_algos._recipes.base import Recipe
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Episode, Feed
from parl_algos.errors import InputError, InputTypeError, NonFiniteError

_log = logging.getLogger(__name__)
_HOOKS = ("on_start", "on_update", "on_evaluation", "on_end")


class Run:
    """A run under way, as callbacks see it.

    Attributes:
        agent: The agent that is being trained.
        settings: The :class:`Recipe`, with every setting.
        run_dir: The run's folder.
        step: The steps taken, over all environment copies and all resumes.
        seconds: The time spent training, over all resumes.
        episodes: The :class:`~parl_algos.collect.Episode` records that ended in the latest update.
        losses: The latest value of each loss, by name.
        evaluation: The latest evaluation's result, as ``evaluate`` returns it, or None. Until the
            next one, a resumed run's has only the numbers that ``evaluations.csv`` holds.
        stopping: Whether the run ends after this update.
    """

    def __init__(
        self, agent: PolicyAgent, settings: Recipe, run_dir: Path, step: int, seconds: float
    ) -> None:
        self.agent, self.settings, self.run_dir = agent, settings, run_dir
        self.step, self.seconds, self._previous_step = step, seconds, step
        self.episodes: list[Episode] = []
        self.losses: dict[str, float] = {}
        self.evaluation: dict[str, Any] | None = None
        self.stopping = False
        self._logged: dict[str, float] = {}
        self._signal: int | None = None

    def stop(self) -> None:
        """End the run after this update, with a checkpoint. ``train`` returns as usual."""
        self.stopping = True

    def log(self, name: str, value: float) -> None:
        """Record a number at this step: in a column of ``logged.csv``, and in TensorBoard.

        Raises:
            UserError: ``name`` is not one line of text, or is ``step`` or ``seconds``; or ``value``
                is not one number.
        """
        if not (isinstance(name, str) and name.isprintable()) or name in ("", "step", "seconds"):
            raise InputError(
                f"name must be a line of text other than step or seconds, got {name!r}"
            )
        try:
            self._logged[name] = float(np.asarray(value).item())
        except (TypeError, ValueError):
            raise InputTypeError(
                f"the value of {name!r} must be one number, got {value!r:.80}"
            ) from None

    def has_reached_target(self) -> bool:
        """Say whether the latest evaluation's mean is at ``stop_at_return`` or above."""
        target = self.settings.stop_at_return
        if target is None or self.evaluation is None:
            return False
        return self.evaluation["mean_return"] >= target

    def passed_multiple_of(self, interval: int) -> bool:
        """Say whether the latest update took ``step`` to or past a multiple; never for 0."""
        return interval > 0 and self.step // interval > self._previous_step // interval


class Callback:
    """Hooks into a run. Each method gets the :class:`Run`, and does nothing unless overridden."""

    def on_start(self, run: Run) -> None:
        """Called before the first update, of a resumed run too."""

    def on_update(self, run: Run) -> None:
        """Called after each rollout and the learning that follows it."""

    def on_evaluation(self, run: Run) -> None:
        """Called after each evaluation, whose result is ``run.evaluation``."""

    def on_end(self, run: Run) -> None:
        """Called when the run is done, stopped or interrupted, but not after an error."""


CallbackLike = Callback | Callable[[Run], object]


@dataclasses.dataclass
class _Function(Callback):
    function: Callable[[Run], object]

    def on_update(self, run: Run) -> None:
        self.function(run)


def as_callbacks(callbacks: Iterable[CallbackLike]) -> list[Callback]:
    """Return each as a :class:`Callback`; a function is called after each update."""
    listed = list(callbacks)
    for each in listed:
        if not isinstance(each, Callback) and (not callable(each) or isinstance(each, type)):
            raise InputTypeError(
                f"each of callbacks must be a Callback or a function, got {each!r}"
            )
        unknown = [n for n in dir(each) if n.startswith(("on_", "_on_")) and n not in _HOOKS]
        if unknown and isinstance(each, Callback):
            _log.warning(
                "No run calls %s; the hooks are %s.", ", ".join(unknown), ", ".join(_HOOKS)
            )
    return [each if isinstance(each, Callback) else _Function(each) for each in listed]


def run_loop(run: Run, feed: Feed, callbacks: Sequence[Callback]) -> None:
    """Advance ``feed`` until the total of steps. After a signal, end in good order and raise."""
    total, started = run.settings.steps, time.monotonic() - run.seconds

    def stop_for(signal: int) -> None:
        run._signal = signal
        run.stop()

    with deferred_signals(stop_for):
        for callback in callbacks:
            callback.on_start(run)
        try:
            while run.step < total and not run.stopping:
                # Paddle's generator, which Dropout uses, cannot be saved on every release.
                paddle.seed((run.settings.seed * 1_000_003 + run.step) % (2**31 - 1) + 1)
                run.episodes, losses = feed.advance(run.step / total)
                run.losses.update(losses)
                run._previous_step, run.step = run.step, feed.steps
                run.seconds = time.monotonic() - started
                for callback in callbacks:
                    callback.on_update(run)
            for callback in callbacks:
                callback.on_end(run)
        except NonFiniteError as error:
            raise NonFiniteError(
                f"training stopped at step {feed.steps}: {error}. The last good checkpoint is "
                f"still in {run.run_dir}."
            ) from error
    if run._signal is not None:
        raise exit_for(run._signal)
