"""Who plays in an evaluation: the agent, and in a game its opponent."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, cast

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv

from parl_algos._base.attributes import name_of_code
from parl_algos._base.checks import (
    can_call_with,
    has_method,
    import_named,
)
from parl_algos._base.files import StrPath
from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, NestLike, leaves, map_nest, take_rows
from parl_algos.agents import PolicyAgent
from parl_algos.agents.actor import GreedyActor
from parl_algos.collect.matches import Matches, Side
from parl_algos.collect.self_play import FunctionSide, PolicySide, RandomSide
from parl_algos.data.actions import MASK, MaskLayout, choice_sizes
from parl_algos.data.spaces import nest_of_space
from parl_algos.data.teams import AGENTS, is_team
from parl_algos.env.mask_names import MASK_METHOD
from parl_algos.env.vector import ResumableVectorEnv, local_copies, spaces_of
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run.loading import load
from parl_algos.run.task import check_can_play

Opponent: TypeAlias = StrPath | PolicyAgent | Callable[[Nest, np.ndarray], NestLike]
"""``"random"``, a run, a policy file, an agent, or a function of an observation and its mask."""

RANDOM = "random"
# Without any randomness, a policy can be stuck for a whole game.
_ATARI_EPSILON = 0.01


class Predictor(Protocol):
    """Any agent that maps one observation to one action."""

    def predict(self, obs: Nest, /) -> Any:
        """Return the best action."""


class Player:
    """Gives a collector an agent's actions, in the environment's units and under its masks.

    Args:
        deterministic: Whether to ``predict`` or to ``sample``. None predicts, but for some
            randomness ``on_atari``.
        records: Whether the steps become a data set, which needs their successors' masks too.
        in_run: Whether a run evaluates itself. Its ``eval_env`` may well allow every action.
    """

    def __init__(
        self,
        agent: Predictor,
        env: VectorEnv,
        deterministic: bool | None,
        on_atari: bool,
        seed: int,
        *,
        records: bool = False,
        in_run: bool = False,
    ) -> None:
        self._agent: Any = agent
        self._epsilon = 0.0
        if deterministic is None and on_atari and _explores_for_training(agent):
            self._epsilon = _ATARI_EPSILON
            deterministic = True
        elif deterministic is None:
            deterministic = not on_atari
        self._method = "predict" if deterministic else "sample"
        if not has_method(agent, self._method):
            raise InputTypeError(
                f"{type(agent).__name__} has no sample method; pass {option('deterministic', True)}"
            )
        self._rng = np.random.default_rng(seed)
        self._copies = env.num_envs
        self._in_run = in_run
        self._state: np.ndarray | None = None
        self._action_spaces = nest_of_space(env.single_action_space)
        self._mask_size = MaskLayout(env.single_action_space).size
        self.needs_next_mask = records
        if isinstance(agent, PolicyAgent):
            self.action_masks = agent.action_masks or agent.trained_with_masks
            self.reads_any_mask_name = agent.reads_any_mask_name
        else:
            self._choose = cast(Any, agent).sample if self._method == "sample" else agent.predict
            self._mask_keyword = _mask_keyword(self._choose)
            self.action_masks = records or self._mask_keyword is not None

    def act(self, obs: Nest, action_mask: np.ndarray | None = None) -> Nest:
        """Return an action for each copy."""
        agent = self._agent
        if not isinstance(agent, PolicyAgent):
            return self._act_one_by_one(obs, action_mask)
        if action_mask is None and agent.trained_with_masks:
            action_mask = self._mask_for_lack_of_one()
        mask = {} if action_mask is None else {MASK: action_mask}
        if self._method == "predict":
            action = agent.predict(obs, self._state, **mask)
        else:
            action = agent.sample(obs, self._state, rng=self._rng, **mask)
        if agent.state_size:
            action, self._state = action
        if self._epsilon:
            self._replace_some_at_random(agent, action, action_mask)
        return action

    def to_env(self, action: Nest) -> Nest:
        """Return the actions as they are."""
        return action

    def end_episodes(self, last: np.ndarray) -> None:
        """Forget what was remembered of the copies whose episodes ended."""
        if self._state is not None:
            self._state[last] = 0

    def _replace_some_at_random(
        self, agent: PolicyAgent, actions: Nest, mask: np.ndarray | None
    ) -> None:
        is_random = self._rng.random(self._copies) < self._epsilon
        drawn = agent.to_env(agent.as_actor().head.uniform(self._copies, self._rng, mask))
        for chosen, random in zip(leaves(actions), leaves(drawn), strict=True):
            chosen[is_random] = random[is_random]

    def _mask_for_lack_of_one(self) -> np.ndarray:
        if not self._in_run:
            raise InputError(
                "the agent was trained with action masks, but this environment has none. Give "
                f"info[{MASK!r}] a bool for each action, even if all are legal"
            )
        return np.ones((self._copies, self._mask_size), bool)

    def _act_one_by_one(self, obs: Nest, masks: np.ndarray | None) -> Nest:
        actions = []
        for copy in range(self._copies):
            mask = {}
            if masks is not None and self._mask_keyword is not None:
                mask = {self._mask_keyword: masks[copy].copy()}
            actions.append(self._choose(take_rows(obs, copy), **mask))
        return map_nest(_stack_actions, self._action_spaces, *actions)


def _explores_for_training(agent: Predictor) -> bool:
    """Say whether the agent's ``sample`` is the exploration of training, and not its policy."""
    actor = agent.as_actor() if isinstance(agent, PolicyAgent) else None
    return isinstance(actor, GreedyActor) and actor.exploration is not None


