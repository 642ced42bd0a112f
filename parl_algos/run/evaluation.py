"""``evaluate``: play whole episodes with a policy, and score them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium.vector import VectorEnv

from parl_algos._base.checks import (
    LONGEST_EPISODE,
    MOST_EPISODES,
    check_count,
    check_size,
    has_method,
)
from parl_algos._base.files import StrPath
from parl_algos._base.machine import default_threads
from parl_algos._base.messages import once_each, warn
from parl_algos._base.nest import map_nest
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Collector, Episode
from parl_algos.collect.episodes import Episodes
from parl_algos.collect.matches import OUTCOME, Matches, is_for_two
from parl_algos.collect.self_play import PolicySide
from parl_algos.core import use_kernels
from parl_algos.data.teams import AGENT_RETURNS, is_team, present_rows
from parl_algos.env import is_atari, make_env
from parl_algos.env.infos import info_value
from parl_algos.env.legacy_gym import is_game
from parl_algos.env.lookup import for_one_policy
from parl_algos.env.source import EnvLike, WrapperLike, check_wrappers, is_env_object
from parl_algos.env.vector import OneCopyError, ResumableVectorEnv, call_copies
from parl_algos.errors import InputError, InputTypeError
from parl_algos.ops.device import training_modes
from parl_algos.run.build import generator
from parl_algos.run.callbacks import SUCCESS, successes
from parl_algos.run.own_task import as_in_run, check_has_wrappers
from parl_algos.run.players import (
    RANDOM,
    Opponent,
    Player,
    Predictor,
    SeatedPlayer,
    as_side,
    check_can_take_a_seat,
    with_agent_loaded,
)
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.values import flag, names
from parl_algos.run.store.config import Config
from parl_algos.run.task import Environment, check_can_play, spaces_to_play
from parl_algos.run.watchers import Recorder, Video

_log = logging.getLogger(__name__)
_USUAL_COPIES = 16


def evaluate(
    agent: Predictor,
    env: EnvLike | VectorEnv,
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    num_envs: int | None = None,
    log_info: Sequence[str] | None = None,
    video: StrPath | None = None,
    record: StrPath | None = None,
    opponent: Opponent | None = None,
) -> dict[str, Any]:
    """Play whole episodes, and return their true scores. The agent's training is not disturbed.

    Episodes are shared out evenly over the copies beforehand, so that short ones do not bias
    the mean. Atari games end after 108,000 frames. An episode is cut after 100,000 steps, unless
    its environment has a longer time limit.
    An agent that uses action masks gets those that the environment offers; so does a ``predict``
    with a parameter ``action_mask`` or ``action_masks``. One that was trained with masks is refused
    on an environment that has none.

    Args:
        agent: From ``train`` or ``load``, or any object whose ``predict`` (and, unless
            deterministic, ``sample``) maps one observation to one action.
        env: An id or a factory; or an environment or a vector environment, which is left open.
        episodes: How many to play.
        seed: Seeds the environment and a built-in agent's sampling.
        deterministic: Whether to ``predict`` or to ``sample``. By default ``predict``, but on
            Atari a policy samples, and DQN takes a random action at one step in a hundred.
        env_kwargs: For the environment's constructor. On the environment of the agent's run, they
            are by default the run's.
        wrappers: As ``train`` takes them, and by default likewise the run's; ``[]`` is none. A
            loaded agent asks for those that are not imported yet, since no file can import.
        num_envs: The most copies to play side by side; by default 16. An environment that cannot
            be made twice is played in one.
        log_info: Keys of each episode's last ``info`` to average, or paths such as ``costs.fuel``.
            By default the run's.
        video: Also write the first episode to this ``.gif`` or ``.mp4`` file.
        record: Also write all episodes to this ``.npz`` data set, for ``load_dataset``.
        opponent: In a turn-based game of two equal players: ``"random"``, which is the default; an
            agent, a run or a policy file; or a function of ``(obs, action_mask)`` that returns a
            move. The agent has each seat in half of the games. Two policies would repeat one game,
            so unless ``deterministic`` is given, both then sample.

    Returns:
        ``mean_return``, ``std_return``, and for each episode ``returns`` and ``lengths``. If the
        last ``info`` of any episode has ``is_success``, also ``success_rate``, over all episodes.
        With several agents, a return is the mean of theirs, and ``agent_returns`` has each one's.
        For each of ``log_info``, ``info/KEY`` is the mean over the episodes that have that number.
        If any were cut, ``cut_episodes`` says how many. Against an opponent, returns are the
        agent's own, and there are ``win_rate``, ``draw_rate`` and ``loss_rate``.

    Raises:
        UserError: An argument cannot be used, or the environment does not fit the agent.
    """
    episodes = check_size("episodes", episodes, MOST_EPISODES)
    seed = check_count("seed", seed, 0)
    copies = min(episodes, _USUAL_COPIES if num_envs is None else check_count("num_envs", num_envs))
    if deterministic is not None:
        deterministic = flag("deterministic", deterministic)
    if not has_method(agent, "predict"):
        raise InputTypeError(f"agent must have a predict method, got {type(agent).__name__}")
    config = (agent.run_config if isinstance(agent, PolicyAgent) else None) or {}
    log_info = names("log_info", config.get("log_info", ()) if log_info is None else log_info)
    if wrappers is not None:
        wrappers = check_wrappers(wrappers)
    if opponent is not None:
        opponent = with_agent_loaded(opponent)
    is_of_team = isinstance(agent, PolicyAgent) and is_team(agent.observation_space)
    threads = default_threads()
    with contextlib.ExitStack() as stack:
        stack.enter_context(once_each())
        if isinstance(agent, PolicyAgent):
            stack.enter_context(training_modes())
            stack.enter_context(use_kernels(agent.alg.model, threads))
        watchers: list[Video | Recorder] = []
        if video is not None:
            watchers.append(stack.enter_context(Video(video)))
        if record is not None:
            watchers.append(stack.enter_context(Recorder(record)))
        if isinstance(env, VectorEnv):
            _check_is_made_already(env, env_kwargs, wrappers, num_envs)
            if config and wrappers is None:
                check_has_wrappers(env, config)
            vector = env
            on_atari = is_game(env)
        else:
            playing = as_in_run(agent, env, env_kwargs, wrappers)
            played = stack.enter_context(playing)
            on_atari = deterministic is None and is_atari(*played)
            if opponent is not None or not is_of_team:
                played = played._replace(env=for_one_policy(played.env))
            vector = stack.enter_context(_open(*played, copies, seed, threads, video is not None))
        if is_for_two(vector):
            games = cast(ResumableVectorEnv, vector)
            match = Match(agent, RANDOM if opponent is None else opponent, deterministic)
            return play_match(match, games, episodes, seed, log_info, watchers=watchers) or {}
        if opponent is not None:
            raise InputError(
                "opponent is for a turn-based game of two players with equal spaces, given as an "
                "id, a class or a PettingZoo AECEnv, and this environment is none"
            )
        if isinstance(agent, PolicyAgent):
            given = vector.single_observation_space, vector.single_action_space
            check_can_play(spaces_to_play(agent, given), given)
        player = Player(agent, vector, deterministic, on_atari, seed, records=record is not None)
        scores = _score(player, vector, episodes, seed, log_info, watchers=watchers)
    return scores or {}


def _check_is_made_already(
    env: VectorEnv, env_kwargs: object, wrappers: object, num_envs: int | None
) -> None:
    """Refuse the arguments that say how to make an environment."""
    if wrappers:
        raise InputError("wrappers go around each copy, so env must be an id or a factory")
    if env_kwargs:
        raise InputError("env_kwargs are for making each copy, so env must be an id or a factory")
    if num_envs is not None and num_envs < env.num_envs:
        raise InputError(f"num_envs is {num_envs}, but env has {env.num_envs} copies; leave it out")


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
    seed = evaluation_seed(recipe)
    with open_copies(environment, episodes, seed, threads) as vector:
        if is_for_two(vector):
            match = Match(agent, RANDOM, None)
            return play_match(match, vector, episodes, seed, recipe.log_info, cancelled)
        player = Player(agent, vector, None, config.atari, seed, in_run=True)
        return _score(player, vector, episodes, seed, recipe.log_info, cancelled)


def evaluation_seed(recipe: Recipe) -> int:
    """Return what decides the episodes of a run's evaluations."""
    if recipe.eval_seed is not None:
        return recipe.eval_seed
    return int(generator(recipe.seed, "evaluation").integers(2**31))


