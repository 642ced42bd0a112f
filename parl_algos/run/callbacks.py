"""What hangs off the loop in every run: curves, evaluation and checkpoints."""

import collections
import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parl_algos._base.machine import release_free_memory
from parl_algos._base.messages import option
from parl_algos._base.nest import State, named_leaves
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Feed
from parl_algos.collect.episodes import Episodes
from parl_algos.data.spaces import space_to_json
from parl_algos.data.teams import AGENT_RETURNS, is_team
from parl_algos.env.infos import InfoValue
from parl_algos.errors import InputError, NonFiniteError
from parl_algos.run.loop import BuiltInCallback, Callback, Run, call_hooks, with_step
from parl_algos.run.recipes.base import GAME_COLUMNS, Recipe
from parl_algos.run.store.writer import RunWriter

_log = logging.getLogger(__name__)
SUCCESS = "is_success"
_SCALARS_EVERY = 1000
# A key may be missing from some episodes, so it is called unknown only after this many.
_PATIENCE = 20

_SCORES = ("mean_return", "std_return", "success_rate", *GAME_COLUMNS)

Evaluate = Callable[[Callable[[], bool]], Mapping[str, Any] | None]


class Curves(BuiltInCallback):
    """Writes the tables of episodes and of logged values, and the TensorBoard scalars.

    ``saved`` is what :meth:`state_dict` returned at the checkpoint that the run resumes from.
    """

    def __init__(self, writer: RunWriter, saved: Mapping[str, Any]) -> None:
        self._writer = writer
        self._unreported = collections.defaultdict(list, saved.get("unreported", {}))
        self._episodes_seen = 0
        self._keys_seen: set[str] = set()

    def state_dict(self) -> State:
        """Return the episodes' numbers that no scalar holds yet, by tag."""
        return {"unreported": {tag: list(values) for tag, values in self._unreported.items()}}

    def on_start(self, run: Run) -> None:
        self._since = run.step, run.seconds
        self._has_team = is_team(run.agent.observation_space)
        self._unseen_keys = list(run.settings.log_info)
        self._writer.episodes.add_columns(f"info/{key}" for key in run.settings.log_info)

    def on_update(self, run: Run) -> None:
        if run.episodes:
            self._writer.episodes.add_by_column(self._columns(run, Episodes.of(run.episodes)))
            if self._episodes_seen >= _PATIENCE:
                self._warn_of_unseen_keys()
        if run.passed_multiple_of(_SCALARS_EVERY) or run.step >= run.settings.steps:
            self._write_scalars(run)

    def before_end(self, run: Run) -> None:
        if run._error is None:
            self._write_scalars(run)
            self._warn_of_unseen_keys()

    def _columns(self, run: Run, episodes: Episodes) -> dict[str, Sequence[object]]:
        """Return the episodes' columns, and keep their numbers for the next scalars."""
        columns: dict[str, Sequence[Any]] = {
            "step": episodes.column("step"),
            "seconds": [round(run.seconds, 2)] * len(episodes),
            "episode_return": episodes.column("episode_return"),
            "episode_length": episodes.column("episode_length"),
        }
        self._unreported["episode/return"] += columns["episode_return"]
        self._unreported["episode/length"] += columns["episode_length"]
        has_success = set(episodes.info_column(SUCCESS)) != {None}
        if has_success or SUCCESS in self._writer.episodes.columns:
            try:
                columns[SUCCESS] = successes(episodes)
                self._unreported["episode/success_rate"] += columns[SUCCESS]
            except InputError as error:
                if run._error is None:
                    run._fail(error)
        if self._has_team:
            for name in episodes[0].info[AGENT_RETURNS]:
                columns[f"return/{name}"] = episodes.info_column(f"{AGENT_RETURNS}.{name}")
                self._unreported[f"episode/return/{name}"] += columns[f"return/{name}"]
        for key in run.settings.log_info:
            values = columns[f"info/{key}"] = episodes.info_column(key)
            if numbers := _finite_numbers(values):
                self._unreported[f"info/{key}"] += numbers
            if key in self._unseen_keys and set(values) != {None}:
                self._unseen_keys.remove(key)
        if self._unseen_keys:
            self._episodes_seen += len(episodes)
            self._keys_seen.update(str(key) for episode in episodes for key in episode.info)
        return columns

    def _warn_of_unseen_keys(self) -> None:
        if self._unseen_keys and self._episodes_seen:
            _log.warning(
                "%s: no episode's last info has had %s. The keys so far: %.300s.",
                option("log_info"),
                ", ".join(map(repr, self._unseen_keys)),
                ", ".join(map(repr, sorted(self._keys_seen))) or "none",
            )
            self._unseen_keys = []

    def _write_scalars(self, run: Run) -> None:
        step, seconds = self._since
        if run.step == step:
            return
        scalars = {f"loss/{name}": value for name, value in run.losses.items()}
        scalars["speed/steps_per_second"] = (run.step - step) / max(run.seconds - seconds, 1e-9)
        for tag, values in sorted(self._unreported.items()):
            scalars[tag] = statistics.fmean(values)
        self._writer.scalars.add(run.step, scalars)
        self._since = run.step, run.seconds
        self._unreported.clear()


