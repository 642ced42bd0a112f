"""Who can take a seat in a game, and the pool of snapshots that an agent trains against."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from parl_algos._base.checks import check_version
from parl_algos._base.nest import Nest, NestLike, State, leaves, map_nest, take_rows, with_rows
from parl_algos.agents import PolicyAgent, action_head
from parl_algos.agents.actor import GreedyActor
from parl_algos.collect.collector import Collector
from parl_algos.collect.matches import Matches, Position
from parl_algos.data.actions import MaskLayout, is_legal
from parl_algos.data.spaces import map_space, stack_samples
from parl_algos.data.teams import is_team
from parl_algos.env.boundary import brief
from parl_algos.env.vector import ResumableVectorEnv
from parl_algos.errors import InputError

_VERSION = 1
# An agent that acts by its Q values has no chances to draw from, and would repeat one game.
_EPSILON = 0.05


class RandomSide:
    """Plays each legal move with equal chance."""

    def __init__(self, action_space: Space, rng: np.random.Generator) -> None:
        self._head = action_head(action_space)
        self._rng = rng

    def move(self, position: Position) -> Nest:
        """Return a move for each game."""
        return self._head.to_env(
            self._head.uniform(len(position.copies), self._rng, position.masks)
        )

    def begin_game(self, copy: int) -> None:
        """Do nothing."""


class FunctionSide:
    """Asks a function of one observation and its mask for each move, and checks the answer."""

    def __init__(
        self, function: Callable[[Nest, np.ndarray], NestLike], name: str, action_space: Space
    ) -> None:
        self._function = function
        self._name = name
        self._space = action_space
        self._all_legal = np.ones(MaskLayout(action_space).size, bool)

    def move(self, position: Position) -> Nest:
        """Return a move for each game.

        Raises:
            InputError: One is illegal.
        """
        moves = []
        for row, player in enumerate(position.players):
            mask = self._all_legal if position.masks is None else position.masks[row]
            move: Any = self._function(take_rows(position.obs, row), mask.copy())
            if not is_legal(self._space, move, mask):
                raise InputError(
                    f"the opponent {self._name}, as {player}, made the illegal move {brief(move)}; "
                    f"the space is {self._space!s:.80}, and the mask {mask.astype(int)!s:.200}"
                )
            moves.append(map_space(_in_shape, self._space, move))
        return stack_samples(self._space, moves)

    def begin_game(self, copy: int) -> None:
        """Do nothing."""


def _in_shape(space: Space, move: NestLike) -> np.ndarray:
    return np.asarray(move, space.dtype).reshape(space.shape or ())


class PolicySide:
    """Plays an agent's policy in ``copies`` games: its best moves, or with an ``rng`` varied ones.

    The agent may be a team's, which then plays as whichever player has the seat.

    Attributes:
        states: The recurrent state in each copy, ``[copies, state_size]``.
    """

    def __init__(self, agent: PolicyAgent, copies: int, rng: np.random.Generator | None) -> None:
        self.agent = agent
        self.states = np.zeros((copies, agent.state_size), np.float32)
        self._rng = rng
        actor = agent.as_actor()
        self._is_greedy = isinstance(actor, GreedyActor) and actor.exploration is not None

    def move(self, position: Position) -> Nest:
        """Return a move for each game."""
        if not is_team(self.agent.observation_space):
            return self._choose(position, None)
        players = np.array(position.players)
        return by_group(position, players, lambda name, part: self._choose(part, str(name)))

    def begin_game(self, copy: int) -> None:
        """Start that copy's recurrent state anew."""
        self.states[copy] = 0

    def _choose(self, position: Position, player: str | None) -> Nest:
        agent = self.agent
        obs: Any = position.obs
        masks: Any = position.masks
        if player is not None:
            obs = {player: obs}
            masks = None if masks is None else {player: masks}
        state = self.states[position.copies] if agent.state_size else None
        if self._rng is None or self._is_greedy:
            moves = agent.predict(obs, state, action_mask=masks)
        else:
            moves = agent.sample(obs, state, action_mask=masks, rng=self._rng)
        if agent.state_size:
            moves, self.states[position.copies] = moves
        moves = moves if player is None else moves[player]
        if self._rng is None or not self._is_greedy:
            return moves
        space: Any = agent.action_space
        at_random = RandomSide(space if player is None else space[player], self._rng).move(position)
        is_random = self._rng.random(len(position.copies)) < _EPSILON
        return with_rows(moves, is_random, take_rows(at_random, is_random))


def by_group(position: Position, groups: np.ndarray, move: Callable[[Any, Position], Nest]) -> Nest:
    """Return ``move(group, its part of the position)`` for each of ``groups``, ``[K]``, as one."""
    moves = None
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        masks = None if position.masks is None else position.masks[rows]
        players = [position.players[row] for row in rows.tolist()]
        part = Position(take_rows(position.obs, rows), masks, position.copies[rows], players)
        own = move(group, part)
        if moves is None:
            moves = map_nest(lambda leaf: np.zeros((len(groups), *leaf.shape[1:]), leaf.dtype), own)
        for whole, piece in zip(leaves(moves), leaves(own), strict=True):
            whole[rows] = piece
    return moves


