"""config.json: what a run trains, on what, and with which settings.

JSON makes lists of tuples and strings of keys, so such a value is also kept as a Python literal.
"""

import ast
import dataclasses
import json
import platform
import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import parl_algos
from parl_algos._base.checks import check_count, check_version
from parl_algos._base.files import StrPath, atomic_path
from parl_algos._base.messages import is_command_line, option
from parl_algos.data.migrations import OLDER_DEFAULTS
from parl_algos.env.lookup import imports_users_code
from parl_algos.errors import InputError, InputTypeError, UserError
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.registry import find_recipe, read_settings, same_algorithm
from parl_algos.run.store.code_names import as_argument, is_code, name_code, without_arguments

_DEEPEST_NESTING = 32

VERSION = 2
ABOUT = (
    "format_version",
    "run_id",
    "algo",
    "env",
    "env_kwargs",
    "env_literals",
    "left_out",
    "wrappers",
    "eval_env",
    "code_values",
    "model",
    "atari",
    "init_from",
    "versions",
)
"""The keys that are no settings. Only a policy's config has ``left_out``."""
_TYPES = {
    "run_id": str,
    "algo": str,
    "env": str,
    "env_kwargs": dict,
    "env_literals": dict,
    "left_out": list,
    "wrappers": list,
    "eval_env": str,
    "code_values": dict,
    "model": str,
    "init_from": str,
}
_LEFT_OUT_IF_EMPTY = ("run_id", "env_literals", "wrappers", "eval_env", "code_values")
_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "numpy", "gymnasium", "ale-py", "mujoco")
_LARGEST_FILE = 64 * 2**20
_JSON_MISTAKES = (
    (r"```", "a code fence; delete the lines that begin with ```"),
    (r"//|/\*|#", "a comment, which JSON does not allow; delete it"),
    (r",\s*[]}]", "a trailing comma, which JSON does not allow; delete it"),
    (r"['\u201c\u201d\u2018\u2019]", 'other quotes than JSON\'s; use "straight double" ones'),
    (r"True|False|None", "a word of Python's; JSON has true, false and null"),
)
NETWORK_SETTINGS = (
    *("center_frames", "any_image_layout", "images_by_bounds"),
    *("hidden_sizes", "activation", "recurrent", "lstm_size", "dueling", "normalize_obs"),
    *("encoder", "critic_only", "board_channels"),
    *("quantiles", "critic_sizes", "policy_checkpoints"),
    *("mixer_size", "central_critic", "normalize_reward", "normalize_values"),
)


