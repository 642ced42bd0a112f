"""How a run starts: a new one from its task's defaults, and a resumed one from its folder."""

import dataclasses
import logging
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.spaces import flatdim

from parl_algos._base.messages import option
from parl_algos._base.nest import State
from parl_algos._base.state_files import load_all_or_nothing
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Feed
from parl_algos.collect.stream_feed import StreamFeed
from parl_algos.data.spaces import space_from_json
from parl_algos.env.lookup import as_resumed, resolve, wrap
from parl_algos.env.source import EnvLike, Source, check_env_kwargs, is_env_object
from parl_algos.errors import InputError
from parl_algos.run.build import check_model_named
from parl_algos.run.collectors import share_out
from parl_algos.run.identity import TASK_KEYS, another_task, other_arguments
from parl_algos.run.recipes.base import Recipe, with_defaults
from parl_algos.run.recipes.games import check_can_train_on_a_game
from parl_algos.run.recipes.needs import Setup, check_needs
from parl_algos.run.recipes.registry import find_recipe, same_algorithm
from parl_algos.run.recorded import check_acts_alike, check_needs_no_env
from parl_algos.run.request import Request
from parl_algos.run.store.changes import AgentChanges, check_nothing_left_out
from parl_algos.run.store.code_names import NO_ENV, is_code, may_be_same, name_code
from parl_algos.run.store.config import (
    Config,
    as_json,
    check_wrappers_named,
    exact_values,
    literals_of,
    network_settings,
    read_json,
    with_older_defaults,
    without_numpy,
    without_plain_values,
)
from parl_algos.run.store.folder import RunFolder
from parl_algos.run.store.policies import StoredPolicy, name_start, read_policy
from parl_algos.run.store.writer import StoredMemory
from parl_algos.run.task import (
    PLANT,
    Environment,
    RecordedEnv,
    Task,
    check_spaces_match,
    describe_task,
    evaluation_environment,
    is_same_environment,
    other_bounds,
)

_KINDS_BY_SETTING = {
    "recurrent": "recurrent",
    "hindsight": "her_goals",
    "dataset": "dataset",
    "demos": "demos",
}
OBJECTIVES = ("maximize", "minimize")

_log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """A run's config, and the environments that it can only name."""

    config: Config
    training: Environment | None
    """None, as is the next, in a run that has only a data set."""
    evaluation: Environment | None
    setup: Setup | None = None
    """What a new run's settings are checked against, once more when its agent is built."""
    task: Task | None = None
    """What chose a new run's defaults."""


