"""A table of runs' last evaluations, by group."""

import logging
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from parl_algos._base.files import StrPath, check_output, write_csv
from parl_algos._base.messages import option
from parl_algos.errors import InputError
from parl_algos.run.experiments.groups import (
    FoundRun,
    Labels,
    RunDirs,
    each_seed_once,
    find_runs,
    grouped,
    name_groups,
)
from parl_algos.run.recipes.base import Objective
from parl_algos.run.recipes.values import text
from parl_algos.run.store.tables import read_curve, read_scores, value_at

_log = logging.getLogger(__name__)
_CONFIDENCE = 0.95


class Group(TypedDict):
    """Finished runs that differ only in their seed, or one unfinished run, and their scores.

    A run's score is the value of ``column`` at its last evaluation.
    """

    label: str
    """The algorithm or your label, and the settings in which its groups differ."""
    algo: str
    env: str
    runs: int
    mean: float
    iqm: float
    """The mean without the lowest and the highest quarter of the runs, rounded down."""
    ci_low: float | None
    """With ``ci_high``, Student's 95% interval of the mean. One run has none."""
    ci_high: float | None
    success_rate: float | None
    """The mean over the runs, if each has one."""
    steps: int
    """The median step of those evaluations."""
    column: str
    """The column of ``evaluations.csv`` that was scored, such as ``mean_return``."""
    finished: bool


class _LastEvaluation(NamedTuple):
    run: FoundRun
    step: int
    is_final: bool


def compare(
    run_dirs: RunDirs,
    out: StrPath | None = None,
    *,
    labels: Labels = None,
    maximize: str | None = None,
    minimize: str | None = None,
) -> list[Group]:
    """Sum up the last evaluations of each group of runs that differ only in their seed.

    Only finished runs of one task, with the same settings and ``steps``, are pooled, and each seed
    counts once. An unfinished run is a group of its own. A warning names each run that is left
    out, as a repeat or for lack of evaluations.

    The interval shows how much training varies, since all seeds play the same episodes. A table
    that a spreadsheet has saved is read too.

    Args:
        run_dirs: Runs' folders, or folders with runs at any depth; or one such folder.
        out: Also write the groups to this ``.csv`` file.
        labels: A name for each of ``run_dirs``, in the place of its algorithm.
        maximize: The column of ``evaluations.csv`` to go by, such as ``success_rate``. By default
            the one that an environment's runs were told to maximise or minimise, or else
            ``mean_return``.
        minimize: The same, for a column in which less is better, such as ``info/cost``.

    Returns:
        A :class:`Group` for each, by environment, and then the best first and the unfinished last.

    Raises:
        InputError: A folder holds no run, no run has an evaluation, a table is damaged or lacks the
            column, or the runs name different columns and none is given here.
    """
    path = None if out is None else check_output("out", out, (".csv",))
    asked = _asked_objective(maximize, minimize)
    evaluations = _last_evaluations(find_runs(run_dirs, labels))
    groups: list[Group] = []
    for task in grouped(evaluations, lambda last: last.run.task):
        groups += _ranked_groups(task, asked or _objective_of([last.run for last in task]))
    if path is not None:
        write_csv(path, [groups[0].keys(), *(group.values() for group in groups)])
    return groups


def format_table(groups: Sequence[Group]) -> str:
    """Return the groups as aligned columns of text."""
    rows = [["env", "runs", "steps", "column", "mean", "95% interval", "iqm", "success", "label"]]
    for group in groups:
        low = group["ci_low"]
        high = group["ci_high"]
        success = group["success_rate"]
        rows.append(
            [
                group["env"],
                str(group["runs"]),
                f"{group['steps']:,}",
                group["column"],
                spell_score(group["mean"]),
                "-" if low is None or high is None else " to ".join(map(spell_score, (low, high))),
                spell_score(group["iqm"]),
                "-" if success is None else f"{success:.0%}",
                group["label"],
            ]
        )
    padded = []
    for heading, *cells in zip(*rows, strict=True):
        goes_without_saying = {Objective().column} if heading == "column" else {"-"}
        if set(cells) != goes_without_saying:
            pad = str.ljust if heading in ("env", "column", "label") else str.rjust
            width = max(map(len, [heading, *cells]))
            padded.append([pad(cell, width) for cell in [heading, *cells]])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def spell_score(score: float) -> str:
    """Return two decimals, or three digits of a score in units too small for those."""
    return f"{score:.3g}" if 0 < abs(score) < 0.1 else f"{score:.2f}"


