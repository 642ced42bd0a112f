"""``train``: settle the settings, build the pieces, and hand them to the loop."""

import contextlib
import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from parl_algos._base.atomic import StrPath
from parl_algos._base.notices import once_each
from parl_algos._base.streams import forgiving_streams
from parl_algos._base.tuning import default_threads
from parl_algos._envs.source import EnvLike
from parl_algos._envs.wrappers import WrapperLike, check_wrappers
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
from parl_algos.run._callbacks import Checkpoints, Evaluation, stored_evaluation
from parl_algos.run._collectors import build_with_collectors, check_cluster
from parl_algos.run._curves import Curves, LoggedValues
from parl_algos.run._evaluate import evaluate_in_run
from parl_algos.run._loop import Callback, Run, run_loop
from parl_algos.run._progress import Progress
from parl_algos.run._resume import Start, has_started, restore, take_policy
from parl_algos.run._settle import Plan, Request, plan_new_run, plan_resumed_run
from parl_algos.run._task import check_can_evaluate

_log = logging.getLogger(__name__)


def train(
    algo: str | type[Recipe],
    env: EnvLike,
    *,
    model: ModelLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    eval_env: EnvLike | None = None,
    callbacks: Iterable[Callback | Callable[[Run], object]] = (),
    init_from: StrPath | None = None,
    run_dir: StrPath | None = None,
    resume: bool | Literal["auto"] = False,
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
        wrappers: Classes or functions that take an environment, or their ``"module:name"``. Each
            copy is put into them in this order, in evaluation too.
        eval_env: Evaluate on this instead. It gets those of ``env_kwargs`` that it takes.
        callbacks: :class:`~parl_algos.run.Callback` objects, or functions that get the
            :class:`~parl_algos.run.Run` after each update.
        init_from: A run whose latest weights and observation statistics this one starts from.
        run_dir: The run's folder; by default a fresh one under ``runs/``.
        resume: Go on with the run in ``run_dir``. Only ``steps``, ``device``, ``threads``,
            ``cluster``, the two intervals, ``stop_at_return`` and ``log_info`` may change.
            ``"auto"`` starts a run if the folder holds none.
        config: A JSON file of settings, such as a run's ``config.json``. ``settings`` override it.
        progress: Whether to report progress, evaluations and a summary on standard error.
        **settings: The command line's flags, such as ``steps``, ``seed`` and ``num_envs``.

    Returns:
        A :class:`~parl_algos.agents.PolicyAgent`; its ``run_dir`` is the folder.

    Raises:
        UserError: An argument, a setting or the folder cannot be used. Nothing has been written.
        NonFiniteError: Something became NaN. The last good checkpoint stays.
        OSError: The disk is full. The last whole checkpoint stays.
    """
    algo = name_algorithm(algo)
    wrappers = check_wrappers(wrappers)
    request = Request(
        algo, env, env_kwargs, wrappers, eval_env, model, read_settings(algo, settings)
    )
    hooks = [_as_callback(callback) for callback in callbacks]
    if config is not None:
        request = request.over_config_file(config)
    folder = None if run_dir is None else RunFolder(run_dir)
    resumed = _folder_to_resume(resume, folder)

    with forgiving_streams(), training_modes(), once_each(), contextlib.ExitStack() as stack:
        if resumed is not None:
            stack.enter_context(resumed.locked())
            plan = plan_resumed_run(request, resumed)
        else:
            plan = plan_new_run(request, init_from)

        recipe = plan.config.recipe
        check_cluster(recipe, "cluster" in settings)
        stack.enter_context(use_device(resolve_device(recipe.device)))
        agent, feed = _build(plan, model, stack)
        plan = plan._replace(config=_with_model_name(plan.config, model, agent, bool(resumed)))

        start = Start()
        if resumed is not None and has_started(resumed):
            start = restore(resumed, plan.config, agent, feed)
        elif source := init_from or plan.config.init_from:
            take_policy(agent, source, plan.config.env)
        if folder is None:
            folder = RunFolder.fresh(f"{algo}-{env if isinstance(env, str) else 'env'}")
        if resumed is None:
            stack.enter_context(folder.locked())
            folder.check_is_free()  # Another process may have been quicker.
        agent.run_dir = folder.path
        _run(plan, folder, agent, feed, start, hooks, progress, stack)
    return agent


def _folder_to_resume(resume: object, folder: RunFolder | None) -> RunFolder | None:
    """Return ``folder`` if its run is to go on, and None if a new one may start there."""
    if isinstance(resume, str) and resume != "auto":
        raise InputError(f"resume must be True, False or 'auto', got {resume!r}")
    if folder is None:
        if resume:
            raise InputError("--resume needs --run-dir, the folder of the run to go on with")
        return None
    if folder.config.is_file() if resume == "auto" else resume:
        folder.check_holds_run()
        return folder
    folder.check_is_free()
    return None


def _build(
    plan: Plan, model: ModelLike | None, stack: contextlib.ExitStack
) -> tuple[PolicyAgent, Feed]:
    recipe, vector = plan.config.recipe, None
    if recipe.collectors:
        agent, feed = build_with_collectors(recipe, *plan.training, model, stack)
    else:
        vector = make_env(
            plan.training.env,
            recipe.num_envs,
            env_kwargs=plan.training.env_kwargs,
            subprocesses=recipe.subprocesses,
            threads=recipe.threads,
        )
        stack.callback(vector.close)
        spaces = vector.single_observation_space, vector.single_action_space
        agent = build_agent(recipe, model, *spaces)
        feed = recipe.build_feed(agent, vector, generator(recipe.seed, "feed"))
        stack.callback(feed.close)
    check_can_evaluate(plan.evaluation, vector, agent, recipe)
    warn_of_large_flat_inputs(agent.alg.model)
    return agent, feed


def _run(
    plan: Plan,
    folder: RunFolder,
    agent: PolicyAgent,
    feed: Feed,
    start: Start,
    users_hooks: list[Callback],
    progress: bool,
    stack: contextlib.ExitStack,
) -> None:
    """Open the run's files, hang the callbacks in their order, and run the loop."""
    config, recipe = plan.config, plan.config.recipe
    if feed.steps < recipe.steps:
        config.write(folder.config)
    writer = stack.enter_context(RunWriter(folder, config, feed.steps, start.notes))
    run = Run(agent, recipe, folder.path, feed.steps, start.seconds)
    run.losses.update(start.losses)
    run.evaluation = stored_evaluation(writer)

    threads = recipe.threads or default_threads()
    stack.enter_context(use_kernels(agent.alg.model, threads))
    evaluate = functools.partial(evaluate_in_run, agent, plan.evaluation, config, threads)
    hooks = [*users_hooks, LoggedValues(writer)]
    reporters = [Progress(config, writer, stack)] if progress else []
    evaluation = Evaluation(writer, evaluate, start.evaluation_due, [*hooks, *reporters])

    has_reached_target = run.has_reached_target() and writer.evaluations.last_step == run.step
    if feed.steps >= recipe.steps or has_reached_target:
        if progress:
            remedy = "--stop-at-return" if has_reached_target else "--steps"
            print(
                f"{folder.path} is at step {feed.steps:,} already; a higher {remedy} trains on.",
                file=sys.stderr,
            )
        run.stop()
        run_loop(run, feed, [evaluation])  # A kill may have come during the last one.
        return
    curves = Curves(writer, start.curves)
    # A checkpoint holds what the user's callbacks changed, and an evaluation cannot cost it.
    saving = Checkpoints(writer, curves, feed), evaluation
    run_loop(run, feed, [curves, *hooks, *saving, *reporters])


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
