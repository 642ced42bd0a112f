"""One run for each of several seeds, in ``seed-N`` under one folder."""

import dataclasses
import itertools
import logging
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from parl_algos._backend import paddle
from parl_algos._base.atomic import StrPath
from parl_algos._paddle.device import check_device_is_there
from parl_algos._recipes.values import count
from parl_algos._runs.config import read_json
from parl_algos._runs.folder import RunFolder
from parl_algos._tools.compare import compare, format_table
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run._jobs import Job, count_processes, run_jobs
from parl_algos.run._loop import Callback
from parl_algos.run._one_run import Resume, fresh_folder
from parl_algos.run._settle import Request, plan_new_run, plan_resumed_run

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
    if isinstance(seeds, str) and len(numbers) == 1:
        _log.warning("seeds=%s is that one seed. For three seeds, write 0,1,2.", seeds)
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


def train_seeds(
    request: Request,
    seeds: Sequence[int],
    jobs: int | None,
    folder: RunFolder | None,
    resume: Resume,
    init_from: StrPath | None,
    callbacks: Sequence[Callback],
    progress: bool,
) -> list[Path]:
    """Train each seed, and return their folders. If any fails, raise once the others are done."""
    check_model_is_factory(request)
    processes = count_processes(jobs, len(seeds))
    started = _started_run(folder, seeds, resume)
    # A mistake shows here, once, and before anything is written.
    if started is None:
        config = plan_new_run(request, init_from).config
        unstarted = request
    else:
        request = request.with_settings(seed=read_json(started.config)["seed"])
        config = plan_resumed_run(request, started).config
        init_from = config.init_from
        unstarted = request.over_config_file(started.config)
    check_device_is_there(config.recipe.device)
    path = (folder or fresh_folder(request)).path

    todo = []
    for seed in seeds:
        own = request if RunFolder(path / f"seed-{seed}").config.is_file() else unstarted
        todo.append(seed_job(Job("", own, path, init_from, callbacks, progress), seed))
        todo[-1].run_dir.mkdir(parents=True, exist_ok=True)  # A resume finds the seeds by these.
    errors: list[Exception] = []

    def on_end(job: Job, error: Exception | None) -> None:
        if error is not None:
            errors.append(error)
            _log.warning("%s failed; --resume tries it again: %s", job.name.capitalize(), error)

    run_jobs(todo, processes, on_end)
    if errors:
        raise errors[0]
    folders = [job.run_dir for job in todo]
    if progress:
        _print_summary(path, folders)
    return folders


def _started_run(
    folder: RunFolder | None, seeds: Sequence[int], resume: Resume
) -> RunFolder | None:
    """Return a seed's run that is to go on, or None if all of them are new."""
    if folder is None:
        return None
    folder.check_is_free()
    runs = [RunFolder(folder.path / f"seed-{seed}") for seed in (*seeds, *folder.seeds())]
    started = [run for run in runs if run.config.is_file()]
    if resume and started:
        return started[0]
    if resume is True:
        raise InputError(f"{folder.path} holds no seed's run to resume. Check the path.")
    for run in runs[: len(seeds)]:
        run.check_is_free()
    return None


def _print_summary(path: Path, folders: Sequence[Path]) -> None:
    try:
        table = format_table(compare(folders))
        names = ["compare", "plot"]
    except InputError:
        table = "Training is done. There is no evaluation to compare."
        names = ["plot"]
    commands = [shlex.join(["parl-algos", name, str(path)]) for name in names]
    print("\n  ".join([f"{table}\nNext:", *commands]), file=sys.stderr)
