"""PettingZoo's turn-based games: as a team of which one acts, and as a game for two."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from parl_algos._base.attributes import close_if_possible
from parl_algos._base.checks import has_method
from parl_algos._base.nest import Nest, NestLike
from parl_algos.data.actions import MASK
from parl_algos.env.boundary import brief
from parl_algos.env.infos import Info, Options
from parl_algos.env.legacy_gym import core_of
from parl_algos.env.team import Team
from parl_algos.errors import InputError

_BY_AGENT = ("rewards", "terminations", "truncations", "infos")

ByAgent = dict[Any, Any]


def is_turn_based(env: object) -> bool:
    """Say whether an environment of several agents is an ``AECEnv``."""
    return has_method(type(env), "agent_iter")


class Turns:
    """Gives an ``AECEnv`` the interface of a parallel one, whose ``agents`` is the one to move.

    A step gives the rewards of all players, and passes the turns of those that have ended.

    Attributes:
        shows_last_mover: Whether a step also observes the player that has just moved. At the end,
            all players are observed.
    """

    def __init__(self, game: Any) -> None:
        self.game = game
        self.unwrapped = core_of(game)
        self.metadata = getattr(game, "metadata", {})
        self.possible_agents = list(getattr(game, "possible_agents", ()))
        self.observation_space = game.observation_space
        self.action_space = game.action_space
        self.shows_last_mover = True
        self.agents: list[Any] = []
        self._has_ended: set[Any] = set()
        self._since_move: dict[Any, float] = {}
        self._since_reset: dict[Any, float] = {}

    def __getattr__(self, name: str) -> Any:
        if name in ("state", "state_space", "render"):
            return getattr(self.game, name)
        raise AttributeError(name)

    def reset(self, seed: int | None = None, options: Options = None) -> tuple[ByAgent, ByAgent]:
        """Begin a game."""
        self.game.reset(seed=seed, options=options)
        self._has_ended = set()
        self._since_move = dict.fromkeys(self.possible_agents, 0.0)
        self._since_reset = dict(self._since_move)
        _, terminations, truncations, infos = self._tables("reset")
        self.agents = self._next_mover("reset", terminations, truncations)
        return self._observe(self.agents), dict(infos)

    def step(self, actions: Mapping[Any, NestLike]) -> tuple[ByAgent, ...]:
        """Make the one move in ``actions``."""
        (mover,) = self.agents
        self.game.step(actions[mover])
        rewards, terminations, truncations, infos = map(dict, self._tables("step"))
        self._count(rewards, mover)
        ended = [each for each in terminations if terminations[each] or truncations.get(each)]
        just_ended = [each for each in ended if each not in self._has_ended]
        self._has_ended.update(ended)
        for each in just_ended:
            self._check_rewards_agree(each)
        # Before their last turns are passed, after which a game may know nothing of them.
        obs = self._observe(just_ended)
        self.agents = self._next_mover("step", terminations, truncations)
        for each in self._has_ended.difference(just_ended) & terminations.keys():
            terminations[each] = truncations[each] = False
        for each in self.agents:
            self._check_rewards_agree(each)
        seen = [*self.agents, mover] if self.shows_last_mover else self.agents
        obs |= self._observe([each for each in dict.fromkeys(seen) if each not in obs])
        return obs, rewards, terminations, truncations, infos

    def close(self) -> None:
        """Close the game."""
        close_if_possible(self.game)

    def _tables(self, method: str) -> list[Mapping[Any, Any]]:
        tables = [getattr(self.game, name, None) for name in _BY_AGENT]
        for name, table in zip(_BY_AGENT, tables, strict=True):
            if not isinstance(table, Mapping):
                raise _broken(
                    f"after {method}, its {name} must be a dict by agent, got {brief(table)}"
                )
        return tables  # type: ignore[return-value]

    def _next_mover(
        self, method: str, terminations: Mapping[Any, Any], truncations: Mapping[Any, Any]
    ) -> list[Any]:
        """Return the player to move, or none at the game's end."""
        game = self.game
        for _ in range(len(self.possible_agents) + 1):
            agents = list(getattr(game, "agents", ()))
            for each in agents:
                if each not in terminations or each not in truncations:
                    raise _broken(f"after {method}, terminations or truncations lack {each!r}")
            playing = [each for each in agents if not (terminations[each] or truncations[each])]
            if not playing:
                return []
            selected = getattr(game, "agent_selection", None)
            if selected not in agents or selected not in self.possible_agents:
                raise _broken(
                    f"after {method}, agent_selection must be one of its agents {agents!s:.200} "
                    f"and of its possible_agents, got {selected!r}"
                )
            if selected in playing:
                return [selected]
            game.step(None)
            _, terminations, truncations, _ = self._tables(method)
        raise _broken(
            f"the player {selected!r} has ended, and step(None) does not remove it; have step "
            "call self._was_dead_step(action) there"
        )

    def _count(self, rewards: ByAgent, mover: object) -> None:
        self._since_move[mover] = 0.0
        for each, reward in rewards.items():
            number = np.asarray(reward)
            if each not in self._since_move or number.size != 1 or number.dtype.kind not in "biuf":
                raise _broken(
                    f"rewards must hold one number for each of {self.possible_agents!s:.200}, got "
                    f"{brief(reward)} for {each!r}"
                )
            self._since_move[each] += number.item()
            self._since_reset[each] += number.item()

    def _check_rewards_agree(self, player: object) -> None:
        """A game that leaves a reward in ``rewards`` for the next move would pay it twice."""
        reported = getattr(self.unwrapped, "_cumulative_rewards", {}).get(player)
        if not reported:  # Many games of users' own keep no such sums.
            return
        sums = self._since_move[player], self._since_reset[player]
        if math.isfinite(sums[0]) and not np.isclose(reported, sums, atol=1e-6).any():
            raise _broken(
                f"since its last move, rewards gave {player!r} {sums[0]:g}, but last() says "
                f"{reported}. Each step must set rewards anew, and then call _accumulate_rewards"
            )

    def _observe(self, players: list[Any]) -> ByAgent:
        return {each: self.game.observe(each) for each in players}


