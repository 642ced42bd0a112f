"""A search for settings: the space of values to try, its record of trials, and its folder."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

import filelock

from parl_algos._base.checks import check_version
from parl_algos._base.files import StrPath, put_off_if_in_use, remove_partial_files, write_csv
from parl_algos._base.messages import option
from parl_algos.errors import DamagedFileError, InputError, InputTypeError, UserError
from parl_algos.run.recipes.base import Objective, offered_settings
from parl_algos.run.recipes.registry import find_recipe, read_settings
from parl_algos.run.recipes.values import choice, count, flag, number
from parl_algos.run.store.config import as_json, parse_config, read_json, write_json

_EXAMPLE = '{"low": 1e-5, "high": 1e-2, "log": true}'
# With these, trials would be scored in different ways, or win by luck.
_NOT_TUNABLE = ("seed", "eval_seed", "eval_episodes", "maximize", "minimize")

STUDY_FILE, TRIALS_FOLDER = "study.json", "trials"
MOST_TRIALS = 100_000
MOST_FRESH_SEEDS = 1000
_VERSION = 2

TrialState = Literal["running", "finished", "pruned", "failed"]
Evaluations = list[tuple[int, float]]
"""A trial's values of the objective, each with the number of whole intervals before it."""


class Range(TypedDict):
    """All numbers from ``low`` to ``high``; the whole ones, if the bounds are ints."""

    low: float
    high: float
    log: bool


SearchSpace = dict[str, Range | list[Any]]
"""In JSON values. A list holds the values to choose from."""


def declared_space(algo: str) -> dict[str, object]:
    """Return what a recipe's settings declare as their ``search``."""
    fields = offered_settings(find_recipe(algo))
    return {field.name: field.metadata["search"] for field in fields if field.metadata["search"]}


def read_space(algo: str, space: Mapping[str, object], where: str) -> SearchSpace:
    """Check a space, which came from ``where``, and convert each value as its setting would."""
    if not space:
        raise InputError(f'{where} names no setting to tune; give one, as in "lr": {_EXAMPLE}')
    try:
        return {name: _read_values(algo, name, values) for name, values in space.items()}
    except UserError as error:
        raise InputError(f"{where}: {error}") from error


def landmarks(space: SearchSpace) -> dict[str, list[Any]]:
    """Return each setting's listed values, or the two ends of its range."""
    return {
        name: values if isinstance(values, list) else [values["low"], values["high"]]
        for name, values in space.items()
    }


def is_inside(space: SearchSpace, settings: Mapping[str, Any]) -> bool:
    """Say whether ``settings`` has one of the space's values for each of its settings."""

    def holds(values: Range | list[Any], value: Any) -> bool:
        if isinstance(values, list):
            return value in values
        return isinstance(value, int | float) and values["low"] <= value <= values["high"]

    return all(name in settings and holds(values, settings[name]) for name, values in space.items())


def _read_values(algo: str, name: str, values: object) -> Range | list[Any]:
    fields = {field.name: field for field in dataclasses.fields(find_recipe(algo))}
    if name not in fields:
        read_settings(algo, {name: None})  # Raises, with the name that was probably meant.
    if name in _NOT_TUNABLE or fields[name].metadata["resumable"]:
        raise InputError(f"{name} cannot be tuned; give it one value, as {option(name)}")
    if isinstance(values, Mapping):
        return _read_range(algo, name, values)
    if not isinstance(values, list | tuple) or not values:
        raise InputError(
            f"{name} must have a list of one or more values, or a range such as {_EXAMPLE}, "
            f"got {values!r:.80}"
        )
    _check_is_unambiguous(algo, name, values)
    choices = [_read_value(algo, name, value) for value in values]
    return [choice for i, choice in enumerate(choices) if choice not in choices[:i]]