def open_copies(
    environment: Environment, episodes: int, seed: int, threads: int
) -> ResumableVectorEnv:
    """Make the copies on which a run plays so many episodes."""
    return _open(*environment, min(episodes, _USUAL_COPIES), seed, threads, render=False)


class Match(NamedTuple):
    """Two sides of a game, and whether their policies play only their best moves."""

    agent: Predictor
    opponent: Opponent
    deterministic: bool | None


def play_match(
    match: Match,
    games: ResumableVectorEnv,
    episodes: int,
    seed: int,
    log_info: Sequence[str] = (),
    cancelled: Callable[[], bool] = bool,
    watchers: Sequence[Video | Recorder] = (),
) -> dict[str, Any] | None:
    """Return the agent's scores in so many games, or None as soon as ``cancelled()`` is true."""
    agent, opponent, deterministic = match
    varies = isinstance(opponent, PolicyAgent) if deterministic is None else not deterministic
    rng = np.random.default_rng([seed, 1])
    videos = [each for each in watchers if isinstance(each, Video)]
    recorders = [each for each in watchers if isinstance(each, Recorder)]
    film = functools.partial(videos[0].add_frame, games) if videos else None
    matches = Matches(games, as_side(opponent, games, rng, varies=varies), film)
    player: Player | SeatedPlayer
    if isinstance(agent, PolicyAgent):
        check_can_take_a_seat("the agent", agent, games)
        side = PolicySide(agent, games.num_envs, rng if varies else None)
        player = SeatedPlayer(side, matches, records=bool(recorders))
    else:
        player = Player(agent, matches, deterministic, False, seed, records=bool(recorders))
    return _score(player, matches, episodes, seed, log_info, cancelled, recorders)


