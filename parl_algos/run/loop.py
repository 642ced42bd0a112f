"""The one training loop."""

import contextlib
import dis
import inspect
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from parl_algos._base.machine import deferred_signals, exit_for, sparing_old_objects
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Episode, Feed
from parl_algos.errors import InputError, InputTypeError, NonFiniteError
from parl_algos.ops.backend import paddle
from parl_algos.run.callback_checks import (
    HOOKS,
    NewAttributes,
    check_has_no_hooks,
    check_hook,
    check_methods,
    lazy_hook_error,
)
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.store.changes import AgentChanges

_log = logging.getLogger(__name__)
_READ_ONLY = {
    "agent": "change the attributes of the one that it has, or call its set_weights",
    "settings": "change an attribute of run.agent.alg, such as optimizer.lr",
    "step": "call run.stop() to end the run",
    "stop": "call it, as run.stop()",
}


class Run:
    """A run under way, as callbacks see it.

    To assign to ``agent``, ``settings`` or ``step`` is an ``InputError``.

    A checkpoint holds each number, flag, text and array of the agent, its algorithm and its
    optimisers that a callback has changed, and lists and dicts of up to 10,000 such. A later edit
    of ``config.json`` wins over those. Policy files and ``init_from`` carry none of them.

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

    agent: PolicyAgent
    settings: Recipe
    step: int

    def __init__(
        self,
        agent: PolicyAgent,
        settings: Recipe,
        run_dir: Path,
        step: int,
        seconds: float,
        changes: AgentChanges | None = None,
    ) -> None:
        vars(self).update(agent=agent, settings=settings, step=step)
        self.run_dir = run_dir
        self.seconds = seconds
        self.episodes: Sequence[Episode] = []
        self.losses: dict[str, float] = {}
        self.evaluation: dict[str, Any] | None = None
        self.stopping = False
        self._logged: dict[str, float] = {}
        self._previous_step = step
        self._changes = changes or AgentChanges(agent)
        self._new_attributes = NewAttributes(agent, settings)
        self._signal: int | None = None
        self._error: BaseException | None = None
        self._owes_evaluation = False
        self._hook_ran_since_save = False

    def __setattr__(self, name: str, value: object) -> None:
        if name in _READ_ONLY:
            raise InputError(f"a callback cannot replace run.{name}; {_READ_ONLY[name]}")
        super().__setattr__(name, value)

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

    def _move_to(self, step: int) -> None:
        self._previous_step = self.step
        vars(self)["step"] = step

    def _fail(self, error: BaseException) -> None:
        """Stop the run, and raise ``error`` once the checkpoint is written."""
        if self._error is None:
            self._error = error
        else:
            _log.warning("While the run stopped for an error, another came: %r", error)
        self.stop()


class Callback:
    """Hooks into a run. Each method gets the :class:`Run`, and does nothing unless overridden.

    A hook that returns False stops the run. If one raises, a checkpoint is written first. A method
    that is named like a hook and is none, such as ``on_step``, is refused.
    """

    def on_start(self, run: Run) -> None:
        """Called before the first update, of a resumed run too."""

    def on_update(self, run: Run) -> None:
        """Called after each rollout and the learning that follows it."""

    def on_evaluation(self, run: Run) -> None:
        """Called after each evaluation, whose result is ``run.evaluation``."""

    def on_end(self, run: Run) -> None:
        """Called when the run is done, stopped or interrupted, but not after an error."""


class BuiltInCallback(Callback):
    """Keeps a run's files or reports on it. Its ``on_end`` is called after an error too.

    An error of its own, such as a full disk, ends the run at once.
    """

    def after_hooks(self, run: Run) -> None:
        """Called once all callbacks have heard of the start, or of an update."""

    def before_end(self, run: Run) -> None:
        """Called before any ``on_end``, which may fail or take longer than a scheduler waits."""


CallbackLike = Callback | Callable[[Run], object]


class _Function(Callback):
    """Calls a function after each update."""

    def __init__(self, function: Callable[[Run], object]) -> None:
        self._function = function
        # The False of `lambda run: is_due(run) and save(run)` is no answer to whether to go on.
        self._answers = not _is_lambda_with_condition(function)

    def on_update(self, run: Run) -> Any:
        result = self._function(run)
        if result is True or result is np.True_:
            self._answers = True
        return None if _is_false(result) and not self._answers else result


def _is_lambda_with_condition(function: object) -> bool:
    if not (inspect.isfunction(function) and function.__name__ == "<lambda>"):
        return False
    return any("JUMP" in instruction.opname for instruction in dis.get_instructions(function))


def _is_false(result: object) -> bool:
    return result is False or result is np.False_


def as_callbacks(callbacks: CallbackLike | Iterable[CallbackLike] | None) -> list[Callback]:
    """Return one or several as a list of :class:`Callback`, and refuse what no run would call."""
    if callbacks is None:
        return []
    if isinstance(callbacks, Iterable) and not isinstance(callbacks, str | Callback):
        return [_as_callback(each) for each in callbacks]
    return [_as_callback(callbacks)]


def _as_callback(given: CallbackLike) -> Callback:
    if isinstance(given, Callback):
        own_hooks = [name for name in HOOKS if _defines(given, name)]
        check_methods(given, own_hooks)
        for name in own_hooks:
            check_hook(f"{type(given).__name__}.{name}", getattr(given, name))
        return given
    if isinstance(given, type):
        raise InputTypeError(
            f"each of callbacks must be a Callback or a function, got the class {given.__name__}; "
            f"pass {given.__name__}()"
        )
    check_has_no_hooks(given)
    if not callable(given):
        raise InputTypeError(f"each of callbacks must be a Callback or a function, got {given!r}")
    check_hook(f"the callback {given!r:.80}", given)
    return _Function(given)


def _defines(callback: Callback, hook: str) -> bool:
    return inspect.getattr_static(callback, hook) is not vars(Callback)[hook]


def call_hooks(hook: str, callbacks: Sequence[Callback], run: Run) -> None:
    """Call one hook of each callback. The error of a user's keeps no other from being called."""
    for callback in callbacks:
        method = getattr(callback, hook)
        if isinstance(callback, BuiltInCallback):
            method(run)
            continue
        # No checkpoint of a step comes before its on_update.
        if hook != "on_update" and _defines(callback, hook):
            run._hook_ran_since_save = True
        try:
            try:
                result = method(run)
            finally:
                run._new_attributes.check()
        except BaseException as error:
            run._fail(error)
            continue
        if _is_false(result):
            run.stop()
        elif inspect.iscoroutine(result):
            result.close()
            run._fail(lazy_hook_error(f"what a callback's {hook} returns"))


