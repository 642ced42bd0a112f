"""Search for good settings, and score the winner beside the defaults."""

import dataclasses
import logging
import math
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from parl_algos._base.atomic import StrPath
from parl_algos._base.checks import check_count, require
from parl_algos._base.streams import forgiving_streams
from parl_algos._envs.source import EnvLike
from parl_algos._envs.wrappers import WrapperLike
from parl_algos._paddle.device import check_device_is_there
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.ranges import SearchSpace, declared_space, read_space, warn_of_pairs
from parl_algos._runs.code_names import as_argument, name_code
from parl_algos._runs.config import Config, read_json, write_json
from parl_algos._runs.study import STUDY_FILE, Study, Trial, locked_study_folder
from parl_algos._tools.compare import Group, compare, format_table
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run._build import ModelLike
from parl_algos.run._jobs import Job, count_processes, run_jobs
from parl_algos.run._loop import CallbackLike, as_callbacks
from parl_algos.run._one_run import Resume, check_resume
from parl_algos.run._seeds import check_model_is_factory, seed_job
from parl_algos.run._settle import Request, plan_new_run

_log = logging.getLogger(__name__)
_EVALUATIONS, _FRESH_SEEDS = 5, 3
_MOST_TRIALS = 100_000
_MAY_CHANGE = ("threads", "device", "cluster", "checkpoint_every")
_ABOUT = ("format_version", "algo", "env", "env_kwargs", "env_literals", "wrappers", "eval_env")


class Tuned(TypedDict):
    """What :func:`tune` found."""

    settings: dict[str, Any]
    """The winner's, with those that were held fixed, as keywords of ``train``."""
    config: Path
    """``best.json``, which holds the same."""
    winner: Group | None
    """Its scores on the fresh seeds; None without such seeds, or if all of them failed."""
    defaults: Group | None
    """Those of the defaults, on the same seeds."""


def tune(
    algo: str | type[Recipe],
    env: EnvLike,
    *,
    trials: int | None = None,
    study_dir: StrPath,
    space: StrPath | Mapping[str, object] | None = None,
    jobs: int | None = None,
    fresh_seeds: int | None = None,
    resume: Resume = False,
    model: ModelLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    eval_env: EnvLike | None = None,
    callbacks: Iterable[CallbackLike] = (),
    init_from: StrPath | None = None,
    config: StrPath | None = None,
    progress: bool = True,
    **settings: object,
) -> Tuned:
    """Search for good settings with Optuna, and score the winner again beside the defaults.

    Each trial is a run in a process of its own, scored by the mean of its last two evaluations. One
    that lags behind is given up, and one that fails does not stop the others. The arguments that
    are not listed here are those of :func:`train`. Each setting that is given is held fixed, while
    those of a ``config`` file may be tuned.

    Args:
        trials: How many the study is to have in all. Only a resumed one may leave it out.
        study_dir: The folder for the runs, ``trials.csv`` and ``best.json``.
        space: A dict or a JSON file that gives settings a list of values, or a range such as
            ``{"low": 1e-5, "high": 1e-2, "log": True}``. By default, what the recipe declares.
        jobs: How many runs go side by side; by default one for each core.
        fresh_seeds: On how many seeds, none of them the trials', the winner and the defaults are
            then trained. By default 3, or as when the study began.
        resume: Go on with the study in ``study_dir``. ``"auto"`` starts one if there is none.

    Raises:
        UserError: An argument or the space cannot be used, or no trial came to its end.
        MissingPackageError: Optuna is not installed.
    """
    require("optuna", "tune", "tune")
    from parl_algos.run._trials import Trials

    path = Path(study_dir).expanduser()
    stored = _study_to_resume(path, resume)
    trials, fresh_seeds = _settle_counts(stored, trials, fresh_seeds)
    processes = count_processes(jobs, max(trials, 2 * fresh_seeds))
    given = Request.of(algo, env, env_kwargs, wrappers, eval_env, model, settings)
    check_model_is_factory(given)
    request = given if config is None else given.over_config_file(config)
    if stored is not None:
        request = request.over_config(stored.fixed, path / STUDY_FILE)
        init_from = init_from or stored.fixed.get("init_from")
    planned = plan_new_run(request, init_from).config
    check_device_is_there(planned.recipe.device)
    fixed = _fixed_content(request, planned)
    if stored is None:
        study = Study(path, fixed, _settle_space(given, space), trials, fresh_seeds)
    else:
        study = stored
        _check_is_same(study, fixed, None if space is None else _settle_space(given, space))
    shared = Job(
        "", _with_budget(request, planned.recipe), path, init_from, as_callbacks(callbacks)
    )

    with forgiving_streams(), locked_study_folder(path):
        if latest := _study_to_resume(path, resume):  # Another process may have been quicker.
            study = dataclasses.replace(latest, total=trials, fresh_seeds=fresh_seeds)
        study.write()
        search = Trials(study, shared, progress)
        search.run(processes)
        winner = study.winner()
        if winner is None:
            raise search.errors[0] if search.errors else _no_winner(path)
        best = path / "best.json"
        write_json(best, {**study.fixed, **winner.settings})
        scores = _score_again(shared, winner, planned.recipe.seed, fresh_seeds, processes)
        found = {**request.settings, **winner.settings}
        tuned = Tuned(settings=found, config=best, winner=scores[0], defaults=scores[1])
        if progress:
            _print_summary(study, winner, tuned)
    return tuned


