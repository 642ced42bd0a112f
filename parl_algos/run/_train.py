"""``train``: settle the settings, build the pieces, and hand them to the loop."""

import contextlib
import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from parl_algos._base.atomic import StrPath
from parl_algos._base.notices import once_each
from parl_algos._base.streams import forgiving_streams
from parl_algos._base.tuning import default_threads
from parl_algos._envs.atari_ids import with_fixed_frameskip
from parl_algos._envs.source import EnvLike
from parl_algos._paddle.device import resolve_device, use_device
from parl_algos._paddle.modes import training_modes
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.registry import name_algorithm, read_settings
from parl_algos._runs.code_names import may_be_same, name_code
from parl_algos._runs.config import Config
from parl_algos._runs.folder import RunFolder
from parl_algos._runs.writer import RunWriter
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Feed
from parl_algos.core import use_kernels
from parl_algos.env import make_env
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models.encoder import warn_of_large_flat_inputs
from parl_algos.run._build import ModelLike, build_agent, generator
from parl_algos.run._callbacks import Checkpoints, Curves, Evaluation, Progress
from parl_algos.run._collectors import build_with_collectors, check_cluster
from parl_algos.run._evaluate import evaluate_in_run
from parl_algos.run._loop import Callback, Run, run_loop
from parl_algos.run._match import RecordedEnv
from parl_algos.run._resume import Start, has_started, restore, take_policy
from parl_algos.run._settle import Request, new_config, resumed_config
from parl_algos.run._task import check_can_evaluate

_log = logging.getLogger(__name__)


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
    The run has gradients and float32, whichever modes Paddle is in around it.

    Args:
        algo: ``ppo``, ``a2c``, ``reinforce``, ``dqn``, ``ddpg``, ``td3`` or ``sac``; or a
            :class:`~parl_algos.run.Recipe` of your own, as its class, its ``"module:Recipe"`` or
            its registered name.
        env: An id or a factory, as :func:`~parl_algos.env.make_env` takes it.
        model: In place of the ready network: a Paddle layer, or a class or function (or its
            ``"module:name"``) that takes ``(observation_space, action_space)`` or nothing. Only
            the second kind gets its first weights from the run's seed.
        env_kwargs: For the environment's constructor: numbers, strings, lists, tuples and dicts.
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
    request = Request(algo, env, env_kwargs, model, read_settings(algo, settings))
    hooks = [_as_callback(callback) for callback in callbacks]
    if config is not None:
        request = request.over_config_file(config)
    folder = None if run_dir is None else RunFolder(run_dir)

    with forgiving_streams(), training_modes(), contextlib.ExitStack() as stack:
        stack.enter_context(once_each())
        if resume:
            if folder is None:
                raise InputError("--resume needs --run-dir, the folder of the run to go on with")
            folder.check_holds_run()
            stack.enter_context(folder.locked())
            run_config, env_kwargs = resumed_config(request, folder)
        else:
            if folder is not None:
                folder.check_is_free()
            run_config, env_kwargs = new_config(request, init_from)

        recipe = run_config.recipe
        check_cluster(recipe, "cluster" in settings)
        threads = recipe.threads or default_threads()
        stack.enter_context(use_device(resolve_device(recipe.device)))
        played = RecordedEnv(run_config.env, run_config.run_id is not None).as_played(env)
        played = with_fixed_frameskip(played)
        agent, feed = _build(run_config, played, env_kwargs, model, threads, stack)
        run_config = _with_model_name(run_config, model, agent, resume)

        start = Start()
        if resume and folder is not None and has_started(folder):
            start = restore(folder, run_config, agent, feed)
        elif source := init_from or run_config.init_from:
            take_policy(agent, source, run_config.env)
        if folder is None:
            folder = RunFolder.fresh(f"{algo}-{env if isinstance(env, str) else 'env'}")
        if not resume:
            stack.enter_context(folder.locked())
            folder.check_is_free()  # Another process may have been quicker.
        agent.run_dir = folder.path

        is_finished = feed.steps >= recipe.steps
        if not is_finished:
            run_config.write(folder.config)
        writer = RunWriter(folder, run_config, feed.steps, start.notes, start.stored_memory)
        stack.enter_context(writer)
        curves = Curves(writer, start.curves)
        evaluate = functools.partial(
            evaluate_in_run, agent, played, env_kwargs, run_config, threads
        )
        evaluation = Evaluation(writer, evaluate, start.evaluation_due)
        if not is_finished:
            # A checkpoint holds what the user's callbacks changed; an evaluation cannot cost it.
            hooks = [curves, *hooks, Checkpoints(writer, curves, feed), evaluation]
            hooks += [Progress(stack)] if progress else []
        else:
            hooks = [evaluation]  # A kill may have come during the last one.
            if progress:
                print(
                    f"{folder.path} is at step {feed.steps:,} already; a higher --steps trains on.",
                    file=sys.stderr,
                )
        stack.enter_context(use_kernels(agent.alg.model, threads))
        run = Run(agent, recipe, folder.path, feed.steps, start.seconds)
        run.losses.update(start.losses)
        run_loop(run, feed, hooks)
    return agent


def _build(
    config: Config,
    env: EnvLike,
    env_kwargs: Mapping[str, Any],
    model: ModelLike | None,
    threads: int,
    stack: contextlib.ExitStack,
) -> tuple[PolicyAgent, Feed]:
    recipe, vector = config.recipe, None
    if recipe.collectors:
        agent, feed = build_with_collectors(recipe, env, env_kwargs, model, stack)
    else:
        vector = make_env(
            env,
            recipe.num_envs,
            env_kwargs=env_kwargs,
            subprocesses=recipe.subprocesses,
            threads=threads,
        )
        stack.callback(vector.close)
        spaces = vector.single_observation_space, vector.single_action_space
        agent = build_agent(recipe, model, *spaces)
        feed = recipe.build_feed(agent, vector, generator(recipe.seed, "feed"))
        stack.callback(feed.close)
    check_can_evaluate(env, env_kwargs, vector, recipe)
    warn_of_large_flat_inputs(agent.alg.model)
    return agent, feed


def _with_model_name(
    config: Config, model: ModelLike | None, agent: PolicyAgent, resume: bool
) -> Config:
    """Record the user's network in a new run's config, or compare it with a resumed run's."""
    if model is None:
        return config
    name = name_code(model, agent.alg.model)
    if not resume:
        return dataclasses.replace(config, model=name)
    if not may_be_same(str(config.model), name):
        _log.warning("The run was trained with %s, and this is %s.", config.model, name)
    return config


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