def _open(
    env: EnvLike,
    env_kwargs: Mapping[str, Any] | None,
    copies: int,
    seed: int,
    threads: int,
    render: bool,
) -> ResumableVectorEnv:
    make = functools.partial(
        make_env, env, seed=seed, env_kwargs=env_kwargs, threads=threads, render=render
    )
    if is_env_object(env):
        return make(1)
    try:
        return make(copies)
    except OneCopyError:
        _log.warning("The environment cannot be made %d times, so one copy is evaluated.", copies)
        return make(1)


def _play_round(
    player: Player | SeatedPlayer,
    env: VectorEnv,
    episodes: int,
    seed: int,
    cancelled: Callable[[], bool],
    watchers: Sequence[Video | Recorder],
) -> tuple[list[Episode], int] | None:
    """Return the episodes, and how many of them were cut. A copy plays no more after such a one."""
    collector = Collector(env, player, seed=seed)
    copies = env.num_envs
    player.end_episodes(np.ones(copies, bool))
    time_limits = call_copies(env, "declared_step_limit")
    longest = max([LONGEST_EPISODE, *filter(None, time_limits)])
    shares = np.array([len(range(i, episodes, copies)) for i in range(copies)])
    returns = np.zeros(copies)
    lengths = np.zeros(copies, np.int64)
    played: list[Episode] = []
    cut = 0
    while shares.any():
        if cancelled():
            return None
        step, ended = collector.step()
        player.end_episodes(step.last)
        present = present_rows(step)
        counted = shares > 0 if present is None else present & (shares > 0)
        for watcher in watchers:
            watcher.watch(env, step, counted)
        for episode in ended:
            if shares[episode.copy]:
                shares[episode.copy] -= 1
                played.append(episode)
        returns = (returns + step.reward) * ~step.last
        lengths = (lengths + 1) * ~step.last
        for i in np.flatnonzero((lengths >= longest) & (shares > 0)).tolist():
            warn("cut", f"An episode was cut after {longest} steps; give it a time limit.")
            played.append(Episode(collector.steps, float(returns[i]), int(lengths[i]), i, {}))
            shares[i] = 0
            cut += 1
    for watcher in watchers:
        watcher.end_round(env)
    return sorted(played, key=lambda episode: episode.copy), cut


def _score(
    player: Player | SeatedPlayer,
    env: VectorEnv,
    episodes: int,
    seed: int,
    log_info: Sequence[str],
    cancelled: Callable[[], bool] = bool,
    watchers: Sequence[Video | Recorder] = (),
) -> dict[str, Any] | None:
    played: list[Episode] = []
    cut_episodes = 0
    while len(played) < episodes:  # More than once only if an episode was cut.
        lacking = episodes - len(played)
        outcome = _play_round(player, env, lacking, seed, cancelled, watchers)
        if outcome is None:
            return None
        played += outcome[0]
        cut_episodes += outcome[1]
        seed = int(np.random.default_rng(seed).integers(2**31))
    scores = [episode.episode_return for episode in played]
    result: dict[str, Any] = {
        "mean_return": float(np.mean(scores)),
        "std_return": float(np.std(scores)),
        "returns": scores,
        "lengths": [episode.episode_length for episode in played],
    }
    if cut_episodes:
        result["cut_episodes"] = cut_episodes
    if any(SUCCESS in episode.info for episode in played):
        result["success_rate"] = sum(successes(Episodes(played))) / len(played)
    if isinstance(env, Matches):
        outcomes = np.array([episode.info.get(OUTCOME, 0) for episode in played])
        for name, outcome_of_game in (("win_rate", 1), ("draw_rate", 0), ("loss_rate", -1)):
            result[name] = float(np.mean(outcomes == outcome_of_game))
    for key in log_info:
        values = [info_value(episode.info, key) for episode in played]
        numbers = [value for value in values if isinstance(value, int | float)]
        if numbers:
            result[f"info/{key}"] = float(np.mean(numbers))
    if is_team(env.single_observation_space):
        whole = [episode.info[AGENT_RETURNS] for episode in played if episode.info]
        result[AGENT_RETURNS] = map_nest(lambda *each: float(np.mean(each)), *whole or [{}])
    return result
