"""Find runs, and tell which of them differ only in their seed."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from parl_algos._base.files import StrPath
from parl_algos._base.messages import option
from parl_algos.errors import InputError, InputTypeError, UserError
from parl_algos.run.experiments.study import STUDY_FILE, TRIALS_FOLDER
from parl_algos.run.recipes.base import Objective, Recipe
from parl_algos.run.recipes.registry import known_recipe
from parl_algos.run.store.code_names import is_code, names_in, without_arguments
from parl_algos.run.store.config import read_json, with_older_defaults, without_plain_values
from parl_algos.run.store.folder import RunFolder

_log = logging.getLogger(__name__)
_Item = TypeVar("_Item")
# The objective chooses among a run's policies, and changes nothing that the run learns.
_NOT_SETTINGS = (
    *("format_version", "run_id", "env", "env_literals", "atari", "versions", "seed"),
    *("maximize", "minimize"),
)
_TASK_SETTINGS = ("env_kwargs", "wrappers", "eval_env")
_UNSHOWN = "code_values"
"""The key, among a run's settings, of all that tells its task from others and may be a secret."""
_COMMON = ("steps", "seed", "stop_at_return", "maximize", "minimize")

RunDirs = StrPath | Iterable[StrPath]
Labels = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class FoundRun:
    """A run, by what its config says.

    Attributes:
        title: The user's label for it, or else its algorithm in capitals.
        settings: Those that a resumed run cannot change, and its budget: ``steps`` and
            ``stop_at_return``. Any that is not set is left out.
        objective: What it was told to maximise or minimise, if anything.
    """

    folder: RunFolder
    title: str
    env: str
    run_id: str | None
    seed: int | None
    settings: dict[str, Any]
    objective: Objective | None

    @property
    def task(self) -> str:
        """What the runs on one environment have in common."""
        return self.env if is_code(self.env) else self.env.casefold()

    @property
    def kind(self) -> Hashable:
        """What the runs of a task that differ only in their seed have in common."""
        return self.title, _hashable(self.settings)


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
        folders = list(_runs_under(top.path))
        if not folders and (top.path / STUDY_FILE).is_file():
            raise InputError(
                f"the study in {top.path} has no runs on fresh seeds. For its trials, give "
                f"{top.path / TRIALS_FOLDER}."
            )
        for folder in folders or [top]:
            place = folder.path.resolve()
            if place not in found:
                found[place] = _read(folder, label or _role_in_study(folder.root))
    return list(found.values())


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Return the items that have equal keys together, in the order of their first coming."""
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def each_seed_once(
    items: Sequence[_Item], run_of: Callable[[_Item], FoundRun], reach: Callable[[_Item], float]
) -> list[_Item]:
    """Of runs that are alike, keep for each seed the first of those that ``reach`` furthest."""

    def seed_of(item: _Item) -> Hashable:
        run = run_of(item)
        return (run.run_id or run.folder.root) if run.seed is None else run.seed

    kept = []
    for repeats in grouped(items, seed_of):
        furthest = max(repeats, key=reach)
        kept.append(furthest)
        for other in repeats:
            if other is not furthest:
                _log.warning(
                    "%s is left out: it has the settings and the seed of %s.",
                    run_of(other).folder.path,
                    run_of(furthest).folder.path,
                )
    return kept


def name_groups(groups: Sequence[Sequence[FoundRun]]) -> list[str]:
    """Return a label for each group of one environment: its title, and what sets it apart."""
    firsts = [group[0] for group in groups]
    varying_by_title = {
        runs[0].title: _varying([run.settings for run in runs])
        for runs in grouped(firsts, lambda run: run.title)
    }
    # Two algorithms must not look like rivals where they met different tasks.
    varying_task = _varying([run.settings for run in firsts]) & set(_TASK_SETTINGS)
    labels = []
    for run, code_words in zip(firsts, _name_unshown(groups), strict=True):
        names = varying_by_title[run.title] | (varying_task & run.settings.keys())
        words = [f"{name}={spell(run.settings.get(name))}" for name in sorted(names - {_UNSHOWN})]
        labels.append(", ".join([run.title, *code_words, *words]))
    return labels


def spell(value: object) -> str:
    """Return a setting's value in few characters."""
    if value is None or isinstance(value, str):
        return value or "none"
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _varying(contents: Sequence[Mapping[str, Any]]) -> set[str]:
    """Return the keys whose value is not the same in all."""
    names = {name for content in contents for name in content}
    return {
        name for name in names if any(each.get(name) != contents[0].get(name) for each in contents)
    }


def _name_unshown(groups: Sequence[Sequence[FoundRun]]) -> list[list[str]]:
    """Return words such as ``env as in small`` for the groups that differ in unshown values.

    The values may be secrets, so the folder of the first group that has them stands for them.
    """
    values = [group[0].settings.get(_UNSHOWN, {}) for group in groups]
    varying = sorted(_varying(values))
    if not varying:
        return [[] for _ in groups]
    homes = [os.path.commonpath([run.folder.root for run in group]) for group in groups]
    if len(set(homes)) < len(homes):  # The runs of several groups lie side by side.
        homes = [str(group[0].folder.root) for group in groups]
    above_all = os.path.commonpath([os.path.dirname(home) for home in homes])
    first_homes: dict[Hashable, str] = {}
    words: list[list[str]] = [[] for _ in groups]
    for name in varying:
        for own_words, own_values, home in zip(words, values, homes, strict=True):
            if name in own_values:
                first = first_homes.setdefault((name, _hashable(own_values[name])), home)
                own_words.append(f"{name} as in {os.path.relpath(first, above_all)}")
    return words