def without_numpy(value: Any, depth: int = 0) -> Any:
    """Return ``value`` with Python's numbers in the place of NumPy's."""
    if depth > _DEEPEST_NESTING:
        raise InputError(f"env_kwargs may be nested at most {_DEEPEST_NESTING} deep")
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if type(value) is dict:
        return {without_numpy(k): without_numpy(v, depth + 1) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(without_numpy(item, depth + 1) for item in value)
    return value


def as_json(value: object) -> Any:
    """Return ``value`` as it comes back from a JSON file."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise InputTypeError(
            f"env_kwargs must hold only JSON values, so that the run can store them ({error}); "
            "give other objects to the environment in a factory"
        ) from error


def literals_of(env_kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Return Python's spelling of each value that JSON would change."""
    changed = {key for key, value in env_kwargs.items() if repr(as_json(value)) != repr(value)}
    return {key: repr(value) for key, value in env_kwargs.items() if key in changed}


def exact_values(stored: Mapping[str, Any], literals: Mapping[str, str]) -> dict[str, Any]:
    """Return the values that the run was given.

    Raises:
        InputError: One was of a class, such as a named tuple, that no literal spells.
    """
    values = dict(stored)
    for key in stored.keys() & literals.keys():
        try:
            value = ast.literal_eval(literals[key])
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise InputError(
                f"the run's env_kwargs[{key!r}] was of a class that a file cannot give back; "
                f"pass {option('env_kwargs')} again"
            ) from None
        if as_json(value) == stored[key]:  # Otherwise the user has edited the value.
            values[key] = value
    return values


def stored_arguments(config: Mapping[str, Any], given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the ``env_kwargs`` of a config's content, under those ``given``.

    Raises:
        InputError: It is that of a policy's file, and an argument that it left out is not given.
    """
    given = given or {}
    lacking = [key for key in config.get("left_out", ()) if key not in given]
    if lacking:
        example = dict.fromkeys(lacking, "...")
        spelled = option("env_kwargs", json.dumps(example) if is_command_line() else example)
        raise InputError(
            f"the policy's file left out the environment's {', '.join(map(repr, lacking))}, as it "
            f"does every argument with text in it. Pass what the run had: {spelled}"
        )
    stored = {k: v for k, v in (config.get("env_kwargs") or {}).items() if k not in given}
    return {**exact_values(stored, config.get("env_literals", {})), **given}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A whole run. ``env`` and ``model`` are only ever compared or shown, never imported.

    ``code_values`` has a slow hash of the values that each piece of the user's code uses.
    """

    run_id: str | None
    algo: str
    env: str
    env_kwargs: dict[str, Any]
    env_literals: dict[str, str]
    wrappers: list[str]
    eval_env: str | None
    code_values: dict[str, str]
    model: str | None
    atari: bool
    init_from: str | None
    recipe: Recipe

    def content(self) -> dict[str, Any]:
        """Return the file's content, in JSON values."""
        about = {name: vars(self)[name] for name in ABOUT if name in vars(self)}
        about = {k: v for k, v in about.items() if v or k not in _LEFT_OUT_IF_EMPTY}
        content = {"format_version": VERSION, **about, **self._settings(), "versions": versions()}
        return as_json(content)

    def write(self, path: Path) -> None:
        """Write the file atomically."""
        write_json(path, self.content())

    @classmethod
    def read(cls, path: Path, algo: str | None = None) -> "Config":
        """Read a run's own file. A setting that is newer than the file takes its default.

        ``algo`` is the user's name for the run's algorithm, where it is one of their own.
        """
        return cls.parse(read_json(path), path, algo)

    @classmethod
    def parse(cls, content: Mapping[str, Any], path: Path, algo: str | None = None) -> "Config":
        """As :meth:`read`, for what the file at ``path`` holds."""
        about, settings = parse_config(content, path, algo)
        for name in {"algo", "env"} - about.keys():
            raise InputError(f"{path} lacks {name!r}, so it is not a run's config.json")
        return cls(
            run_id=about.get("run_id"),
            algo=about["algo"] if ":" in about["algo"] else about["algo"].lower(),
            env=about["env"],
            env_kwargs=about.get("env_kwargs") or {},
            env_literals=about.get("env_literals") or {},
            wrappers=[str(name) for name in about.get("wrappers", ())],
            eval_env=about.get("eval_env"),
            code_values=about.get("code_values") or {},
            model=about.get("model"),
            atari=bool(about.get("atari")),
            init_from=about.get("init_from"),
            recipe=find_recipe(algo or about["algo"])(**settings),
        )

    @property
    def needs_env_named(self) -> bool:
        """Whether making the environment would run code that only the user may name."""
        return is_code(self.env) or imports_users_code(self.env)

    def fixed_settings(self) -> dict[str, Any]:
        """Return all that a resumed run cannot change, as JSON values."""
        resumable = {f.name for f in dataclasses.fields(self.recipe) if f.metadata["resumable"]}
        fixed = {name: value for name, value in self._settings().items() if name not in resumable}
        return as_json({"env": self.env, "env_kwargs": self.env_kwargs, **fixed})

    def _settings(self) -> dict[str, Any]:
        values = {f.name: vars(self.recipe)[f.name] for f in dataclasses.fields(self.recipe)}
        return {name: name_code(v) if callable(v) else v for name, v in values.items()}


def parse_config(
    content: Mapping[str, Any], path: StrPath, algo: str | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what the config at ``path`` says about its run, and its checked settings."""
    try:
        version = check_count("format_version", content.get("format_version", 1))
        check_version("it", version, VERSION)
        for name, kind in _TYPES.items():
            may_be_null = name in ("model", "init_from") and content.get(name) is None
            if name in content and not (may_be_null or isinstance(content[name], kind)):
                raise InputTypeError(f"{name} must be a {kind.__name__}, got {content[name]!r}")
        content = without_plain_values(content)
        about = {name: content.pop(name) for name in ABOUT if name in content}
        stored = about.get("algo", algo or "")
        if algo is not None and not same_algorithm(stored, algo):
            raise InputError(f"it is for {stored}, not {algo}; train {stored}, or use another file")
        found = algo or stored
        if "versions" in about:  # A run's own file.
            content = with_older_defaults(find_recipe(found), content)
        return about, read_settings(found, content)
    except UserError as error:
        raise InputError(f"{path}: {error}") from error


def without_plain_values(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's content without the values of the user's code, which version 1 kept."""
    if content.get("format_version", 1) != 1:
        return dict(content)
    kept = {key: value for key, value in content.items() if key != "code_values"}
    for key, value in kept.items():
        if isinstance(value, str):
            kept[key] = without_arguments(value)
    if "wrappers" in kept:
        kept["wrappers"] = [without_arguments(str(name)) for name in kept["wrappers"]]
    return kept


def with_older_defaults(recipe: type[Recipe], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's own settings as they are spelled now, with those that are newer than it."""
    settings = {**older_defaults(recipe), **stored}
    if settings.get("action_masks", False) is None:
        settings["action_masks"] = False
    return settings


def older_defaults(recipe: type[Recipe]) -> dict[str, Any]:
    """Return what stands for each of a recipe's settings where a run's own file lacks it."""
    older = dict(OLDER_DEFAULTS)
    if issubclass(recipe, find_recipe("a2c") | find_recipe("reinforce")):
        older["action_masks"] = False
    return {name: old for name, old in older.items() if name in recipe.__dataclass_fields__}


def network_settings(algo: str, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with which ``algo`` can use the weights of a run with this config."""
    recipe = find_recipe(algo)
    content = {**older_defaults(recipe), **content}
    shared = [
        name for name in NETWORK_SETTINGS if name in content and name in recipe.__dataclass_fields__
    ]
    return read_settings(algo, {name: content[name] for name in shared})


def write_json(path: Path, content: Mapping[str, object]) -> None:
    """Write a JSON file atomically."""
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path, kind: str = "config") -> dict[str, Any]:
    """Return the object in a file of some ``kind``, with flags' spellings as settings' names."""
    if path.is_file() and path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path} is too large for a {kind} file, which has at most 64 MiB")
    try:
        # Given bytes, json finds out UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(
            f"cannot read the {kind} file {path} ({error.strerror}); check the path"
        ) from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {_explain(error)}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); mend it there") from error
    if not isinstance(content, dict):
        example = '{"gamma": [0.9, 0.99]}' if kind == "space" else '{"steps": 1e6}'
        raise InputError(f"{path} must hold one JSON object, such as {example}")
    named = [(key.strip().lstrip("-").replace("-", "_"), value) for key, value in content.items()]
    try:
        return _without_repeats(named)
    except ValueError as error:
        raise InputError(f"{path}: {error}, in two spellings; keep one") from error


def _explain(error: json.JSONDecodeError) -> str:
    """Name the mistake at which the parser stopped, if it is one that people often make."""
    # Before Python 3.13 the parser stops after a trailing comma, and not at it.
    last_read = len(error.doc[: error.pos].rstrip()) - 1
    for position in (error.pos, last_read):
        for pattern, mistake in _JSON_MISTAKES:
            if position >= 0 and re.match(pattern, error.doc[position:]):
                line = error.doc.count("\n", 0, position) + 1
                return f"line {line} has {mistake}"
    return f"{error}; mend it there"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if content.setdefault(key, value) is not value and content[key] != value:
            raise ValueError(f"{key!r} is given twice")
    return content


def versions() -> dict[str, str]:
    """Return the versions of Python, this package and the installed packages that shape results."""
    found = {"parl-algos": parl_algos.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def check_wrappers_named(recorded: Sequence[str], given: object, where: str) -> None:
    """Refuse to go on without a run's wrappers, which no file may cause to be imported."""
    if recorded and not given:
        raise InputError(
            f"{where} used the wrappers {', '.join(recorded)}, and nothing is imported because a "
            f"file says so. Name them again: {option('wrappers', [*map(as_argument, recorded)])}"
        )
