"""Play whole episodes with a policy, and score them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv

from parl_algos._base.atomic import StrPath
from parl_algos._base.checks import check_count, check_size
from parl_algos._base.limits import LONGEST_EPISODE, MOST_EPISODES
from parl_algos._base.nest import map_nest, take_rows
from parl_algos._base.notices import once_each
from parl_algos._base.spaces import nest_of_space
from parl_algos._base.tuning import default_threads
from parl_algos._base.types import Nest
from parl_algos._envs.copies import OneCopyError
from parl_algos._envs.masks import choice_sizes
from parl_algos._envs.source import EnvLike
from parl_algos._envs.team_spaces import AGENT_RETURNS, is_team
from parl_algos._envs.vector import ResumableVectorEnv
from parl_algos._envs.wrappers import WrapperLike, check_wrappers, wrap
from parl_algos._paddle.modes import training_modes
from parl_algos._recipes.values import names
from parl_algos._runs.config import Config
from parl_algos._tools.watchers import Recorder, Video
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Collector, Episode
from parl_algos.core import use_kernels
from parl_algos.env import is_atari, make_env
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run._build import generator
from parl_algos.run._curves import SUCCESS, info_value, is_success
from parl_algos.run._environments import Environment, warn_of_other_wrappers
from parl_algos.run._match import RecordedEnv, check_spaces_match, name_env

_log = logging.getLogger(__name__)
_USUAL_COPIES = 16


class Predictor(Protocol):
    """Any agent that maps one observation to one action."""

    def predict(self, obs: Nest, /) -> Any:
        """Return the best action."""


def evaluate(
    agent: Predictor,
    env: EnvLike | VectorEnv,
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    num_envs: int = _USUAL_COPIES,
    log_info: Sequence[str] | None = None,
    video: StrPath | None = None,
    record: StrPath | None = None,
) -> dict[str, Any]:
    """Play whole episodes, and return their true scores. The agent's training is not disturbed.

    Episodes are shared out evenly over the copies beforehand, so that short ones do not bias
    the mean. Atari games end after 108,000 frames, and any episode is cut after 100,000 steps.
    An agent that uses action masks gets those that the environment offers.

    Args:
        agent: From ``train`` or ``load``, or any object whose ``predict`` (and, unless
            deterministic, ``sample``) maps one observation to one action.
        env: An id or a factory, or a vector environment from ``make_env``, which is left open.
        episodes: How many to play.
        seed: Seeds the environment and a ready agent's sampling.
        deterministic: Whether to ``predict`` or to ``sample``. By default Atari policies sample,
            and others do not.
        env_kwargs: For the environment's constructor.
        wrappers: As ``train`` takes them. A run's own must be given again.
        num_envs: The most copies to play side by side. An environment that cannot be made twice
            is played in one, with a warning.
        log_info: Keys of each episode's last ``info`` to average, or paths such as ``costs.fuel``.
            By default the run's.
        video: Also write the first episode to this ``.gif`` or ``.mp4`` file.
        record: Also write all episodes to this ``.npz`` data set, for ``load_dataset``.

    Returns:
        ``mean_return``, ``std_return``, and for each episode ``returns`` and ``lengths``. If the
        last ``info`` of any episode has ``is_success``, also ``success_rate``, over all episodes.
        With several agents, a return is the mean of theirs, and ``agent_returns`` has each one's.
        For each of ``log_info``, ``info/KEY`` is the mean over the episodes that have that number.

    Raises:
        UserError: An argument cannot be used, or the environment does not fit the agent.
    """
    episodes = check_size("episodes", episodes, MOST_EPISODES)
    seed, num_envs = check_count("seed", seed, 0), check_count("num_envs", num_envs)
    if not callable(getattr(agent, "predict", None)):
        raise InputTypeError(f"agent must have a predict method, got {type(agent).__name__}")
    config = agent.run_config if isinstance(agent, PolicyAgent) else None
    if log_info is None:
        log_info = (config or {}).get("log_info", ())
    log_info = names("log_info", log_info)
    wrappers = check_wrappers(wrappers)
    if wrappers and isinstance(env, VectorEnv):
        raise InputError("wrappers go around each copy, so env must be an id or a factory")
    if deterministic is None:
        if isinstance(env, VectorEnv):
            deterministic = not hasattr(env.unwrapped, "ale")
        else:
            deterministic = not is_atari(env, env_kwargs)
    threads = default_threads()
    with contextlib.ExitStack() as stack:
        stack.enter_context(once_each())
        if isinstance(agent, PolicyAgent):
            stack.enter_context(training_modes())
            stack.enter_context(use_kernels(agent.alg.model, threads))
        watchers: list[Video | Recorder] = [stack.enter_context(Video(video))] if video else []
        watchers += [stack.enter_context(Recorder(record))] if record else []
        if not isinstance(env, VectorEnv):
            recorded = None if config is None else RecordedEnv.of(config)
            played = wrap(env if recorded is None else recorded.as_played(env), wrappers)
            copies = min(episodes, num_envs)
            vector = stack.enter_context(_open(played, env_kwargs, copies, threads, bool(video)))
            if recorded is not None:
                recorded.warn_if_other(name_env(env, getattr(vector, "envs", [None])[0]))
                is_bare = isinstance(env, str | type)  # A function may have them inside it.
                if wrappers or is_bare:
                    warn_of_other_wrappers(recorded.wrappers, wrappers)
                if is_bare and env_kwargs is None and recorded.env_kwargs:
                    _log.warning(
                        "The run had env_kwargs=%.200s, and this has none.", recorded.env_kwargs
                    )
            env = vector
        if isinstance(agent, PolicyAgent):
            given = env.single_observation_space, env.single_action_space
            check_spaces_match((agent.observation_space, agent.action_space), given)
        scores = _play(agent, env, episodes, seed, deterministic, log_info, watchers=watchers)
    return scores or {}


def evaluate_in_run(
    agent: PolicyAgent,
    environment: Environment,
    config: Config,
    threads: int,
    cancelled: Callable[[], bool],
) -> dict[str, Any] | None:
    """Play a run's fixed episodes. Return None as soon as ``cancelled()`` is true."""
    recipe = config.recipe
    episodes = recipe.eval_episodes
    seed = recipe.eval_seed
    if seed is None:
        seed = int(generator(recipe.seed, "evaluation").integers(2**31))
    with _open(*environment, min(episodes, _USUAL_COPIES), threads, render=False) as vector:
        return _play(agent, vector, episodes, seed, not config.atari, recipe.log_info, cancelled)


