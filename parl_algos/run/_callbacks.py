"""What hangs off the loop in every run: evaluation and checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parl_algos._base.nest import named_leaves
from parl_algos._base.state_files import State
from parl_algos._base.tuning import release_free_memory
from parl_algos._envs.spaces import space_to_json
from parl_algos._envs.team_spaces import AGENT_RETURNS
from parl_algos._runs.writer import RunWriter
from parl_algos.collect import Feed
from parl_algos.errors import NonFiniteError
from parl_algos.run._curves import Curves
from parl_algos.run._loop import Callback, Run

_SCORES = ("mean_return", "std_return", "success_rate")

Evaluate = Callable[[Callable[[], bool]], Mapping[str, Any] | None]


class Evaluation(Callback):
    """Evaluates at intervals and at the end, and keeps the best policy.

    ``evaluate(cancelled)`` returns the scores, or None if ``cancelled()`` became true. One that is
    ``owed`` from before a resume comes first. ``listeners`` hear of each.
    """

    def __init__(
        self, writer: RunWriter, evaluate: Evaluate, owed: bool, listeners: Sequence[Callback]
    ) -> None:
        self._writer, self._evaluate, self._owed = writer, evaluate, owed
        self._listeners = listeners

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
        numbers = {name: scores[name] for name in _SCORES if name in scores}
        numbers |= {f"return/{name}": mean for name, mean in scores.get(AGENT_RETURNS, {}).items()}
        self._writer.offer_best(state, scores["mean_return"])
        scalars = {f"eval/{name}": numbers[name] for name in numbers if name != "std_return"}
        self._writer.scalars.add(run.step, scalars)
        # The row comes last: a resumed run takes it to mean that all of this was done.
        row = {"step": run.step, "seconds": round(run.seconds, 2), **numbers}
        self._writer.evaluations.add([row])
        run.evaluation = dict(scores)
        for listener in self._listeners:
            listener.on_evaluation(run)
        if run.has_reached_target():
            run.stop()


def stored_evaluation(writer: RunWriter) -> dict[str, Any] | None:
    """Return the numbers of the last evaluation before a resume, if there was one."""
    row = writer.evaluations.last_row
    try:
        return {name: float(row[name]) for name in _SCORES if row.get(name)} or None
    except ValueError:  # The user has edited the table, and was told so.
        return None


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
