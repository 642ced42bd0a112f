"""A run's environments: what kind of task they are, and whether a policy fits them."""

import contextlib
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv

from parl_algos._base.messages import option
from parl_algos._base.nest import leaves, named_leaves
from parl_algos.agents import PolicyAgent
from parl_algos.data.spaces import nest_of_space, parts_of, space_to_json, split_space
from parl_algos.data.teams import is_team
from parl_algos.env import make_env
from parl_algos.env.atari import find_game, lacks_version
from parl_algos.env.batched import BatchedEnv
from parl_algos.env.legacy_gym import all_layers, is_game
from parl_algos.env.lookup import for_one_policy, imports_users_code, resolve, wrap
from parl_algos.env.source import EnvLike, Source, WrapperLike, is_env_object
from parl_algos.env.turns import Turns
from parl_algos.env.vector import innermost, is_same_env, local_copies, spaces_of
from parl_algos.errors import InputError, UserError
from parl_algos.models.network import traits_of
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.store.code_names import as_argument, is_code, may_be_same, name_code

_log = logging.getLogger(__name__)

# The kinds of task that have tuned recipes, by their package in Gymnasium or in gym.
_FAMILIES = {"classic_control": "classic", "box2d": "box2d", "mujoco": "mujoco"}
_BUILT_IN_CLASS = re.compile(r"(?:gymnasium|gym)\.envs\.(?P<package>\w+)\.")
# What `make` adds by itself, and what changes no observation, action or reward.
_HARMLESS_LAYERS = (
    "Borrowed",
    "BorrowedBatch",
    "LegacyGymAdapter",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "TimeLimit",
)
_ATARI_SCREEN = (210, 160)

PLANT = "<code parl_algos.run.learner:Plant>"
"""The ``env`` of a :class:`Learner`'s run."""


class Environment(NamedTuple):
    """What ``make_env`` needs."""

    env: EnvLike
    env_kwargs: Mapping[str, Any]

    def played_by(self, recipe: Recipe) -> "Environment":
        """Return it for an algorithm: one for a single agent plays a game against itself."""
        return self if recipe._for_teams else self._replace(env=for_one_policy(self.env))


def evaluation_environment(
    training: Environment, eval_env: EnvLike | None, wrappers: Sequence[WrapperLike]
) -> Environment:
    """Return ``eval_env`` in the same wrappers, with those of the arguments that it takes."""
    if eval_env is None:
        return training
    source = resolve(eval_env)
    env_kwargs = training.env_kwargs
    if isinstance(source, Source):
        env_kwargs = {key: value for key, value in env_kwargs.items() if source.takes(key)}
    return Environment(wrap(eval_env, wrappers), env_kwargs)


def stored_eval_env(recorded: str, where: str) -> str:
    """Return the id that a file names for evaluations, unless using it would import something."""
    if is_code(recorded) or imports_users_code(recorded):
        raise InputError(
            f"{where} was evaluated on {recorded}, and nothing is imported because a file says "
            f"so. Name it again: {option('eval_env', as_argument(recorded))}"
        )
    return recorded


class RecordedEnv(NamedTuple):
    """The environment that a run's config names."""

    name: str
    has_run_id: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "RecordedEnv":
        """Read it from the content of a run's config."""
        return cls(str(config.get("env")), "run_id" in config)

    def as_played(self, env: EnvLike) -> EnvLike:
        """Return ``env`` as the run played it.

        In runs without an id, a game's id that lacked its version gave Gymnasium's raw screens.
        """
        if not self.has_run_id and env == self.name and lacks_version(self.name):
            return functools.partial(gymnasium.make, self.name)
        return env


def is_same_environment(first: str, second: str) -> bool:
    """Say whether two recorded names can stand for one environment."""
    if first == second:
        return True
    if _is_users_own(first) or _is_users_own(second):
        return may_be_same(first, second)
    return _identity(first) == _identity(second)


