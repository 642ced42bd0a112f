"""What hangs off the loop in every run: curves, evaluation, checkpoints and the progress bar."""

import collections
import contextlib
import logging
import statistics
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from parl_algos._base.nest import named_leaves
from parl_algos._base.state_files import State
from parl_algos._base.tuning import release_free_memory
from parl_algos._envs.spaces import space_to_json
from parl_algos._runs.folder import RunFolder
from parl_algos._runs.metrics import Scalars, Table
from parl_algos.collect import Episode, Feed
from parl_algos.errors import DamagedFileError, NonFiniteError
from parl_algos.run._loop import Callback, Run

_log = logging.getLogger(__name__)
_SCALARS_EVERY = 1000


class Curves(Callback):
    """Writes metrics.csv, evaluations.csv and the TensorBoard scalars, from ``step`` on."""

    def __init__(self, folder: RunFolder, step: int, stack: contextlib.ExitStack) -> None:
        columns = ("step", "seconds", "episode_return", "episode_length")
        self._episodes = stack.enter_context(
            contextlib.closing(Table(folder.metrics, step, columns))
        )
        columns = ("step", "seconds", "mean_return", "std_return")
        self._evaluations = stack.enter_context(
            contextlib.closing(Table(folder.evaluations, step, columns))
        )
        self._scalars = stack.enter_context(contextlib.closing(Scalars(folder.events, step)))
        self._unreported: list[Episode] = []

    def on_start(self, run: Run) -> None:
        self._since = run.step, run.seconds

    def on_update(self, run: Run) -> None:
        if run.episodes:
            seconds = round(run.seconds, 2)
            self._episodes.add(
                (e.step, seconds, e.episode_return, e.episode_length) for e in run.episodes
            )
            self._unreported += run.episodes
        if run.passed_multiple_of(_SCALARS_EVERY):
            self.on_end(run)

    def on_end(self, run: Run) -> None:
        step, seconds = self._since
        if run.step == step:
            return
        scalars = {f"loss/{name}": value for name, value in run.losses.items()}
        scalars["speed/steps_per_second"] = (run.step - step) / max(run.seconds - seconds, 1e-9)
        if self._unreported:
            scalars["episode/return"] = statistics.fmean(e.episode_return for e in self._unreported)
            scalars["episode/length"] = statistics.fmean(e.episode_length for e in self._unreported)
        self._scalars.add(run.step, scalars)
        self._since, self._unreported = (run.step, run.seconds), []

    def add_evaluation(self, run: Run, mean: float, std: float) -> None:
        """Record an evaluation at the current step."""
        self._evaluations.add([(run.step, round(run.seconds, 2), mean, std)])
        self._scalars.add(run.step, {"eval/mean_return": mean})

    def sync(self) -> None:
        """Put the curves on disk, so that no checkpoint is ahead of them."""
        for log in (self._episodes, self._evaluations, self._scalars):
            log.sync()


class Evaluation(Callback):
    """Evaluates at intervals and at the end, and keeps the best policy.

    ``evaluate(cancelled)`` returns the scores, or None if ``cancelled()`` became true.
    """

    def __init__(self, folder: RunFolder, curves: Curves, evaluate: Callable[..., Any]) -> None:
        self._folder, self._curves, self._evaluate = folder, curves, evaluate
        self._best = -np.inf
        try:
            if folder.best.exists():
                self._best = folder.load_best()["mean_return"]
        except DamagedFileError:
            _log.warning("%s is damaged; the next evaluation replaces it.", folder.best)

    def on_update(self, run: Run) -> None:
        every = run.settings.eval_every
        if not (run.passed_multiple_of(every) or (every and run.step >= run.settings.steps)):
            return
        state = _policy_state(run)
        scores = self._evaluate(lambda: run._signal is not None)
        if scores is not None:
            mean = scores["mean_return"]
            self._curves.add_evaluation(run, mean, scores["std_return"])
            if mean >= self._best:
                self._folder.save_best({**state, "mean_return": mean})
                self._best = mean


class Checkpoints(Callback):
    """Saves at the start, at intervals and at the end."""

    def __init__(self, folder: RunFolder, curves: Curves, feed: Feed) -> None:
        self._folder, self._curves, self._feed = folder, curves, feed

    def on_start(self, run: Run) -> None:
        self._save(run)

    def on_update(self, run: Run) -> None:
        if run.passed_multiple_of(run.settings.checkpoint_every) or run.step >= run.settings.steps:
            self._save(run)

    def on_end(self, run: Run) -> None:
        self._save(run)

    def _save(self, run: Run) -> None:
        if run.step in self._folder.numbered():
            return
        state = {**_policy_state(run), "seconds": run.seconds, "feed": self._feed.state_dict()}
        if run.agent.memory is not None:
            state["memory"] = run.agent.memory.state_dict()
        self._curves.sync()
        self._folder.save(state)


def _policy_state(run: Run) -> State:
    release_free_memory()
    agent, state = run.agent, run.agent.state_dict()
    for name, value in named_leaves(state["algorithm"]):
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isnan(value).any():
            raise NonFiniteError(f"the tensor {name} holds NaN")
    spaces = [space_to_json(space) for space in (agent.observation_space, agent.action_space)]
    return {"step": run.step, "spaces": spaces, "agent": state}


class Progress(Callback):
    """Shows a bar on standard error, with the mean return of the latest 100 episodes."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._returns: collections.deque[float] = collections.deque(maxlen=100)

    def on_start(self, run: Run) -> None:
        verb = f"Resuming at step {run.step:,}" if run.step else "Training"
        print(f"{verb} in {run.run_dir}", file=sys.stderr)
        bar = tqdm(
            total=run.settings.steps,
            initial=run.step,
            unit="step",
            dynamic_ncols=True,
            smoothing=0.05,
            mininterval=0.5 if sys.stderr.isatty() else 10,  # A log file needs few lines.
        )
        self._bar = self._stack.enter_context(bar)

    def on_update(self, run: Run) -> None:
        if run.episodes:
            self._returns.extend(episode.episode_return for episode in run.episodes)
            self._bar.set_postfix_str(
                f"return {statistics.fmean(self._returns):.1f}", refresh=False
            )
        self._bar.update(min(run.step, self._bar.total) - self._bar.n)

    def on_end(self, run: Run) -> None:
        self._bar.close()
        rest = "" if run.step >= run.settings.steps else "; --resume goes on from there"
        print(f"Saved step {run.step:,} in {run.run_dir}{rest}", file=sys.stderr)