def _finite_numbers(values: Sequence[InfoValue]) -> list[float]:
    if str in set(map(type, values)):
        values = [value for value in values if not isinstance(value, str)]
    numbers = np.array(values, np.float64)  # None becomes NaN.
    return numbers[np.isfinite(numbers)].tolist()


class LoggedValues(BuiltInCallback):
    """Writes what the callbacks before it gave to :meth:`Run.log`."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer

    def on_update(self, run: Run) -> None:
        if run._logged:
            values, run._logged = run._logged, {}
            self._writer.scalars.add(run.step, values)
            row = {"step": run.step, "seconds": round(run.seconds, 2), **values}
            self._writer.logged().add([row])

    on_start = on_evaluation = on_end = on_update


def successes(episodes: Episodes) -> list[float]:
    """Return how far each episode's last info calls it a success, from 0 to 1; without the key, 0.

    Raises:
        InputError: A value is neither a boolean nor a number in that range.
    """
    values = episodes.info_column(SUCCESS)
    shares = {value: success_share(value) for value in set(values)}
    return list(map(shares.__getitem__, values))


def success_share(value: InfoValue) -> float:
    """As :func:`successes`, for one value."""
    if value is None:
        return 0
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InputError(
            f"info[{SUCCESS!r}] must be true, false or a share from 0 to 1, got {value!r:.40}. "
            f"Give any other value another key, which {option('log_info')} can record."
        )
    return int(value) if value in (0, 1) else value


class Evaluation(BuiltInCallback):
    """Evaluates at intervals and at the end, and keeps the best policy by the run's objective.

    ``evaluate(cancelled)`` returns the scores, or None if ``cancelled()`` became true. One that is
    ``owed`` from before a resume comes first. ``listeners`` hear of each.
    """

    def __init__(
        self, writer: RunWriter, evaluate: Evaluate, owed: bool, listeners: Sequence[Callback]
    ) -> None:
        self._writer = writer
        self._evaluate = evaluate
        self._owed = owed
        self._listeners = listeners

    def on_start(self, run: Run) -> None:
        if self._owed and self._writer.evaluations.last_step != run.step:
            run._owes_evaluation = True
            self._record(run)

    def on_update(self, run: Run) -> None:
        if _is_evaluation_due(run):
            self._record(run)

    def _record(self, run: Run) -> None:
        if run._error is not None:
            return
        state = _policy_state(run)
        scores = self._play(run)
        if scores is None:
            return
        numbers = _as_columns(scores)
        if run.settings.objective.column == "success_rate" and self._has_seen_success():
            numbers.setdefault("success_rate", 0.0)  # The key may come only with a success.
        row = {"step": run.step, "seconds": round(run.seconds, 2), **numbers}
        if not self._offer_as_best(run, state, row):
            return
        scalars = {f"eval/{name}": numbers[name] for name in numbers if name != "std_return"}
        self._writer.scalars.add(run.step, scalars)
        # The row comes last: a resumed run takes it to mean that all of this was done.
        self._writer.evaluations.add([row])
        run._owes_evaluation = False
        run.evaluation = dict(scores)
        call_hooks("on_evaluation", self._listeners, run)
        if run.has_reached_target():
            run.stop()

    def _play(self, run: Run) -> Mapping[str, Any] | None:
        """Return the agent's scores, or None after a signal or an error."""
        try:
            return self._evaluate(lambda: run._signal is not None)
        except BaseException as error:
            run._fail(with_step(error, run.step, run))
            return None

    def _has_seen_success(self) -> bool:
        tables = self._writer.episodes.columns + self._writer.evaluations.columns
        return SUCCESS in tables or "success_rate" in tables

    def _offer_as_best(self, run: Run, state: State, row: Mapping[str, float]) -> bool:
        """Keep the policy unless a better one is kept. Return False if the run must stop first."""
        writer = self._writer
        objective = run.settings.objective
        writer.repair()
        if not self._make_best_comparable(run):
            return False
        best_score = writer.best["scores"].get(objective.column) if writer.best else None
        score = row.get(objective.column)
        if score is None and best_score is not None:
            return True  # The environment does give the key, though not in these episodes.
        if score is None or math.isnan(score) or objective.merit(score) == math.inf:
            run._fail(_unusable_objective(run, row))
            return False
        # Where returns always sum to a constant, their means differ only by rounding.
        is_tie = best_score is not None and math.isclose(score, best_score, abs_tol=1e-9)
        if best_score is None or is_tie or objective.merit(score) > objective.merit(best_score):
            writer.save_best(state, row)
        return True

    def _make_best_comparable(self, run: Run) -> bool:
        """Score the best policy anew if its score is of other episodes, or by another objective.

        Returns False if a signal or an error came between.
        """
        best = self._writer.best
        if best is None:
            return True
        has_score = run.settings.objective.column in best["scores"]
        if has_score and best["played_with"] == self._writer.played_with:
            return True
        latest = run.agent.state_dict()
        try:
            run.agent.load_state_dict(best["agent"])
            scores = self._play(run)
        finally:
            run.agent.load_state_dict(latest)
        if scores is None:
            return False
        place = {name: best["scores"].get(name, 0) for name in ("step", "seconds")}
        numbers = {name: mean for name, mean in _as_columns(scores).items() if not math.isnan(mean)}
        self._writer.save_best(best, {**place, **numbers})
        return True


