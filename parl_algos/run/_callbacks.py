"""What hangs off the loop in every run: curves, evaluation, checkpoints and the progress bar."""

import collections
import contextlib
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from parl_algos._base.nest import named_leaves
from parl_algos._base.state_files import State
from parl_algos._base.tuning import release_free_memory
from parl_algos._envs.spaces import space_to_json
from parl_algos._runs.writer import RunWriter
from parl_algos.collect import Feed
from parl_algos.errors import NonFiniteError
from parl_algos.run._loop import Callback, Run

_SCALARS_EVERY = 1000

Evaluate = Callable[[Callable[[], bool]], Mapping[str, Any] | None]


class Curves(Callback):
    """Writes the episodes' table and the TensorBoard scalars.

    ``saved`` is what :meth:`state_dict` returned at the checkpoint that the run resumes from.
    """

    def __init__(self, writer: RunWriter, saved: Mapping[str, Any]) -> None:
        self._writer = writer
        # What the next scalars average.
        self._returns: list[float] = list(saved.get("returns", ()))
        self._lengths: list[int] = list(saved.get("lengths", ()))

    def state_dict(self) -> State:
        """Return the episodes that no scalar holds yet."""
        return {"returns": list(self._returns), "lengths": list(self._lengths)}

    def on_start(self, run: Run) -> None:
        self._since = run.step, run.seconds

    def on_update(self, run: Run) -> None:
        if run.episodes:
            seconds = round(run.seconds, 2)
            self._writer.episodes.add(
                (e.step, seconds, e.episode_return, e.episode_length) for e in run.episodes
            )
            self._returns += [episode.episode_return for episode in run.episodes]
            self._lengths += [episode.episode_length for episode in run.episodes]
        if run.passed_multiple_of(_SCALARS_EVERY) or run.step >= run.settings.steps:
            self._write_scalars(run)

    def on_end(self, run: Run) -> None:
        self._write_scalars(run)

    def _write_scalars(self, run: Run) -> None:
        step, seconds = self._since
        if run.step == step:
            return
        scalars = {f"loss/{name}": value for name, value in run.losses.items()}
        scalars["speed/steps_per_second"] = (run.step - step) / max(run.seconds - seconds, 1e-9)
        if self._returns:
            scalars["episode/return"] = statistics.fmean(self._returns)
            scalars["episode/length"] = statistics.fmean(self._lengths)
        self._writer.scalars.add(run.step, scalars)
        self._since, self._returns, self._lengths = (run.step, run.seconds), [], []


class Evaluation(Callback):
    """Evaluates at intervals and at the end, and keeps the best policy.

    ``evaluate(cancelled)`` returns the scores, or None if ``cancelled()`` became true. One that is
    ``owed`` from before a resume comes first.
    """

    def __init__(self, writer: RunWriter, evaluate: Evaluate, owed: bool) -> None:
        self._writer, self._evaluate, self._owed = writer, evaluate, owed

    def on_start(self, run: Run) -> None:
        if self._owed and self._writer.evaluations.last_step != run.step:
            self._record(run)

    def on_update(self, run: Run) -> None:
        if _is_evaluation_due(run):
            self._record(run)

    def _record(self, run: Run) -> None:
        state = _policy_state(run)
        scores = self._evaluate(lambda: run._signal is not None)
        if scores is None:
            return
        mean, std = scores["mean_return"], scores["std_return"]
        self._writer.offer_best(state, mean)
        self._writer.scalars.add(run.step, {"eval/mean_return": mean})
        # The row comes last: a resumed run takes it to mean that all of this was done.
        self._writer.evaluations.add([(run.step, round(run.seconds, 2), mean, std)])


def _is_evaluation_due(run: Run) -> bool:
    every = run.settings.eval_every
    return every > 0 and (run.passed_multiple_of(every) or run.step >= run.settings.steps)


class Checkpoints(Callback):
    """Saves at the start, at intervals and at the end."""

    def __init__(self, writer: RunWriter, curves: Curves, feed: Feed) -> None:
        self._writer, self._curves, self._feed = writer, curves, feed

    def on_start(self, run: Run) -> None:
        self._save(run)

    def on_update(self, run: Run) -> None:
        if run.passed_multiple_of(run.settings.checkpoint_every) or run.step >= run.settings.steps:
            self._save(run)

    def on_end(self, run: Run) -> None:
        self._save(run)

    def _save(self, run: Run) -> None:
        self._writer.repair()
        run.run_dir = run.agent.run_dir = self._writer.folder.path  # A repair may move the run.
        if self._writer.has_saved(run.step):
            return
        state = {
            **_policy_state(run),
            "seconds": run.seconds,
            "feed": self._feed.state_dict(),
            "curves": self._curves.state_dict(),
            "losses": dict(run.losses),
            "evaluation_due": _is_evaluation_due(run),
        }
        self._writer.save_checkpoint(state, run.agent.memory)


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
