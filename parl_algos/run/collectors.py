"""Wire a run to collectors in other processes, on this machine or on Ray."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import Space

from parl_algos._base.machine import check_processes_fit
from parl_algos._base.messages import option
from parl_algos._base.processes import ProcessWorker
from parl_algos._base.workers import Host
from parl_algos.agents import PolicyAgent
from parl_algos.cluster.session import RayWorker, joined
from parl_algos.collect import Feed
from parl_algos.collect.hosted import Copies, HostedVectorEnv, InStepCollector, split, stop
from parl_algos.collect.run_ahead import Player, RolloutsAheadCollector, RunAheadCollector
from parl_algos.env import make_env
from parl_algos.env.lookup import resolve
from parl_algos.env.source import EnvLike, Source
from parl_algos.errors import InputError
from parl_algos.ops.backend import paddle
from parl_algos.run.build import ModelLike, build_agent, generator, import_model
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.policy_gradient import IMPALARecipe
from parl_algos.run.recipes.replay import ReplayRecipe

_USUAL_LAG = 256
# A checkpoint waits for the chunk under way, and longer ones would save next to nothing.
_LONGEST_CHUNK = 64


def share_out(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """Return a new run's recipe with a copy for each collector, unless ``num_envs`` was set."""
    if recipe.num_envs >= recipe.collectors:
        return recipe
    if "num_envs" in settings:
        raise InputError(
            f"num_envs must be at least collectors, {recipe.collectors}, got {recipe.num_envs}: "
            "it counts the copies of all collectors together"
        )
    return dataclasses.replace(recipe, num_envs=recipe.collectors)


def check_cluster(recipe: Recipe, named: bool) -> None:
    """Refuse a cluster without collectors, and an address that only a file gave."""
    if recipe.cluster is not None and not recipe.collectors:
        raise InputError(
            f"{option('cluster')} hosts collectors or seeds; add {option('collectors', 2)} or "
            f"more to a new run, or {option('seeds', [0, 1, 2])}"
        )
    check_cluster_is_named(recipe, named)


def check_cluster_is_named(recipe: Recipe, named: bool) -> None:
    """Refuse an address that only a file gave."""
    if recipe.cluster not in (None, "local") and not named:
        raise InputError(
            "the run used a cluster, and no address is contacted because a file says so. Name it "
            f"again: {option('cluster', recipe.cluster)}; or, for this machine alone, "
            f"{option('cluster', None)}"
        )


def build_with_collectors(
    recipe: Recipe,
    env: EnvLike,
    env_kwargs: Mapping[str, Any] | None,
    model: ModelLike | None,
    stack: contextlib.ExitStack,
) -> tuple[PolicyAgent, Feed]:
    """Start the collectors, which ``stack`` ends, and return the agent and its feed."""
    source = resolve(env)
    # An id that only this process has registered would mean nothing to another.
    env = source if isinstance(source, Source) else env
    if isinstance(model, str):
        import_model(model)  # A mistake shows at once, and a cluster is sent the model's package.
    copies = functools.partial(
        make_env,
        env,
        env_kwargs=env_kwargs,
        seed=int(generator(recipe.seed, "feed").integers(2**31)),
        subprocesses=recipe.subprocesses,
        threads=1,
    )
    hosted: Callable[[range], Copies] = functools.partial(Copies, copies)
    collector: Callable[..., Feed] = InStepCollector
    player = functools.partial(Player, functools.partial(_acting_agent, recipe, model), copies)
    if isinstance(recipe, ReplayRecipe):
        if recipe.dataset is not None:
            raise InputError(
                f"a run on a dataset steps no environment; leave out {option('collectors')}"
            )
        hosted = player
        collector = functools.partial(RunAheadCollector, chunk=_chunk(recipe))
    elif isinstance(recipe, IMPALARecipe):
        rollouts = (recipe.max_policy_lag + 1) // 2
        hosted = player
        collector = functools.partial(RolloutsAheadCollector, chunk=rollouts * recipe.rollout_steps)

    groups = split(_host(recipe, stack), recipe.collectors, recipe.num_envs, hosted)
    stack.callback(stop, groups)
    vector = HostedVectorEnv(groups)
    if isinstance(source, Source):
        vector.env_fns = [functools.partial(source.build, env_kwargs or {})]
    agent = build_agent(recipe, model, vector.single_observation_space, vector.single_action_space)
    feed = recipe.build_feed(agent, vector, generator(recipe.seed, "feed"), collector)
    stack.callback(feed.close)
    return agent, feed


def _host(recipe: Recipe, stack: contextlib.ExitStack) -> Host:
    if recipe.cluster in (None, "local"):
        check_processes_fit(f"collectors={recipe.collectors}", recipe.collectors)
    if recipe.cluster is None:
        return ProcessWorker
    stack.enter_context(joined(recipe.cluster))
    return RayWorker


def _chunk(recipe: ReplayRecipe) -> int:
    """Return the most steps that a collector may play on one set of weights."""
    updates = 2 * recipe.num_envs * recipe.updates_per_step  # The lag that each step adds.
    lag = recipe.max_policy_lag or max(_USUAL_LAG, math.ceil(updates))
    if lag < updates:
        raise InputError(
            f"max_policy_lag must be at least 2 * num_envs * updates_per_step, "
            f"{math.ceil(updates)}, got {lag}"
        )
    return min(int(lag / updates), _LONGEST_CHUNK)


def _acting_agent(recipe: Recipe, model: ModelLike | None, *spaces: Space) -> Any:
    paddle.set_device("cpu")  # For good: the process is a collector's own.
    return build_agent(recipe, model, *spaces)
