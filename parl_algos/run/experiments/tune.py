"""``tune``: search for good settings, and score the winner beside the defaults."""

import contextlib
import dataclasses
import logging
import math
import os
import random
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np

from parl_algos._base.checks import check_count, require
from parl_algos._base.files import StrPath
from parl_algos._base.messages import command_line, forgiving_streams, option
from parl_algos.agents import PolicyAgent
from parl_algos.env.source import EnvLike, WrapperLike
from parl_algos.errors import InputError, InputTypeError, UserError
from parl_algos.run.build import ModelLike
from parl_algos.run.experiments.compare import Group, compare, format_table, spell_score
from parl_algos.run.experiments.jobs import Job, Places, places_for, run_jobs, without_cluster
from parl_algos.run.experiments.seeds import check_model_is_factory, record_resume, seed_job
from parl_algos.run.experiments.study import (
    MOST_FRESH_SEEDS,
    MOST_TRIALS,
    STUDY_FILE,
    SearchSpace,
    Study,
    Trial,
    declared_space,
    landmarks,
    locked_study_folder,
    read_space,
)
from parl_algos.run.identity import TASK_KEYS, another_task
from parl_algos.run.loop import CallbackLike, as_callbacks
from parl_algos.run.one_run import Resume, check_resume
from parl_algos.run.plan import plan_new_run, plan_resumed_run, settle_recipe
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.needs import Setup, check_search, without_idle
from parl_algos.run.request import Request
from parl_algos.run.store.code_names import as_argument, is_code, name_code
from parl_algos.run.store.config import as_json, network_settings, read_json, write_json
from parl_algos.run.store.folder import RunFolder
from parl_algos.run.store.policies import names_an_agent
from parl_algos.run.task import Task

_EVALUATIONS = 5
_COMBINATIONS_TO_CHECK = 200
_MAY_CHANGE = ("threads", "device", "cluster", "checkpoint_every")
_ABOUT = ("format_version", "algo", *TASK_KEYS, "init_from")

SpaceLike = StrPath | Mapping[str, object]

_log = logging.getLogger(__name__)
_FRESH_SEEDS = 3