def plan_new_run(request: Request) -> Plan:
    """Lay the request's settings over the defaults for its kind of task."""
    init_from = request.init_from
    env_kwargs = without_numpy(check_env_kwargs(request.env_kwargs))
    stored_kwargs = as_json(env_kwargs)
    initial_config = {} if init_from is None else read_policy(init_from).config
    training = evaluation = None
    if request.env is None:
        check_needs_no_env(request)
        request = request.with_settings(eval_every=0)
        task = Task(NO_ENV, ["no_env"])
    else:
        training = Environment(wrap(request.env, request.wrappers), env_kwargs)
        evaluation = evaluation_environment(training, request.eval_env, request.wrappers)
        task = describe_task(request.env, training)
    recipe = settle_recipe(request, task, initial_config)
    if "game" in task.kinds:
        check_can_train_on_a_game(recipe)
    setup = Setup(
        recipe=recipe,
        asked={name: request.settings[name] for name in request.asked},
        has_own_model=request.model is not None,
        steps_in_threads=training is not None and not isinstance(resolve(training.env), Source),
        kinds=task.kinds,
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
    return Plan(config, training, evaluation, setup, task)


def settle_recipe(request: Request, task: Task, initial_config: Mapping[str, Any]) -> Recipe:
    """Return a new run's settings. ``initial_config`` is that of ``init_from``, or empty."""
    settings = dict(request.settings)
    if initial_config:
        settings = {**network_settings(request.algo, initial_config), **settings}
    chosen = [kind for kind, name in _KINDS_BY_SETTING.items() if settings.get(name)]
    kinds = ["any", *task.kinds, *chosen, *(["init_from"] if initial_config else [])]
    if task.copies is None:
        return share_out(with_defaults(find_recipe(request.algo), kinds, settings), settings)
    settings = _with_own_copies(request, task, settings)
    return with_defaults(find_recipe(request.algo), kinds, settings, follows_copies=True)


def _with_own_copies(request: Request, task: Task, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a run on an object or a batched simulator, which are as they come."""
    what = "an environment that is made already" if is_env_object(request.env) else task.name
    for name in ("subprocesses", "collectors"):
        if settings.get(name):
            raise InputError(
                f"{option(name)} is for copies that the run makes one by one, and {what} is "
                "stepped as it is, in this process. Leave it out."
            )
    if not task.is_resizable and settings.get("num_envs", task.copies) != task.copies:
        raise InputError(
            f"{option('num_envs', settings['num_envs'])} cannot be had: {what} has {task.copies} "
            "by itself. Leave it out, or give env as a class or function; that of a batched "
            "simulator must take num_envs."
        )
    own: dict[str, Any] = {}
    if not task.is_resizable or task.copies != 1:
        own["num_envs"] = task.copies
    if is_env_object(request.env) and request.eval_env is None:
        own["eval_every"] = 0
    return {**own, **settings}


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
    training = evaluation = None
    if request.env is None:
        if config.env != NO_ENV:
            raise _cannot_change(folder, "env", config.env, None)
        check_needs_no_env(request.with_settings(dataset=vars(recipe)["dataset"]))
    else:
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
    if settings.get("lr_schedule") and stored.lr_schedule:
        settings.pop("lr_decay", None)  # As at the start.
    if any(settings.get(name) for name in OBJECTIVES):
        settings = dict.fromkeys(OBJECTIVES) | settings
    for field in dataclasses.fields(stored):
        if field.name not in settings or field.metadata["resumable"] or field.name in OBJECTIVES:
            continue
        before = vars(stored)[field.name]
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


def _name(env: EnvLike | None, environment: Environment | None) -> str:
    if env is None or environment is None:
        return NO_ENV
    return env if isinstance(env, str) else describe_task(env, environment).name


def _cannot_change(folder: RunFolder, name: str, stored: object, given: object) -> InputError:
    remedy = "Leave it out" if name == "init_from" else "Keep it"
    return InputError(
        f"{option('resume')} cannot change {name}: the run in {folder.path} has {stored!r}, got "
        f"{given!r}. {remedy}, or start a new run with {option('init_from', str(folder.path))}."
    )


class Start(NamedTuple):
    """What a run's loop and files go on from. The defaults are those of a new run."""

    seconds: float = 0.0
    losses: Mapping[str, float] = {}
    curves: Mapping[str, Any] = {}
    evaluation_due: bool = False
    notes: Mapping[str, Any] = {}
    stored_memory: StoredMemory | None = None


def has_started(folder: RunFolder) -> bool:
    """Say whether there is anything to resume. A kill may come before the first checkpoint."""
    has_curve = folder.metrics.exists() and len(folder.metrics.read_bytes().splitlines()) > 1
    return bool(folder.numbered()) or has_curve


def restore(
    folder: RunFolder,
    config: Config,
    agent: PolicyAgent,
    feed: Feed,
    changes: AgentChanges,
    same_task: bool,
) -> Start:
    """Load the latest whole checkpoint into ``agent`` and ``feed``.

    One that was trained on another task is refused, unless the user says it is the ``same_task``.
    """
    stored_memory = StoredMemory(folder)
    spaces = agent.observation_space, agent.action_space
    where = f"the run in {folder.path}"

    def load_memory(state: State) -> None:
        trained = [space_from_json(space) for space in state["spaces"]]
        check_spaces_match(trained, spaces)
        _check_same_driver(state["feed"], feed, where)
        if not same_task and (difference := other_bounds(trained, spaces)):
            raise another_task(where, {"env": difference})
        if agent.memory is not None:
            stored_memory.load(agent.memory, state)

    # Only reading its parts tells whether a checkpoint is whole.
    state = folder.load_latest(use=load_memory)
    step, notes = state["step"], folder.notes_of(state["step"])
    then = with_older_defaults(type(config.recipe), without_plain_values(notes.get("settings", {})))
    now = config.fixed_settings()
    if not same_task and (edits := _task_edits(then, now)):
        raise another_task(where, edits)
    if "settings" in notes:
        _warn_of_edits(folder, then, now)
    changes.apply(state.get("changes", {}))
    load_all_or_nothing(agent, state["agent"], folder.path)
    check_nothing_left_out(agent, state)
    feed.load_state_dict(state["feed"])
    folder.set_aside_after(step)
    is_due = state.get("evaluation_due", step >= config.recipe.steps)
    return Start(
        seconds=state["seconds"],
        losses=state.get("losses", {}),
        curves=state.get("curves", {}),
        evaluation_due=is_due and config.recipe.eval_every > 0,
        notes=notes,
        stored_memory=stored_memory,
    )


def _check_same_driver(stored_feed: State, feed: Feed, where: str) -> None:
    """Refuse to go on by ``train`` with a ``Learner``'s run, or the other way round."""
    was_learner = "streams" in stored_feed
    if was_learner != isinstance(feed, StreamFeed):
        driver = "a Learner" if was_learner else "train"
        raise InputError(
            f"{where} was made by {driver}, and only that can go on with it. To take its policy, "
            f"start a new run with {option('init_from')} set to this one."
        )


def take_policy(agent: PolicyAgent, policy: StoredPolicy, config: Config) -> None:
    """Give ``agent`` the weights and the statistics of another run."""
    spaces = agent.observation_space, agent.action_space
    try:
        agent.start_from(policy.agent)
    except InputError as error:
        cause = _why_it_does_not_fit(policy, config.algo, spaces) or error
        raise InputError(f"the policy of {option('init_from')} does not fit: {cause}") from error
    if policy.config.get("env") == NO_ENV != config.env:
        check_acts_alike(policy.spaces[1], agent.action_space)
    _warn_of_transfer(policy, config, spaces)


def _why_it_does_not_fit(policy: StoredPolicy, algo: str, spaces: Sequence[Space]) -> str | None:
    """Name the cause behind weights of other shapes, if it is other spaces or another algorithm."""
    # Spaces come first: some algorithms share a network, but no network fits other spaces.
    for name, then, now in zip(("observations", "actions"), policy.spaces, spaces, strict=True):
        if type(then) is not type(now) or flatdim(then) != flatdim(now):
            return f"its {name} are {then!s:.200}, and this task has {now!s:.200}"
    if policy.config.get("algo", algo) != algo:
        return (
            f"it is of {policy.config['algo']}, whose network is not that of {algo}. Go on with "
            f"the same algorithm; or record episodes of it, and give those as {option('demos')}"
        )
    return None


def _warn_of_transfer(policy: StoredPolicy, config: Config, spaces: Sequence[Space]) -> None:
    """Name what is new to the policy. A new task is what ``init_from`` is for, so it is allowed."""
    trained_on = policy.config.get("env", config.env)
    are_both_played = {trained_on, config.env}.isdisjoint((NO_ENV, PLANT))
    if are_both_played and not is_same_environment(trained_on, config.env):
        _log.warning("The first policy was trained on %s, and this is %s.", trained_on, config.env)
    wrappers = policy.config.get("wrappers", [])
    if len(wrappers) != len(config.wrappers) or not all(
        map(may_be_same, wrappers, config.wrappers)
    ):
        _log.warning(
            "The first policy was trained with the wrappers [%s], and these are [%s].",
            ", ".join(wrappers),
            ", ".join(config.wrappers),
        )
    if difference := other_bounds(policy.spaces, spaces):
        _log.warning("The first policy meets other bounds or types: %s.", difference)


def _task_edits(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Say how config.json has another task than a checkpoint was trained on."""
    edits = {}
    if "env" in then and not is_same_environment(then["env"], now["env"]):
        edits["env"] = f"its env was {then['env']}, and config.json has {now['env']}"
    if keys := other_arguments(then.get("env_kwargs", now["env_kwargs"]), now["env_kwargs"]):
        edits["env_kwargs"] = f"the env_kwargs in config.json have changed in {keys}"
    return edits


def _warn_of_edits(folder: RunFolder, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name, before in then.items():
        is_settled = name in (*TASK_KEYS, *OBJECTIVES) or is_code(str(before))
        if name in now and not is_settled and repr(before) != repr(now[name]):
            _log.warning(
                "%s has %s=%r, but the run was trained with %r until now.",
                folder.config,
                name,
                now[name],
                before,
            )