def name_env(env: EnvLike, made: gymnasium.Env | VectorEnv) -> str:
    """Return how a run records ``env``, of which ``made`` is a copy."""
    if is_env_object(env):
        return name_made(made)
    inner = innermost(made)
    return name_code(env, getattr(getattr(inner, "spec", None), "id", inner))


def name_made(made: gymnasium.Env | VectorEnv) -> str:
    """Return how a run records a lambda that makes this: by its id, or else by its class."""
    return name_env(lambda: made, made)


def check_spaces_match(trained: Sequence[Space], given: Sequence[Space]) -> None:
    """Compare two pairs of an observation space and an action space."""
    if is_team(trained[0]) != is_team(given[0]):
        one, other = ("several agents", "one") if is_team(trained[0]) else ("one agent", "several")
        raise InputError(
            f"the policy is for {one}, and this environment has {other}; use the environment "
            "that it was trained on"
        )
    if is_team(trained[0]):
        names = list(parts_of(trained[1]) or ())
        other_names = list(parts_of(given[1]) or ())
        if names != other_names:
            raise InputError(
                f"the policy is for the agents {names!s:.200}, and this environment has "
                f"{other_names!s:.200}; use the environment that it was trained on"
            )
    for what, first, second in zip(("observations", "actions"), trained, given, strict=True):
        if _layout(first) != _layout(second):
            raise InputError(
                f"the run has other spaces: the agent was built for the {what} {first}, but this "
                f"environment has {second}; use the environment that it was trained on"
            )


def spaces_to_play(agent: PolicyAgent, given: Sequence[Space]) -> tuple[Space, Space]:
    """Return the agent's spaces, less its critic's own keys if the ``given`` ones lack those."""
    critic_only = traits_of(agent.alg.model).critic_only
    visible = split_space(agent.observation_space, critic_only)[0]
    is_deployed = visible is not None and _layout(visible) == _layout(given[0])
    return cast(Space, visible) if is_deployed else agent.observation_space, agent.action_space


def check_can_play(trained: Sequence[Space], given: Sequence[Space]) -> None:
    """As :func:`check_spaces_match`, and refuse bounds that the policy's actions may exceed."""
    check_spaces_match(trained, given)
    parts = [leaves(nest_of_space(actions)) for _, actions in (trained, given)]
    for before, now in zip(*parts, strict=True):
        if not (isinstance(before, spaces.Box) and isinstance(now, spaces.Box)):
            continue
        # In float32, so that the same bounds in another type are the same.
        is_too_low = before.low.astype(np.float32) < now.low.astype(np.float32)
        is_too_high = before.high.astype(np.float32) > now.high.astype(np.float32)
        if is_too_low.any() or is_too_high.any():
            raise InputError(
                f"the policy acts in {before}, and this environment takes only {now}. Use the "
                "bounds that it was trained with, or convert its actions in a wrapper, such as "
                "Gymnasium's RescaleAction."
            )
    if difference := other_bounds(trained, given):
        _log.warning("The agent meets other bounds or types: %s.", difference)


def other_bounds(trained: Sequence[Space], given: Sequence[Space]) -> str | None:
    """Name a difference, such as other bounds, between two such pairs."""
    for what, first, second in zip(("observations", "actions"), trained, given, strict=True):
        if _described(first) != _described(second):
            return f"its {what} were {first}, and these are {second}"
    return None


def _layout(space: Space) -> list[object]:
    """Return what a network and an action head depend on, for each part."""
    layout: list[object] = []
    for name, part in named_leaves(nest_of_space(space)):
        described = space_to_json(part)
        is_choice = isinstance(part, spaces.Discrete | spaces.MultiDiscrete)
        options = [described.get(key) for key in ("n", "nvec", "start")] if is_choice else None
        layout.append((name, part.shape, options))
    return layout


def _described(space: Space) -> list[object]:
    return [(name, space_to_json(part)) for name, part in named_leaves(nest_of_space(space))]


def _is_users_own(name: str) -> bool:
    return is_code(name) or imports_users_code(name)


def _identity(env_id: str) -> object:
    if game := find_game(env_id):
        return game
    try:
        found = resolve(env_id)
    except InputError:
        return env_id
    return found.spec.id if isinstance(found, Source) and found.spec else env_id


