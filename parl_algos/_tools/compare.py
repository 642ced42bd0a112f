"""A table of runs' last evaluations, by group."""

import logging
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from parl_algos._base.atomic import StrPath
from parl_algos._base.outputs import check_output
from parl_algos._base.spreadsheets import write_csv
from parl_algos._runs.groups import FoundRun, Labels, RunDirs, differences, find_runs, grouped
from parl_algos._runs.tables import has_column, read_curve
from parl_algos.errors import InputError

_log = logging.getLogger(__name__)
_RESAMPLES = 10_000


class Group(TypedDict):
    """Runs that differ only in their seed, and what their last evaluations scored."""

    label: str
    """The algorithm or your label, and the settings in which its groups differ."""
    algo: str
    env: str
    runs: int
    mean: float
    iqm: float
    """The mean without the lowest and the highest quarter of the runs, rounded down."""
    ci_low: float | None
    """With ``ci_high``, a seeded 95% bootstrap interval of the mean. One run has none."""
    ci_high: float | None
    success_rate: float | None
    """The mean over the runs, if each has one."""
    steps: int
    """The median step of those evaluations."""


class _Score(NamedTuple):
    run: FoundRun
    step: int
    mean_return: float
    success_rate: float | None

    @property
    def settings(self) -> dict[str, object]:
        return {**self.run.settings, **self.run.budget}


def compare(run_dirs: RunDirs, out: StrPath | None = None, *, labels: Labels = None) -> list[Group]:
    """Sum up the last evaluations of each group of runs that differ only in their seed.

    Runs with other environments, arguments, wrappers, settings or ``steps`` are never pooled. A
    warning names any run that has not finished, and any that is left out for lack of evaluations.

    Args:
        run_dirs: Runs' folders, or folders of runs such as ``seeds`` makes; or one such folder.
        out: Also write the groups to this ``.csv`` file.
        labels: A name for each of ``run_dirs``, in the place of its algorithm.

    Returns:
        A :class:`Group` for each, by environment, and then the best first.

    Raises:
        InputError: A folder holds no run, no run has an evaluation, or a table is damaged.
    """
    path = None if out is None else check_output("out", out, (".csv",))
    groups: list[Group] = []
    for task in grouped(_last_scores(find_runs(run_dirs, labels)), lambda score: score.run.task):
        alike = grouped(task, lambda score: (score.run.title, score.settings))
        summaries = [_summary(scores, task) for scores in alike]
        groups += sorted(summaries, key=lambda group: -group["mean"])
    if path is not None:
        write_csv(path, [groups[0].keys(), *(group.values() for group in groups)])
    return groups


def format_table(groups: Sequence[Group]) -> str:
    """Return the groups as aligned columns of text."""
    rows = [["env", "runs", "steps", "mean", "95% interval", "iqm", "success", "label"]]
    for group in groups:
        low, high, success = group["ci_low"], group["ci_high"], group["success_rate"]
        rows.append(
            [
                group["env"],
                str(group["runs"]),
                f"{group['steps']:,}",
                f"{group['mean']:.2f}",
                "-" if low is None else f"{low:.2f} to {high:.2f}",
                f"{group['iqm']:.2f}",
                "-" if success is None else f"{success:.0%}",
                group["label"],
            ]
        )
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    padded = []
    for column in columns:
        pad = str.ljust if column[0] in ("env", "label") else str.rjust
        padded.append([pad(cell, max(map(len, column))) for cell in column])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _last_scores(runs: Sequence[FoundRun]) -> list[_Score]:
    found = {run.folder.path: _last_score(run) for run in runs}
    lacking = [str(path) for path, score in found.items() if score is None]
    if len(lacking) == len(found):
        raise InputError(
            f"there is nothing to compare: no evaluation has ended in {', '.join(lacking):.300}. "
            "Resume until one has, with --eval-every above 0."
        )
    for path in lacking:
        _log.warning("%s is left out: it has no evaluation.", path)
    return [score for score in found.values() if score is not None]


def _last_score(run: FoundRun) -> _Score | None:
    table = run.folder.evaluations
    steps, returns = read_curve(table, "mean_return")
    if not len(steps):
        return None
    step, mean_return, success_rate = int(steps[-1]), float(returns[-1]), None
    if has_column(table, "success_rate"):
        rates = dict(zip(*read_curve(table, "success_rate", may_lack=True), strict=True))
        success_rate = float(rates[step]) if step in rates else None
    total, target = run.budget["steps"], run.budget["stop_at_return"]
    has_reached_target = isinstance(target, int | float) and mean_return >= target
    if isinstance(total, int | float) and step < total and not has_reached_target:
        where = f"step {step:,} of {total:,.0f}"
        _log.warning("%s has not finished: its last evaluation is at %s.", run.folder.path, where)
    return _Score(run, step, mean_return, success_rate)


def _summary(scores: Sequence[_Score], task: Sequence[_Score]) -> Group:
    run = scores[0].run
    rivals = [other.settings for other in task if other.run.title == run.title]
    label = ", ".join([run.title, *differences(scores[0].settings, rivals)])
    if len({str(score.run.seed) for score in scores}) < len(scores):
        _log.warning("Runs of %s share a seed, so their interval is too narrow.", label)
    returns = np.sort([score.mean_return for score in scores])
    quarter = len(returns) // 4
    low, high = _bootstrap_interval(returns) if len(returns) > 1 else (None, None)
    rates = [score.success_rate for score in scores if score.success_rate is not None]
    return Group(
        label=label,
        algo=run.settings["algo"],
        env=run.env,
        runs=len(scores),
        mean=statistics.fmean(returns),
        iqm=statistics.fmean(returns[quarter : len(returns) - quarter]),
        ci_low=low,
        ci_high=high,
        success_rate=statistics.fmean(rates) if len(rates) == len(scores) else None,
        steps=statistics.median_low(score.step for score in scores),
    )


def _bootstrap_interval(returns: np.ndarray) -> tuple[float, float]:
    resamples = np.random.default_rng(0).choice(returns, (_RESAMPLES, len(returns)))
    low, high = np.quantile(resamples.mean(axis=1), [0.025, 0.975])
    mean = statistics.fmean(returns)  # Rounding must not put it outside its own interval.
    return min(float(low), mean), max(float(high), mean)
