"""How a rollout agent learns from demonstrations, before its first step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from parl_algos._base.nest import leaves, map_nest, take_rows
from parl_algos.agents.actor import SamplingActor
from parl_algos.algorithms.pretraining import Pretraining, advantage_weights
from parl_algos.data import Experience
from parl_algos.data.actions import MASK
from parl_algos.data.logs import is_transition
from parl_algos.ops.returns import gae_of_arrays

_BATCH_SIZE = 256
_ROUNDS = 50
"""In each, the returns are estimated anew, from the value that the one before has fitted."""
_TRACE_DECAY = 0.8
_MOST_ROWS = 20_000
_MOST_NUMBERS = 2**24
"""Of a round's observations, which bounds its time and memory."""


class _Round(NamedTuple):
    """The rows of one round. Without rewards, they have neither returns nor advantages."""

    rows: Experience
    returns: np.ndarray | None = None
    advantages: np.ndarray | None = None


def pretrain(
    pretraining: Pretraining,
    actor: SamplingActor,
    demos: Experience,
    updates: int,
    gamma: float,
    scale_rewards: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> None:
    """Clone rows in the policy's units, and fit the value to any rewards.

    In the second half of the updates, the cloning prefers the actions that did better than usual.
    """
    has_rewards = is_transition(demos).any()
    round_length = math.ceil(updates / _ROUNDS)
    for first in range(0, updates, round_length or 1):
        rows, returns, advantages = _Round(demos)
        if has_rewards:
            stretches = _draw_stretches(demos, rng)
            rows, returns, advantages = _valued(stretches, actor, gamma, scale_rewards)
        weights = None
        if advantages is not None and first >= updates / 2:
            weights = advantage_weights(advantages)

        for update in range(first, min(first + round_length, updates)):
            drawn = rng.integers(len(rows.reward), size=_BATCH_SIZE)
            targets = [
                None if each is None else actor.tensor(each[drawn]) for each in (returns, weights)
            ]
            pretraining.optimizer.lr_factor = 1 - update / updates
            with actor.exclusive():
                pretraining.update(_as_batch(take_rows(rows, drawn), actor), *targets)


def _draw_stretches(demos: Experience, rng: np.random.Generator) -> Experience:
    """Return all transitions or, of many, stretches of consecutive ones from anywhere."""
    usable = np.flatnonzero(is_transition(demos))
    numbers_in_row = sum(leaf[0].size for leaf in leaves(demos.obs))
    stretches = max(min(_MOST_ROWS, _MOST_NUMBERS // numbers_in_row) // _BATCH_SIZE, 1)
    if len(usable) > stretches * _BATCH_SIZE:
        starts = rng.integers(len(usable), size=(stretches, 1))
        usable = usable[(starts + np.arange(_BATCH_SIZE)).ravel() % len(usable)]
    rows = take_rows(demos, usable)
    return rows._replace(last=rows.last | np.append(np.diff(usable) != 1, True))


def _valued(
    rows: Experience,
    actor: SamplingActor,
    gamma: float,
    scale_rewards: Callable[[np.ndarray], np.ndarray],
) -> _Round:
    values = actor.values(rows.obs).ravel()
    next_values = actor.values(rows.next_obs).ravel()
    steps = scale_rewards(rows.reward), values, next_values, rows.discount == 0, rows.last
    _, returns = gae_of_arrays(*steps, gamma, _TRACE_DECAY)
    # Of one step, since the later ones would add the noise of the later actions.
    advantages, _ = gae_of_arrays(*steps, gamma, 0.0)
    return _Round(rows, returns, advantages)


def _as_batch(rows: Experience, actor: SamplingActor) -> Experience:
    masks = {MASK: actor.tensor(rows.extras[MASK], np.bool_)} if MASK in rows.extras else {}
    action = map_nest(lambda part: actor.tensor(part, part.dtype), rows.action)
    return Experience(actor.tensors(rows.obs), action, (), (), (), (), masks)
