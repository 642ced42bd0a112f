"""Settle the settings: a new run's from its task's defaults, a resumed run's from its file."""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from parl_algos._base.spelling import option
from parl_algos._envs.source import EnvLike, Source, check_env_kwargs, resolve
from parl_algos._envs.wrappers import as_resumed, wrap
from parl_algos._recipes.base import Recipe, common_setting, with_defaults
from parl_algos._recipes.needs import Setup, check_needs
from parl_algos._recipes.registry import find_recipe, same_algorithm
from parl_algos._runs.code_names import is_code, name_code
from parl_algos._runs.config import Config, check_wrappers_named, network_settings, read_json
from parl_algos._runs.env_kwargs import as_json, exact_values, literals_of, without_numpy
from parl_algos._runs.folder import RunFolder
from parl_algos._runs.policies import name_start, read_policy
from parl_algos.errors import InputError
from parl_algos.run._build import check_model_named
from parl_algos.run._collectors import share_out
from parl_algos.run._environments import Environment, evaluation_environment
from parl_algos.run._identity import another_task
from parl_algos.run._match import RecordedEnv
from parl_algos.run._request import Request
from parl_algos.run._task import describe_task

_KINDS_BY_SETTING = {"recurrent": "recurrent", "hindsight": "her_goals", "dataset": "dataset"}
OBJECTIVES = ("maximize", "minimize")


class Plan(NamedTuple):
    """A run's config, and the environments that it can only name."""

    config: Config
    training: Environment
    evaluation: Environment
    setup: Setup | None = None
    """What a new run's settings are checked against, once more when its agent is built."""
    kinds: Sequence[str] = ()
    """The kinds of task that chose a new run's defaults."""


def plan_new_run(request: Request) -> Plan:
    """Lay the request's settings over the defaults for its kind of task."""
    init_from = request.init_from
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
        code_values=request.code.hashes(task.name),
        model=None,  # Named once it is built.
        atari="atari" in task.kinds,
        init_from=None if init_from is None else name_start(init_from),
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
    kinds = ["any", *task_kinds, *chosen, *(["init_from"] if initial_config else [])]
    return share_out(with_defaults(find_recipe(request.algo), kinds, settings), settings)


def plan_resumed_run(request: Request, folder: RunFolder) -> Plan:
    """Take the run's own config, with those of the request's settings that may change."""
    stored = read_json(folder.config)
    stored_algo = str(stored.get("algo", request.algo))
    if not same_algorithm(stored_algo, request.algo):
        raise _cannot_change(folder, "algo", stored_algo, request.algo)
    config = Config.parse(stored, folder.config, request.algo)
    where = f"the run in {folder.path}"
    recipe = _resumed_recipe(request, config.recipe, folder)
    if config.model is None and request.model is not None:
        raise _cannot_change(folder, "model", None, name_code(request.model))
    check_model_named(config.model, request.model, where)
    check_wrappers_named(config.wrappers, request.wrappers, where)
    _check_same_start(request, config, folder)
    request = request.with_stored_eval_env(config.eval_env, where)

    if request.env_kwargs is None:
        env_kwargs = exact_values(config.env_kwargs, config.env_literals)
    else:
        env_kwargs = without_numpy(check_env_kwargs(request.env_kwargs))
    recorded = RecordedEnv(config.env, config.run_id is not None)
    wrapped = wrap(recorded.as_played(request.env), request.wrappers)
    training = Environment(as_resumed(wrapped), env_kwargs)
    evaluation = evaluation_environment(training, request.eval_env, request.wrappers)
    evaluation = evaluation._replace(env=as_resumed(evaluation.env))
    given = dataclasses.replace(
        config,
        env=_name(request.env, training),
        env_kwargs=as_json(env_kwargs),
        env_literals=literals_of(env_kwargs),
        wrappers=[name_code(wrapper) for wrapper in request.wrappers],
        eval_env=None if request.eval_env is None else _name(request.eval_env, evaluation),
        recipe=recipe,
    )
    differences = request.code.differences(stored, given.content())
    if differences and not request.same_task:
        raise another_task(where, differences)
    # A name that is only spelled otherwise stays, so that the run stays with its other seeds.
    resumed = given if differences else dataclasses.replace(config, recipe=recipe)
    resumed = dataclasses.replace(resumed, code_values=request.code.hashes(resumed.env))
    return Plan(resumed, training, evaluation)


def _resumed_recipe(request: Request, stored: Recipe, folder: RunFolder) -> Recipe:
    """Return the run's settings under the request's, and refuse any that cannot change."""
    settings = dict(request.settings)
    if settings.get("lr_schedule") and common_setting(stored, "lr_schedule"):
        settings.pop("lr_decay", None)  # As at the start.
    if any(settings.get(name) for name in OBJECTIVES):
        settings = dict.fromkeys(OBJECTIVES) | settings
    for field in dataclasses.fields(stored):
        if field.name not in settings or field.metadata["resumable"] or field.name in OBJECTIVES:
            continue
        before = getattr(stored, field.name)
        given = settings[field.name]
        is_users_code = callable(given) and is_code(str(before))  # It is compared with the task.
        if before != given and not is_users_code:
            shown = name_code(given) if callable(given) else given
            raise _cannot_change(folder, field.name, before, shown)
    return dataclasses.replace(stored, **settings)


def _check_same_start(request: Request, config: Config, folder: RunFolder) -> None:
    """Refuse an ``init_from`` that the run did not start from, since it goes on from its own."""
    if request.init_from is None:
        return
    given = name_start(request.init_from)
    if config.init_from is None or _absolute(config.init_from) != _absolute(given):
        raise _cannot_change(folder, "init_from", config.init_from, given)


def _absolute(path: str) -> Path:
    return Path(path).expanduser().resolve()


def _name(env: EnvLike, environment: Environment) -> str:
    return env if isinstance(env, str) else describe_task(env, environment).name


def _cannot_change(folder: RunFolder, name: str, stored: object, given: object) -> InputError:
    remedy = "Leave it out" if name == "init_from" else "Keep it"
    return InputError(
        f"{option('resume')} cannot change {name}: the run in {folder.path} has {stored!r}, got "
        f"{given!r}. {remedy}, or start a new run with {option('init_from', str(folder.path))}."
    )
