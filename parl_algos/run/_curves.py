"""The callback that writes a run's episodes, losses and logged values."""

import collections
import logging
import math
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_algos._base.spelling import option
from parl_algos._base.types import State
from parl_algos._envs.team_spaces import AGENT_RETURNS, is_team
from parl_algos._runs.writer import RunWriter
from parl_algos.collect import Episode
from parl_algos.errors import InputError
from parl_algos.run._loop import BuiltInCallback, Run

_log = logging.getLogger(__name__)
SUCCESS = "is_success"
_SCALARS_EVERY = 1000
# A key may be missing from some episodes, so it is called unknown only after this many.
_PATIENCE = 20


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
            self._writer.episodes.add([self._row(run, episode) for episode in run.episodes])
            if self._episodes_seen >= _PATIENCE:
                self._warn_of_unseen_keys()
        if run.passed_multiple_of(_SCALARS_EVERY) or run.step >= run.settings.steps:
            self._write_scalars(run)

    def before_end(self, run: Run) -> None:
        if run._error is None:
            self._write_scalars(run)
            self._warn_of_unseen_keys()

    def _row(self, run: Run, episode: Episode) -> dict[str, object]:
        """Return an episode's row, and keep its numbers for the next scalars."""
        row: dict[str, object] = {
            "step": episode.step,
            "seconds": round(run.seconds, 2),
            "episode_return": episode.episode_return,
            "episode_length": episode.episode_length,
        }
        self._unreported["episode/return"].append(episode.episode_return)
        self._unreported["episode/length"].append(episode.episode_length)
        if SUCCESS in episode.info or SUCCESS in self._writer.episodes.columns:
            try:
                row[SUCCESS] = is_success(episode)
                self._unreported["episode/success_rate"].append(row[SUCCESS])
            except InputError as error:
                if run._error is None:
                    run._fail(error)
        if self._has_team:
            for name, score in episode.info[AGENT_RETURNS].items():
                row[f"return/{name}"] = score
                self._unreported[f"episode/return/{name}"].append(score)
        for key in run.settings.log_info:
            value = info_value(episode.info, key)
            row[f"info/{key}"] = value
            if isinstance(value, int | float) and math.isfinite(value):
                self._unreported[f"info/{key}"].append(value)
            if value is not None and key in self._unseen_keys:
                self._unseen_keys.remove(key)
        if self._unseen_keys:
            self._episodes_seen += 1
            self._keys_seen.update(map(str, episode.info))
        return row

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


def is_success(episode: Episode) -> float:
    """Return how far an episode's last info calls it a success, from 0 to 1; without the key, 0.

    Raises:
        InputError: The value is neither a boolean nor a number in that range.
    """
    value = info_value(episode.info, SUCCESS)
    if value is None:
        return 0
    if isinstance(value, str) or not 0 <= value <= 1:
        raise InputError(
            f"info[{SUCCESS!r}] must be true, false or a share from 0 to 1, got {value!r:.40}. "
            f"Give any other value another key, which {option('log_info')} can record."
        )
    return int(value) if value in (0, 1) else value


def info_value(info: Mapping[str, Any], key: str) -> int | float | str | None:
    """Return a number or a text for a key, or for a path such as ``costs.fuel``, or else None."""
    if key not in info:
        for outer, inner in info.items():  # A key may have dots of its own.
            if isinstance(inner, Mapping) and key.startswith(f"{outer}."):
                value = info_value(inner, key.removeprefix(f"{outer}."))
                if value is not None:
                    return value
        return None
    value = info[key]
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, bool):
        return int(value)
    return value if isinstance(value, int | float | None) else str(value)
