"""Several runs side by side, each in a process of its own: one for each seed, or for each trial."""

import contextlib
import contextvars
import dataclasses
import itertools
import logging
import os
import shlex
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from parl_algos._base.checks import check_count
from parl_algos._base.machine import (
    check_processes_fit,
    default_threads,
    deferred_signals,
    exit_for,
)
from parl_algos._base.messages import option
from parl_algos._base.processes import ProcessWorker
from parl_algos._base.workers import CREATE, GRACE_SECONDS, WorkerDiedError, request, result
from parl_algos.env.registry import Registration, register_missing, registrations
from parl_algos.errors import InputError, InputTypeError, UserError
from parl_algos.ops.backend import paddle
from parl_algos.ops.device import check_device_is_there
from parl_algos.run.experiments.compare import compare, format_table
from parl_algos.run.loop import Callback
from parl_algos.run.one_run import Resume, fresh_folder, train_one
from parl_algos.run.plan import plan_new_run, plan_resumed_run
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.registry import adopt_recipe, find_recipe
from parl_algos.run.recipes.values import count
from parl_algos.run.request import Request
from parl_algos.run.store.config import Config
from parl_algos.run.store.folder import RunFolder

_POLL_SECONDS = 0.05

_log = logging.getLogger(__name__)
_MOST_SEEDS = 1000

Seeds = str | Iterable[int]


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


def read_seeds(seeds: Seeds) -> list[int]:
    """Read different whole numbers: a list, a range, or ``0,1,2``."""
    if isinstance(seeds, str):
        listed: Iterable[object] = seeds.strip("[]()").replace(",", " ").split()
    elif isinstance(seeds, Iterable):
        listed = seeds
    else:
        raise InputTypeError(f"seeds must list the seeds, such as range(3), got {seeds!r:.80}")
    read = count(0, 2**53)
    numbers = [read("each of seeds", seed) for seed in itertools.islice(listed, _MOST_SEEDS + 1)]
    if not 1 <= len(set(numbers)) == len(numbers) <= _MOST_SEEDS:
        raise InputError(
            f"seeds must be 1 to {_MOST_SEEDS} different numbers, such as 0,1,2, got {seeds!r:.80}"
        )
    is_bare_number = isinstance(seeds, str) and not set(seeds) & set(",[(")
    if is_bare_number and len(numbers) == 1 and numbers != [0]:
        raise InputError(
            f"{option('seeds', seeds)} may be a count or one seed. List them, as in "
            f"{option('seeds', '0,1,2')}; for that seed alone, write "
            f"{option('seeds', f'{numbers[0]},')}."
        )
    return numbers


def check_model_is_factory(request: Request) -> None:
    """Refuse a network that is built already, whose first weights no seed would change."""
    if isinstance(request.model, paddle.nn.Layer):
        raise InputTypeError(
            "each run needs a network of its own, so model must be a class or a function, got a "
            f"{type(request.model).__name__} that is built already"
        )


def seed_job(job: Job, seed: int) -> Job:
    """Return the job of one seed, in a folder under that of ``job``."""
    return dataclasses.replace(
        job,
        name=f"{job.name} seed {seed}".strip(),
        request=job.request.with_settings(seed=seed),
        run_dir=job.run_dir / f"seed-{seed}",
    )


def record_resume(request: Request, folder: RunFolder) -> None:
    """Write into a run's config what a resume by ``request`` changes, without training.

    A finished run gets the changes too, so that it stays in one group with the other seeds.
    """
    folder.wait_until_free(2 * GRACE_SECONDS)
    # The run's own process meets any such error again, and reports it without stopping the others.
    with contextlib.suppress(UserError), folder.locked():
        stored = Config.read(folder.config, request.algo)
        config = plan_resumed_run(request, folder).config
        if max(folder.numbered(), default=0) >= config.recipe.steps:
            recipe = dataclasses.replace(config.recipe, steps=stored.recipe.steps)
            config = dataclasses.replace(config, recipe=recipe)
        if config.content() != stored.content():
            config.write(folder.config)


def train_seeds(
    request: Request,
    seeds: Sequence[int],
    jobs: int | None,
    folder: RunFolder | None,
    resume: Resume,
    callbacks: Sequence[Callback],
    progress: bool,
) -> list[Path]:
    """Train each seed, and return their folders. If any fails, raise once the others are done."""
    check_model_is_factory(request)
    processes = count_processes(jobs, len(seeds))
    started = _started_runs(folder, seeds, resume)
    # A mistake shows here, once, and before anything is written.
    config = _plan_resumed(request, started) if started else plan_new_run(request).config
    check_device_is_there(config.recipe.device)
    path = (folder or fresh_folder(request)).path

    shared = Job("", request, path, callbacks, progress)
    todo = [seed_job(shared, seed) for seed in seeds]
    for job in todo:
        job.run_dir.mkdir(parents=True, exist_ok=True)  # A resume finds the seeds by these.
        if started:  # Before any seed trains, or an interruption would lose what has changed.
            _write_first_config(job, config)
            record_resume(job.request, RunFolder(job.run_dir))
    errors: list[Exception] = []

    def on_end(job: Job, error: Exception | None) -> None:
        if error is not None:
            errors.append(error)
            _log.warning(
                "%s failed; %s tries it again: %s",
                job.name.capitalize(),
                option("resume", True),
                error,
            )

    run_jobs(todo, processes, on_end)
    if errors:
        raise errors[0]
    folders = [job.run_dir for job in todo]
    if progress:
        _print_summary(path, folders)
    return folders


def _started_runs(
    folder: RunFolder | None, seeds: Sequence[int], resume: Resume
) -> dict[int, RunFolder]:
    """Return the runs that are to go on, by seed; none if all of them are new."""
    if folder is None:
        return {}
    folder.check_is_free()
    runs = {seed: RunFolder(folder.path / f"seed-{seed}") for seed in (*seeds, *folder.seeds())}
    started = {seed: run for seed, run in runs.items() if run.config.is_file()}
    if resume and started:
        return started
    if resume is True:
        raise InputError(f"{folder.path} holds no seed's run to resume. Check the path.")
    for seed in seeds:
        runs[seed].check_is_free()
    return {}


def _plan_resumed(request: Request, started: Mapping[int, RunFolder]) -> Config:
    """Return the config with which the first seed that can go on does so."""
    errors = []
    for seed, run in started.items():
        try:
            return plan_resumed_run(request.with_settings(seed=seed), run).config
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _write_first_config(job: Job, other_seeds: Config) -> None:
    """Give a seed that has not begun the others' settings, whatever the defaults are today."""
    folder = RunFolder(job.run_dir)
    recipe = dataclasses.replace(other_seeds.recipe, seed=job.request.settings["seed"])
    with contextlib.suppress(UserError), folder.locked():
        folder.check_is_free()
        config = dataclasses.replace(other_seeds, run_id=uuid.uuid4().hex, recipe=recipe)
        config.write(folder.config)


def _print_summary(path: Path, folders: Sequence[Path]) -> None:
    try:
        table = format_table(compare(folders))
        names = ["compare", "plot"]
    except InputError:
        table = "Training is done. There is no evaluation to compare."
        names = ["plot"]
    commands = [shlex.join(["parl-algos", name, str(path)]) for name in names]
    print("\n  ".join([f"{table}\nNext:", *commands]), file=sys.stderr)
