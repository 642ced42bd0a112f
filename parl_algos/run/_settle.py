"""Settle the settings: a new run's from its task's defaults, a resumed run's from its file."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from parl_algos._envs.source import Source, resolve
from parl_algos._recipes.base import Recipe, find_recipe
from parl_algos._runs.config import FACTORY, Config, storable
from parl_algos._runs.folder import RunFolder
from parl_algos.env import make_env
from parl_algos.errors import InputError
from parl_algos.run._build import check_model_named, label


def new_recipe(
    algo: str, env: Any, env_kwargs: Mapping[str, Any], atari: bool, settings: Mapping[str, Any]
) -> Recipe:
    """Lay ``settings`` over the algorithm's defaults for this kind of task."""
    kinds = ["any", "atari"] if atari else ["any", *_kinds(env, env_kwargs)]
    kinds += [kind for kind in ("recurrent", "dataset") if settings.get(kind)]
    recipe = find_recipe(algo)
    defaults = {name: v for kind in kinds for name, v in recipe.defaults.get(kind, {}).items()}
    return recipe(**{**defaults, **settings})


def inherited_settings(algo: str, init_from: Any) -> dict[str, Any]:
    """Return the settings that a run takes from the run whose weights it starts with."""
    if init_from is None or not hasattr(find_recipe(algo), "center_frames"):
        return {}
    folder = RunFolder(init_from)
    folder.check_holds_run()
    return {"center_frames": getattr(Config.read(folder.config).recipe, "center_frames", False)}


def _kinds(env: Any, env_kwargs: Mapping[str, Any]) -> list[str]:
    with make_env(env, env_kwargs=env_kwargs) as trial:
        inner = getattr(trial, "envs", [trial])[0].unwrapped
        continuous = isinstance(trial.single_action_space, spaces.Box)
    mujoco = any("mujoco" in kind.__module__ for kind in type(inner).__mro__)
    return ["continuous"] * continuous + ["mujoco"] * mujoco


def resumed_config(
    folder: RunFolder, algo: str, env: Any, env_kwargs: Any, model: Any, settings: Mapping[str, Any]
) -> Config:
    """Return the run's own config, with those of ``settings`` that may change."""
    config = Config.read(folder.config)
    fixed: dict[str, tuple[Any, Any]] = {"algo": (config.algo, algo)}
    if not _same_env(config.env, label(env)):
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
            raise InputError(
                f"--resume cannot change {name}: the run in {folder.path} has {stored!r}, got "
                f"{given!r}. Keep it, or start a new run with --init-from {folder.path}."
            )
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
