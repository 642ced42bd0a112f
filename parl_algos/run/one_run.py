"""Put one run together, from its request to the end of its loop."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, cast

from parl_algos._base.files import StrPath
from parl_algos._base.machine import default_threads
from parl_algos._base.messages import forgiving_streams, once_each, option
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Feed, OfflineFeed
from parl_algos.collect.matches import is_for_two
from parl_algos.collect.self_play import Pool, SelfPlay
from parl_algos.core import use_kernels
from parl_algos.env import make_env
from parl_algos.errors import InputError
from parl_algos.models.encoder import warn_of_large_flat_inputs
from parl_algos.ops.device import resolve_device, training_modes, use_device
from parl_algos.ops.tape.tapes import telling_of_eager_code
from parl_algos.run.build import ModelLike, build_agent, generator
from parl_algos.run.callbacks import (
    Checkpoints,
    Curves,
    Evaluate,
    Evaluation,
    LoggedValues,
    check_objective,
    stored_evaluation,
)
from parl_algos.run.collectors import build_with_collectors, check_cluster
from parl_algos.run.evaluation import evaluate_in_run
from parl_algos.run.held_out import HeldOutError
from parl_algos.run.identity import another_task
from parl_algos.run.loop import Callback, Loop, Run
from parl_algos.run.optimizers import RateSchedule
from parl_algos.run.own_task import remember_task
from parl_algos.run.plan import (
    Plan,
    Start,
    has_started,
    plan_new_run,
    plan_resumed_run,
    restore,
    take_policy,
)
from parl_algos.run.progress import Progress
from parl_algos.run.rating import Snapshots
from parl_algos.run.recipes.games import SelfPlaySettings
from parl_algos.run.recipes.needs import check_needs
from parl_algos.run.recorded import (
    build_from_dataset,
    check_action_space,
    give_demos,
    start_from_demos,
)
from parl_algos.run.request import Request, stored_start
from parl_algos.run.store.changes import AgentChanges
from parl_algos.run.store.code_names import may_be_same, name_code
from parl_algos.run.store.config import Config
from parl_algos.run.store.folder import RunFolder
from parl_algos.run.store.policies import attach_run, read_policy
from parl_algos.run.store.writer import RunWriter
from parl_algos.run.task import Environment, check_can_evaluate

Resume = bool | Literal["auto"]


class OpenRun(NamedTuple):
    """A run whose files are open, and whose loop has yet to start."""

    loop: Loop
    checkpoints: Checkpoints
    progress: Progress | None
    device: str

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Put Paddle and the process into the modes that the loop needs."""
        run = self.loop.run
        with contextlib.ExitStack() as stack:
            stack.enter_context(_modes())
            stack.enter_context(use_device(self.device))
            stack.enter_context(use_kernels(run.agent.alg.model, run.settings.threads))
            if self.progress is not None:
                stack.enter_context(telling_of_eager_code(self.progress.say))
            yield


def train_one(
    request: Request,
    folder: RunFolder | None,
    resume: Resume,
    callbacks: Sequence[Callback],
    progress: bool,
    name: str = "",
) -> PolicyAgent:
    """Do what ``train`` does for one seed. A run that has others beside it has a ``name``."""
    with _modes(), contextlib.ExitStack() as stack:
        opened = open_run(request, folder, resume, callbacks, progress, stack, name=name)
        with opened.learning():
            opened.loop.run_to_end()
    return opened.loop.run.agent