def _last_evaluations(runs: Sequence[FoundRun]) -> list[_LastEvaluation]:
    found = {run.folder.path: _last_evaluation(run) for run in runs}
    lacking = [str(path) for path, last in found.items() if last is None]
    if len(lacking) == len(found):
        raise InputError(
            f"there is nothing to compare: no evaluation has ended in {', '.join(lacking):.300}. "
            f"Resume until one has, with {option('eval_every')} above 0."
        )
    for path in lacking:
        _log.warning("%s is left out: it has no evaluation.", path)
    return [last for last in found.values() if last is not None]


def _last_evaluation(run: FoundRun) -> _LastEvaluation | None:
    steps, returns = read_curve(run.folder.evaluations, "mean_return")
    if not len(steps):
        return None
    has_reached_total = steps[-1] >= run.settings.get("steps", 0)
    has_reached_target = returns[-1] >= run.settings.get("stop_at_return", math.inf)
    return _LastEvaluation(run, int(steps[-1]), bool(has_reached_total or has_reached_target))


def _asked_objective(maximize: str | None, minimize: str | None) -> Objective | None:
    """Read the two keywords. Unlike a run, this takes a column that the user has added, too."""
    if minimize is None:
        return None if maximize is None else Objective(text("maximize", maximize))
    if maximize is None:
        return Objective(text("minimize", minimize), maximize=False)
    raise InputError(f"give {option('maximize')} or {option('minimize')}, not both")


def _objective_of(runs: Sequence[FoundRun]) -> Objective:
    """Return the objective on which the runs that name one agree."""
    named = {run.objective: run for run in runs if run.objective is not None}
    if len(named) > 1:
        aims = [
            f"{run.folder.path} {'maximises' if aim.maximize else 'minimises'} {aim.column}"
            for aim, run in named.items()
        ]
        raise InputError(
            f"the runs go by different numbers: {', and '.join(aims[:2])}. Choose one with "
            f"{option('maximize')} or {option('minimize')}."
        )
    return next(iter(named), Objective())


def _ranked_groups(task: Sequence[_LastEvaluation], objective: Objective) -> list[Group]:
    pools = [pool for alike in grouped(task, lambda last: last.run.kind) for pool in _pools(alike)]
    labels = name_groups([[last.run for last in pool] for pool in pools])
    groups = [
        _summary(pool, label, objective.column) for pool, label in zip(pools, labels, strict=True)
    ]
    return sorted(groups, key=lambda each: (not each["finished"], -objective.merit(each["mean"])))


def _pools(alike: Sequence[_LastEvaluation]) -> list[list[_LastEvaluation]]:
    """Return the finished runs together, and each unfinished one alone."""
    # A copy that was made while its run trained is that run, and not an unfinished one.
    finished_ids = {last.run.run_id for last in alike if last.is_final} - {None}
    finished = [last for last in alike if last.is_final]
    unfinished = [last for last in alike if not (last.is_final or last.run.run_id in finished_ids)]
    finished = each_seed_once(finished, lambda last: last.run, lambda last: last.step)
    unfinished = each_seed_once(unfinished, lambda last: last.run, lambda last: last.step)
    return ([finished] if finished else []) + [[last] for last in unfinished]


def _summary(pool: Sequence[_LastEvaluation], label: str, column: str) -> Group:
    run = pool[0].run
    if not pool[0].is_final:
        label += ", unfinished" if run.seed is None else f", seed {run.seed}, unfinished"
    scores = sorted(read_scores(last.run.folder.evaluations, column)[-1][1] for last in pool)
    quarter = len(scores) // 4
    low, high = _student_interval(scores) if len(scores) > 1 else (None, None)
    found = [value_at(last.run.folder.evaluations, "success_rate", last.step) for last in pool]
    rates = [rate for rate in found if rate is not None]
    return Group(
        label=label,
        algo=run.settings["algo"],
        env=run.env,
        runs=len(pool),
        mean=statistics.fmean(scores),
        iqm=statistics.fmean(scores[quarter : len(scores) - quarter]),
        ci_low=low,
        ci_high=high,
        success_rate=statistics.fmean(rates) if len(rates) == len(pool) else None,
        steps=statistics.median_low(last.step for last in pool),
        column=column,
        finished=pool[0].is_final,
    )


def _student_interval(scores: Sequence[float]) -> tuple[float, float]:
    from scipy.special import stdtrit  # Every run would otherwise hold its 15 MB.

    quantile = float(stdtrit(len(scores) - 1, (1 + _CONFIDENCE) / 2))
    standard_error = statistics.stdev(scores) / math.sqrt(len(scores))
    mean = statistics.fmean(scores)
    return mean - quantile * standard_error, mean + quantile * standard_error