@runtime_checkable
class _RecoveringFeed(Protocol):
    """A feed that knows whether an error has left it, and the agent, fit to be saved."""

    failed_between_updates: bool


class Loop:
    """Advances a ``feed``, and tells the ``callbacks``.

    ``train`` runs it to its end. A ``Learner`` calls its parts, whenever its feed has steps.
    """

    def __init__(self, run: Run, feed: Feed, callbacks: Sequence[Callback]) -> None:
        self.run = run
        self.feed = feed
        self._callbacks = callbacks
        self._built_in = [each for each in callbacks if isinstance(each, BuiltInCallback)]

    @property
    def goes_on(self) -> bool:
        """Whether there are steps left, and nothing has stopped the run."""
        run = self.run
        return run.step < run.settings.steps and not run.stopping and run._error is None

    def run_to_end(self) -> None:
        """Advance until the total of steps."""
        with self.guarded(), sparing_old_objects():
            self.start()
            while self.goes_on:
                self.advance()
            self.end()

    def guarded(self) -> contextlib.ExitStack:
        """Let a signal, or an error that leaves the agent whole, stop the run; raise it later."""
        stack = contextlib.ExitStack()
        # Not from a generator, which would turn a hook's StopIteration into another error.
        stack.push(self._raise_what_stopped_it)
        stack.enter_context(self._stopping_gently())
        return stack

    def _raise_what_stopped_it(self, other_error: type[BaseException] | None, *_: object) -> None:
        run = self.run
        if other_error is None and run._error is not None:
            raise run._error
        if other_error is None and run._signal is not None:
            raise exit_for(run._signal)

    @contextlib.contextmanager
    def _stopping_gently(self) -> Iterator[None]:
        run = self.run

        def stop_for(signal: int) -> None:
            run._signal = signal
            run.stop()

        with deferred_signals(stop_for):
            try:
                yield
            except Exception as error:
                if run._error is not None:
                    _log.warning("Step %d could not be saved after the error: %s", run.step, error)
                elif isinstance(error, NonFiniteError):
                    raise with_step(error, self.feed.steps, run) from error
                else:
                    raise

    def start(self) -> None:
        """Start the clock, and tell the callbacks."""
        self._started = time.monotonic() - self.run.seconds
        self._seed_paddle()
        call_hooks("on_start", self._callbacks, self.run)
        call_hooks("after_hooks", self._built_in, self.run)

    def advance(self) -> None:
        """Collect and learn once, and tell the callbacks."""
        run = self.run
        feed = self.feed
        self._seed_paddle()
        try:
            run.episodes, losses = feed.advance(run.step / run.settings.steps)
        except BaseException as error:
            if not (isinstance(feed, _RecoveringFeed) and feed.failed_between_updates):
                raise
            run._fail(with_step(error, feed.steps, run))
            feed.steps = run.step  # The feed has dropped the steps since the latest update.
            return
        run.losses.update(losses)
        run._move_to(feed.steps)
        run.seconds = time.monotonic() - self._started
        call_hooks("on_update", self._callbacks, run)
        call_hooks("after_hooks", self._built_in, run)

    def end(self) -> None:
        """Save, and tell the callbacks."""
        run = self.run
        call_hooks("before_end", self._built_in, run)
        call_hooks("on_end", self._callbacks if run._error is None else self._built_in, run)

    def _seed_paddle(self) -> None:
        """Paddle's generator, which Dropout uses, cannot be saved on every release."""
        paddle.seed((self.run.settings.seed * 1_000_003 + self.run.step) % (2**31 - 1) + 1)


def with_step(error: BaseException, step: int, run: Run) -> BaseException:
    """Return a ``NonFiniteError`` with the step at which it came, and any other error as it is."""
    if not isinstance(error, NonFiniteError):
        return error
    located = NonFiniteError(
        f"training stopped at step {step}: {error}. The last good checkpoint is still in "
        f"{run.run_dir}."
    )
    located.__cause__ = error
    return located