def _study_to_resume(path: Path, resume: Resume) -> Study | None:
    check_resume(resume, path)
    if (path / STUDY_FILE).is_file():
        if resume:
            return Study.read(path)
        raise InputError(
            f"{path} already holds a study. Pass --resume to go on with it, or choose another "
            "--study-dir."
        )
    if resume is True:
        raise InputError(f"{path} holds no study: it has no {STUDY_FILE}. Check the path.")
    written = ("best.json", "trials.csv", "trials", "defaults", "config.json")
    if path.is_file() or any((path / name).exists() for name in written):
        raise InputError(f"{path} holds other work; choose another --study-dir")
    return None


def _settle_counts(
    stored: Study | None, trials: int | None, fresh_seeds: int | None
) -> tuple[int, int]:
    if trials is None and stored is None:
        raise InputError("a new study needs --trials, such as 30")
    if trials is None and stored is not None:
        trials = stored.total
    if fresh_seeds is None:
        fresh_seeds = _FRESH_SEEDS if stored is None else stored.fresh_seeds
    return (
        check_count("trials", trials, 1, _MOST_TRIALS),
        check_count("fresh_seeds", fresh_seeds, 0, 1000),
    )


def _settle_space(given: Request, space: StrPath | Mapping[str, object] | None) -> SearchSpace:
    """Return the user's space or the recipe's, without the settings that are held fixed."""
    if space is None:
        declared = declared_space(given.algo)
        free = {name: values for name, values in declared.items() if name not in given.settings}
        return read_space(given.algo, free, f"beside those that are given, {given.algo}")
    if isinstance(space, str | os.PathLike):
        where, space = str(space), read_json(Path(space).expanduser(), "space")
    elif isinstance(space, Mapping):
        where = "space"
    else:
        raise InputTypeError(f"space must be a dict or a file's path, got {space!r:.80}")
    found = read_space(given.algo, space, where)
    for name in found.keys() & given.settings.keys():
        _log.warning("%s is given, so it is held fixed, although %s has it.", name, where)
        del found[name]
    warn_of_pairs(found)
    return read_space(given.algo, found, f"beside those that are given, {where}")


def _fixed_content(request: Request, planned: Config) -> dict[str, Any]:
    """Return a config file's content with all that was asked for, and no default."""
    content = planned.content()
    content["model"] = None if request.model is None else name_code(request.model)
    about = {name: content[name] for name in (*_ABOUT, "model", "init_from") if content.get(name)}
    return {**about, **{name: content[name] for name in request.settings}}


def _check_is_same(study: Study, fixed: Mapping[str, Any], space: SearchSpace | None) -> None:
    pairs = {name: (study.fixed.get(name), fixed.get(name)) for name in (*study.fixed, *fixed)}
    pairs["space"] = study.space, space or study.space
    for name, (stored, given) in pairs.items():
        if stored != given and name not in _MAY_CHANGE:
            raise InputError(
                f"--resume cannot change {name}: the study in {study.path} has {stored!r:.200}, "
                f"got {given!r:.200}. Keep it, or choose another --study-dir."
            )


def _with_budget(request: Request, recipe: Recipe) -> Request:
    """Give all runs the same steps, and evaluations often enough to prune by."""
    eval_every = request.settings.get("eval_every", math.ceil(recipe.steps / _EVALUATIONS))
    if not eval_every:
        raise InputError("trials are scored by their evaluations, so eval_every cannot be 0")
    return request.with_settings(steps=recipe.steps, eval_every=eval_every)


def _no_winner(path: Path) -> InputError:
    return InputError(f"no trial came to its end; {path / 'trials.csv'} has each one's error")


def _score_again(
    shared: Job, winner: Trial, seed: int, fresh_seeds: int, processes: int
) -> list[Group | None]:
    """Train the winner and the defaults on the seeds after ``seed``, and sum up each."""
    tuned = shared.request.with_settings(**winner.settings)
    folder = shared.run_dir / f"winner-{winner.number}"
    rivals = [
        dataclasses.replace(shared, name="winner", request=tuned, run_dir=folder),
        dataclasses.replace(shared, name="defaults", run_dir=shared.run_dir / "defaults"),
    ]
    finished: list[Path] = []

    def on_end(job: Job, error: Exception | None) -> None:
        if error is None:
            finished.append(job.run_dir)
        else:
            _log.warning("The run of %s failed, and is left out: %s", job.name, error)

    seeds = range(seed + 1, seed + 1 + fresh_seeds)
    run_jobs([seed_job(rival, each) for rival in rivals for each in seeds], processes, on_end)
    scores: list[Group | None] = []
    for rival in rivals:
        runs = sorted(path for path in finished if path.parent == rival.run_dir)
        scores.append(compare(runs, labels=[rival.name] * len(runs))[0] if runs else None)
    return scores


def _print_summary(study: Study, winner: Trial, tuned: Tuned) -> None:
    lines = [f"Trial {winner.number} won, with {winner.score:.2f}."]
    groups = [group for group in (tuned["winner"], tuned["defaults"]) if group]
    if groups:
        lines += ["On fresh seeds:", format_table(groups)]
    if len(groups) == 2 and groups[0]["mean"] <= groups[1]["mean"]:
        lines.append("It is no better than the defaults.")
    fixed = study.fixed
    algo = "MODULE:RECIPE" if fixed["algo"].startswith("__main__:") else fixed["algo"]
    words = [algo, fixed["env"], "--config", str(tuned["config"])]
    words += ["--model", fixed["model"]] if "model" in fixed else []
    words += [word for wrapper in fixed.get("wrappers", ()) for word in ("--wrapper", wrapper)]
    words += ["--eval-env", fixed["eval_env"]] if "eval_env" in fixed else []
    words += ["--init-from", fixed["init_from"]] if "init_from" in fixed else []
    lines.append(f"Next:\n  {shlex.join(['parl-algos', 'train', *map(as_argument, words)])}")
    print("\n".join(lines), file=sys.stderr)