class StudyPlan:
    """What a study's runs have in common. Making this checks it, and writes nothing.

    Attributes:
        request: What the user has fixed, with no default.
        setup: A run with just those settings.
        fixed: The same as a config file's content.
        cluster: The one that hosts the runs, if any.
    """

    def __init__(self, request: Request) -> None:
        if request.env is None:
            raise InputError("trials are scored by their evaluations, so tune needs an environment")
        plan = plan_new_run(request)
        request, self.cluster = without_cluster(request, plan.config.recipe)
        self.request = request
        self.setup = cast(Setup, plan.setup)
        self._task = cast(Task, plan.task)
        content = plan.config.content()
        content["model"] = None if request.model is None else name_code(request.model)
        about = [name for name in _ABOUT if content.get(name)]
        self.fixed = {name: content[name] for name in (*about, *request.settings)}

    def shared_request(self, study: Study) -> Request:
        """Give all runs the same steps, and evaluations often enough to prune by."""
        request = self.request.with_settings(**{**study.older_defaults, **self.request.settings})
        steps = request.settings.get("steps", self.setup.recipe.steps)
        eval_every = request.settings.get("eval_every", math.ceil(steps / _EVALUATIONS))
        if not eval_every:
            raise InputError(
                f"trials are scored by their evaluations, so {option('eval_every')} cannot be 0"
            )
        return request.with_settings(steps=steps, eval_every=eval_every)

    def is_usable(self, settings: Mapping[str, Any]) -> bool:
        """Say whether ``settings`` fit each other and the fixed ones."""
        return self._objection_to(settings) is None

    def default_space(self, given: Collection[str]) -> SearchSpace:
        """Return what the recipe declares, less the settings that are ``given`` or of no use."""
        algo = self.request.algo
        initial_config = self.setup.initial_config
        taken_over = network_settings(algo, initial_config) if initial_config else {}
        free = {}
        for name, values in declared_space(algo).items():
            if name not in given and name not in taken_over:
                own = read_space(algo, {name: values}, algo)
                with contextlib.suppress(InputError):  # Such as the noise, with a data set.
                    check_search(self.setup, landmarks(own))
                    free.update(own)
        space = read_space(algo, free, f"beside those that are given, {algo}")
        self._check_some_fit(landmarks(space), f"the default space of {algo}")
        return space

    def users_space(self, space: SpaceLike, given: Collection[str]) -> SearchSpace:
        """Read a space, and refuse one with a value that no trial would get."""
        where, found = self._read_space(space)
        for name in found.keys() & given:
            raise InputError(
                f"{name} is in {where}, and {option(name, self.request.settings[name])} holds it "
                "fixed. Leave one of the two out."
            )
        tried = landmarks(found)
        try:
            check_search(self.setup, tried)
        except UserError as error:
            raise InputError(f"{where}: {error}") from error
        self._check_some_fit(tried, where)
        for name, values in found.items():
            for value in values if isinstance(values, list) else ():
                self._check_some_fit({**tried, name: [value]}, where)
        return found

    def resumed(self, study: Study, space: SpaceLike | None) -> Study:
        """Return ``study`` as it goes on, unless its next trials would be unlike its first."""
        differences = self.request.code.differences(study.fixed, self.fixed)
        if differences and not self.request.same_task:
            raise another_task(f"the study of {study.path / STUDY_FILE}", differences)
        settings = self.request.settings
        # Code that the study had too, such as a schedule, was compared as a part of the task.
        compared = [
            name
            for name in settings
            if callable(settings[name]) and is_code(str(study.fixed.get(name)))
        ]
        names = ["init_from", *(name for name in settings if name not in compared)]
        names += [] if "model" in study.fixed else ["model"]
        pairs = {name: (study.fixed.get(name), self.fixed.get(name)) for name in names}
        if space is not None:
            pairs["space"] = study.space, self._read_space(space)[1]
        for name, (stored, given) in pairs.items():
            if stored != given and name not in _MAY_CHANGE:
                raise InputError(
                    f"a resumed study cannot change {name}: {study.path / STUDY_FILE} has "
                    f"{stored!r:.200}, got {given!r:.200}. Keep it, or choose another "
                    f"{option('study_dir')}."
                )
        older_defaults = {**study.older_defaults, **self._changed_defaults(study)}
        return dataclasses.replace(study, fixed=self.fixed, older_defaults=older_defaults)

    def _changed_defaults(self, study: Study) -> dict[str, Any]:
        """Return the settings in which a trial's run differs from one that began today."""
        begun = [each for each in study.trials if RunFolder(study.run_dir(each)).config.is_file()]
        if not begun:
            return {}
        trial = begun[0]
        folder = RunFolder(study.run_dir(trial))
        request = self.shared_request(study).with_settings(**trial.settings)
        # Without settings, this compares the task alone.
        then = plan_resumed_run(
            dataclasses.replace(self.request, settings={}), folder
        ).config.recipe
        today = settle_recipe(request, self._task, self.setup.initial_config)
        changed = {}
        for field in dataclasses.fields(today):
            name = field.name
            old = vars(then)[name]
            new = vars(today)[name]
            if old == new or name in _MAY_CHANGE or callable(new):
                continue
            if name in self.request.settings or name in trial.settings:
                raise InputError(
                    f"{study.path / STUDY_FILE} has {name}={new!r}, but trial {trial.number} was "
                    f"trained with {old!r}. Put that back, or choose another {option('study_dir')}."
                )
            changed[name] = as_json(old)
        return changed

    def _read_space(self, space: SpaceLike) -> tuple[str, SearchSpace]:
        if isinstance(space, str | os.PathLike):
            content = read_json(Path(space).expanduser(), "space")
            return str(space), read_space(self.request.algo, content, str(space))
        if not isinstance(space, Mapping):
            raise InputTypeError(f"space must be a dict or a file's path, got {space!r:.80}")
        return "space", read_space(self.request.algo, space, "space")

    def _check_some_fit(self, tried: Mapping[str, list[Any]], where: str) -> None:
        """Refuse values of which no combination, among many, makes a recipe."""
        rng = random.Random(0)
        for _ in range(_COMBINATIONS_TO_CHECK):
            error = self._objection_to({name: rng.choice(each) for name, each in tried.items()})
            if error is None:
                return
        raise InputError(f"{where}: {error}") from error

    def _objection_to(self, settings: Mapping[str, Any]) -> UserError | None:
        request = self.request.with_settings(**settings)
        try:
            settle_recipe(request, self._task, self.setup.initial_config)
        except UserError as error:
            return error
        return None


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
    space: SpaceLike | None = None,
    jobs: int | None = None,
    fresh_seeds: int | None = None,
    resume: Resume = False,
    same_task: bool = False,
    model: ModelLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    eval_env: EnvLike | None = None,
    callbacks: Iterable[CallbackLike] = (),
    init_from: StrPath | PolicyAgent | None = None,
    config: StrPath | None = None,
    progress: bool = True,
    **settings: object,
) -> Tuned:
    """Search for good settings with Optuna, and score the winner again beside the defaults.

    Each trial is a run in a process of its own, with settings that no other has had. Its score is
    the mean of its last two evaluations: of ``mean_return``, or of the column that ``maximize`` or
    ``minimize`` names. One that lags behind is given up, and one that fails does not stop the
    others. Each setting that is given is held fixed, while those of a ``config`` file may be tuned.

    Combinations that do not fit, such as a minibatch larger than the rollout, are skipped. The
    seed, the steps, and the settings of evaluation and of the machine cannot be tuned. A resumed
    study keeps the defaults that it began with.

    The other arguments are those of :func:`train`.

    Args:
        trials: How many the study is to have in all. Only a resumed one may leave it out. It has
            fewer if the space has no more to try.
        study_dir: The folder for the runs, ``trials.csv`` and ``best.json``.
        space: A dict or a JSON file that gives settings a list of values, or a range such as
            ``{"low": 1e-5, "high": 1e-2, "log": True}``. By default, what the recipe declares.
        jobs: The most runs to go side by side; by default as many as fit. After the first 8
            trials, one starts only when half of those before it have ended, to learn from them.
        fresh_seeds: On how many seeds, none of them the trials', the winner and the defaults are
            then trained, and scored on other episodes than the trials. By default 3, or as when the
            study began.
        resume: Go on with the study in ``study_dir``. ``"auto"`` starts one if there is none.

    Raises:
        UserError: An argument or the space cannot be used, or no trial came to its end.
        MissingPackageError: Optuna is not installed.
    """
    require("optuna", "tune", "tune")
    from parl_algos.run.experiments.trials import Trials

    path = Path(study_dir).expanduser()
    given = Request.of(
        algo, env, env_kwargs, wrappers, eval_env, model, settings, init_from, same_task
    )
    check_model_is_factory(given)
    request = given if config is None else given.over_config_file(config)
    hooks = as_callbacks(callbacks)
    stored = _study_to_resume(path, resume, given.algo)
    trials, fresh_seeds = _settle_counts(stored, trials, fresh_seeds)
    with given.code.running(), forgiving_streams():
        if stored is None:
            plan = StudyPlan(request)
            held = given.settings.keys()
            searched = plan.default_space(held) if space is None else plan.users_space(space, held)
            study = Study(path, plan.fixed, searched, trials, fresh_seeds)
        else:
            plan = StudyPlan(_over_study(request, stored))
            study = plan.resumed(stored, space)
            study = dataclasses.replace(study, total=trials, fresh_seeds=fresh_seeds)
        shared = Job("", plan.shared_request(study), path, hooks)

        runs = max(trials, 2 * fresh_seeds)
        with (
            places_for(runs, jobs, plan.setup.recipe, plan.cluster) as places,
            locked_study_folder(path),
        ):
            if _study_to_resume(path, resume, given.algo) != stored:
                raise InputError(f"another process has just changed the study in {path}; try again")
            if stored is not None and (same_task or stored.fixed != study.fixed):
                for run_dir in study.run_dirs():  # They must all record their task alike.
                    record_resume(
                        dataclasses.replace(plan.request, settings={}), RunFolder(run_dir)
                    )
            study.write()
            search = Trials(study, shared, plan.is_usable, progress)
            search.run(places)
            winner = study.winner()
            if winner is None:
                raise search.errors[0] if search.errors else _no_winner(path)
            best = path / "best.json"
            found = _write_best(best, plan, study, winner)
            scores = _score_again(shared, plan.setup.recipe, winner, fresh_seeds, places)
        tuned = Tuned(settings=found, config=best, winner=scores[0], defaults=scores[1])
        if progress:
            _print_summary(study, winner, tuned)
    return tuned