def _open(
    env: EnvLike, env_kwargs: Mapping[str, Any] | None, copies: int, threads: int, render: bool
) -> ResumableVectorEnv:
    make = functools.partial(make_env, env, env_kwargs=env_kwargs, threads=threads, render=render)
    try:
        return make(copies)
    except OneCopyError:
        _log.warning("The environment cannot be made %d times, so one copy is evaluated.", copies)
        return make(1)


def _play(
    agent: Predictor,
    env: VectorEnv,
    episodes: int,
    seed: int,
    deterministic: bool,
    log_info: Sequence[str],
    cancelled: Callable[[], bool] = bool,
    watchers: Sequence[Video | Recorder] = (),
) -> dict[str, Any] | None:
    player = _Player(agent, env, deterministic, seed)
    player.needs_next_mask = any(isinstance(watcher, Recorder) for watcher in watchers)
    collector, copies = Collector(env, player, seed=seed), env.num_envs
    shares = np.array([len(range(i, episodes, copies)) for i in range(copies)])
    returns, lengths = np.zeros(copies), np.zeros(copies, np.int64)
    played: list[Episode] = []
    while shares.any():
        if cancelled():
            return None
        step, ended = collector.step()
        player.end_episodes(step.last)
        for watcher in watchers:
            watcher.watch(env, step, shares > 0)
        for episode in ended:
            if shares[episode.copy]:
                shares[episode.copy] -= 1
                played.append(episode)
        returns, lengths = (returns + step.reward) * ~step.last, (lengths + 1) * ~step.last
        for i in np.flatnonzero((lengths >= LONGEST_EPISODE) & (shares > 0)).tolist():
            _log.warning(
                "An episode was cut after %d steps; give it a time limit.", LONGEST_EPISODE
            )
            played.append(Episode(collector.steps, float(returns[i]), int(lengths[i]), i))
            shares[i] = 0
    played.sort(key=lambda episode: episode.copy)
    scores = [episode.episode_return for episode in played]
    result: dict[str, Any] = {
        "mean_return": float(np.mean(scores)),
        "std_return": float(np.std(scores)),
        "returns": scores,
        "lengths": [episode.episode_length for episode in played],
    }
    if any(SUCCESS in episode.info for episode in played):
        result["success_rate"] = sum(map(is_success, played)) / len(played)
    for key in log_info:
        values = [info_value(episode.info, key) for episode in played]
        numbers = [value for value in values if isinstance(value, int | float)]
        if numbers:
            result[f"info/{key}"] = float(np.mean(numbers))
    if is_team(env.single_observation_space):
        whole = [episode.info[AGENT_RETURNS] for episode in played if episode.info]
        result[AGENT_RETURNS] = map_nest(lambda *each: float(np.mean(each)), *whole or [{}])
    return result


class _Player:
    """Gives a collector an agent's ``predict`` or ``sample``, in the environment's units."""

    needs_next_mask = False

    def __init__(self, agent: Predictor, env: VectorEnv, deterministic: bool, seed: int) -> None:
        self._agent, self._deterministic = agent, deterministic
        self._rng, self._copies = np.random.default_rng(seed), env.num_envs
        self._state: np.ndarray | None = None
        self._action_spaces = nest_of_space(env.single_action_space)
        self.action_masks = self._expects_masks = False
        if isinstance(agent, PolicyAgent):
            self._expects_masks = agent.trained_with_masks
            self.action_masks = bool(agent.action_masks) or agent.trained_with_masks

    def act(self, obs: Nest, action_mask: np.ndarray | None = None) -> Nest:
        agent = self._agent
        if not isinstance(agent, PolicyAgent):
            return self._act_one_by_one(obs)
        if self._expects_masks and action_mask is None:
            _log.warning("The agent was trained with action masks, but this environment has none.")
        self._expects_masks = False
        mask = {} if action_mask is None else {"action_mask": action_mask}
        if self._deterministic:
            action = agent.predict(obs, self._state, **mask)
        else:
            action = agent.sample(obs, self._state, rng=self._rng, **mask)
        if agent.state_size:
            action, self._state = action
        return action

    def to_env(self, action: Nest) -> Nest:
        return action

    def end_episodes(self, last: np.ndarray) -> None:
        """Forget what was remembered of the copies whose episodes ended."""
        if self._state is not None:
            self._state[last] = 0

    def _act_one_by_one(self, obs: Nest) -> Nest:
        choose = getattr(self._agent, "predict" if self._deterministic else "sample")
        actions = [choose(take_rows(obs, copy)) for copy in range(self._copies)]
        return map_nest(_stack_actions, self._action_spaces, *actions)


def _stack_actions(space: Space, *actions: np.ndarray) -> np.ndarray:
    batch = np.reshape(actions, (len(actions), *(space.shape or ())))
    is_choice = choice_sizes(space) and batch.dtype.kind in "iu"
    return batch.astype(space.dtype) if is_choice else batch