def open_run(
    request: Request,
    folder: RunFolder | None,
    resume: Resume,
    callbacks: Sequence[Callback],
    progress: bool,
    stack: contextlib.ExitStack,
    *,
    name: str = "",
    collector: Callable[..., Feed] | None = None,
) -> OpenRun:
    """Build or restore a run. ``stack`` gets all that must be closed.

    ``collector`` takes the place of :class:`~parl_algos.collect.Collector`.
    """
    resumed = _folder_to_resume(resume, folder)
    with _modes(), contextlib.ExitStack() as on_device:
        if resumed is not None:
            stack.enter_context(resumed.locked())
            plan = plan_resumed_run(request, resumed)
        else:
            plan = plan_new_run(request)
        recipe = plan.config.recipe
        if plan.training is not None and plan.evaluation is not None:
            training = plan.training.played_by(recipe)
            plan = plan._replace(training=training, evaluation=plan.evaluation.played_by(recipe))
        check_cluster(recipe, request.names_cluster)
        device = resolve_device(recipe.device)
        on_device.enter_context(use_device(device))
        agent, feed = _build(plan, request.model, stack, collector)
        changes = AgentChanges(agent)
        config = _with_model_name(plan.config, request, agent, resumed)
        if recipe.schedule:
            callbacks = [RateSchedule(agent.alg, recipe.schedule), *callbacks]
        if isinstance(feed, OfflineFeed) and feed.held_out is not None:
            callbacks = [HeldOutError(feed.held_out), *callbacks]

        start = Start()
        if resumed is not None and has_started(resumed):
            start = restore(resumed, config, agent, feed, changes, request.same_task)
        elif config.init_from:
            source = request.init_from or stored_start(config.init_from, "the run")
            take_policy(agent, read_policy(source), config)
        else:
            start_from_demos(recipe, agent, progress)
        folder = folder or fresh_folder(request)
        if resumed is None:
            stack.enter_context(folder.locked())
            folder.check_is_free()  # Another process may have been quicker.
        attach_run(agent, folder.path, config.content())
        remember_task(agent, request, plan.training.env_kwargs if plan.training else {})
        plan = plan._replace(config=config)
        reported_as = name if progress else None
        parts = _hang_callbacks(
            plan, folder, agent, feed, start, changes, callbacks, reported_as, stack
        )
        return OpenRun(*parts, device)


@contextlib.contextmanager
def _modes() -> Iterator[None]:
    with forgiving_streams(), training_modes(), once_each():
        yield


def fresh_folder(request: Request) -> RunFolder:
    """Create a folder under ``runs/`` that is named after the request."""
    env = request.env if isinstance(request.env, str) else "env"
    if request.env is None:
        env = "data"
    return RunFolder.fresh(f"{request.algo}-{env}")


def check_resume(resume: object, folder: StrPath | None) -> None:
    """Refuse a ``resume`` that is none of its three values, or has no folder to go on in."""
    if isinstance(resume, str) and resume != "auto":
        raise InputError(f"resume must be True, False or 'auto', got {resume!r}")
    if resume and folder is None:
        raise InputError(
            f"{option('resume')} needs {option('run_dir')}, the folder of the run to go on with"
        )


def _folder_to_resume(resume: Resume, folder: RunFolder | None) -> RunFolder | None:
    """Return ``folder`` if its run is to go on, and None if a new one may start there."""
    if folder is None:
        return None
    if folder.config.is_file() if resume == "auto" else resume:
        folder.check_holds_run()
        return folder
    folder.check_is_free()
    if folder.seeds():
        raise InputError(
            f"{folder.path} already holds a run for each seed. Pass {option('resume', True)} to go "
            f"on with them, or choose another {option('run_dir')}."
        )
    return None