def _mask_keyword(method: Any) -> str | None:
    """Return the parameter by which a method of the user's takes a mask, if it has one."""
    try:
        parameters = inspect.signature(method).parameters
    except ValueError:  # A compiled function may have no signature.
        return None
    return next((name for name in (MASK, MASK_METHOD, "mask") if name in parameters), None)


def _stack_actions(space: Space, *actions: np.ndarray) -> np.ndarray:
    batch = np.reshape(actions, (len(actions), *(space.shape or ())))
    is_choice = choice_sizes(space) and batch.dtype.kind in "iu"
    return batch.astype(space.dtype) if is_choice else batch


def names_a_function(opponent: StrPath) -> bool:
    """Say whether this is a ``module:name``, and no path."""
    is_spelled_so = isinstance(opponent, str) and re.fullmatch(r"[\w.]+:[\w.]+", opponent)
    return bool(is_spelled_so) and not os.path.exists(opponent)


def with_agent_loaded(opponent: Opponent) -> Opponent:
    """Return an opponent with its run or its file loaded."""
    if isinstance(opponent, PolicyAgent) or callable(opponent) or opponent == RANDOM:
        return opponent
    if not isinstance(opponent, str | os.PathLike):
        raise InputTypeError(
            "opponent must be 'random', an agent, a run, a policy file, or a function of (obs, "
            f"action_mask), got {opponent!r:.80}"
        )
    if names_a_function(opponent):
        return cast(Opponent, import_named("opponent", str(opponent), "rules:minimax"))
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
        return FunctionSide(_as_rule(opponent), name_of_code(opponent), games.single_action_space)
    return RandomSide(games.single_action_space, rng)


def _as_rule(function: Callable[..., NestLike]) -> Callable[[Nest, np.ndarray], NestLike]:
    """Pass the mask by its name where it has one, since a ``predict`` takes a state second."""
    keyword = _mask_keyword(function)
    if keyword is not None and can_call_with(function, None, **{keyword: None}):
        return lambda obs, mask: function(obs, **{keyword: mask})
    if isinstance(function, type) or not can_call_with(function, None, None):
        raise InputTypeError(
            f"the opponent {name_of_code(function)} must be a function of (obs, action_mask), "
            "which returns a move"
        )
    return function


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