def _over_study(request: Request, study: Study) -> Request:
    """Return the request with a stored study's values wherever it has none of its own."""
    # Its settings were accepted when it began, and its arguments hold for a renamed env too.
    request = dataclasses.replace(request, asked=frozenset())
    content = {name: value for name, value in study.fixed.items() if name != "env"}
    return request.over_config(content, study.path / STUDY_FILE)


def _study_to_resume(path: Path, resume: Resume, algo: str) -> Study | None:
    check_resume(resume, path)
    if (path / STUDY_FILE).is_file():
        if resume:
            return Study.read(path, algo)
        raise InputError(
            f"{path} already holds a study. Pass {option('resume', True)} to go on with it, or "
            f"choose another {option('study_dir')}."
        )
    if resume is True:
        raise InputError(f"{path} holds no study: it has no {STUDY_FILE}. Check the path.")
    written = ("best.json", "trials.csv", "trials", "defaults", "config.json")
    if path.is_file() or any((path / name).exists() for name in written):
        raise InputError(f"{path} holds other work; choose another {option('study_dir')}")
    return None


def _settle_counts(
    stored: Study | None, trials: int | None, fresh_seeds: int | None
) -> tuple[int, int]:
    if trials is None and stored is None:
        raise InputError(f"a new study needs a number of trials, such as {option('trials', 30)}")
    if trials is None and stored is not None:
        trials = stored.total
    if fresh_seeds is None:
        fresh_seeds = _FRESH_SEEDS if stored is None else stored.fresh_seeds
    return (
        check_count("trials", trials, 1, MOST_TRIALS),
        check_count("fresh_seeds", fresh_seeds, 0, MOST_FRESH_SEEDS),
    )


