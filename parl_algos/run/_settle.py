"""Settle the settings: a new run's from its task's defaults, a resumed run's from its file."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from parl_algos._base.atomic import StrPath
from parl_algos._base.nest import leaves
from parl_algos._base.spaces import nest_of_space
from parl_algos._envs.source import EnvLike, Source, resolve
from parl_algos._recipes.base import Recipe, with_defaults
from parl_algos._recipes.registry import find_recipe, read_settings, same_algorithm
from parl_algos._runs.config import FACTORY, Config, read_json, storable
from parl_algos._runs.folder import RunFolder
from parl_algos.env import make_env
from parl_algos.errors import InputError
from parl_algos.run._build import ModelLike, check_model_named, label

# The kinds of task that show in the modules of an environment's classes.
_FAMILIES = {"classic": "envs.classic_control", "box2d": "envs.box2d", "mujoco": "mujoco"}


def new_recipe(
    algo: str, env: EnvLike, env_kwargs: Mapping[str, Any], atari: bool, settings: Mapping[str, Any]
) -> Recipe:
    """Lay ``settings`` over the algorithm's defaults for this kind of task."""
    kinds = ["any", "atari"] if atari else ["any", *_kinds(env, env_kwargs)]
    kinds += [kind for kind in ("recurrent", "dataset") if settings.get(kind)]
    return with_defaults(find_recipe(algo), kinds, settings)


def inherited_settings(algo: str, init_from: StrPath | None) -> dict[str, Any]:
    """Return the settings that a run takes from the run whose weights it starts with."""
    if init_from is None or not hasattr(find_recipe(algo), "center_frames"):
        return {}
    folder = RunFolder(init_from)
    folder.check_holds_run()
    # Not as a Config: that run's algorithm need not be known here.
    centred = read_json(folder.config).get("center_frames", False)
    return read_settings(algo, {"center_frames": centred})


def _kinds(env: EnvLike, env_kwargs: Mapping[str, Any]) -> list[str]:
    with make_env(env, env_kwargs=env_kwargs) as trial:
        inner = getattr(trial, "envs", [trial])[0].unwrapped
        action_parts = leaves(nest_of_space(trial.single_action_space))
    is_continuous = any(isinstance(part, spaces.Box) for part in action_parts)
    modules = [kind.__module__ for kind in type(inner).__mro__]
    families = [kind for kind, word in _FAMILIES.items() if any(word in name for name in modules)]
    return ["continuous", *families] if is_continuous else families


def resumed_config(
    folder: RunFolder,
    algo: str,
    env: EnvLike,
    env_kwargs: Mapping[str, Any] | None,
    model: ModelLike | None,
    settings: Mapping[str, Any],
) -> Config:
    """Return the run's own config, with those of ``settings`` that may change."""
    stored_algo = str(read_json(folder.config).get("algo", algo))
    if not same_algorithm(stored_algo, algo):
        raise _cannot_change(folder, "algo", stored_algo, algo)
    config = Config.read(folder.config, algo)
    fixed: dict[str, tuple[object, object]] = {}
    if not _same_env(config.env, str(label(env))):
        fixed["env"] = config.env, env
    if env_kwargs is not None:
        fixed["env_kwargs"] = config.env_kwargs, storable(env_kwargs)
    if config.model is None:
        fixed["model"] = None, label(model)
    for field in dataclasses.fields(config.recipe):
        if field.name in settings and not field.metadata["resumable"]:
            fixed[field.name] = getattr(config.recipe, field.name), settings[field.name]
    for name, (stored, given) in fixed.items():
        if stored != given:
            raise _cannot_change(folder, name, stored, given)
    check_model_named(config.model, model, f"the run in {folder.path}")
    return dataclasses.replace(config, recipe=dataclasses.replace(config.recipe, **settings))


def _same_env(stored: str, given: str) -> bool:
    if stored == given or FACTORY in (stored, given):  # Code cannot be compared; spaces will be.
        return True
    if ":" in stored:  # Resolving it would import what the file names.
        return False
    found = [resolve(name) for name in (stored, given)]
    first, second = (each.spec if isinstance(each, Source) else each for each in found)
    return first == second


def _cannot_change(folder: RunFolder, name: str, stored: object, given: object) -> InputError:
    return InputError(
        f"--resume cannot change {name}: the run in {folder.path} has {stored!r}, got "
        f"{given!r}. Keep it, or start a new run with --init-from {folder.path}."
    )
