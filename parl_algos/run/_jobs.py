"""Train several runs side by side, each in a process of its own."""

import contextlib
import contextvars
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from parl_algos._base.checks import check_count
from parl_algos._base.ram import check_processes_fit
from parl_algos._base.signals import deferred_signals, exit_for
from parl_algos._base.spelling import option
from parl_algos._base.tuning import default_threads
from parl_algos._envs.registry import Registration, register_missing, registrations
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.registry import adopt_recipe, find_recipe
from parl_algos._runs.folder import RunFolder
from parl_algos._workers.calls import CREATE, GRACE_SECONDS, WorkerDiedError, request, result
from parl_algos._workers.processes import ProcessWorker
from parl_algos.run._loop import Callback
from parl_algos.run._one_run import train_one
from parl_algos.run._request import Request

_POLL_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Job:
    """A run to start, or to finish if ``run_dir`` holds it. Its process gets a copy of all this."""

    name: str
    request: Request
    run_dir: Path
    callbacks: Sequence[Callback] = ()
    progress: bool = False


def count_processes(jobs: int | None, runs: int) -> int:
    """Return how many of ``runs`` go side by side: ``jobs``, or else one for each core."""
    count = min(default_threads() if jobs is None else check_count("jobs", jobs), runs)
    check_processes_fit(option("jobs", count), count)
    return count


def run_jobs(
    jobs: Iterable[Job | None], processes: int, on_end: Callable[[Job, Exception | None], None]
) -> None:
    """Run each job, and report its end and any error. A job is drawn only once it can start.

    None among ``jobs`` means that the next one must wait for those under way. After a signal, or an
    error in this process, each run under way saves a checkpoint, and then this raises.
    """
    waiting = iter(jobs)
    threads = max(default_threads() // processes, 1)
    running: list[_Process] = []
    signals: list[int] = []
    with deferred_signals(signals.append), _stopped_in_good_order(running):
        while not signals:
            while not signals and len(running) < processes and (job := next(waiting, None)):
                running.append(_Process(job, threads))
            if not running:
                break
            for process in list(running):
                if process.has_ended():
                    running.remove(process)
                    if not signals:
                        on_end(process.job, process.error)
    if signals:
        raise exit_for(signals[0])


@contextlib.contextmanager
def _stopped_in_good_order(running: list["_Process"]) -> Iterator[None]:
    """At the block's end, have the runs save. Only a second signal kills them at once."""
    try:
        try:
            yield
        except Exception:
            _stop(running)
            raise
        _stop(running)
    finally:
        for process in running:
            process.kill()


def _stop(running: list["_Process"]) -> None:
    for process in running:
        process.stop()
    while running:
        running[:] = [process for process in running if not process.has_ended()]


class _Process:
    """One job under way. It ends with this process, even after ``kill -9``."""

    def __init__(self, job: Job, threads: int) -> None:
        self.job = job
        self.error: Exception | None = None
        self._has_started = False
        arguments = job, find_recipe(job.request.algo), registrations()
        message = request(CREATE, _HostedRun, *arguments, what="an argument of train")
        self._worker = ProcessWorker(threads=threads, share_stdout=True)
        self._worker.send(message)
        self._worker.send(request("train"))

    def has_ended(self) -> bool:
        if not self._worker.has_reply(_POLL_SECONDS):
            return False
        try:
            result(self._worker.receive(), self.job.name)
            if not self._has_started:
                self._has_started = True
                return False
        except WorkerDiedError as error:
            self.error = ChildProcessError(f"the process of {self.job.name} ended with {error}")
        except Exception as error:
            self.error = error
        self._worker.kill(time.monotonic() + GRACE_SECONDS)
        return True

    def stop(self) -> None:
        if not self._has_started:
            self.kill()
        elif self._worker.is_alive():
            os.kill(self._worker.pid, signal.SIGTERM)

    def kill(self) -> None:
        self._worker.kill()


class _HostedRun:
    """The other side of a ``_Process``."""

    def __init__(self, job: Job, recipe: type[Recipe], env_ids: list[Registration]) -> None:
        self._job = job
        adopt_recipe(job.request.algo, recipe)
        register_missing(env_ids)

    def train(self) -> None:
        # Until the loop takes over, there is nothing to save.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            # In a worker's own context, warnings would be held back until the run's end.
            contextvars.Context().run(self._train)
        except Exception:
            raise
        except BaseException as error:
            # Such as SystemExit, which must end this run and not the program that has the others.
            raise ChildProcessError(f"{self._job.name} was ended by {error!r}") from error

    def _train(self) -> None:
        job = self._job
        folder = RunFolder(job.run_dir)
        # The process of an earlier try outlives a killed parent by a moment.
        folder.wait_until_free(2 * GRACE_SECONDS)
        train_one(job.request, folder, "auto", job.callbacks, job.progress, job.name)