def _check_is_unambiguous(algo: str, name: str, values: Sequence[object]) -> None:
    """Refuse a list that may be the values to choose from, or one value that is itself a list."""
    if len(values) == 1 or any(isinstance(value, list | tuple) for value in values):
        return
    try:
        as_one = _read_value(algo, name, values)
        as_several = [_read_value(algo, name, value) for value in values]
    except UserError:
        return  # At most one of the two readings is possible.
    if isinstance(as_one, list) and all(isinstance(each, list) for each in as_several):
        raise InputError(
            f"{json.dumps(as_one)} is ambiguous, since each value of {name} is a list. Write "
            f"{json.dumps([as_one])} for that one value, or {json.dumps(as_several)} to choose "
            "among several."
        )


def _read_range(algo: str, name: str, given: Mapping[str, object]) -> Range:
    given = {str(key).strip().lower(): value for key, value in given.items()}
    if given.keys() - {"log"} != {"low", "high"}:
        raise InputError(
            f"the range of {name} must have low and high, and may have log, as in {_EXAMPLE}; "
            f"got {list(given)}"
        )
    low, high = (_read_value(algo, name, given[bound]) for bound in ("low", "high"))
    is_log = flag(f"log of {name}", given.get("log", False))
    if not {type(low), type(high)} <= {int, float}:
        raise InputError(f"{name} is not a number, so it needs a list of values, not a range")
    if low >= high:
        raise InputError(f"the range of {name} is empty: low must be below high, got {low}, {high}")
    if is_log and low <= 0:
        raise InputError(f"the range of {name} has log, so low must be above 0, got {low}")
    return Range(low=low, high=high, log=is_log)


def _read_value(algo: str, name: str, value: object) -> Any:
    value = read_settings(algo, {name: value})[name]
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        raise InputError(f"each {name} must be a value that JSON holds, got {value!r}") from None


@dataclasses.dataclass
class Trial:
    """One run, with some ``settings`` from the space. Only a finished one has a ``score``."""

    number: int
    settings: dict[str, Any]
    state: TrialState = "running"
    score: float | None = None
    evaluations: Evaluations = dataclasses.field(default_factory=list)
    error: str | None = None


@dataclasses.dataclass
class Study:
    """A search, as ``study.json`` has it.

    Attributes:
        path: Its folder.
        fixed: A config file's content, with all that the trials have in common.
        total: How many trials it is to have.
        fresh_seeds: On how many seeds its winner is scored again.
        older_defaults: The defaults that have changed since its first trial, as they were then.
    """

    path: Path
    fixed: dict[str, Any]
    space: SearchSpace
    total: int
    fresh_seeds: int
    trials: list[Trial] = dataclasses.field(default_factory=list)
    older_defaults: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, algo: str) -> "Study":
        """Read the study of ``algo`` in a folder. Someone may have edited its file."""
        file = path / STUDY_FILE
        content = read_json(file, "study")
        try:
            version = count()("format_version", _entry(content, "format_version", object))
            fixed = _entry(content, "fixed", dict)
            _entry(fixed, "env", str)
        except UserError as error:
            raise _damaged(file, error) from error
        check_version(str(file), version, _VERSION)
        _, settings = parse_config(fixed, file, algo)
        if version == 1:  # Each seed had episodes of its own then.
            content["older_defaults"] = {"eval_seed": None}
        try:
            return cls(
                path=path,
                fixed={**fixed, **as_json(settings)},
                space=read_space(algo, _entry(content, "space", dict), "space"),
                total=count(1, MOST_TRIALS)("total", _entry(content, "total", object)),
                fresh_seeds=count(0, MOST_FRESH_SEEDS)(
                    "fresh_seeds", _entry(content, "fresh_seeds", object)
                ),
                trials=_read_trials(algo, _entry(content, "trials", list)),
                older_defaults=as_json(
                    read_settings(algo, _entry(content, "older_defaults", dict))
                ),
            )
        except UserError as error:
            raise _damaged(file, error) from error

    @property
    def objective(self) -> Objective:
        """What the trials are scored by."""
        return Objective.of(self.fixed.get("maximize"), self.fixed.get("minimize"))

    def write(self) -> None:
        """Write the record, and the same as a table, each atomically."""
        content = dataclasses.asdict(self)
        del content["path"]
        write_json(self.path / STUDY_FILE, {"format_version": _VERSION, **content})
        rows: list[list[object]] = [["trial", "state", "score", *self.space, "error"]]
        for trial in self.trials:
            values = [_as_cell(trial.settings, name) for name in self.space]
            rows.append([trial.number, trial.state, trial.score, *values, trial.error])
        with put_off_if_in_use():  # Such as by a spreadsheet.
            write_csv(self.path / "trials.csv", rows)

    def winner(self) -> Trial | None:
        """Return the first of the finished trials with the best score."""
        finished = [trial for trial in self.trials if trial.score is not None]
        merit = self.objective.merit
        return max(finished, key=lambda trial: merit(trial.score or 0.0), default=None)

    def add_trial(self, settings: dict[str, Any]) -> Trial:
        """Record a new trial."""
        trial = Trial(max((each.number for each in self.trials), default=-1) + 1, settings)
        while self.run_dir(trial).exists():  # The run of a trial that was taken out of the file.
            trial.number += 1
        self.trials.append(trial)
        self.write()
        return trial

    def run_dirs(self) -> list[Path]:
        """Return the folders of the runs that have begun: trials, and those on fresh seeds."""
        patterns = (f"{TRIALS_FOLDER}/trial-*", "winner-*/seed-*", "defaults/seed-*")
        return [file.parent for each in patterns for file in self.path.glob(f"{each}/config.json")]

    def run_dir(self, trial: Trial) -> Path:
        """Return the folder of a trial's run."""
        return self.path / TRIALS_FOLDER / f"trial-{trial.number}"


