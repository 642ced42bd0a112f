"""One run for each of several seeds."""

import contextlib
import dataclasses
import itertools
import logging
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from parl_algos._base.messages import command_line, option
from parl_algos._base.workers import GRACE_SECONDS
from parl_algos.errors import InputError, InputTypeError, UserError
from parl_algos.ops.backend import paddle
from parl_algos.run.experiments.compare import compare, format_table
from parl_algos.run.experiments.jobs import Job, Places, places_for, run_jobs, without_cluster
from parl_algos.run.loop import Callback
from parl_algos.run.one_run import Resume, fresh_folder
from parl_algos.run.plan import plan_new_run, plan_resumed_run
from parl_algos.run.recipes.values import count
from parl_algos.run.request import Request
from parl_algos.run.store.config import Config
from parl_algos.run.store.folder import RunFolder

_log = logging.getLogger(__name__)
_MOST_SEEDS = 1000

Seeds = str | Iterable[int]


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
    started = _started_runs(folder, seeds, resume)
    # A mistake shows here, once, and before anything is written.
    config = _plan_resumed(request, started) if started else plan_new_run(request).config
    request, cluster = without_cluster(request, config.recipe)
    if cluster is not None:
        recipe = dataclasses.replace(config.recipe, cluster=None)
        config = dataclasses.replace(config, recipe=recipe)

    with places_for(len(seeds), jobs, config.recipe, cluster) as places:
        path = (folder or fresh_folder(request)).path
        shared = Job("", request, path, callbacks, progress)
        todo = [seed_job(shared, seed) for seed in seeds]
        for job in todo:
            job.run_dir.mkdir(parents=True, exist_ok=True)  # A resume finds the seeds by these.
            if started:  # Before any seed trains, or an interruption would lose what has changed.
                _write_first_config(job, config)
                record_resume(job.request, RunFolder(job.run_dir))
        _train_all(todo, places)
    folders = [job.run_dir for job in todo]
    if progress:
        _print_summary(path, folders)
    return folders


def _train_all(todo: Sequence[Job], places: Places) -> None:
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

    run_jobs(todo, places, on_end)
    if errors:
        raise errors[0]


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
    commands = [command_line(["parl-algos", name, str(path)]) for name in names]
    print("\n  ".join([f"{table}\nNext:", *commands]), file=sys.stderr)
