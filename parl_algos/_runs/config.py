"""config.json: what a run trains, on what, and with which settings."""

import dataclasses
import json
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import parl_algos
from parl_algos._base.atomic import StrPath, atomic_path
from parl_algos._base.checks import check_count, check_version
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.registry import find_recipe, read_settings, same_algorithm
from parl_algos.errors import InputError, InputTypeError, UserError

_VERSION = 1
_ABOUT = ("format_version", "algo", "env", "env_kwargs", "model", "atari", "init_from", "versions")
_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "numpy", "gymnasium", "ale-py", "mujoco")
FACTORY = "<code>"
"""Stands in a config for an environment or model that was passed as a Python object."""


@dataclasses.dataclass(frozen=True)
class Config:
    """A whole run. ``env`` and ``model`` are only ever compared or shown, never imported."""

    algo: str
    env: str
    env_kwargs: dict[str, Any]
    model: str | None
    atari: bool
    init_from: str | None
    recipe: Recipe

    def write(self, path: Path) -> None:
        """Write the file atomically."""
        about = {name: getattr(self, name) for name in _ABOUT[1:-1]}
        settings = dataclasses.asdict(self.recipe)
        content = {"format_version": _VERSION, **about, **settings, "versions": versions()}
        with atomic_path(path) as scratch:
            scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path, algo: str | None = None) -> "Config":
        """Read a run's own file. A setting that is newer than the file takes its default.

        ``algo`` is the user's name for the run's algorithm, where it is one of their own.
        """
        about, settings = read_config_file(path, algo)
        for name in {"algo", "env"} - about.keys():
            raise InputError(f"{path} lacks {name!r}, so it is not a run's config.json")
        return cls(
            algo=about["algo"] if ":" in about["algo"] else about["algo"].lower(),
            env=about["env"],
            env_kwargs=about.get("env_kwargs") or {},
            model=about.get("model"),
            atari=bool(about.get("atari")),
            init_from=about.get("init_from"),
            recipe=find_recipe(algo or about["algo"])(**settings),
        )

    @property
    def needs_env_named(self) -> bool:
        """Whether making the environment would run code that only the user may name."""
        return self.env == FACTORY or ":" in self.env


def read_config_file(
    path: StrPath, algo: str | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what a config file says about its run, and its checked settings."""
    content = read_json(Path(path))
    try:
        about = {name: content.pop(name) for name in _ABOUT if name in content}
        version = check_count("format_version", about.get("format_version", 1))
        check_version("it", version, _VERSION)
        for name, kind in {"algo": str, "env": str, "env_kwargs": dict}.items():
            if name in about and not isinstance(about[name], kind):
                raise InputTypeError(f"{name} must be a {kind.__name__}, got {about[name]!r}")
        stored = about.get("algo", algo or "")
        if algo is not None and not same_algorithm(stored, algo):
            raise InputError(f"it is for {stored}, not {algo}; train {stored}, or use another file")
        found = algo or stored
        if "versions" in about and hasattr(find_recipe(found), "center_frames"):
            content.setdefault("center_frames", False)  # A run's own file, older than the setting.
        return about, read_settings(found, content)
    except UserError as error:
        raise InputError(f"{path}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Return a config file's object, with flags' spellings turned into settings' names."""
    try:
        # Given bytes, json finds out UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(
            f"cannot read the config file {path} ({error.strerror}); check the path"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); mend it there") from error
    if not isinstance(content, dict):
        raise InputError(f'{path} must hold one JSON object, such as {{"steps": 1e6}}')
    return {key.strip().lstrip("-").replace("-", "_"): value for key, value in content.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if content.setdefault(key, value) is not value and content[key] != value:
            raise ValueError(f"{key!r} is given twice")
    return content


def storable(env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``env_kwargs`` as they come back from the file."""
    try:
        return json.loads(json.dumps(dict(env_kwargs)))
    except (TypeError, ValueError) as error:
        raise InputTypeError(
            f"env_kwargs must hold only JSON values, so that the run can store them ({error}); "
            "give other objects to the environment in a factory"
        ) from error


def versions() -> dict[str, str]:
    """Return the versions of Python, this package and the installed packages that shape results."""
    found = {"parl-algos": parl_algos.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def env_of(config: Config, env: str | None) -> tuple[str, Mapping[str, Any]]:
    """Return the environment to play a run's policy in, and its keyword arguments."""
    if env is None and config.needs_env_named:
        name = "module:id" if config.env == FACTORY else config.env
        raise InputError(
            "the run used an environment of its own, and nothing is imported because a file says "
            f"so. Name it again: --env {name}"
        )
    same = env is None or config.env in (env, FACTORY)
    return env or config.env, config.env_kwargs if same else {}
