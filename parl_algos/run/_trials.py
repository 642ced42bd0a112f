"""Run a study's trials, giving up those that lag behind."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from parl_algos._runs.folder import RunFolder
from parl_algos._runs.groups import spell
from parl_algos._runs.study import Evaluations, Study, Trial
from parl_algos._runs.tables import read_curve
from parl_algos._tools.search import should_prune, suggest
from parl_algos.run._jobs import Job, run_jobs
from parl_algos.run._loop import Callback, Run

# A trial's score is the mean of this many, since one evaluation rewards luck.
_LAST_EVALUATIONS = 2


class Trials:
    """Runs ``study``. ``shared`` is a job with all that its trials have in common."""

    def __init__(self, study: Study, shared: Job, progress: bool) -> None:
        self._study, self._shared, self._progress = study, shared, progress
        self._steps: int = shared.request.settings["steps"]
        self._eval_every: int = shared.request.settings["eval_every"]
        self._target: float | None = shared.request.settings.get("stop_at_return")
        self._by_folder: dict[Path, Trial] = {}
        self.errors: list[Exception] = []

    def run(self, processes: int) -> None:
        """Finish the trials that were interrupted, and add more up to the study's total."""
        run_jobs(map(self._job, self._trials()), processes, self._record)

    def _trials(self) -> Iterator[Trial]:
        study = self._study
        yield from [trial for trial in study.trials if trial.state == "running"]
        while len(study.trials) < study.total:
            settings = suggest(study.space, study.trials, study.fixed.get("seed", 0))
            study.trials.append(Trial(len(study.trials), settings))
            study.write()
            yield study.trials[-1]

    def _job(self, trial: Trial) -> Job:
        run_dir, shared = self._study.run_dir(trial), self._shared
        self._by_folder[run_dir] = trial
        finished = [other for other in self._study.trials if other.state == "finished"]
        request = shared.request.with_settings(**trial.settings)
        callbacks = [*shared.callbacks, _Pruning(finished)]
        return Job(f"trial {trial.number}", request, run_dir, shared.init_from, callbacks)

    def _record(self, job: Job, error: Exception | None) -> None:
        if isinstance(error, OSError) and not isinstance(error, ChildProcessError):
            raise error  # A full disk says nothing about the trial's settings.
        trial = self._by_folder[job.run_dir]
        if error is not None:
            self.errors.append(error)
            trial.state, trial.error = "failed", f"{type(error).__name__}: {error}"
        else:
            trial.evaluations = _evaluations(job.run_dir, self._eval_every)
            trial.score = self._score(job.run_dir)
            trial.state = "pruned" if trial.score is None else "finished"
        self._study.write()
        if self._progress:
            print(self._describe(trial), file=sys.stderr)

    def _score(self, run_dir: Path) -> float | None:
        """Return the score of a run that came to its end, and None for any other."""
        steps, returns = read_curve(RunFolder(run_dir).evaluations, "mean_return")
        if not len(steps):
            return None
        if self._target is not None and returns[-1] >= self._target:
            return float(returns[-1])
        return statistics.fmean(returns[-_LAST_EVALUATIONS:]) if steps[-1] >= self._steps else None

    def _describe(self, trial: Trial) -> str:
        settings = ", ".join(f"{name}={spell(value)}" for name, value in trial.settings.items())
        if trial.state == "failed":
            return f"Trial {trial.number} failed ({settings}): {trial.error}"
        if trial.state == "pruned":
            return f"Trial {trial.number} was given up ({settings})"
        best = ", the best so far" if trial is self._study.winner() else ""
        return f"Trial {trial.number} scored {trial.score:.2f}{best} ({settings})"


class _Pruning(Callback):
    """Stops a run that lags behind the trials that had finished when it began."""

    def __init__(self, finished: Sequence[Trial]) -> None:
        self._finished = finished

    def on_evaluation(self, run: Run) -> None:
        evaluations = _evaluations(run.run_dir, run.settings.eval_every)
        if evaluations and should_prune(evaluations, self._finished):
            run.stop()

    on_start = on_evaluation  # A kill may have come between giving up and recording it.


def _evaluations(run_dir: Path, eval_every: int) -> Evaluations:
    """Count by intervals, since the very steps depend on the size of a trial's rollouts."""
    steps, returns = read_curve(RunFolder(run_dir).evaluations, "mean_return")
    return [
        (int(step // eval_every), float(mean)) for step, mean in zip(steps, returns, strict=True)
    ]
