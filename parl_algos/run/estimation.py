"""``estimate``: what a policy is worth, from logs alone."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from parl_algos._base.checks import check_count, check_number, has_method
from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, leaves, map_nest, stack_rows, take_rows
from parl_algos.agents import PolicyAgent
from parl_algos.agents.action_checks import check_recorded_actions
from parl_algos.agents.observations import Observations
from parl_algos.agents.recorded import best_actions, in_policy_units
from parl_algos.algorithms.fqe import FQE, NEXT_ACTION
from parl_algos.core import use_kernels
from parl_algos.data import Experience, spec_from_space
from parl_algos.data.actions import MASK, NEXT_MASK
from parl_algos.data.dataset import DatasetLike, as_dataset, check_fits
from parl_algos.data.logs import (
    action_space_of,
    check_same_columns,
    episode_starts,
    is_transition,
    observation_space_of,
    space_of_nest,
    transitions_of,
)
from parl_algos.data.spaces import map_space
from parl_algos.data.teams import is_team
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models.action_value import QCritics
from parl_algos.models.inputs import Inputs
from parl_algos.ops.backend import paddle
from parl_algos.ops.device import place_of, training_modes
from parl_algos.ops.heads import ActionHead, action_head
from parl_algos.ops.private_api import to_tensor
from parl_algos.run.players import Predictor
from parl_algos.run.recipes.data import read_action_space

if TYPE_CHECKING:
    from paddle import Tensor

_USUAL_GAMMA = 0.99
_HIDDEN_SIZES = (128, 128)
_BATCH_SIZE = 256
_LEARNING_RATE = 2e-3
_TAU = 0.1
_UPDATES_FOR_EACH_STEP_AHEAD = 100
_FEWEST_UPDATES = 2000
_MOST_UPDATES = 100_000
_VALUE_SIZE = 10.0
"""About what the critic's outputs are scaled to."""
_ROWS_AT_ONCE = 1024

_MOST_QUESTIONED_ROWS = 2000
_MOST_COMPARED_ROWS = 50_000
_MOST_NEIGHBOURS = 50
_ALIKE = 0.2
"""In the policy's units: a tenth of a continuous action's range."""


def estimate(
    agent: Predictor,
    dataset: DatasetLike,
    gamma: float | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    action_space: Space | str | None = None,
) -> dict[str, float]:
    """Estimate a policy's discounted return from logs, by fitted Q evaluation.

    A time limit ends no return: the values are those of going on for ever. They can be trusted
    only where the logs have tried what the policy does, so read ``unsupported`` first.

    Args:
        agent: From ``train`` or ``load``, or any object whose ``predict`` maps one observation to
            one action. Its best actions are valued, and it is left as it was.
        dataset: A file, or what :func:`~parl_algos.data.read_table` returns. It needs rewards.
        gamma: The discount. By default that of the agent's run, or else 0.99.
        steps: The updates of each of the two critics. By default 100 for each step that counts.
        seed: Decides their first weights and their batches.
        action_space: For an agent that has none, as ``train`` takes it. By default the data's.

    Returns:
        ``value``, the policy's mean discounted return from the episodes' first rows;
        ``logged_value``, the same for the logged actions; and ``unsupported``, the share of rows
        in which the policy's action is unlike any that was logged near there.

    Raises:
        InputError: The data has no rewards or does not fit the agent; the agent is recurrent or a
            team; or ``gamma`` is 1 and an episode does not terminate.
        InputTypeError: ``agent`` has no ``predict``.
    """
    _check_agent(agent, action_space)
    config = (agent.run_config if isinstance(agent, PolicyAgent) else None) or {}
    gamma = config.get("gamma", _USUAL_GAMMA) if gamma is None else gamma
    gamma = check_number("gamma", gamma, 0, 1)
    rng = np.random.default_rng(check_count("seed", seed, 0))
    rows, observation_space, acts_in = _read(agent, dataset, action_space)
    horizon = _horizon(transitions_of(rows, "estimate"), gamma)
    if steps is None:
        wanted = _UPDATES_FOR_EACH_STEP_AHEAD * horizon
        steps = round(min(max(wanted, _FEWEST_UPDATES), _MOST_UPDATES))
    steps = check_count("steps", steps)

    with training_modes():
        head, rows, actions, next_actions = _with_policys_actions(agent, rows, acts_in)
        critic = _Critic(observation_space, head, rows, gamma, horizon, rng)
        critic.fit(rows, np.flatnonzero(is_transition(rows)), next_actions, steps)
        value = critic.values(*take_rows((rows.obs, actions), episode_starts(rows))).mean()
        unsupported = _unsupported_share(critic, rows, actions, rng)
        of_logs = _Critic(observation_space, head, rows, gamma, horizon, rng)
        logged_value = _logged_value(of_logs, rows, gamma, steps)
    return {"value": float(value), "logged_value": logged_value, "unsupported": unsupported}


