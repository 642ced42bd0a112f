"""Several runs side by side, each in a process of its own: on this machine, or on a cluster."""

import collections
import contextlib
import contextvars
import dataclasses
import logging
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from parl_algos._base.checks import check_count
from parl_algos._base.errands import Errand, LocalErrand
from parl_algos._base.machine import (
    check_processes_fit,
    default_threads,
    deferred_signals,
    exit_for,
    is_out_of_memory,
)
from parl_algos._base.messages import option
from parl_algos._base.workers import CREATE, GRACE_SECONDS, WorkerDiedError, request
from parl_algos.cluster.errands import NotSharedError, RayErrand, count_places
from parl_algos.cluster.session import joined
from parl_algos.env.registry import Registration, register_missing, registrations
from parl_algos.ops.device import accelerator_for, memory_of
from parl_algos.run.collectors import check_cluster_is_named
from parl_algos.run.loop import Callback
from parl_algos.run.one_run import train_one
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.registry import adopt_recipe, find_recipe
from parl_algos.run.request import Request
from parl_algos.run.store.folder import RunFolder

_log = logging.getLogger(__name__)

_RAM_OF_A_RUN = 160 * 2**20
# An estimate: the driver's context and its libraries, and a CNN with its batch.
_DEVICE_MEMORY_OF_A_RUN = 2 * 2**30
_MOST_DEATHS_AT_ONE_STEP = 3
# The process of an earlier try outlives a killed parent by a moment. On a shared folder, the lock
# of a lost machine lasts until the file server gives that machine up.
_LOCK_SECONDS = 2 * GRACE_SECONDS
_SHARED_LOCK_SECONDS = 180.0


@dataclasses.dataclass(frozen=True)
class Job:
    """A run to start, or to finish if ``run_dir`` holds it. Its process gets a copy of all this."""

    name: str
    request: Request
    run_dir: Path
    callbacks: Sequence[Callback] = ()
    progress: bool = False


@dataclasses.dataclass
class Places:
    """Where runs go: ``count`` side by side, which falls if they do not fit into memory."""

    count: int
    threads: int
    on_cluster: bool = False
    _count_before_lack: dict[Path, int] = dataclasses.field(default_factory=dict, init=False)

    def make_room_for(self, job: Job, others: int) -> None:
        """Give up a place, since ``job`` ran out of memory with ``others`` still under way."""
        self._count_before_lack.setdefault(job.run_dir, self.count)
        self.count = max(min(self.count, others), 1)

    def take_back_room_of(self, job: Job) -> None:
        """Undo that. A job that is too large by itself is no reason to hold the others back."""
        self.count = self._count_before_lack.get(job.run_dir, self.count)


def without_cluster(given: Request, recipe: Recipe) -> tuple[Request, str | None]:
    """Take out a cluster that is to host whole runs, and return it. Collectors keep theirs."""
    if recipe.cluster is None or recipe.collectors:
        return given, None
    check_cluster_is_named(recipe, given.names_cluster)
    settings = {name: value for name, value in given.settings.items() if name != "cluster"}
    rest = dataclasses.replace(given, settings=settings, asked=given.asked - {"cluster"})
    return rest, recipe.cluster