def _broken(problem: str) -> InputError:
    return InputError(f"the game breaks PettingZoo's protocol: {problem}")


def has_two_equal_players(team: Team) -> bool:
    """Say whether a team is a turn-based game in which one policy can take either seat."""
    turns = team.parallel_env
    if not isinstance(turns, Turns) or len(turns.possible_agents) != 2:
        return False
    first, second = (team.spaces_of(name) for name in map(str, turns.possible_agents))
    return first == second


class TwoPlayerGame(gymnasium.Env):
    """A game in which each step is a move of either player, as one of them is concerned.

    An observation and a mask are those of the player to move. The reward, the ending, and the last
    observation and info are those of the player in :attr:`seat`.

    Attributes:
        players: Their names, in the order of ``possible_agents``.
        seat: An index into those.
        seat_to_move: Likewise.
        returns: Each player's rewards so far, ``[2]``.
    """

    def __init__(self, team: Team) -> None:
        self.parallel_env: Turns = team.parallel_env
        self.parallel_env.shows_last_mover = False
        self.metadata = team.metadata
        self.players = [str(each) for each in self.parallel_env.possible_agents]
        self.observation_space, self.action_space = copy.deepcopy(team.spaces_of(self.players[0]))
        self.seat = 0
        self.seat_to_move = 0
        self.returns = np.zeros(2)
        self._team = team
        self._ids = self.parallel_env.possible_agents
        self._ending: tuple[Nest, bool, Info] | None = None
        team.look_for_masks_everywhere()

    @property
    def render_mode(self) -> str | None:  # type: ignore[override]
        """That of the game."""
        return self._team.render_mode

    @render_mode.setter
    def render_mode(self, mode: str | None) -> None:
        self._team.render_mode = mode

    def __str__(self) -> str:
        return str(self._team)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Nest, Info]:
        """Begin a game. Each gets a seed of its own, so that any can be played again."""
        super().reset(seed=seed)
        obs, infos = self.parallel_env.reset(int(self.np_random.integers(2**31)), options)
        if not self.parallel_env.agents:
            raise _broken("after reset, no player is left to move")
        self.returns = np.zeros(2)
        self._ending = None
        return self._next_turn(obs, infos)

    def step(self, action: NestLike) -> tuple[Nest, float, bool, bool, Info]:
        """Make the move of the player whose turn it is."""
        result = self.parallel_env.step({self._ids[self.seat_to_move]: action})
        obs, rewards, terminations, truncations, infos = result
        paid = [np.asarray(rewards.get(each, 0.0)).item() for each in self._ids]
        self.returns = self.returns + paid
        own = self._ids[self.seat]
        if terminations.get(own) or truncations.get(own):
            self._ending = copy.deepcopy(obs[own]), bool(terminations[own]), infos.get(own) or {}
        if self.parallel_env.agents:
            its_obs, info = self._next_turn(obs, infos)
            return its_obs, paid[self.seat], False, False, info
        if self._ending is None:
            raise _broken(f"{own!r} left its agents with neither a termination nor a truncation")
        final_obs, terminated, info = self._ending
        return final_obs, paid[self.seat], terminated, not terminated, dict(info)

    def render(self) -> Any:
        """Render the game."""
        return self._team.render()

    def close(self) -> None:
        """Close the game."""
        self._team.close()

    def _next_turn(self, obs: ByAgent, infos: ByAgent) -> tuple[Nest, Info]:
        (mover,) = self.parallel_env.agents
        self.seat_to_move = self._ids.index(mover)
        mask = self._team.offered_mask(str(mover), obs[mover], infos.get(mover), acts=True)
        if isinstance(mask, np.ndarray | list) and not np.any(mask):
            raise InputError(
                f"it is the turn of {mover!r}, who has no legal move. Give the game a move that "
                "passes, pass the turn on, or end the game there"
            )
        return obs[mover], {} if mask is None else {MASK: mask}
