"""The parts of a run that stand on recorded data: one without an environment, and ``demos``."""

import dataclasses
import sys
from typing import cast

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv

from parl_algos._base.machine import default_threads
from parl_algos._base.messages import option
from parl_algos.agents import PolicyAgent, ReplayAgent
from parl_algos.collect import Feed
from parl_algos.core import use_kernels
from parl_algos.data.logs import action_space_of, observation_space_of
from parl_algos.data.spaces import space_to_json
from parl_algos.errors import InputError
from parl_algos.run.build import ModelLike, build_agent, generator
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.data import (
    DemoSettings,
    NamedRows,
    ReplayDemoSettings,
    check_has_masks,
    read_action_space,
    read_rows,
    rows_for,
)
from parl_algos.run.recipes.registry import algorithms_with
from parl_algos.run.recipes.replay import ReplayRecipe
from parl_algos.run.request import Request


def check_needs_no_env(request: Request) -> None:
    """Refuse a new run without an environment, unless it has a data set and nothing to play."""
    if not request.settings.get("dataset"):
        raise InputError(
            f"name an environment, such as CartPole-v1, or give {option('dataset', 'FILE')}."
            f"{algorithms_with('dataset')}"
        )
    played = {
        "env_kwargs": request.env_kwargs,
        "wrappers": request.wrappers,
        "eval_env": request.eval_env,
        **{name: request.settings.get(name) for name in ("eval_every", "collectors", "her_goals")},
        **{name: request.settings.get(name) for name in ("maximize", "minimize", "log_info")},
        "stop_at_return": request.settings.get("stop_at_return") is not None,
    }
    for name in filter(played.get, played):
        raise InputError(
            f"{option(name)} needs an environment, and this run has none. Leave it out, or name "
            "one after the algorithm: a run on a data set plays it only to evaluate"
        )


def build_from_dataset(recipe: Recipe, model: ModelLike | None) -> tuple[PolicyAgent, Feed]:
    """Return the agent and the feed of a run whose spaces come from its data."""
    recipe = cast(ReplayRecipe, recipe)
    rows = read_rows("dataset", cast(str, recipe.dataset))
    action_space = read_action_space(recipe.action_space) or action_space_of(rows.action)
    agent = build_agent(recipe, model, observation_space_of(rows.obs), action_space)
    with_rows = dataclasses.replace(recipe, dataset=NamedRows.of(rows, recipe.dataset))
    return agent, with_rows.build_feed(agent, None, generator(recipe.seed, "feed"))


def check_action_space(recipe: Recipe, actual: Space) -> None:
    """Refuse an ``action_space`` that is not the environment's."""
    asked = read_action_space(recipe.action_space) if isinstance(recipe, ReplayRecipe) else None
    if asked is not None and space_to_json(asked) != space_to_json(actual):
        raise InputError(
            f"{option('action_space')} is {asked}, and the environment takes {actual}. Leave one "
            "of the two out"
        )


def check_acts_alike(of_data: Space, of_environment: Space) -> None:
    """Refuse to start from a policy whose outputs stand for other actions than they would here."""
    if space_to_json(of_data) != space_to_json(of_environment):
        raise InputError(
            f"the policy of {option('init_from')} acts in its data's {of_data}, so its actions "
            f"would be stretched to {of_environment}. Train it with the environment, or with that "
            f"{option('action_space')}; or give its data as {option('demos')}"
        )


def give_demos(recipe: Recipe, agent: PolicyAgent, env: VectorEnv | None) -> None:
    """Have the agent observe the recipe's ``demos``, if it has any."""
    if not isinstance(recipe, DemoSettings) or recipe.demos is None:
        return
    strict = vars(recipe).get("strict_rows", True)
    rows = rows_for(agent, env, "demos", recipe.demos, strict=strict)
    if recipe.clip_rewards:
        rows = rows._replace(reward=np.sign(rows.reward))
    if isinstance(agent, ReplayAgent) and isinstance(recipe, ReplayDemoSettings):
        if strict and env is not None:
            check_has_masks(agent, env, rows, recipe.demos)
        agent.observe_demos(rows, strict_rows=strict, half_life=recipe.demo_half_life)
    else:
        agent.observe_demos(rows, strict_rows=strict)


def start_from_demos(recipe: Recipe, agent: PolicyAgent, progress: bool) -> None:
    """Have a new run's agent learn from any ``demos``, before it takes its first step."""
    if not isinstance(recipe, DemoSettings) or recipe.demos is None:
        return
    if progress:
        print(f"Learning from the demos, for {recipe.demo_updates:,} updates", file=sys.stderr)
    with use_kernels(agent.alg.model, recipe.threads or default_threads()):
        agent.learn_from_demos(recipe.demo_updates)
