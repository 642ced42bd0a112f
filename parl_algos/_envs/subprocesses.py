"""Gymnasium's vector of processes, made safe to interrupt, to kill and to fail."""

import contextlib
import multiprocessing
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.async_vector_env import _async_worker

from parl_algos._envs.vector import ResumableVectorEnv
from parl_algos.errors import InputError, InputTypeError

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 3.0


class SubprocessVectorEnv(ResumableVectorEnv, AsyncVectorEnv):  # type: ignore[misc]
    """One spawned process for each copy. Any failure in one of them closes them all."""

    def __init__(self, factories: Sequence[Callable[[], gymnasium.Env]], seed: int | None) -> None:
        try:
            cloudpickle.dumps(factories[0])
        except (pickle.PicklingError, RuntimeError, TypeError) as error:
            raise InputTypeError(
                f"env cannot be sent to a subprocess ({error}); create such objects inside the "
                "factory, or leave subprocesses off"
            ) from error
        self.parent_pipes, self.processes = [], []
        try:
            super().__init__(
                _StartedWithSignalsHeld(factories),
                context="spawn",
                worker=_work,  # type: ignore[arg-type]
                autoreset_mode=AutoresetMode.SAME_STEP,
            )
        except BaseException as error:
            _stop(self.parent_pipes, self.processes)
            self.closed = True
            if isinstance(error, EOFError | ConnectionError) and self.processes:
                raise InputError(
                    "an environment's process ended as it started. Each one imports the main "
                    'script, so put the script\'s work under `if __name__ == "__main__":`'
                ) from error
            raise
        # Errors come through the pipes. Kept, the queue's semaphores would leak after a kill.
        del self.error_queue
        # At exit, also that of a child process, multiprocessing sends SIGTERM and waits, which
        # would hang. This runs before it.
        multiprocessing.util.Finalize(
            self, _stop, (self.parent_pipes, self.processes), exitpriority=10
        )
        self._close_at_exit()
        self._start(seed)

    def _reset(self, seeds: Any, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        with self._watching():
            return super()._reset(seeds, options)

    def step(self, actions: Any) -> Any:
        with self._watching():
            return super().step(actions)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        with self._watching():
            return super().call(name, *args, **kwargs)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        _stop(self.parent_pipes, self.processes)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            if self.closed:  # The environment's own error, passed on.
                raise
            self.close()
            codes = [process.exitcode for process in self.processes]
            raise RuntimeError(f"an environment's process died; exit codes: {codes}") from error

    def _raise_if_errors(self, successes: Iterable[bool]) -> None:
        for index, success in enumerate(successes):
            if not success:
                pickled, summary, trace = self.parent_pipes[index].recv()
                self.close()
                try:
                    error = pickle.loads(pickled)  # From our own child, not from a file.
                except Exception:
                    error = RuntimeError(summary)
                raise error from _WorkerTraceback(f"in the process of copy {index}:\n{trace}")


class _WorkerTraceback(Exception):
    """Shows where, in another process, the error that follows it was raised."""


class _StartedWithSignalsHeld(list):
    """Holds signals back while Gymnasium loops over the factories to start the workers.

    Workers inherit the mask, so a Ctrl-C cannot kill one before it has chosen to ignore it.
    """

    def __iter__(self) -> Iterator[Any]:
        if os.name != "posix":
            yield from super().__iter__()
            return
        multiprocessing.resource_tracker.ensure_running()  # Its start would clear the mask.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            yield from super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _ErrorPipe:
    """Stands in for Gymnasium's error queue, which hangs on an error that pickle refuses."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe

    def put(self, report: tuple[int, type, BaseException, str]) -> None:
        _, kind, error, trace = report
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = b""
        self._pipe.send((None, False))
        self._pipe.send((pickled, f"{kind.__name__}: {error}", trace))


def _work(
    index: int, factory: Any, pipe: Any, parent_pipe: Any, memory: Any, _queue: Any, *rest: Any
) -> None:
    _ignore_signals()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    errors: Any = _ErrorPipe(pipe)
    # A closed pipe is the order to stop.
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            env = factory()
        except Exception as error:
            parent_pipe.close()
            pipe.recv()
            errors.put((index, type(error), error, traceback.format_exc()))
            return
        _ignore_signals()  # Again: Paddle and SDL install handlers when they load.
        _async_worker(index, lambda: env, pipe, parent_pipe, memory, errors, *rest)


def _ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if os.name == "posix":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _exit_with_parent() -> None:
    """End a worker that is stuck in its environment, and so misses the closing of its pipe."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        time.sleep(_GRACE_SECONDS)
        os._exit(1)


def _stop(pipes: Sequence[Any], processes: Sequence[Any]) -> None:
    for pipe in pipes:
        pipe.close()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        if process.pid is not None:
            process.join(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.join()
