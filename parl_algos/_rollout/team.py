"""A rollout of several agents. Each estimate has an axis for them, until a batch flattens it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import join_rows
from parl_algos._base.types import Nest, NestLike
from parl_algos._envs.team_spaces import AGENTS, PRESENT, REWARDS, TERMINATED, global_state
from parl_algos._paddle.tensors import as_tensor
from parl_algos._rollout.batch import RolloutBatch, Source
from parl_algos.data import Experience
from parl_algos.errors import InputError
from parl_algos.ops import Distribution, Joint, gae


class TeamRollout:
    """Joins a team's steps of ``[N, ...]``.

    Attributes:
        rows: The steps, ``[T * N, ...]`` with time first.
        reward: ``[T * N, agents]``, as the algorithm is to learn from it.
        columns: What a :class:`TeamBatch` reads.
    """

    def __init__(self, steps: Sequence[Experience], gamma: float, gae_lambda: float) -> None:
        self._gamma, self._gae_lambda = gamma, gae_lambda
        self.rows = rows = join_rows(steps)
        self.reward = rows.next_obs[REWARDS]
        self._shape = len(steps), -1, self.reward.shape[1]
        self.columns: dict[str, Any] = {
            **rows.extras,
            "obs": rows.obs[AGENTS],
            "global_state": global_state(rows.obs),
            "action": rows.action,
            "present": rows.obs[PRESENT] > 0,
        }

    def estimate_advantages(self, value_of: Callable[[Nest], np.ndarray]) -> None:
        """Set ``value``, ``advantage`` and ``returns``. An agent's trace ends where it leaves."""
        next_obs, values = self.rows.next_obs, value_of(self.rows.obs)
        advantages, returns = gae(
            rewards=as_tensor("rewards", self.reward.reshape(self._shape), place=paddle.CPUPlace()),
            values=values.reshape(self._shape),
            next_values=value_of(next_obs).reshape(self._shape),
            terminated=next_obs[TERMINATED].reshape(self._shape),
            truncated=next_obs[PRESENT].reshape(self._shape) == 0,
            gamma=self._gamma,
            lam=self._gae_lambda,
        )
        self.columns["value"] = values
        self.columns["advantage"] = advantages.numpy().reshape(values.shape)
        self.columns["returns"] = returns.numpy().reshape(values.shape)


class TeamBatch(RolloutBatch):
    """B steps of a team. Values, advantages and probabilities are of each turn that was taken.

    So a loss that is written for one agent covers all, and leaves out those that are away.
    """

    def evaluate(self, network: Any) -> tuple[Distribution, Tensor]:
        """Return each turn's distribution, and its value by ``network.value(obs, state)``."""
        state = cast(TeamSource, self._source).state_tensors(self._arrays("global_state"))
        values = network.value(self.obs, state)
        if list(values.shape) != list(self._present.shape):
            raise InputError(
                f"the model's value must have shape {list(self._present.shape)}, one for each "
                f"agent, got {list(values.shape)}"
            )
        joint = cast(Joint, self.distribution(network.policy(self.obs)))
        turns = self._actor.tensor(np.flatnonzero(self._present), np.int64)
        return _Turns(joint, turns), paddle.gather(values.flatten(), turns)

    def record_log_probs(self, network: Any) -> None:
        """Note how likely each action was. The weights must still be those that acted."""
        log_probs = np.zeros(self._present.shape, np.float32)
        log_probs[self._present] = self.evaluate(network)[0].log_prob(self.action).numpy()
        self._source.columns["log_prob"] = log_probs

    @functools.cached_property
    def _present(self) -> np.ndarray:
        return self._arrays("present")

    def _floats(self, name: str) -> Tensor:
        return self._actor.tensor(self._arrays(name)[self._present])


class TeamSource(Source):
    """What a team's batch and all its minibatches share."""

    state_tensors: Callable[[Nest], Nest]
    """Turns global states into the model's input."""


class _Turns(Distribution):
    """The agents' distributions, with a row for each turn that was taken."""

    def __init__(self, joint: Joint, turns: Tensor) -> None:
        self._joint, self._turns = joint, turns
        self._parts = cast(dict[str, Distribution], joint.parts)

    def sample(self, rng: np.random.Generator) -> Nest:
        return self._joint.sample(rng)

    def mode(self) -> Nest:
        return self._joint.mode()

    def log_prob(self, actions: NestLike) -> Tensor:
        by_agent = cast(dict[str, NestLike], actions)
        return self._taken([part.log_prob(by_agent[name]) for name, part in self._parts.items()])

    def entropy(self) -> Tensor:
        return self._taken([part.entropy() for part in self._parts.values()])

    def _taken(self, columns: list[Tensor]) -> Tensor:
        return paddle.gather(paddle.stack(columns, axis=1).flatten(), self._turns)