class Task(NamedTuple):
    """An environment's recorded name, and the kinds of task that choose a recipe's defaults."""

    name: str
    kinds: list[str]
    copies: int | None = None
    """How many an object or a batched simulator has by itself; None for any other."""
    is_resizable: bool = False
    """Whether it is a batched simulator that takes ``num_envs``."""


def describe_task(env: EnvLike, environment: Environment) -> Task:
    """Say what ``env`` is, from one copy of the ``environment`` that it stands for."""
    source, env_kwargs = resolve(environment.env), environment.env_kwargs
    if not isinstance(source, Source):
        return Task(str(env), ["atari"])
    with contextlib.closing(source.build(env_kwargs)) as trial:
        name = name_env(env, trial)
        kinds = _kinds_of(trial)
        if not isinstance(trial, VectorEnv):
            return Task(name, kinds, 1 if source.is_object else None)
        is_resizable = source.names("num_envs") and "num_envs" not in env_kwargs
        return Task(name, kinds, trial.num_envs, is_resizable)


def _kinds_of(env: gymnasium.Env | VectorEnv) -> list[str]:
    observation_space, action_space = spaces_of(env)
    if is_game(env):
        if (observation_space.shape or ())[:2] == _ATARI_SCREEN:
            _log.warning(
                "This game gives single raw screens, in which no motion shows. Its bare name, "
                "such as 'Pong', gives the usual stack of small grey frames."
            )
        return ["atari"]
    is_continuous = any(
        isinstance(part, spaces.Box) for part in leaves(nest_of_space(action_space))
    )
    kinds = ["continuous" if is_continuous else "discrete", *_tuned_kinds(env)]
    if "benchmark" in kinds and not is_continuous:
        kinds.append("discrete_benchmark")
    takes_turns = isinstance(getattr(env.unwrapped, "parallel_env", None), Turns)
    return [*kinds, "game"] if takes_turns else kinds


def _tuned_kinds(env: gymnasium.Env | VectorEnv) -> list[str]:
    """Return the family of one of Gymnasium's own tasks. A subclass of one is the user's task."""
    *wrappers, task = all_layers(env)
    if isinstance(task, SyncVectorEnv):
        *inner_wrappers, task = all_layers(task.envs[0])
        wrappers += inner_wrappers
    built_in = _BUILT_IN_CLASS.match(type(task).__module__)
    if built_in is None or built_in["package"] not in _FAMILIES:
        return []
    family = _FAMILIES[built_in["package"]]
    is_wrapped = any(type(wrapper).__name__ not in _HARMLESS_LAYERS for wrapper in wrappers)
    return [family] if is_wrapped or has_other_arguments(task.spec) else [family, "benchmark"]


def has_other_arguments(spec: EnvSpec | None) -> bool:
    """Say whether an environment is anything but a registered id as it was registered."""
    registered = gymnasium.registry.get(spec.id) if isinstance(spec, EnvSpec) else None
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
            raise InputError(
                "stop_at_return goes by evaluations, so eval_every cannot be 0. A Learner, or an "
                f"environment object, is evaluated only if it has an {option('eval_env')}"
            )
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
    in_use = [training.env] if isinstance(training, BatchedEnv) else local_copies(training)
    if not any(is_same_env(extra, each) for each in in_use):
        extra.close()
        check_can_play(spaces_to_play(agent, spaces_of(extra)), spaces_of(extra))
    elif source.is_object and recipe.eval_every < recipe.steps:
        raise InputError(
            "evaluations would step the very object that trains, in the middle of its episodes. "
            f"Give a second one as {option('eval_env')}. Or: {remedy}."
        )
    elif recipe.eval_every < recipe.steps:  # One evaluation at the very end disturbs nothing.
        raise InputError(
            "env returned the same object twice, so evaluation would step the copy that trains. "
            f"It must make a new environment each time, as `lambda: MyEnv()` does. Or: {remedy}."
        )