def _hashable(value: object) -> Hashable:
    """Return a stand-in for a JSON value, equal to that of any equal value."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return value


def _one_each(labels: Labels, count: int) -> Sequence[str | None]:
    if labels is None:
        return [None] * count
    listed = [labels] if isinstance(labels, str) else list(labels)
    if len(listed) != count or not all(isinstance(each, str) and each for each in listed):
        raise InputError(
            f"{option('labels')} must be {count} texts, one for each folder, got {listed!r:.200}"
        )
    return listed


def _runs_under(top: Path) -> Iterator[RunFolder]:
    """Yield the runs at any depth, in the order of their names, following links."""
    waiting = [top] if top.is_dir() else []
    # A link back to a folder above would bring in the runs beside the one that was asked for.
    seen = set(top.resolve().parents)
    while waiting:
        path = waiting.pop()
        place = path.resolve()
        if place in seen:
            continue
        seen.add(place)
        try:
            children = _folders_in(path)
            folder = RunFolder(path)
            is_run = _is_run(folder)
        except PermissionError:
            _log.warning("%s is left out: it may not be read.", path)
            continue
        if is_run:
            yield folder
        waiting += reversed(children)


def _folders_in(path: Path) -> list[Path]:
    children = [child for child in path.iterdir() if not child.name.startswith(".")]
    if (path / STUDY_FILE).is_file():
        # A study stands for its winner and its defaults. Its trials must be asked for.
        children = [child for child in children if child.name != TRIALS_FOLDER]
    return sorted(child for child in children if child.is_dir())


def _is_run(folder: RunFolder) -> bool:
    """Tell a run from a folder with some other ``config.json``, such as a user's settings."""
    if not folder.config.is_file():
        return False
    return folder.metrics.exists() or folder.evaluations.exists() or folder.checkpoints.exists()


def _role_in_study(run_dir: Path) -> str | None:
    """Return ``winner-N`` or ``defaults`` for a run on one of a study's fresh seeds."""
    is_in_study = (run_dir.parent.parent / STUDY_FILE).is_file()
    return run_dir.parent.name if is_in_study and run_dir.name.startswith("seed-") else None


def _read(folder: RunFolder, label: str | None) -> FoundRun:
    folder.check_holds_run()
    # Not as a Config: a run of an algorithm that is not registered here has curves too.
    config = read_json(folder.config)
    algo = config.get("algo")
    env = config.get("env")
    if not (isinstance(algo, str) and isinstance(env, str)):
        raise InputError(f"{folder.config} lacks 'algo' or 'env', so it is not a run's config.json")
    algo = algo if ":" in algo else algo.lower()
    recipe = known_recipe(algo) or Recipe
    try:
        common = Recipe(**{name: config[name] for name in _COMMON if name in config})
        shown, unshown = _part_secrets(config)
    except UserError as error:
        raise InputError(f"{folder.config}: {error}") from error
    content = {**_declared_defaults(recipe), **with_older_defaults(recipe, shown)}
    content.update({"algo": algo, _UNSHOWN: unshown or None})
    ignored = _ignored_settings(recipe)
    settings = {k: v for k, v in content.items() if k not in ignored and v is not None}
    if "steps" in config:
        settings["steps"] = common.steps
    if common.stop_at_return is not None:
        settings["stop_at_return"] = common.stop_at_return
    return FoundRun(
        folder=folder,
        title=label or (algo if ":" in algo else algo.upper()),
        env=shown["env"],
        run_id=str(config["run_id"]) if "run_id" in config else None,
        seed=common.seed if "seed" in config else None,
        settings=settings,
        objective=common.objective if common.maximize or common.minimize else None,
    )


def _part_secrets(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what a label may show of a config, and by name the values that it may not."""
    given = {name: value for name, value in config.items() if value is not None}
    for name, kind in {"env_kwargs": dict, "code_values": dict, "wrappers": list}.items():
        if name in given and not isinstance(given[name], kind):
            raise InputTypeError(f"{name} must be a {kind.__name__}, got {given[name]!r:.80}")
    unshown = dict(given.get("code_values", {}))
    for key, name in names_in(given).items():
        if without_arguments(name) != name:  # Version 1 spelled out the arguments of a partial.
            unshown[key] = name
    numeric = {}
    for key, value in given.get("env_kwargs", {}).items():
        if _has_text(value):
            unshown[f"env_kwargs[{key}]"] = value
        else:
            numeric[key] = value
    return {**config, **without_plain_values(given), "env_kwargs": numeric or None}, unshown


def _has_text(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_has_text, value))
    return isinstance(value, str | dict)


def _declared_defaults(recipe: type[Recipe]) -> dict[str, Any]:
    """Return the value that a setting had in the runs that are older than it, as a rule."""
    defaults = {field.name: field.default for field in dataclasses.fields(recipe)}
    return json.loads(json.dumps(defaults, default=str))


def _ignored_settings(recipe: type[Recipe]) -> set[str]:
    resumable = [field.name for field in dataclasses.fields(recipe) if field.metadata["resumable"]]
    return {*_NOT_SETTINGS, *resumable}
