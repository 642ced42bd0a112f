"""A rollout: T steps of N environments, and their advantages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import Nest, NestLike, join_rows, leaves, map_nest, take_rows
from parl_algos.algorithms.batch import RolloutBatch, Source, Timeline
from parl_algos.data import Experience, StepType, Trajectory
from parl_algos.data.actions import MASK
from parl_algos.data.teams import AGENTS, PRESENT, REWARDS, TERMINATED, global_state
from parl_algos.errors import InputError, InputTypeError
from parl_algos.ops import Distribution, Joint, gae
from parl_algos.ops.device import is_on_device
from parl_algos.ops.tensors import as_array, as_tensor

_HOST = paddle.CPUPlace()

ValueFunction = Callable[[Nest, np.ndarray | None], Tensor]
"""Maps observations ``[B, ...]``, and a recurrent policy's states, to values ``[B]``."""


class Rollout:
    """Joins steps of ``[N, ...]``, whose extras are dicts that hold ``episode_over``.

    Attributes:
        shape: ``(T, N)``.
        reward: ``[T, N]``, as the algorithm is to learn from it.
        columns: ``obs``, ``action``, ``first`` and the extras, as ``[T * N, ...]`` with time first.
    """

    def __init__(self, steps: Sequence[Experience], gamma: float, gae_lambda: float) -> None:
        self._gamma, self._gae_lambda = gamma, gae_lambda
        self.reward = np.stack([step.reward for step in steps])
        self._terminated = np.stack([step.discount for step in steps]) == 0
        self._last = np.stack([step.last for step in steps])
        self.shape = self.reward.shape
        self.columns: dict[str, Any] = {
            "obs": join_rows([step.obs for step in steps]),
            "action": join_rows([step.action for step in steps]),
            **join_rows([step.extras for step in steps]),
        }
        self.columns["first"] = np.roll(self.columns.pop("episode_over"), self.shape[1])
        self.columns["first"][: self.shape[1]] = False  # The stored state already says so.
        # The next row is not a step's successor at a time limit, nor at the rollout's end.
        self._bootstraps = self._last.copy()
        self._bootstraps[-1] = True
        self._bootstraps &= ~self._terminated
        self._successors = [
            take_rows(steps[t].next_obs, self._bootstraps[t])
            for t in np.flatnonzero(self._bootstraps.any(axis=1)).tolist()
        ]

    def estimate_advantages(self, values: np.ndarray | Tensor, value_of: ValueFunction) -> None:
        """Set the columns ``value``, ``advantage`` and ``returns``, from each row's value.

        They are arrays, unless ``values`` is on an accelerator: then they are tensors there, which
        spares a short rollout any read.
        """
        known = [values]
        if self._successors:
            states = self.columns.get("next_state")
            states = None if states is None else states[self._bootstraps.ravel()]
            known.append(value_of(join_rows(self._successors), states))
        # Each step's successor is the next row, or else one of those that were just valued.
        rows = self.reward.size
        successor = np.roll(np.arange(rows), -self.shape[1])
        successor[self._bootstraps.ravel()] = rows + np.arange(self._bootstraps.sum())

        stays_on_device = isinstance(values, Tensor) and is_on_device(values)
        if stays_on_device:
            joined = paddle.concat([each.reshape([-1]) for each in known])
            next_values = paddle.gather(joined, as_tensor("rows", successor, "int64", like=joined))
        else:
            joined = np.concatenate([as_array("the model's value", v).ravel() for v in known])
            next_values = joined[successor]
        advantages, returns = gae(
            rewards=as_tensor("rewards", self.reward, place=getattr(joined, "place", _HOST)),
            values=joined[:rows].reshape(self.shape),
            next_values=next_values.reshape(self.shape),
            terminated=self._terminated,
            truncated=self._last,
            gamma=self._gamma,
            lam=self._gae_lambda,
        )
        self.columns["value"], self._next_values = joined[:rows], next_values
        for name, column in (("advantage", advantages), ("returns", returns)):
            self.columns[name] = column.reshape([-1]) if stays_on_device else column.numpy().ravel()

    def timeline(self) -> Timeline:
        """Return what the latest advantages were estimated from."""
        values = self.columns["value"].reshape(self.shape)
        next_values = self._next_values.reshape(self.shape)
        return Timeline(self.reward, values, next_values, self._terminated, self._last)

    def estimate_again(self, value_of: ValueFunction) -> None:
        """As :meth:`estimate_advantages`, with values from the network as it is now."""
        values = value_of(self.columns["obs"], self.columns.get("state"))
        self.estimate_advantages(values.numpy(), value_of)


class Windows:
    """B windows of T steps, given as ``[B, T, ...]`` and kept with time first.

    Attributes:
        reward: ``[T, B]``.
        finishes: Bool ``[T, B]``: the steps of episodes that end inside their window.
        columns: ``obs``, ``action``, ``first`` and any mask, as ``[T * B, ...]``.
    """

    def __init__(
        self, columns: dict[str, Nest], reward: np.ndarray, last: np.ndarray, is_step: np.ndarray
    ) -> None:
        self.reward, self._last = reward.T, last.T
        self._next_is_first = np.roll(np.asarray(columns["first"]).T, -1, axis=0)
        self.columns: dict[str, Any] = map_nest(_flat_with_time_first, columns)
        # Summed like rewards, endings reach exactly the steps of the episodes that have one.
        self.finishes = is_step.T & (self.returns(self._last, gamma=1.0) > 0)

    def returns(self, reward: np.ndarray, gamma: float) -> np.ndarray:
        """Return the discounted sum of ``reward``, ``[T, B]``, up to each episode's end."""
        zeros = np.zeros(reward.shape)
        on_host = as_tensor("reward", reward, place=paddle.CPUPlace())
        _, returns = gae(on_host, zeros, zeros, self._last, self._next_is_first, gamma, lam=1.0)
        return returns.numpy()


def as_windows(batch: Experience | Trajectory) -> Windows:
    """Check and convert a batch of ``[B, T, ...]``."""
    masks = {}
    if isinstance(batch, Trajectory):
        obs, types = batch.observation, np.asarray(batch.step_type)
        first, is_step = types == StepType.FIRST, types != StepType.LAST
        last = (np.asarray(batch.next_step_type) == StepType.LAST) & is_step
    elif isinstance(batch, Experience):
        obs, last = batch.obs, np.asarray(batch.last, bool)
        first, is_step = np.roll(last, 1, axis=-1), np.ones_like(last)
        if MASK in batch.extras:
            masks[MASK] = np.asarray(batch.extras[MASK], bool)
    else:
        raise InputTypeError(
            f"batch must be an Experience or a Trajectory, got {type(batch).__name__}"
        )
    reward = np.asarray(batch.reward, np.float32)
    columns = map_nest(np.asarray, {"obs": obs, "action": batch.action, "first": first, **masks})
    if last.ndim != 2 or reward.shape != last.shape:
        raise InputError(
            "batch must have the leading axes [B, T] in every field, got endings "
            f"{last.shape} and rewards {reward.shape}"
        )
    for name, column in columns.items():
        for array in leaves(column):
            if array.shape[:2] != last.shape:
                raise InputError(
                    f"batch must have the leading axes [B, T] in every field, here {last.shape}, "
                    f"got {name} of shape {array.shape}"
                )
    return Windows(columns, reward, last, is_step)


def _flat_with_time_first(array: np.ndarray) -> np.ndarray:
    return np.swapaxes(array, 0, 1).reshape(-1, *array.shape[2:])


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
