"""Try an environment before a run: what kind of task it is, and whether it can be evaluated."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import spaces
from gymnasium.vector import VectorEnv

from parl_algos._base.nest import leaves
from parl_algos._base.spaces import nest_of_space
from parl_algos._envs.copies import is_same_env
from parl_algos._envs.source import EnvLike, Source, resolve
from parl_algos._recipes.base import Recipe
from parl_algos.errors import InputError
from parl_algos.run._match import name_env

_log = logging.getLogger(__name__)
# The kinds of task that show in the modules of an environment's classes.
_FAMILIES = {"classic": "envs.classic_control", "box2d": "envs.box2d", "mujoco": "mujoco"}
_ATARI_SCREEN = (210, 160)


class Task(NamedTuple):
    """An environment's recorded name, and the kinds of task that choose a recipe's defaults."""

    name: str
    kinds: list[str]


def describe_task(env: EnvLike, env_kwargs: Mapping[str, Any]) -> Task:
    """Make one copy, unless ``env`` names an Atari game, and say what it is."""
    source = resolve(env)
    if not isinstance(source, Source):
        return Task(str(env), ["atari"])
    with contextlib.closing(source.build(env_kwargs)) as trial:
        name, inner = name_env(env, trial), trial.unwrapped
        if hasattr(inner, "ale"):
            if (trial.observation_space.shape or ())[:2] == _ATARI_SCREEN:
                _log.warning(
                    "This game gives single raw screens, in which no motion shows. Its bare name, "
                    "such as 'Pong', gives the usual stack of small grey frames."
                )
            return Task(name, ["atari"])
        action_parts = leaves(nest_of_space(trial.action_space))
    is_continuous = any(isinstance(part, spaces.Box) for part in action_parts)
    modules = [kind.__module__ for kind in type(inner).__mro__]
    families = [kind for kind, word in _FAMILIES.items() if any(word in each for each in modules)]
    return Task(name, ["continuous", *families] if is_continuous else families)


def check_can_evaluate(
    env: EnvLike, env_kwargs: Mapping[str, Any], training: VectorEnv | None, recipe: Recipe
) -> None:
    """Refuse a run whose evaluations would not get a copy of their own beside ``training``."""
    source = resolve(env)
    if not recipe.eval_every or not isinstance(source, Source):
        return
    remedy = "Pass eval_every=0 (--eval-every 0), and evaluate after the run"
    try:
        extra = source.build(env_kwargs)
    except Exception as error:
        raise InputError(
            f"evaluation needs a copy of {source.name} beside those that train, and making it "
            f"failed ({type(error).__name__}: {error}). {remedy}."
        ) from error
    if not any(is_same_env(extra, copy) for copy in getattr(training, "envs", ())):
        extra.close()
    elif recipe.eval_every < recipe.steps:  # One evaluation at the very end disturbs nothing.
        raise InputError(
            "env returned the same object twice, so evaluation would step the copy that trains. "
            f"It must make a new environment each time, as `lambda: MyEnv()` does. Or: {remedy}."
        )
