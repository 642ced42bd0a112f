"""Settle the settings: a new run's from its task's defaults, a resumed run's from its file."""

import dataclasses
import logging
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from parl_algos._base.atomic import StrPath
from parl_algos._envs.source import EnvLike, Source, check_env_kwargs, resolve
from parl_algos._envs.wrappers import WrapperLike, check_wrappers, wrap
from parl_algos._recipes.base import Recipe, common_setting, with_defaults
from parl_algos._recipes.needs import Setup, check_needs, other_than_defaults
from parl_algos._recipes.registry import find_recipe, name_algorithm, read_settings, same_algorithm
from parl_algos._runs.code_names import is_code, may_be_same, name_code, values_inside
from parl_algos._runs.config import (
    Config,
    check_wrappers_named,
    network_settings,
    parse_config,
    read_json,
)
from parl_algos._runs.env_kwargs import as_json, exact_values, literals_of, without_numpy
from parl_algos._runs.folder import RunFolder
from parl_algos._runs.policies import read_policy
from parl_algos.errors import InputError
from parl_algos.run._build import ModelLike, check_model_named
from parl_algos.run._collectors import share_out
from parl_algos.run._environments import (
    Environment,
    evaluation_environment,
    stored_eval_env,
    warn_of_other_wrappers,
)
from parl_algos.run._match import RecordedEnv
from parl_algos.run._task import describe_task

_log = logging.getLogger(__name__)
_KINDS_BY_SETTING = {"recurrent": "recurrent", "hindsight": "her_goals", "dataset": "dataset"}


@dataclasses.dataclass(frozen=True)
class Request:
    """What ``train`` was asked for. ``env_kwargs`` is None where none were given."""

    algo: str
    env: EnvLike
    env_kwargs: Mapping[str, Any] | None
    wrappers: Sequence[WrapperLike]
    eval_env: EnvLike | None
    model: ModelLike | None
    settings: Mapping[str, Any]
    names_cluster: bool
    """Whether ``cluster`` came from the user, and not from a file."""
    asked: frozenset[str] = frozenset()
    """The settings that the user chose. A new run refuses those that would have no effect."""

    @classmethod
    def of(
        cls,
        algo: str | type[Recipe],
        env: EnvLike,
        env_kwargs: Mapping[str, Any] | None,
        wrappers: Sequence[WrapperLike] | None,
        eval_env: EnvLike | None,
        model: ModelLike | None,
        settings: Mapping[str, object],
    ) -> "Request":
        """Check the user's arguments."""
        name, listed = name_algorithm(algo), check_wrappers(wrappers)
        checked = read_settings(name, settings)
        names_cluster = "cluster" in settings
        asked = frozenset(settings)
        return cls(name, env, env_kwargs, listed, eval_env, model, checked, names_cluster, asked)

    def code_values(self) -> dict[str, str]:
        """Return what tells the request's lambdas from others of the same name."""
        named = {"env": self.env, "eval_env": self.eval_env, "model": self.model}
        wrappers = {f"wrappers.{i}": wrapper for i, wrapper in enumerate(self.wrappers)}
        return values_inside({**named, **wrappers, **self.settings})

    def with_settings(self, **settings: object) -> "Request":
        """Return the request with these settings over its own."""
        merged = {**self.settings, **read_settings(self.algo, settings)}
        return dataclasses.replace(self, settings=merged)

    def over_config_file(self, path: StrPath) -> "Request":
        """Return the request with a file's values wherever it has none of its own."""
        content = read_json(Path(path))
        request = self.over_config(content, path)
        chosen = content.keys() & request.settings.keys()
        if "format_version" in content:  # A run or a study wrote it, with the defaults spelled out.
            chosen &= other_than_defaults(find_recipe(self.algo), request.settings)
        return dataclasses.replace(request, asked=self.asked | chosen)

    def over_config(self, content: Mapping[str, Any], path: StrPath) -> "Request":
        """As :meth:`over_config_file`, for what the file at ``path`` holds."""
        about, from_file = parse_config(content, path, self.algo)
        check_model_named(about.get("model"), self.model, f"the run of {path}")
        name = name_code(self.env)
        stored = about.get("env", name)
        env_kwargs = self.env_kwargs
        is_same_env = stored == name or (is_code(stored) and is_code(name))
        if env_kwargs is None and is_same_env and "env_kwargs" in about:
            env_kwargs = exact_values(about["env_kwargs"], about.get("env_literals", {}))
        settings = {**from_file, **self.settings}
        check_wrappers_named(about.get("wrappers", ()), self.wrappers, f"the run of {path}")
        eval_env = self.eval_env or stored_eval_env(about.get("eval_env"), f"the run of {path}")
        return dataclasses.replace(
            self, env_kwargs=env_kwargs, eval_env=eval_env, settings=settings
        )