def _write_best(path: Path, plan: StudyPlan, study: Study, winner: Trial) -> dict[str, Any]:
    """Write the config with which ``train`` does what the winner did, and return its settings."""
    older = {name: value for name, value in study.older_defaults.items() if name != "eval_seed"}
    settings = {**older, **plan.request.settings, **winner.settings}
    found = without_idle(plan.setup, settings)
    left_out = {"code_values", *(settings.keys() - found.keys())}
    content = {**older, **study.fixed, **winner.settings}
    write_json(path, {name: value for name, value in content.items() if name not in left_out})
    return found


def _no_winner(path: Path) -> InputError:
    return InputError(f"no trial came to its end; {path / 'trials.csv'} has each one's error")


def _score_again(
    shared: Job, recipe: Recipe, winner: Trial, fresh_seeds: int, places: Places
) -> list[Group | None]:
    """Train the winner and the defaults on the seeds after the trials', and sum up each."""
    defaults = shared.request
    eval_seed = defaults.settings.get("eval_seed", recipe.eval_seed)
    if eval_seed is not None:
        # The winner was chosen on the trials' episodes, so those would flatter it.
        defaults = defaults.with_settings(
            eval_seed=np.random.default_rng(eval_seed).integers(2**31)
        )
    tuned = defaults.with_settings(**winner.settings)
    folder = shared.run_dir
    rivals = [
        dataclasses.replace(
            shared, name="winner", request=tuned, run_dir=folder / f"winner-{winner.number}"
        ),
        dataclasses.replace(shared, name="defaults", request=defaults, run_dir=folder / "defaults"),
    ]
    ended: list[Path] = []

    def on_end(job: Job, error: Exception | None) -> None:
        if error is None:
            ended.append(job.run_dir)
        else:
            _log.warning("The run of %s failed: %s", job.name, error)

    seeds = range(recipe.seed + 1, recipe.seed + 1 + fresh_seeds)
    run_jobs([seed_job(rival, each) for rival in rivals for each in seeds], places, on_end)
    scores: list[Group | None] = []
    for rival in rivals:
        runs = sorted(path for path in ended if path.parent == rival.run_dir)
        failed = fresh_seeds - len(runs)
        label = f"{rival.name}, failed on {failed} of {fresh_seeds} seeds" if failed else rival.name
        scores.append(compare(runs, labels=[label] * len(runs))[0] if runs else None)
    return scores


def _verdict(study: Study, winner: Group | None, defaults: Group | None) -> list[str]:
    lines = []
    if groups := [group for group in (winner, defaults) if group]:
        lines += ["On fresh seeds:", format_table(groups)]
    merit = study.objective.merit
    if study.fresh_seeds and winner is None:
        lines.append("It failed on every fresh seed.")
    elif winner and defaults and merit(winner["mean"]) <= merit(defaults["mean"]):
        lines.append("It is no better than the defaults.")
    return lines


def _print_summary(study: Study, winner: Trial, tuned: Tuned) -> None:
    score = f"{study.objective.column} {spell_score(winner.score or 0.0)}"
    lines = [f"Trial {winner.number} won, with {score}."]
    lines += _verdict(study, tuned["winner"], tuned["defaults"])
    fixed = study.fixed
    algo = "MODULE:RECIPE" if fixed["algo"].startswith("__main__:") else fixed["algo"]
    words = [algo, fixed["env"], "--config", str(tuned["config"])]
    words += ["--model", fixed["model"]] if "model" in fixed else []
    words += ["--encoder", fixed["encoder"]] if fixed.get("encoder") else []
    words += [word for wrapper in fixed.get("wrappers", ()) for word in ("--wrapper", wrapper)]
    words += ["--eval-env", fixed["eval_env"]] if "eval_env" in fixed else []
    if "init_from" in fixed:
        words += [
            "--init-from",
            "RUN" if names_an_agent(fixed["init_from"]) else fixed["init_from"],
        ]
    lines.append(f"Next:\n  {command_line(['parl-algos', 'train', *map(as_argument, words)])}")
    print("\n".join(lines), file=sys.stderr)
