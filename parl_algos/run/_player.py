"""Let a collector play an agent's ``predict`` or ``sample``."""

import inspect
from typing import Any, Protocol

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv

from parl_algos._acting.actor import GreedyActor
from parl_algos._base.nest import leaves, map_nest, take_rows
from parl_algos._base.spaces import nest_of_space
from parl_algos._base.spelling import option
from parl_algos._base.types import Nest
from parl_algos._envs.mask_names import MASK_METHOD
from parl_algos._envs.masks import MASK, MaskLayout, choice_sizes
from parl_algos.agents import PolicyAgent
from parl_algos.errors import InputError, InputTypeError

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
        if not callable(getattr(agent, self._method, None)):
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
            self._mask_keyword = _mask_keyword(getattr(agent, self._method))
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
        choose = getattr(self._agent, self._method)
        actions = []
        for copy in range(self._copies):
            mask = {}
            if masks is not None and self._mask_keyword is not None:
                mask = {self._mask_keyword: masks[copy].copy()}
            actions.append(choose(take_rows(obs, copy), **mask))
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