@contextlib.contextmanager
def places_for(
    runs: int, jobs: int | None, recipe: Recipe, cluster: str | None
) -> Iterator[Places]:
    """Give ``jobs`` places, or else as many as fit; and be connected to any cluster meanwhile."""
    most = runs if jobs is None else min(check_count("jobs", jobs), runs)
    if cluster is not None:
        with joined(cluster):
            threads = recipe.threads or 1
            yield Places(min(most, count_places(threads)), threads, on_cluster=True)
        return
    device = accelerator_for(recipe.device)
    count = min(most, _count_that_fits(device)) if jobs is None else most
    check_processes_fit(option("jobs", count), count, _RAM_OF_A_RUN)
    yield Places(count, max(default_threads() // count, 1))


def _count_that_fits(device: str | None) -> int:
    if device is None:
        return default_threads()
    return max(min(default_threads(), memory_of(device) // _DEVICE_MEMORY_OF_A_RUN), 1)


def run_jobs(
    jobs: Iterable[Job | None], places: Places, on_end: Callable[[Job, Exception | None], None]
) -> None:
    """Run each job, and report its end and any error. A job is drawn only once it can start.

    None among ``jobs`` means that the next one must wait for those under way. A run that had too
    little memory beside others goes on later, beside fewer. After a signal, or an error in this
    process, each run under way saves a checkpoint, and then this raises.
    """
    waiting = iter(jobs)
    put_back: collections.deque[Job] = collections.deque()
    running: list[_Process] = []
    signals: list[int] = []

    def fill_places() -> None:
        while not signals and len(running) < places.count:
            job = put_back.popleft() if put_back else next(waiting, None)
            if job is None:
                return
            running.append(_Process(job, places))
            for process in running:
                process.had_company |= len(running) > 1

    def settle(process: _Process) -> None:
        job = process.job
        if isinstance(process.error, NotSharedError):
            raise process.error
        if not is_out_of_memory(process.error):
            on_end(job, process.error)
        elif process.had_company:
            places.make_room_for(job, others=len(running))
            name = job.name.capitalize()
            _log.warning("%s ran out of memory; runs now go %d at a time.", name, places.count)
            put_back.append(job)
        else:
            places.take_back_room_of(job)
            on_end(job, process.error)

    with deferred_signals(signals.append), _stopped_in_good_order(running):
        fill_places()
        while running and not signals:
            for process in list(running):
                if process.has_ended():
                    running.remove(process)
                    if not signals:
                        settle(process)
            fill_places()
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
    """One job under way. On a cluster, it goes on elsewhere if its node is lost."""

    def __init__(self, job: Job, places: Places) -> None:
        self.job = job
        self.error: Exception | None = None
        self.had_company = False
        self._places = places
        self._may_start_again = places.on_cluster
        self._deaths_by_step: collections.Counter[int] = collections.Counter()
        self._errand = self._start()

    def has_ended(self) -> bool:
        try:
            return self._errand.has_ended()
        except WorkerDiedError as death:
            if self._starts_again_after(death):
                return False
            self.error = ChildProcessError(f"the process of {self.job.name} ended with {death}")
        except Exception as error:
            self.error = error
        return True

    def stop(self) -> None:
        self._may_start_again = False
        self._errand.stop()

    def kill(self) -> None:
        self._errand.kill()

    def _start(self) -> Errand:
        job = self.job
        places = self._places
        if places.on_cluster:
            job = dataclasses.replace(job, run_dir=job.run_dir.absolute())
        lock_seconds = _SHARED_LOCK_SECONDS if places.on_cluster else _LOCK_SECONDS
        arguments = job, find_recipe(job.request.algo), registrations(), lock_seconds
        creation = request(CREATE, _HostedRun, *arguments, what="an argument of train")
        if places.on_cluster:
            return RayErrand(creation, job.name, places.threads, job.run_dir)
        return LocalErrand(creation, job.name, places.threads)

    def _starts_again_after(self, death: WorkerDiedError) -> bool:
        """Try again, unless it is the run itself that keeps dying between two checkpoints."""
        step = max(RunFolder(self.job.run_dir).numbered(), default=0)
        self._deaths_by_step[step] += 1
        if not self._may_start_again or self._deaths_by_step[step] >= _MOST_DEATHS_AT_ONE_STEP:
            return False
        name = self.job.name.capitalize()
        _log.warning("%s was lost, and goes on from step %d: %s", name, step, death)
        self._errand = self._start()
        return True


class _HostedRun:
    """The other side of a ``_Process``."""

    def __init__(
        self, job: Job, recipe: type[Recipe], env_ids: list[Registration], lock_seconds: float
    ) -> None:
        self._job = job
        self._lock_seconds = lock_seconds
        adopt_recipe(job.request.algo, recipe)
        register_missing(env_ids)

    def run(self) -> None:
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
        folder.wait_until_free(self._lock_seconds)
        train_one(job.request, folder, "auto", job.callbacks, job.progress, job.name)