def _check_agent(agent: Predictor, action_space: object) -> None:
    if not has_method(agent, "predict"):
        raise InputTypeError(f"agent must have a predict method, got {type(agent).__name__}")
    if not isinstance(agent, PolicyAgent):
        return
    if agent.state_size or is_team(agent.observation_space):
        raise InputError(
            "estimate values one agent that acts on the latest observation alone, and this is "
            f"{'recurrent' if agent.state_size else 'a team'}; use evaluate, in an environment"
        )
    if action_space is not None:
        raise InputError(f"this agent acts in {agent.action_space}; leave out action_space")


def _read(
    agent: Predictor, dataset: DatasetLike, action_space: Space | str | None
) -> tuple[Experience, Space, Space]:
    """Return the rows, and the spaces of observations and of actions that they fit."""
    rows = as_dataset(dataset)
    if isinstance(agent, PolicyAgent):
        sees, acts_in = agent.observation_space, agent.action_space
    else:
        sees = observation_space_of(rows.obs)
        acts_in = read_action_space(action_space) or action_space_of(rows.action)
    specs = spec_from_space(sees), spec_from_space(acts_in)
    rows = check_fits(rows, *specs, "the data set", "the policy")
    if isinstance(agent, PolicyAgent):
        check_same_columns(rows.obs, agent.as_actor().observations.means(), "the policy's training")
        if agent.trained_with_masks and MASK not in rows.extras and not isinstance(rows.obs, dict):
            raise InputError(
                "the policy was trained with action masks, and the data set has none. Read the "
                f"log with {option('action_mask', 'COLUMN,...')}"
            )
    return rows, sees, acts_in


def _with_policys_actions(
    agent: Predictor, rows: Experience, space: Space
) -> tuple[ActionHead, Experience, Nest, Nest]:
    """Return a head; and in its units the rows, and the policy's actions in and after each."""
    uses_masks = isinstance(agent, PolicyAgent) and (agent.action_masks or agent.trained_with_masks)
    # A space may be only the range of one log, which another log, or a rule, then leaves.
    head = action_head(_widened(space, rows.action))
    converted = in_policy_units(rows, head, uses_masks=uses_masks, strict=True)
    masks = dict(converted.extras)
    actions = _actions_of(agent, head, rows.obs, masks.get(MASK))
    next_actions = _actions_of(agent, head, rows.next_obs, masks.get(NEXT_MASK))
    return head, converted, actions, next_actions


def _widened(space: Space, actions: Nest) -> Space:
    def to_hold(part: Space, column: np.ndarray) -> Space:
        if not isinstance(part, Box):
            return part
        low = np.minimum(part.low, column.min(axis=0)).astype(part.dtype)
        high = np.maximum(part.high, column.max(axis=0)).astype(part.dtype)
        return Box(low, high, part.shape, low.dtype.type)

    return space_of_nest(map_space(to_hold, space, actions))


def _horizon(transitions: Experience, gamma: float) -> float:
    """Return about how many steps ahead count."""
    horizon = 1 / (1 - gamma) if gamma < 1 else math.inf
    if not transitions.discount[transitions.last].any():
        lengths = np.diff(episode_starts(transitions), append=len(transitions.last))
        return min(horizon, float(lengths.max()))
    if gamma == 1:
        raise InputError(
            "some episodes end at a time limit, after which a return goes on, so it needs a "
            f"discount: {option('gamma')} must be below 1, got 1"
        )
    return horizon


def _actions_of(agent: Predictor, head: ActionHead, obs: Nest, mask: np.ndarray | None) -> Nest:
    if isinstance(agent, PolicyAgent):
        return head.from_env(best_actions(agent, obs, mask))
    count = len(leaves(obs)[0])
    actions = stack_rows(agent.predict(take_rows(obs, row)) for row in range(count))
    try:
        check_recorded_actions(actions, _widened(head.space, actions), strict=True)
    except ValueError as error:
        raise InputError(
            f"the policy's actions do not all lie in {head.space}. If that is only what the log "
            f"shows, give the true space as {option('action_space')}"
        ) from error
    return head.from_env(actions)