class Plan(NamedTuple):
    """A run's config, and the environments that it can only name."""

    config: Config
    training: Environment
    evaluation: Environment
    setup: Setup | None = None
    """What a new run's settings are checked against, once more when its agent is built."""
    kinds: Sequence[str] = ()
    """The kinds of task that chose a new run's defaults."""


def plan_new_run(request: Request, init_from: StrPath | None) -> Plan:
    """Lay the request's settings over the defaults for its kind of task."""
    env_kwargs = without_numpy(check_env_kwargs(request.env_kwargs))
    stored_kwargs = as_json(env_kwargs)
    initial_config = {} if init_from is None else read_policy(init_from).config
    training = Environment(wrap(request.env, request.wrappers), env_kwargs)
    evaluation = evaluation_environment(training, request.eval_env, request.wrappers)
    task = describe_task(request.env, training)
    recipe = settle_recipe(request, task.kinds, initial_config)
    setup = Setup(
        recipe=recipe,
        asked={name: request.settings[name] for name in request.asked},
        has_own_model=request.model is not None,
        steps_in_threads=not isinstance(resolve(training.env), Source),
        initial_config=initial_config,
    )
    check_needs(setup)
    config = Config(
        run_id=uuid.uuid4().hex,
        algo=request.algo,
        env=task.name,
        env_kwargs=stored_kwargs,
        env_literals=literals_of(env_kwargs),
        wrappers=[name_code(wrapper) for wrapper in request.wrappers],
        eval_env=None if request.eval_env is None else _name(request.eval_env, evaluation),
        code_values=request.code_values(),
        model=None,  # Named once it is built.
        atari="atari" in task.kinds,
        init_from=None if init_from is None else str(init_from),
        recipe=recipe,
    )
    return Plan(config, training, evaluation, setup, task.kinds)


def settle_recipe(
    request: Request, task_kinds: Sequence[str], initial_config: Mapping[str, Any]
) -> Recipe:
    """Return a new run's settings. ``initial_config`` is that of ``init_from``, or empty."""
    settings = dict(request.settings)
    if initial_config:
        settings = {**network_settings(request.algo, initial_config), **settings}
    chosen = [kind for kind, name in _KINDS_BY_SETTING.items() if settings.get(name)]
    kinds = ["any", *task_kinds, *chosen]
    return share_out(with_defaults(find_recipe(request.algo), kinds, settings), settings)


def plan_resumed_run(request: Request, folder: RunFolder) -> Plan:
    """Take the run's own config, with those of the request's settings that may change."""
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
    if request.wrappers and len(request.wrappers) != len(config.wrappers):
        fixed["wrappers"] = config.wrappers, [name_code(each) for each in request.wrappers]
    if config.eval_env is None and request.eval_env is not None:
        fixed["eval_env"] = None, name_code(request.eval_env)
    if request.settings.get("lr_schedule") and common_setting(config.recipe, "lr_schedule"):
        kept = {k: v for k, v in request.settings.items() if k != "lr_decay"}  # As at the start.
        request = dataclasses.replace(request, settings=kept)
    for field in dataclasses.fields(config.recipe):
        if field.name in request.settings and not field.metadata["resumable"]:
            fixed[field.name] = getattr(config.recipe, field.name), request.settings[field.name]
    for name, (stored, given) in fixed.items():
        if callable(given) and isinstance(stored, str) and is_code(stored):
            if not may_be_same(stored, name_code(given)):
                _log.warning("The run's %s was %s, and this is %s.", name, stored, name_code(given))
        elif stored != given:
            raise _cannot_change(folder, name, stored, given)
    where = f"the run in {folder.path}"
    check_model_named(config.model, request.model, where)
    check_wrappers_named(config.wrappers, request.wrappers, where)

    training = Environment(wrap(recorded.as_played(request.env), request.wrappers), env_kwargs)
    eval_env = request.eval_env or stored_eval_env(config.eval_env, where)
    evaluation = evaluation_environment(training, eval_env, request.wrappers)
    if eval_env is not None:
        name = _name(eval_env, evaluation)
        if not may_be_same(str(config.eval_env), name):  # Its scores decide the best policy.
            raise _cannot_change(folder, "eval_env", config.eval_env, name)
    recorded.warn_if_other(_name(request.env, training))
    warn_of_other_wrappers(config.wrappers, request.wrappers)
    for name, values in request.code_values().items():
        if config.code_values.get(name, values) != values:
            _log.warning(
                "The run's %s had %s in it, and this has %s.",
                name,
                config.code_values[name],
                values,
            )
    recipe = dataclasses.replace(config.recipe, **request.settings)
    return Plan(dataclasses.replace(config, recipe=recipe), training, evaluation)


def _name(env: EnvLike, environment: Environment) -> str:
    return env if isinstance(env, str) else describe_task(env, environment).name


def _cannot_change(folder: RunFolder, name: str, stored: object, given: object) -> InputError:
    return InputError(
        f"--resume cannot change {name}: the run in {folder.path} has {stored!r}, got "
        f"{given!r}. Keep it, or start a new run with --init-from {folder.path}."
    )