def _build(
    plan: Plan,
    model: ModelLike | None,
    stack: contextlib.ExitStack,
    collector: Callable[..., Feed] | None,
) -> tuple[PolicyAgent, Feed]:
    recipe, vector = plan.config.recipe, None
    is_played = collector is None
    if plan.training is None:
        agent, feed = build_from_dataset(recipe, model)
    elif recipe.collectors:
        agent, feed = build_with_collectors(recipe, *plan.training, model, stack)
    else:
        vector = make_env(
            plan.training.env,
            recipe.num_envs,
            seed=int(generator(recipe.seed, "feed").integers(2**31)),
            env_kwargs=plan.training.env_kwargs,
            subprocesses=recipe.subprocesses,
            threads=recipe.threads,
        )
        stack.callback(vector.close)
        spaces = vector.single_observation_space, vector.single_action_space
        agent = build_agent(recipe, model, *spaces)
        if isinstance(recipe, SelfPlaySettings) and is_for_two(vector):
            rng = generator(recipe.seed, "opponents")
            pool = Pool(agent, vector.num_envs, recipe.pool_size, recipe.pool_share, rng)
            collector = functools.partial(SelfPlay, pool=pool)
        # A user's recipe may build its feed without that argument.
        options = {} if collector is None else {"collector": collector}
        feed = recipe.build_feed(agent, vector, generator(recipe.seed, "feed"), **options)
        stack.callback(feed.close)
    if plan.setup is not None:
        check_needs(dataclasses.replace(plan.setup, agent=agent))
    check_objective(recipe, agent, isinstance(feed, SelfPlay))
    check_action_space(recipe, agent.action_space)
    if plan.evaluation is not None:
        check_can_evaluate(plan.evaluation, vector, agent, recipe)
    # A collector that was passed in steps no environment, so none can be asked about masks.
    give_demos(recipe, agent, vector if is_played else None)
    warn_of_large_flat_inputs(agent.alg.model)
    return agent, feed


def _hang_callbacks(
    plan: Plan,
    folder: RunFolder,
    agent: PolicyAgent,
    feed: Feed,
    start: Start,
    changes: AgentChanges,
    users_hooks: Sequence[Callback],
    name: str | None,
    stack: contextlib.ExitStack,
) -> tuple[Loop, Checkpoints, Progress | None]:
    """Open the run's files, and give its loop the callbacks in their order.

    Progress is reported unless ``name`` is None.
    """
    config, recipe = plan.config, plan.config.recipe
    if feed.steps < recipe.steps:
        config.write(folder.config)
    writer = stack.enter_context(
        RunWriter(folder, config, feed.steps, start.notes, start.stored_memory)
    )
    run = Run(agent, recipe, folder.path, feed.steps, start.seconds, changes)
    run.losses.update(start.losses)
    run.evaluation = stored_evaluation(writer)

    threads = recipe.threads or default_threads()
    played = cast(Environment, plan.evaluation)  # A run without one never evaluates.
    evaluate: Evaluate = functools.partial(evaluate_in_run, agent, played, config, threads)
    hooks = [*users_hooks, LoggedValues(writer)]
    if isinstance(feed, SelfPlay):
        snapshots = Snapshots(agent, feed.pool, recipe, played)
        evaluate = snapshots.with_rating(evaluate)
        hooks.append(snapshots)
    progress = None if name is None else Progress(config, writer, stack, name)
    reporters = [] if progress is None else [progress]
    evaluation = Evaluation(writer, evaluate, start.evaluation_due, [*hooks, *reporters])

    curves = Curves(writer, start.curves)
    # A checkpoint holds what the user's callbacks changed, and an evaluation cannot cost it.
    checkpoints = Checkpoints(writer, curves, feed)
    saving = checkpoints, evaluation

    has_reached_target = run.has_reached_target() and writer.evaluations.last_step == run.step
    if feed.steps >= recipe.steps or has_reached_target:
        if reporters:
            remedy = option("stop_at_return" if has_reached_target else "steps")
            print(
                f"{folder.path} is at step {feed.steps:,} already; a higher {remedy} trains on.",
                file=sys.stderr,
            )
        run.stop()
        return Loop(run, feed, saving), checkpoints, None  # A kill may have cut the last save.
    return Loop(run, feed, [curves, *hooks, *saving, *reporters]), checkpoints, progress


def _with_model_name(
    config: Config, request: Request, agent: PolicyAgent, resumed: RunFolder | None
) -> Config:
    """Record the user's network, which a lambda names only once it is built."""
    if request.model is None:
        return config
    name = name_code(request.model, agent.alg.model)
    if resumed is not None and may_be_same(str(config.model), name):
        return config
    if resumed is not None and not request.same_task:
        difference = f"its model was {config.model}, and this is {name}"
        raise another_task(f"the run in {resumed.path}", {"model": difference})
    return dataclasses.replace(config, model=name)