class _Critic:
    """A Q function on standardised observations, whose values are in the reward's own units."""

    def __init__(
        self,
        observation_space: Space,
        head: ActionHead,
        rows: Experience,
        gamma: float,
        horizon: float,
        rng: np.random.Generator,
    ) -> None:
        inputs = Inputs(observation_space, None, (), rng, any_image_layout=True)
        self._model = QCritics(inputs, head.space, _HIDDEN_SIZES, 1, rng)
        self._observations = Observations(
            observation_space, normalize=True, keep_uint8=True, image_parts=inputs.image_parts
        )
        self._observations.measure(rows.obs)
        self._algorithm = FQE(self._model, gamma, _TAU, _LEARNING_RATE)
        self._place = place_of(self._model)
        self._rng = rng
        self._gamma = gamma
        # The network learns what a value has over that of the mean reward, paid until the ending.
        known = is_transition(rows)
        going_on = gamma * float(rows.discount[known].mean(dtype=np.float64))
        self._offset = float(rows.reward[known].mean(dtype=np.float64)) / (1 - going_on)
        spread = float(self._surplus(rows.reward[known], rows.discount[known]).std())
        self._unit = spread * math.sqrt(horizon) / _VALUE_SIZE or abs(self._offset) / 1e6 or 1e-9

    def fit(self, rows: Experience, usable: np.ndarray, next_actions: Nest, steps: int) -> None:
        """Learn from the rows whose numbers are ``usable``, at a rate that falls to zero."""
        with use_kernels(self._model):
            for step in range(steps):
                drawn = self._rng.choice(usable, _BATCH_SIZE)
                self._algorithm.optimizer.lr_factor = 1 - step / steps
                self._algorithm.update(
                    self._as_tensors(take_rows(rows, drawn), take_rows(next_actions, drawn))
                )

    def values(self, obs: Nest, action: Nest) -> np.ndarray:
        """Return Q, float64 ``[N]``."""
        parts: list[Tensor] = [
            self._model.value(self._inputs(obs, part), self._tensors(take_rows(action, part)))
            for part in _parts(obs)
        ]
        outputs = np.concatenate([part.numpy().ravel() for part in parts]).astype(np.float64)
        return self._offset + self._unit * outputs

    def codes(self, obs: Nest) -> np.ndarray:
        """Return a vector for each observation, in which distances have a meaning."""
        with paddle.no_grad():
            parts = [self._model.encoder(self._inputs(obs, part)).numpy() for part in _parts(obs)]
        return np.concatenate(parts)

    def _surplus(self, reward: np.ndarray, discount: np.ndarray) -> np.ndarray:
        """Return the rewards under which every value is lower by the offset."""
        return reward - self._offset * (1 - self._gamma * discount.astype(np.float64))

    def _as_tensors(self, rows: Experience, next_action: Nest) -> Experience:
        reward = (self._surplus(rows.reward, rows.discount) / self._unit).astype(np.float32)
        return Experience(
            obs=self._observations.tensors(rows.obs, self._place),
            action=self._tensors(rows.action),
            reward=self._tensors(reward),
            discount=self._tensors(rows.discount),
            next_obs=self._observations.tensors(rows.next_obs, self._place),
            last=self._tensors(rows.last),
            extras={NEXT_ACTION: self._tensors(next_action)},
        )

    def _inputs(self, obs: Nest, part: slice) -> Nest:
        return self._observations.tensors(take_rows(obs, part), self._place)

    def _tensors(self, arrays: Nest) -> Any:
        return map_nest(lambda array: to_tensor(np.ascontiguousarray(array), self._place), arrays)


def _parts(obs: Nest) -> list[slice]:
    starts = range(0, len(leaves(obs)[0]), _ROWS_AT_ONCE)
    return [slice(start, start + _ROWS_AT_ONCE) for start in starts]


def _logged_value(critic: _Critic, rows: Experience, gamma: float, steps: int) -> float:
    """Return the mean of the logged returns. After a time limit, the logs' own Q goes on."""
    count = len(rows.reward)
    starts = episode_starts(rows)
    ends = np.append(starts[1:], count) - 1
    time = np.arange(count) - np.repeat(starts, ends - starts + 1)
    rewards = rows.reward.astype(np.float64)

    cut = ends[rows.discount[ends] > 0]
    is_usable = is_transition(rows)
    is_usable[cut] = False  # The action that came next is unknown.
    if len(cut) and not is_usable.any():
        raise InputError("estimate needs episodes that terminate, or that have two rows or more")
    if len(cut):
        next_actions = take_rows(rows.action, np.minimum(np.arange(count) + 1, count - 1))
        critic.fit(rows, np.flatnonzero(is_usable), next_actions, steps)
        rewards[cut] = critic.values(take_rows(rows.obs, cut), take_rows(rows.action, cut))
    return float((gamma**time * rewards).sum() / len(starts))


def _unsupported_share(
    critic: _Critic, rows: Experience, actions: Nest, rng: np.random.Generator
) -> float:
    """Return how often none of the nearest logged rows has an action like the policy's."""
    from scipy.spatial import KDTree

    compared = rng.permutation(len(rows.reward))[:_MOST_COMPARED_ROWS]
    questioned = compared[:_MOST_QUESTIONED_ROWS]
    codes = critic.codes(take_rows(rows.obs, compared))
    count = min(math.ceil(math.sqrt(len(compared)) / 2), _MOST_NEIGHBOURS)
    _, nearest = KDTree(codes).query(codes[: len(questioned)], range(1, count + 1))
    is_alike = np.ones(nearest.shape, bool)
    for ours, logged in zip(leaves(actions), leaves(rows.action), strict=True):
        difference = abs(logged[compared[nearest]] - ours[questioned, None])
        is_alike &= (difference.reshape(*nearest.shape, -1) <= _ALIKE).all(axis=2)
    return float(1 - is_alike.any(axis=1).mean())
