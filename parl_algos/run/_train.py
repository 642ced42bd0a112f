"""``train``: settle the settings, build the pieces, and hand them to the loop."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from parl_algos._base.atomic import StrPath
from parl_algos._base.restore import load_all_or_nothing
from parl_algos._base.tuning import default_threads
from parl_algos._envs.source import EnvLike, check_env_kwargs
from parl_algos._envs.spaces import space_to_json
from parl_algos._paddle.device import resolve_device, use_device
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.registry import name_algorithm, read_settings
from parl_algos._runs.config import Config, read_config_file, storable
from parl_algos._runs.folder import RunFolder
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Feed
from parl_algos.core import use_kernels
from parl_algos.env import is_atari, make_env
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run._build import ModelLike, build_agent, check_model_named, generator, label
from parl_algos.run._callbacks import Checkpoints, Curves, Evaluation, Progress
from parl_algos.run._collectors import build_with_collectors, check_cluster, share_out
from parl_algos.run._evaluate import play
from parl_algos.run._load import read_policy
from parl_algos.run._loop import Callback, Run, run_loop
from parl_algos.run._settle import inherited_settings, new_recipe, resumed_config


def train(
    algo: str | type[Recipe],
    env: EnvLike,
    *,
    model: ModelLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    callbacks: Iterable[Callback | Callable[[Run], object]] = (),
    init_from: StrPath | None = None,
    run_dir: StrPath | None = None,
    resume: bool = False,
    config: StrPath | None = None,
    progress: bool = True,
    **settings: object,
) -> PolicyAgent:
    """Train an agent, keep the run in a folder, and return the agent.

    Ctrl-C and SIGTERM save a checkpoint, and then raise ``KeyboardInterrupt`` or ``SystemExit``.

    Args:
        algo: ``ppo``, ``a2c``, ``reinforce``, ``ddpg``, ``td3`` or ``sac``; or a
            :class:`~parl_algos.run.Recipe` of your own, as its class, its ``"module:Recipe"`` or
            its registered name.
        env: An id or a factory, as :func:`~parl_algos.env.make_env` takes it.
        model: In place of the ready network: a Paddle layer, or a class or function (or its
            ``"module:name"``) that takes ``(observation_space, action_space)`` or nothing. Only
            the second kind gets its first weights from the run's seed.
        env_kwargs: JSON values for the environment's constructor.
        callbacks: :class:`~parl_algos.run.Callback` objects, or functions that get the
            :class:`~parl_algos.run.Run` after each update.
        init_from: A run whose latest weights and observation statistics this one starts from.
        run_dir: The run's folder; by default a fresh one under ``runs/``.
        resume: Go on with the run in ``run_dir``. Only ``steps``, ``device``, ``threads``,
            ``cluster`` and the two intervals may change.
        config: A JSON file of settings, such as a run's ``config.json``. ``settings`` override it.
        progress: Whether to show a bar on standard error.
        **settings: The command line's flags, such as ``steps``, ``seed`` and ``num_envs``.

    Returns:
        A :class:`~parl_algos.agents.PolicyAgent`; its ``run_dir`` is the folder.

    Raises:
        UserError: An argument, a setting or the folder cannot be used. Nothing has been written.
        NonFiniteError: Something became NaN. The last good checkpoint stays.
        OSError: The disk is full. The last whole checkpoint stays.
    """
    algo = name_algorithm(algo)
    settings = read_settings(algo, settings)
    hooks = [_as_callback(callback) for callback in callbacks]
    names_cluster = "cluster" in settings
    if config is not None:
        about, from_file = read_config_file(config, algo)
        check_model_named(about.get("model"), model, f"the run of {config}")
        settings = {**from_file, **settings}
        if env_kwargs is None and about.get("env", label(env)) == label(env):
            env_kwargs = about.get("env_kwargs")
    folder = None if run_dir is None else RunFolder(run_dir)

    with contextlib.ExitStack() as stack:
        if resume:
            if folder is None:
                raise InputError("--resume needs --run-dir, the folder of the run to go on with")
            folder.check_holds_run()
            stack.enter_context(folder.locked())
            run_config = resumed_config(folder, algo, env, env_kwargs, model, settings)
            env_kwargs = run_config.env_kwargs if env_kwargs is None else env_kwargs
        else:
            if folder is not None:
                folder.check_is_free()
            env_kwargs = check_env_kwargs(env_kwargs)
            settings = {**inherited_settings(algo, init_from), **settings}
            stored, atari = storable(env_kwargs), is_atari(env, env_kwargs)
            recipe = share_out(new_recipe(algo, env, env_kwargs, atari, settings), settings)
            start = None if init_from is None else str(init_from)
            run_config = Config(algo, label(env), stored, label(model), atari, start, recipe)

        recipe = run_config.recipe
        check_cluster(recipe, names_cluster)
        threads = recipe.threads or default_threads()
        stack.enter_context(use_device(resolve_device(recipe.device)))
        agent, feed = _build(run_config, env, env_kwargs, model, threads, stack)

        # A run that was killed before its first checkpoint simply starts again.
        restores = resume and folder is not None and not _is_unstarted(folder)
        if not restores and (source := init_from or run_config.init_from):
            _take_policy(agent, source)
        if folder is None:
            folder = RunFolder.fresh(f"{algo}-{env if isinstance(env, str) else 'env'}")
        if not resume:
            stack.enter_context(folder.locked())
            folder.check_is_free()  # Another process may have been quicker.
        seconds = _restore(folder, agent, feed) if restores else 0.0
        agent.run_dir = folder.path
        if feed.steps >= recipe.steps:
            if progress:
                print(
                    f"{folder.path} is at step {feed.steps:,} already; a higher --steps trains on.",
                    file=sys.stderr,
                )
            return agent

        run_config.write(folder.config)
        curves = Curves(folder, feed.steps, stack)
        evaluation_seed = int(generator(recipe.seed, "evaluation").integers(2**31))
        evaluate = functools.partial(
            play,
            agent,
            env,
            env_kwargs,
            recipe.eval_episodes,
            evaluation_seed,
            not run_config.atari,
            threads,
        )
        # A checkpoint holds what the user's callbacks changed, and an evaluation cannot cost it.
        saving = Checkpoints(folder, curves, feed), Evaluation(folder, curves, evaluate)
        hooks = [curves, *hooks, *saving]
        stack.enter_context(use_kernels(agent.alg.model, threads))
        run = Run(agent, recipe, folder.path, feed.steps, seconds)
        run_loop(run, feed, [*hooks, Progress(stack)] if progress else hooks)
    return agent


def _build(
    config: Config,
    env: EnvLike,
    env_kwargs: Mapping[str, Any] | None,
    model: ModelLike | None,
    threads: int,
    stack: contextlib.ExitStack,
) -> tuple[PolicyAgent, Feed]:
    recipe = config.recipe
    if recipe.collectors:
        return build_with_collectors(recipe, env, env_kwargs, model, stack)
    vector = make_env(
        env,
        recipe.num_envs,
        env_kwargs=env_kwargs,
        subprocesses=recipe.subprocesses,
        threads=threads,
    )
    stack.callback(vector.close)
    agent = build_agent(recipe, model, vector.single_observation_space, vector.single_action_space)
    feed = recipe.build_feed(agent, vector, generator(recipe.seed, "feed"))
    stack.callback(feed.close)
    return agent, feed


def _is_unstarted(folder: RunFolder) -> bool:
    has_curve = folder.metrics.exists() and len(folder.metrics.read_bytes().splitlines()) > 1
    return not folder.numbered() and not has_curve


def _restore(folder: RunFolder, agent: PolicyAgent, feed: Feed) -> float:
    """Load the latest whole checkpoint, and return the seconds trained until then."""
    state = folder.load_latest()
    spaces = agent.observation_space, agent.action_space
    if [space_to_json(space) for space in spaces] != state["spaces"]:
        raise InputError(
            f"the run in {folder.path} had other spaces than this environment's, {spaces[0]} and "
            f"{spaces[1]}; resume it with the environment that it was started with"
        )
    load_all_or_nothing(agent, state["agent"], folder.path)
    if agent.memory is not None:
        agent.memory.load_state_dict(state["memory"])
    feed.load_state_dict(state["feed"])
    folder.set_aside_after(state["step"])
    return state["seconds"]


def _take_policy(agent: PolicyAgent, run_dir: StrPath) -> None:
    state = read_policy(RunFolder(run_dir), "latest")["agent"]
    agent.as_actor().observations.load_state_dict(state["observations"])
    agent.set_weights(state["algorithm"]["model"])
    if hasattr(agent.alg, "sync_target"):
        agent.alg.sync_target(decay=0)


@dataclasses.dataclass
class _Function(Callback):
    function: Callable[[Run], object]

    def on_update(self, run: Run) -> None:
        self.function(run)


def _as_callback(callback: object) -> Callback:
    if isinstance(callback, Callback):
        return callback
    if not callable(callback) or isinstance(callback, type):
        raise InputTypeError(
            f"each of callbacks must be a Callback or a function, got {callback!r}"
        )
    return _Function(callback)
