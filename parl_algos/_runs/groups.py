"""Find runs, and tell which of them differ only in their seed."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from parl_algos._base.atomic import StrPath
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.registry import recipes
from parl_algos._runs.code_names import is_code
from parl_algos._runs.config import read_json
from parl_algos._runs.folder import RunFolder
from parl_algos._runs.study import STUDY_FILE, TRIALS_FOLDER
from parl_algos.errors import InputError, InputTypeError

_Item = TypeVar("_Item")
_NOT_SETTINGS = ("format_version", "run_id", "env", "atari", "versions", "seed")
_DEEPEST_FOLDER = 3

RunDirs = StrPath | Iterable[StrPath]
Labels = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class FoundRun:
    """A run, by what its config says.

    Attributes:
        title: The user's label for it, or else its algorithm in capitals.
        settings: Those that a resumed run cannot change, and that are set.
        budget: Its ``steps``, and its ``stop_at_return`` if it has one.
    """

    folder: RunFolder
    title: str
    env: str
    seed: object
    settings: dict[str, Any]
    budget: dict[str, Any]

    @property
    def task(self) -> str:
        """What the runs on one environment have in common."""
        return self.env if is_code(self.env) else self.env.casefold()


def find_runs(run_dirs: RunDirs, labels: Labels = None) -> list[FoundRun]:
    """Return each run in ``run_dirs`` once. ``labels`` has a name for each of ``run_dirs``."""
    paths = [run_dirs] if isinstance(run_dirs, str | os.PathLike) else list(run_dirs)
    if not paths:
        raise InputError("run_dirs must name at least one run's folder, got none")
    found: dict[Path, FoundRun] = {}
    for path, label in zip(paths, _one_each(labels, len(paths)), strict=True):
        if not isinstance(path, str | os.PathLike):
            raise InputTypeError(f"each of run_dirs must be a path, got {type(path).__name__}")
        top = RunFolder(path)
        for folder in list(_runs_under(top.path, _DEEPEST_FOLDER)) or [top]:
            if folder.path.resolve() not in found:
                found[folder.path.resolve()] = _read(folder, label or _role_in_study(folder.root))
    return list(found.values())


def grouped(items: Sequence[_Item], key: Callable[[_Item], object]) -> list[list[_Item]]:
    """Return the items that have equal keys together, in the order of their first coming."""
    keys = [key(item) for item in items]
    distinct = [each for i, each in enumerate(keys) if each not in keys[:i]]
    return [[item for item, k in zip(items, keys, strict=True) if k == each] for each in distinct]


def differences(settings: dict[str, Any], rivals: Sequence[dict[str, Any]]) -> list[str]:
    """Return ``name=value`` for each setting that some rival has otherwise."""
    words = []
    for name in sorted({name for rival in rivals for name in rival}):
        value = settings.get(name)
        if any(rival.get(name) != value for rival in rivals):
            words.append(f"{name}={spell(value)}")
    return words


def spell(value: object) -> str:
    """Return a setting's value in few characters."""
    if value is None or isinstance(value, str):
        return value or "none"
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _one_each(labels: Labels, count: int) -> Sequence[str | None]:
    if labels is None:
        return [None] * count
    listed = [labels] if isinstance(labels, str) else list(labels)
    if len(listed) != count or not all(isinstance(each, str) and each for each in listed):
        raise InputError(f"labels must be {count} texts, one for each folder, got {listed!r:.200}")
    return listed


def _runs_under(path: Path, depth: int) -> Iterator[RunFolder]:
    folder = RunFolder(path)
    if folder.config.is_file():
        yield folder
    elif depth and path.is_dir():
        for child in sorted(path.iterdir()):
            # A study stands for its winner and its defaults. Its trials must be asked for.
            is_trials = child.name == TRIALS_FOLDER and (path / STUDY_FILE).is_file()
            if not (is_trials or child.name.startswith(".")):
                yield from _runs_under(child, depth - 1)


def _role_in_study(run_dir: Path) -> str | None:
    """Return ``winner-N`` or ``defaults`` for a run on one of a study's fresh seeds."""
    is_in_study = (run_dir.parent.parent / STUDY_FILE).is_file()
    return run_dir.parent.name if is_in_study and run_dir.name.startswith("seed-") else None


def _read(folder: RunFolder, label: str | None) -> FoundRun:
    folder.check_holds_run()
    # Not as a Config: a run of an algorithm that is not registered here has curves too.
    config = read_json(folder.config)
    algo, env = config.get("algo"), config.get("env")
    if not (isinstance(algo, str) and isinstance(env, str)):
        raise InputError(f"{folder.config} lacks 'algo' or 'env', so it is not a run's config.json")
    algo = algo if ":" in algo else algo.lower()
    fields = dataclasses.fields(recipes().get(algo, Recipe))
    # A setting that is newer than the run had its default there.
    defaults = json.loads(json.dumps({field.name: field.default for field in fields}, default=str))
    ignored = {*_NOT_SETTINGS, *(field.name for field in fields if field.metadata["resumable"])}
    settings = {**defaults, **config, "algo": algo, "env_kwargs": config.get("env_kwargs") or None}
    settings = {k: v for k, v in settings.items() if k not in ignored and v is not None}
    budget = {name: config.get(name) for name in ("steps", "stop_at_return")}
    title = label or (algo if ":" in algo else algo.upper())
    return FoundRun(folder, title, env, config.get("seed"), settings, budget)