@contextlib.contextmanager
def locked_study_folder(study_dir: StrPath) -> Iterator[Path]:
    """Make the folder, and be the only process that tunes in it."""
    path = Path(study_dir).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"another process is at work in {path}. Stop it, or choose another "
            f"{option('study_dir')}."
        ) from None
    with lock:
        remove_partial_files(path)
        yield path


def _as_cell(settings: Mapping[str, Any], name: str) -> str:
    value = settings.get(name, "")
    return value if isinstance(value, str) else json.dumps(value)


def _damaged(file: Path, error: Exception) -> DamagedFileError:
    return DamagedFileError(f"{file}: {str(error).rstrip('.')}. Mend it there, or restore a copy.")


def _entry(content: Mapping[str, Any], name: str, kind: type) -> Any:
    if name not in content:
        raise InputError(f"{name!r} is missing")
    if not isinstance(content[name], kind):
        raise InputTypeError(f"{name} must be a {kind.__name__}, got {content[name]!r:.80}")
    return content[name]


def _read_trials(algo: str, entries: list[object]) -> list[Trial]:
    trials: dict[int, Trial] = {}
    for position, entry in enumerate(entries):
        try:
            trial = _read_trial(algo, entry)
        except UserError as error:
            raise InputError(f"trials[{position}]: {error}") from error
        if trials.setdefault(trial.number, trial) is not trial:
            raise InputError(f"two trials have the number {trial.number}")
    return list(trials.values())


def _read_trial(algo: str, entry: object) -> Trial:
    keys = [field.name for field in dataclasses.fields(Trial)]
    if not isinstance(entry, dict):
        raise InputTypeError(f"a trial must be an object with {', '.join(keys)}, got {entry!r:.80}")
    for key in entry.keys() - keys:
        raise InputError(f"a trial has {', '.join(keys)}, and no {key!r}")
    trial = Trial(
        number=count(0)("number", _entry(entry, "number", object)),
        settings=as_json(read_settings(algo, _entry(entry, "settings", dict))),
        state=choice(*get_args(TrialState))("state", _entry(entry, "state", object)),
    )
    if trial.state == "finished":
        trial.score = number()("the score of a finished trial", entry.get("score"))
    if trial.state == "failed" and entry.get("error") is not None:
        trial.error = str(entry["error"])
    if trial.state != "running" and entry.get("evaluations") is not None:
        for pair in _entry(entry, "evaluations", list):
            if not (isinstance(pair, list) and len(pair) == 2):
                raise InputError(f"each evaluation must be [interval, value], got {pair!r:.80}")
            interval = count(0)("an evaluation's interval", pair[0])
            trial.evaluations.append((interval, number()("an evaluation's value", pair[1])))
    return trial
