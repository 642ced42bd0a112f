"""The one training loop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from parl_algos._backend import paddle
from parl_algos._recipes.base import Recipe
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Episode, Feed
from parl_algos.errors import NonFiniteError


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
        stopping: Whether the run ends after this update.
    """

    def __init__(
        self, agent: PolicyAgent, settings: Recipe, run_dir: Path, step: int, seconds: float
    ) -> None:
        self.agent, self.settings, self.run_dir = agent, settings, run_dir
        self.step, self.seconds, self._previous_step = step, seconds, step
        self.episodes: list[Episode] = []
        self.losses: dict[str, float] = {}
        self.stopping = False
        self._signal: int | None = None

    def stop(self) -> None:
        """End the run after this update, with a checkpoint. ``train`` returns as usual."""
        self.stopping = True

    def passed_multiple_of(self, interval: int) -> bool:
        """Say whether the latest update took ``step`` to or past a multiple; never for 0."""
        return interval > 0 and self.step // interval > self._previous_step // interval


class Callback:
    """Hooks into a run. Each method gets the :class:`Run`, and does nothing unless overridden."""

    def on_start(self, run: Run) -> None:
        """Called before the first update, of a resumed run too."""

    def on_update(self, run: Run) -> None:
        """Called after each rollout and the learning that follows it."""

    def on_end(self, run: Run) -> None:
        """Called when the run is done, stopped or interrupted, but not after an error."""


def run_loop(run: Run, feed: Feed, callbacks: Sequence[Callback]) -> None:
    """Advance ``feed`` until the total of steps. After a signal, end in good order and raise."""
    total, started = run.settings.steps, time.monotonic() - run.seconds
    with _deferred_signals(run):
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
        raise _exit_for(run._signal)


def _exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def _deferred_signals(run: Run) -> Iterator[None]:
    """Turn a signal to end into a stop between updates. A later one does not wait."""
    first = 0.0

    def handle(number: int, _: object) -> None:
        nonlocal first
        if run._signal is None:
            run._signal, first = number, time.monotonic()
            run.stop()
        # Wrappers such as `timeout` deliver one signal twice in quick succession.
        elif time.monotonic() - first > 1:
            raise _exit_for(number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        numbers.append(signal.SIGHUP)  # A terminal that closes, unless under nohup.
    before = {number: signal.signal(number, handle) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
