"""Games against an opponent, as a vector environment of one agent."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from parl_algos._base.checks import LONGEST_EPISODE
from parl_algos._base.nest import Nest, NestLike, State, map_nest, take_rows
from parl_algos.data.actions import MASK, NEXT_MASK
from parl_algos.data.spaces import stack_samples
from parl_algos.env.infos import Info, Options, batch_infos
from parl_algos.env.turns import TwoPlayerGame
from parl_algos.env.vector import ResumableVectorEnv, StepResult, local_copies
from parl_algos.errors import InputError

OUTCOME = "game_outcome"
"""In a game's last info: 1 if the agent earned more than its opponent, -1 if less, and else 0."""


class Position(NamedTuple):
    """The turns of one side in K of the games."""

    obs: Nest
    masks: np.ndarray | None
    """Bool ``[K, mask_size]``, or None in a game without masks."""
    copies: np.ndarray
    players: Sequence[str]
    """The name of the seat that the side has in each."""


class Side(Protocol):
    """Whoever chooses the moves for one seat."""

    def move(self, position: Position) -> Nest:
        """Return ``[K, ...]``, in the game's units."""

    def begin_game(self, copy: int) -> None:
        """Forget what was remembered of one copy's last game."""


class _Row(NamedTuple):
    """What one copy gives for a step."""

    reward: float
    terminated: bool = False
    truncated: bool = False
    final_obs: Nest | None = None
    info: Info | None = None


@dataclasses.dataclass
class _Table:
    """One copy, and where its game stands."""

    env: Any
    game: TwoPlayerGame
    obs: Nest = ()
    mask: np.ndarray | None = None
    reward: float = 0.0
    """What the agent has got since its last row."""
    ending: _Row | None = None
    idle_rows: collections.deque[_Row] = dataclasses.field(default_factory=collections.deque)
    """What came before the agent's first move: a reward, or whole games."""

    @property
    def awaits_opponent(self) -> bool:
        return self.ending is None and self.game.seat_to_move != self.game.seat

    def take_row(self) -> _Row:
        row = _Row(self.reward) if self.ending is None else self.ending._replace(reward=self.reward)
        self.reward = 0.0
        return row


def is_for_two(env: object) -> bool:
    """Say whether a vector environment holds games for self-play."""
    return any(isinstance(each.unwrapped, TwoPlayerGame) for each in local_copies(env)[:1])


