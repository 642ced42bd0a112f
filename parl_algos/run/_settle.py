"""Settle the settings: a new run's from its task's defaults, a resumed run's from its file."""

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Any

from parl_algos._base.atomic import StrPath
from parl_algos._envs.source import EnvLike, check_env_kwargs
from parl_algos._recipes.base import with_defaults
from parl_algos._recipes.registry import find_recipe, read_settings, same_algorithm
from parl_algos._runs.code_names import is_code, name_code
from parl_algos._runs.config import Config, read_config_file, read_json, weight_shaping_settings
from parl_algos._runs.env_kwargs import as_json, exact_values, literals_of, without_numpy
from parl_algos._runs.folder import RunFolder
from parl_algos.errors import InputError
from parl_algos.run._build import ModelLike, check_model_named
from parl_algos.run._collectors import share_out
from parl_algos.run._match import RecordedEnv
from parl_algos.run._task import describe_task

_KINDS_BY_SETTING = {"recurrent": "recurrent", "hindsight": "her_goals", "dataset": "dataset"}


@dataclasses.dataclass(frozen=True)
class Request:
    """What ``train`` was asked for. ``env_kwargs`` is None where none were given."""

    algo: str
    env: EnvLike
    env_kwargs: Mapping[str, Any] | None
    model: ModelLike | None
    settings: Mapping[str, Any]

    def over_config_file(self, path: StrPath) -> "Request":
        """Return the request with a file's values wherever it has none of its own."""
        about, from_file = read_config_file(path, self.algo)
        check_model_named(about.get("model"), self.model, f"the run of {path}")
        name = name_code(self.env)
        stored = about.get("env", name)
        env_kwargs = self.env_kwargs
        is_same_env = stored == name or (is_code(stored) and is_code(name))
        if env_kwargs is None and is_same_env and "env_kwargs" in about:
            env_kwargs = exact_values(about["env_kwargs"], about.get("env_literals", {}))
        settings = {**from_file, **self.settings}
        return dataclasses.replace(self, env_kwargs=env_kwargs, settings=settings)


def new_config(request: Request, init_from: StrPath | None) -> tuple[Config, dict[str, Any]]:
    """Return a new run's config, and the environment's keyword arguments."""
    env_kwargs = without_numpy(check_env_kwargs(request.env_kwargs))
    stored_kwargs = as_json(env_kwargs)
    settings = {**_inherited_settings(request.algo, init_from), **request.settings}
    task = describe_task(request.env, env_kwargs)
    chosen = [kind for kind, name in _KINDS_BY_SETTING.items() if settings.get(name)]
    kinds = ["any", *task.kinds, *chosen]
    recipe = share_out(with_defaults(find_recipe(request.algo), kinds, settings), settings)
    config = Config(
        run_id=uuid.uuid4().hex,
        algo=request.algo,
        env=task.name,
        env_kwargs=stored_kwargs,
        env_literals=literals_of(env_kwargs),
        model=None,  # Named once it is built.
        atari="atari" in task.kinds,
        init_from=None if init_from is None else str(init_from),
        recipe=recipe,
    )
    return config, env_kwargs


def resumed_config(request: Request, folder: RunFolder) -> tuple[Config, dict[str, Any]]:
    """Return the run's own config, with the settings that may change, and the same arguments."""
    stored_algo = str(read_json(folder.config).get("algo", request.algo))
    if not same_algorithm(stored_algo, request.algo):
        raise _cannot_change(folder, "algo", stored_algo, request.algo)
    config = Config.read(folder.config, request.algo)
    recorded = RecordedEnv(config.env, config.run_id is not None)
    if isinstance(request.env, str) and recorded.is_other_id(request.env):
        raise _cannot_change(folder, "env", config.env, request.env)

    fixed: dict[str, tuple[object, object]] = {}
    if request.env_kwargs is None:
        env_kwargs = exact_values(config.env_kwargs, config.env_literals)
    else:
        env_kwargs = without_numpy(check_env_kwargs(request.env_kwargs))
        fixed["env_kwargs"] = config.env_kwargs, as_json(env_kwargs)
    if config.model is None and request.model is not None:
        fixed["model"] = None, name_code(request.model)
    for field in dataclasses.fields(config.recipe):
        if field.name in request.settings and not field.metadata["resumable"]:
            fixed[field.name] = getattr(config.recipe, field.name), request.settings[field.name]
    for name, (stored, given) in fixed.items():
        if stored != given:
            raise _cannot_change(folder, name, stored, given)
    check_model_named(config.model, request.model, f"the run in {folder.path}")

    env = request.env
    recorded.warn_if_other(env if isinstance(env, str) else describe_task(env, env_kwargs).name)
    recipe = dataclasses.replace(config.recipe, **request.settings)
    return dataclasses.replace(config, recipe=recipe), env_kwargs


def _inherited_settings(algo: str, init_from: StrPath | None) -> dict[str, Any]:
    """Return the settings that a run takes from the run whose weights it starts with."""
    if init_from is None:
        return {}
    folder = RunFolder(init_from)
    folder.check_holds_run()
    # Not as a Config: that run's algorithm need not be known here.
    return read_settings(algo, weight_shaping_settings(algo, read_json(folder.config)))


def _cannot_change(folder: RunFolder, name: str, stored: object, given: object) -> InputError:
    return InputError(
        f"--resume cannot change {name}: the run in {folder.path} has {stored!r}, got "
        f"{given!r}. Keep it, or start a new run with --init-from {folder.path}."
    )
