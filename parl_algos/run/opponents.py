"""From the ``opponent`` of ``evaluate`` to a side that can take a seat."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space

from parl_algos._base.attributes import name_of_code
from parl_algos._base.files import StrPath
from parl_algos._base.nest import Nest, NestLike
from parl_algos.agents import PolicyAgent
from parl_algos.collect.matches import Matches, Side
from parl_algos.collect.self_play import FunctionSide, PolicySide, RandomSide
from parl_algos.data.teams import AGENTS, is_team
from parl_algos.env.vector import ResumableVectorEnv, local_copies, spaces_of
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run.loading import load
from parl_algos.run.task import check_can_play

Opponent: TypeAlias = StrPath | PolicyAgent | Callable[[Nest, np.ndarray], NestLike]
"""``"random"``, a run, a policy file, an agent, or a function of an observation and its mask."""

RANDOM = "random"


def with_agent_loaded(opponent: Opponent) -> Opponent:
    """Return an opponent with its run or its file loaded."""
    if isinstance(opponent, PolicyAgent) or callable(opponent) or opponent == RANDOM:
        return opponent
    if not isinstance(opponent, str | os.PathLike):
        raise InputTypeError(
            "opponent must be 'random', an agent, a run, a policy file, or a function of (obs, "
            f"action_mask), got {opponent!r:.80}"
        )
    try:
        return load(opponent)
    except InputError as error:
        raise InputError(f"the opponent cannot be loaded: {error}") from error


def as_side(
    opponent: Opponent, games: ResumableVectorEnv, rng: np.random.Generator, *, varies: bool
) -> Side:
    """Return a loaded opponent's side. An agent plays its best moves, unless it ``varies``.

    Raises:
        InputError: It is for other spaces.
    """
    if isinstance(opponent, PolicyAgent):
        check_can_take_a_seat("the opponent", opponent, games)
        return PolicySide(opponent, games.num_envs, rng if varies else None)
    if callable(opponent):
        return FunctionSide(opponent, name_of_code(opponent), games.single_action_space)
    return RandomSide(games.single_action_space, rng)


def check_can_take_a_seat(who: str, agent: PolicyAgent, games: ResumableVectorEnv) -> None:
    """Refuse an agent that cannot play as each of the two players."""
    observation_space: Any = agent.observation_space
    action_space: Any = agent.action_space
    pairs: Sequence[tuple[Space, Space]] = [(observation_space, action_space)]
    if is_team(observation_space):
        players = local_copies(games)[0].unwrapped.players  # type: ignore[attr-defined]
        if sorted(players) != list(action_space):
            raise InputError(f"{who} is for the players {list(action_space)}, not for {players}")
        pairs = [(observation_space[AGENTS][name], action_space[name]) for name in players]
    try:
        for pair in pairs:
            check_can_play(pair, spaces_of(games))
    except InputError as error:
        raise InputError(f"{who} does not fit this game: {error}") from error


class SeatedPlayer:
    """Gives a collector the moves of a side, in the agent's seat of ``matches``."""

    action_masks = True

    def __init__(self, side: Side, matches: Matches, *, records: bool = False) -> None:
        self.needs_next_mask = records
        self._side = side
        self._matches = matches

    def act(self, obs: Nest, action_mask: np.ndarray | None = None) -> Nest:
        """Return a move for each copy."""
        return self._side.move(self._matches.position())

    def to_env(self, action: Nest) -> Nest:
        """Return the moves as they are."""
        return action

    def end_episodes(self, last: np.ndarray) -> None:
        """Forget what was remembered of the copies whose games ended."""
        for copy in np.flatnonzero(last).tolist():
            self._side.begin_game(copy)
