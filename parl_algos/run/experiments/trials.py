"""Run a study's trials, giving up those that lag behind."""

import contextlib
import dataclasses
import errno
import logging
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from parl_algos.errors import InputError, NonFiniteError
from parl_algos.run.experiments.compare import spell_score
from parl_algos.run.experiments.groups import spell
from parl_algos.run.experiments.jobs import Job, Places, run_jobs
from parl_algos.run.experiments.search import can_suggest, should_prune, suggest
from parl_algos.run.experiments.study import Evaluations, Study, Trial
from parl_algos.run.loop import Callback, Run
from parl_algos.run.recipes.base import Objective
from parl_algos.run.store.folder import RunFolder
from parl_algos.run.store.tables import read_curve, read_scores

_log = logging.getLogger(__name__)
# A trial's score is the mean of this many, since one evaluation rewards luck.
_LAST_EVALUATIONS = 2
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Trials:
    """Runs ``study``. ``shared`` is a job with all that its trials have in common.

    Settings of which ``is_usable`` says no are never tried.
    """

    def __init__(
        self, study: Study, shared: Job, is_usable: Callable[[dict[str, Any]], bool], progress: bool
    ) -> None:
        self._study = study
        self._shared = shared
        self._is_usable = is_usable
        self._progress = progress
        self._steps: int = shared.request.settings["steps"]
        self._eval_every: int = shared.request.settings["eval_every"]
        self._target: float | None = shared.request.settings.get("stop_at_return")
        self._by_folder: dict[Path, Trial] = {}
        self.errors: list[Exception] = []

    def run(self, places: Places) -> None:
        """Finish the trials that were interrupted or failed, and add more up to the total."""
        for trial in self._study.trials:
            # A NaN would come again, while the cause of any other error may have been mended.
            if trial.state == "failed" and not _has_diverged(trial):
                trial.state = "running"
                trial.error = None
        run_jobs(self._jobs(), places, self._record)

    def _jobs(self) -> Iterator[Job | None]:
        study = self._study
        yield from map(self._job, [trial for trial in study.trials if trial.state == "running"])
        while len(study.trials) < study.total:
            if not can_suggest(study.trials):
                yield None
                continue
            seed = study.fixed.get("seed", 0)
            settings = suggest(study.space, study.trials, seed, study.objective, self._is_usable)
            if settings is None:
                _log.warning(
                    "The space has no more to try, so the study has %d trials and not %d. A list "
                    'gives just its values; for all between two, write {"low": A, "high": B}.',
                    len(study.trials),
                    study.total,
                )
                return
            yield self._job(study.add_trial(settings))

    def _job(self, trial: Trial) -> Job:
        study = self._study
        run_dir = study.run_dir(trial)
        self._by_folder[run_dir] = trial
        ended = {study.run_dir(each).name: each for each in study.trials if each.state != "running"}
        return dataclasses.replace(
            self._shared,
            name=f"trial {trial.number}",
            request=self._shared.request.with_settings(**trial.settings),
            run_dir=run_dir,
            callbacks=[*self._shared.callbacks, _Pruning(ended)],
        )

    def _record(self, job: Job, error: Exception | None) -> None:
        if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
            raise error  # It says nothing about the trial's settings, and would hit the next too.
        trial = self._by_folder[job.run_dir]
        if error is None:
            try:
                self._score(trial, job.run_dir)
            except InputError as unreadable:
                error = unreadable
        if error is not None:
            self.errors.append(error)
            trial.state = "failed"
            trial.error = f"{type(error).__name__}: {error}"
        self._study.write()
        if self._progress:
            print(self._describe(trial), file=sys.stderr)

    def _score(self, trial: Trial, run_dir: Path) -> None:
        """Score a trial whose run came to its end, and call any other pruned."""
        trial.evaluations = _evaluations(run_dir, self._study.objective, self._eval_every)
        values = [value for _, value in trial.evaluations]
        steps, returns = read_curve(RunFolder(run_dir).evaluations, "mean_return")
        if values and self._target is not None and returns[-1] >= self._target:
            trial.score = values[-1]
        elif values and steps[-1] >= self._steps:
            is_clock = self._study.objective.column in ("step", "seconds")
            trial.score = values[-1] if is_clock else statistics.fmean(values[-_LAST_EVALUATIONS:])
        trial.state = "pruned" if trial.score is None else "finished"

    def _describe(self, trial: Trial) -> str:
        settings = ", ".join(f"{name}={spell(value)}" for name, value in trial.settings.items())
        if trial.state == "failed":
            return f"Trial {trial.number} failed ({settings}): {trial.error}"
        if trial.score is None:
            return f"Trial {trial.number} was given up ({settings})"
        best = ", the best so far" if trial is self._study.winner() else ""
        return f"Trial {trial.number} scored {spell_score(trial.score)}{best} ({settings})"


class _Pruning(Callback):
    """Stops a run that lags behind the other trials.

    Those that had ``ended`` when it began are known by their folders' names. The tables of the
    others are read at each evaluation, since they train beside it.
    """

    def __init__(self, ended: Mapping[str, Trial]) -> None:
        self._ended = ended

    def on_evaluation(self, run: Run) -> None:
        objective = run.settings.objective
        eval_every = run.settings.eval_every
        own = _evaluations(run.run_dir, objective, eval_every)
        if not own:
            return
        others = list(self._ended.values())
        for folder in run.run_dir.parent.iterdir():
            if folder.name not in self._ended and folder.name != run.run_dir.name:
                with contextlib.suppress(InputError):  # Another trial's trouble is its own.
                    others.append(
                        Trial(0, {}, evaluations=_evaluations(folder, objective, eval_every))
                    )
        if should_prune(own, others, objective):
            run.stop()

    on_start = on_evaluation  # A kill may have come between giving up and recording it.


def _has_diverged(trial: Trial) -> bool:
    return (trial.error or "").startswith(NonFiniteError.__name__)


def _evaluations(run_dir: Path, objective: Objective, eval_every: int) -> Evaluations:
    """Count by intervals, since the very steps depend on the size of a trial's rollouts."""
    scores = read_scores(RunFolder(run_dir).evaluations, objective.column)
    return [(step // eval_every, value) for step, value in scores]