class Snapshot(NamedTuple):
    """The policy as it was at a step. That of step 0 is random play, and has no ``policy``."""

    step: int
    rating: float | None
    policy: State | None


class Pool:
    """A run's opponent: in some games the agent as it is, and in the rest one of its snapshots.

    Args:
        agent: The one that learns.
        copies: The games that are played at once.
        size: The most snapshots to keep, besides random play.
        share: The share of games that a snapshot plays.
        rng: Draws the opponents and their moves.

    Attributes:
        snapshots: Oldest first.
    """

    def __init__(
        self, agent: PolicyAgent, copies: int, size: int, share: float, rng: np.random.Generator
    ) -> None:
        self.snapshots = [Snapshot(0, 0.0, None)]
        self._size = size
        self._share = share
        self._rng = rng
        self._current = PolicySide(agent, copies, rng)
        self._earlier = PolicySide(twin_of(agent), copies, rng)
        self._random = RandomSide(agent.action_space, rng)
        self._plays_earlier = np.zeros(copies, bool)
        self._games = 0
        self._seated = self.snapshots[0]

    def add(self, step: int, rating: float | None) -> None:
        """Keep the agent's policy as it is now. If the pool is full, another leaves it."""
        self.snapshots.append(Snapshot(step, rating, policy_of(self._current.agent)))
        if len(self.snapshots) > self._size + 1:
            steps = [each.step for each in self.snapshots]
            # The one whose neighbours are closest for their age: all ages stay, and more new ones.
            gaps = [(c - a) / (step - a) for a, c in zip(steps, steps[2:], strict=False)]
            del self.snapshots[1 + int(np.argmin(gaps))]

    def move(self, position: Position) -> Nest:
        """Return a move for each game."""

        def move_of(plays_earlier: bool, part: Position) -> Nest:
            earlier = self._random if self._seated.policy is None else self._earlier
            return (earlier if plays_earlier else self._current).move(part)

        return by_group(position, self._plays_earlier[position.copies], move_of)

    def begin_game(self, copy: int) -> None:
        """Draw who plays it. One snapshot serves all copies, so that a move takes one pass."""
        self._plays_earlier[copy] = self._rng.random() < self._share
        self._current.begin_game(copy)
        self._earlier.begin_game(copy)
        self._games += 1
        if self._games % (2 * len(self._plays_earlier)) == 0:
            self._seat(self.snapshots[self._rng.integers(len(self.snapshots))])

    def state_dict(self) -> State:
        """Return the snapshots, and who is playing which game."""
        return {
            "version": _VERSION,
            "snapshots": [each._asdict() for each in self.snapshots],
            "seated": self._seated._asdict(),
            "plays_earlier": self._plays_earlier.copy(),
            "games": self._games,
            "states": [self._current.states.copy(), self._earlier.states.copy()],
            "rng": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        check_version("the pool of snapshots", state["version"], _VERSION)
        self.snapshots = [Snapshot(**each) for each in state["snapshots"]]
        self._seat(Snapshot(**state["seated"]))
        self._plays_earlier = np.array(state["plays_earlier"])
        self._games = state["games"]
        self._current.states, self._earlier.states = map(np.array, state["states"])
        self._rng.bit_generator.state = state["rng"]

    def _seat(self, snapshot: Snapshot) -> None:
        self._seated = snapshot
        if snapshot.policy is not None:
            take_policy(self._earlier.agent, snapshot.policy)


def twin_of(agent: PolicyAgent) -> PolicyAgent:
    """Return a copy that only plays, and so has no replay memory."""
    return copy.deepcopy(agent, {id(agent.memory): None})


def policy_of(agent: PolicyAgent) -> State:
    """Return a copy of all that an agent's moves depend on."""
    statistics = agent.as_actor().observations.state_dict()
    return copy.deepcopy({"weights": agent.get_weights(), "observations": statistics})


def take_policy(agent: PolicyAgent, policy: Mapping[str, Any]) -> None:
    """Give an agent what :func:`policy_of` returned."""
    agent.set_weights(policy["weights"])
    agent.as_actor().observations.load_state_dict(policy["observations"])


class SelfPlay(Collector):
    """A :class:`Collector` of an agent's own moves in ``games``, against a :class:`Pool`."""

    def __init__(
        self, games: ResumableVectorEnv, agent: PolicyAgent, *, pool: Pool, **options: Any
    ) -> None:
        super().__init__(Matches(games, pool), agent, **options)
        self.pool = pool

    def state_dict(self) -> State:
        """Return the games under way, and the pool."""
        return {**super().state_dict(), "pool": self.pool.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore both."""
        self.pool.load_state_dict(state["pool"])
        super().load_state_dict(state)