def check_objective(recipe: Recipe, agent: PolicyAgent, is_self_play: bool) -> None:
    """Refuse to go by the return of an agent that the environment lacks, or by a game's score."""
    if recipe.objective.column in GAME_COLUMNS and not is_self_play:
        raise InputError(
            f"{recipe.objective.as_option()} is for self-play, in a turn-based game of two equal "
            "players; use mean_return"
        )
    group, _, name = recipe.objective.column.partition("/")
    if group != "return":
        return
    if not is_team(agent.observation_space):
        raise InputError(
            f"{recipe.objective.as_option()} is for an environment of several agents, and this "
            "has one; use mean_return"
        )
    names = [str(each) for each in agent.action_space]  # type: ignore[attr-defined]
    if name not in names:
        raise InputError(
            f"{recipe.objective.as_option()} names no agent; the agents are {', '.join(names)}"
        )


def _as_columns(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return an evaluation's numbers under the names that ``evaluations.csv`` gives them."""
    numbers = {name: scores[name] for name in _SCORES if name in scores}
    numbers |= {f"return/{name}": mean for name, mean in scores.get(AGENT_RETURNS, {}).items()}
    numbers |= {name: mean for name, mean in scores.items() if name.startswith("info/")}
    return numbers


def _unusable_objective(run: Run, row: Mapping[str, float]) -> InputError:
    objective = run.settings.objective
    key = SUCCESS if objective.column == "success_rate" else objective.column.partition("/")[2]
    if objective.column in row:
        cause = f"its mean is {row[objective.column]}".replace("nan", "NaN")
    else:
        cause = f"no episode's last info had a number under {key!r}"
    return InputError(
        f"{objective.as_option()} cannot rank the evaluation at step {run.step:,}: {cause}. The "
        f"run is saved in {run.run_dir}. Correct the key, or have the environment give a number "
        f"for it on each episode's last step; then go on with {option('resume', True)}."
    )


def stored_evaluation(writer: RunWriter) -> dict[str, Any] | None:
    """Return the numbers of the last evaluation before a resume, if there was one."""
    row = writer.evaluations.last_row
    names = [name for name in row if name in _SCORES or name.startswith("info/")]
    try:
        return {name: float(row[name]) for name in names if row[name]} or None
    except ValueError:  # The user has edited the table, and was told so.
        return None


def _is_evaluation_due(run: Run) -> bool:
    every = run.settings.eval_every
    return every > 0 and (run.passed_multiple_of(every) or run.step >= run.settings.steps)


class Checkpoints(BuiltInCallback):
    """Saves at the start, at intervals and at the end; and again if a hook ran after that."""

    def __init__(self, writer: RunWriter, curves: Curves, feed: Feed) -> None:
        self._writer = writer
        self._curves = curves
        self._feed = feed

    def on_start(self, run: Run) -> None:
        self._repair(run)
        if not self._writer.has_saved(run.step):
            self._save(run)

    def on_update(self, run: Run) -> None:
        if run.passed_multiple_of(run.settings.checkpoint_every) or run.step >= run.settings.steps:
            self.save(run)

    def after_hooks(self, run: Run) -> None:
        # A resumed run calls no hook of its checkpoint's step again, but for on_start.
        if run._hook_ran_since_save and self._writer.has_saved(run.step):
            self.save(run)

    def on_end(self, run: Run) -> None:
        self._repair(run)
        if run._hook_ran_since_save or not self._writer.has_saved(run.step):
            self._save(run)

    before_end = on_end

    def save(self, run: Run) -> None:
        """Save now, even if this step has a checkpoint."""
        self._repair(run)
        self._save(run)

    def _repair(self, run: Run) -> None:
        self._writer.repair()
        run.run_dir = run.agent.run_dir = self._writer.folder.path  # A repair may move the run.

    def _save(self, run: Run) -> None:
        state = {
            **_policy_state(run),
            "seconds": run.seconds,
            "feed": self._feed.state_dict(),
            "curves": self._curves.state_dict(),
            "losses": dict(run.losses),
            "evaluation_due": run._owes_evaluation or _is_evaluation_due(run),
        }
        self._writer.save_checkpoint(state, run.agent.memory)
        run._hook_ran_since_save = False


def _policy_state(run: Run) -> State:
    release_free_memory()
    agent = run.agent
    state = agent.state_dict()
    for name, value in named_leaves(state["algorithm"]):
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isnan(value).any():
            raise NonFiniteError(f"the tensor {name} holds NaN")
    spaces = [space_to_json(space) for space in (agent.observation_space, agent.action_space)]
    changes = run._changes.since_built()
    return {"step": run.step, "spaces": spaces, "agent": state, "changes": changes}