class Matches(ResumableVectorEnv):
    """A step is the agent's move and all that follows, up to its next turn or the game's end.

    The agent changes seats after each game. What happens before its first move comes in
    :attr:`idle_rows`, so it counts towards the score and is not learned from.

    Args:
        games: From ``make_env``, in this process.
        opponent: Moves in all copies that await it at once.
        film: Is given the first copy after each move of its first game.
    """

    def __init__(
        self,
        games: ResumableVectorEnv,
        opponent: Side,
        film: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        self.num_envs = games.num_envs
        self.single_observation_space = games.single_observation_space
        self.single_action_space = games.single_action_space
        self.metadata = games.metadata
        self._games = games
        self._opponent = opponent
        self._film = film
        self._tables = [
            _Table(env, cast(TwoPlayerGame, env.unwrapped)) for env in local_copies(games)
        ]
        self._has_masks = False

    def reset(self, *, seed: Any = None, options: Options = None) -> tuple[Nest, Info]:
        """Begin new games, half of them in each seat."""
        obs, _ = self._games.reset(seed=seed, options=options)
        self._take_over(obs)
        for copy, table in enumerate(self._tables):
            table.game.seat = copy % 2
            self._opponent.begin_game(copy)
        self._take_frame(0)
        self._open_games(list(range(self.num_envs)))
        return self.position().obs, {}

    def step(self, actions: NestLike) -> StepResult:
        """Make the agent's move in each copy, and the opponent's replies."""
        self.idle_rows = np.array([bool(table.idle_rows) for table in self._tables])
        acting = np.flatnonzero(~self.idle_rows)
        self._make_moves(acting.tolist(), take_rows(actions, acting))  # type: ignore[arg-type]
        self._let_opponent_move(acting.tolist())
        rows = [t.idle_rows.popleft() if t.idle_rows else t.take_row() for t in self._tables]
        ended = [copy for copy, table in enumerate(self._tables) if table.ending is not None]
        for copy in ended:
            self._begin_game(copy)
        self._open_games(ended)

        position = self.position()
        terminated = np.array([row.terminated for row in rows])
        truncated = np.array([row.truncated for row in rows])
        over = terminated | truncated
        info: Info = {}
        if over.any():
            finals = [{"final_obs": row.final_obs, "final_info": row.info or {}} for row in rows]
            info = batch_infos(
                [final if ends else {} for final, ends in zip(finals, over, strict=True)]
            )
        if position.masks is not None:
            # At a time limit it may be the opponent's turn, so the agent has no mask of its own.
            info |= {MASK: position.masks, NEXT_MASK: position.masks | over[:, None]}
        return position.obs, np.array([row.reward for row in rows]), terminated, truncated, info

    def position(self, copies: Sequence[int] | None = None) -> Position:
        """Return whose turn it is, and what that player sees, in all copies or in some."""
        copies = range(self.num_envs) if copies is None else copies
        tables = [self._tables[copy] for copy in copies]
        obs = stack_samples(self.single_observation_space, [table.obs for table in tables])
        masks = np.array([table.mask for table in tables]) if self._has_masks else None
        players = [table.game.players[table.game.seat_to_move] for table in tables]
        return Position(obs, masks, np.array(copies), players)

    def report_action_masks(self, *, final: bool, any_name: bool = True) -> np.ndarray | None:
        """Return the agent's current masks. Every step's info has them anyway."""
        return self.position().masks

    def state_dict(self) -> State:
        """Return each game's moves so far, and the seats."""
        idle_rows = [
            [[row.reward, row.terminated, row.truncated] for row in table.idle_rows]
            for table in self._tables
        ]
        seats = [table.game.seat for table in self._tables]
        return {"games": self._games.state_dict(), "seats": seats, "idle_rows": idle_rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> Nest | None:
        """Play those moves again; return the agent's observations, or None if that fails."""
        for table, seat in zip(self._tables, state["seats"], strict=True):
            table.game.seat = seat
        obs = self._games.load_state_dict(state["games"])
        if obs is None:
            return None
        self._take_over(obs)
        for table, rows in zip(self._tables, state["idle_rows"], strict=True):
            table.idle_rows += [_Row(*row)._replace(final_obs=table.obs) for row in rows]
        return obs

    def close_extras(self, **kwargs: Any) -> None:
        """Close the games."""
        self._games.close()

    def _take_over(self, obs: Nest) -> None:
        """Go on from where the games have been reset or replayed to."""
        masks = self._games.report_action_masks(final=False)
        self._has_masks = masks is not None
        for copy, table in enumerate(self._tables):
            mask = None if masks is None else masks[copy]
            self._tables[copy] = _Table(table.env, table.game, take_rows(obs, copy), mask)

    def _begin_game(self, copy: int) -> None:
        table = self._tables[copy]
        table.game.seat = 1 - table.game.seat
        table.obs, info = table.env.reset()
        table.mask = info.get(MASK)
        table.ending = None
        self._opponent.begin_game(copy)

    def _open_games(self, copies: list[int]) -> None:
        """Play these copies up to the agent's first turn, in this game or a later one."""
        for _ in range(LONGEST_EPISODE):
            self._let_opponent_move(copies)
            for table in map(self._tables.__getitem__, copies):
                if table.reward or table.ending is not None:
                    table.idle_rows.append(table.take_row())
            copies = [copy for copy in copies if self._tables[copy].ending is not None]
            if not copies:
                return
            for copy in copies:
                self._begin_game(copy)
        raise InputError(f"in {LONGEST_EPISODE:,} games, the agent has not had one turn")

    def _let_opponent_move(self, copies: list[int]) -> None:
        for _ in range(LONGEST_EPISODE):
            copies = [copy for copy in copies if self._tables[copy].awaits_opponent]
            if not copies:
                return
            self._make_moves(copies, self._opponent.move(self.position(copies)))
        raise InputError(
            f"one player has made {LONGEST_EPISODE:,} moves in a row; does the game's step pass "
            "the turn on, in agent_selection?"
        )

    def _make_moves(self, copies: list[int], actions: Nest) -> None:
        for row, copy in enumerate(copies):
            table = self._tables[copy]
            table.obs, reward, terminated, truncated, info = table.env.step(take_rows(actions, row))
            table.mask = info.get(MASK)
            table.reward += reward
            self._take_frame(copy)
            if terminated or truncated:
                own, other = table.game.returns[[table.game.seat, 1 - table.game.seat]]
                info = {**info, OUTCOME: 0 if np.isclose(own, other) else int(np.sign(own - other))}
                final_obs = map_nest(np.array, table.obs)
                table.ending = _Row(0.0, terminated, truncated, final_obs, info)
                self._film = self._film if copy else None

    def _take_frame(self, copy: int) -> None:
        if self._film is not None and copy == 0:
            self._film(self._tables[0].env.render())
