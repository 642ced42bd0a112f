"""The folder of a search for settings: its record of trials, and where its runs lie."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import filelock

from parl_algos._base.atomic import StrPath, remove_partial_files
from parl_algos._base.checks import check_version
from parl_algos._base.spreadsheets import write_csv
from parl_algos._recipes.ranges import SearchSpace
from parl_algos._runs.config import read_json, write_json
from parl_algos.errors import DamagedFileError, InputError

STUDY_FILE, TRIALS_FOLDER = "study.json", "trials"
_VERSION = 1

Evaluations = list[tuple[int, float]]
"""The mean returns of a trial, each with the number of whole intervals of evaluation before it."""


@dataclasses.dataclass
class Trial:
    """One run, with some ``settings`` from the space. Only a finished one has a ``score``."""

    number: int
    settings: dict[str, Any]
    state: Literal["running", "finished", "pruned", "failed"] = "running"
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
    """

    path: Path
    fixed: dict[str, Any]
    space: SearchSpace
    total: int
    fresh_seeds: int
    trials: list[Trial] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Study":
        """Read the study in a folder."""
        file = path / STUDY_FILE
        content = read_json(file)
        check_version(str(file), content.get("format_version"), _VERSION)
        try:
            trials = [Trial(**trial) for trial in content["trials"]]
            counts = int(content["total"]), int(content["fresh_seeds"])
            return cls(path, dict(content["fixed"]), dict(content["space"]), *counts, trials)
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedFileError(f"{file} is damaged ({error!r}); restore a copy") from error

    def write(self) -> None:
        """Write the record, and the same as a table, each atomically."""
        content = dataclasses.asdict(self)
        del content["path"]
        write_json(self.path / STUDY_FILE, {"format_version": _VERSION, **content})
        rows: list[list[object]] = [["trial", "state", "score", *self.space, "error"]]
        for trial in self.trials:
            values = [_as_text(trial.settings[name]) for name in self.space]
            rows.append([trial.number, trial.state, trial.score, *values, trial.error])
        write_csv(self.path / "trials.csv", rows)

    def winner(self) -> Trial | None:
        """Return the first of the finished trials with the highest score."""
        finished = [trial for trial in self.trials if trial.score is not None]
        return max(finished, key=lambda trial: trial.score or 0.0, default=None)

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
            f"another process is at work in {path}. Stop it, or choose another --study-dir."
        ) from None
    with lock:
        remove_partial_files(path)
        yield path


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
