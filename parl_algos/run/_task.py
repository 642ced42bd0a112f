"""Try an environment before a run: what kind of task it is, and whether it can be evaluated."""

import contextlib
import logging
import re
from typing import NamedTuple

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from parl_algos._base.nest import leaves
from parl_algos._base.spaces import nest_of_space
from parl_algos._envs.copies import is_same_env
from parl_algos._envs.legacy_gym import all_layers
from parl_algos._envs.source import EnvLike, Source, resolve
from parl_algos._recipes.base import Recipe
from parl_algos.agents import PolicyAgent
from parl_algos.env import make_env
from parl_algos.errors import InputError, UserError
from parl_algos.run._environments import Environment
from parl_algos.run._match import check_can_play, name_env

_log = logging.getLogger(__name__)
# The kinds of task that have tuned recipes, by their package in Gymnasium or in gym.
_FAMILIES = {"classic_control": "classic", "box2d": "box2d", "mujoco": "mujoco"}
_BUILT_IN_CLASS = re.compile(r"(?:gymnasium|gym)\.envs\.(?P<package>\w+)\.")
# What `make` adds by itself, and what changes no observation, action or reward.
_HARMLESS_LAYERS = (
    "LegacyGymAdapter",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "TimeLimit",
)
_ATARI_SCREEN = (210, 160)


class Task(NamedTuple):
    """An environment's recorded name, and the kinds of task that choose a recipe's defaults."""

    name: str
    kinds: list[str]


def describe_task(env: EnvLike, environment: Environment) -> Task:
    """Say what ``env`` is, from one copy of the ``environment`` that it stands for."""
    source, env_kwargs = resolve(environment.env), environment.env_kwargs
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
        tuned_kinds = _tuned_kinds(trial)
    is_continuous = any(isinstance(part, spaces.Box) for part in action_parts)
    return Task(name, ["continuous" if is_continuous else "discrete", *tuned_kinds])


def _tuned_kinds(env: gymnasium.Env) -> list[str]:
    """Return the family of one of Gymnasium's own tasks. A subclass of one is the user's task."""
    *wrappers, task = all_layers(env)
    built_in = _BUILT_IN_CLASS.match(type(task).__module__)
    if built_in is None or built_in["package"] not in _FAMILIES:
        return []
    family = _FAMILIES[built_in["package"]]
    is_wrapped = any(type(wrapper).__name__ not in _HARMLESS_LAYERS for wrapper in wrappers)
    return [family] if is_wrapped or has_other_arguments(task.spec) else [family, "benchmark"]


def has_other_arguments(spec: EnvSpec | None) -> bool:
    """Say whether an environment is anything but a registered id as it was registered."""
    registered = None if spec is None else gymnasium.registry.get(spec.id)
    if spec is None or registered is None:
        return True
    given = {key: value for key, value in spec.kwargs.items() if key != "render_mode"}
    return repr(given) != repr(registered.kwargs)


def check_can_evaluate(
    evaluation: Environment, training: VectorEnv | None, agent: PolicyAgent, recipe: Recipe
) -> None:
    """Refuse a run whose evaluations would not get a fitting copy beside those of ``training``."""
    if not recipe.eval_every:
        if recipe.stop_at_return is not None:
            raise InputError("stop_at_return goes by evaluations, so eval_every cannot be 0")
        return
    source, env_kwargs = resolve(evaluation.env), evaluation.env_kwargs
    trained = agent.observation_space, agent.action_space
    if not isinstance(source, Source):
        with make_env(evaluation.env, env_kwargs=env_kwargs, threads=1) as game:
            check_can_play(trained, (game.single_observation_space, game.single_action_space))
        return
    remedy = "Pass eval_every=0 (--eval-every 0), and evaluate after the run"
    try:
        extra = source.build(env_kwargs)
    except UserError:
        raise
    except Exception as error:
        raise InputError(
            f"evaluation needs a copy of {source.name} beside those that train, and making it "
            f"failed ({type(error).__name__}: {error}). {remedy}."
        ) from error
    if not any(is_same_env(extra, copy) for copy in getattr(training, "envs", ())):
        extra.close()
        check_can_play(trained, (extra.observation_space, extra.action_space))
    elif recipe.eval_every < recipe.steps:  # One evaluation at the very end disturbs nothing.
        raise InputError(
            "env returned the same object twice, so evaluation would step the copy that trains. "
            f"It must make a new environment each time, as `lambda: MyEnv()` does. Or: {remedy}."
        )
