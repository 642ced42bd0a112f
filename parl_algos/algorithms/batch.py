"""What an on-policy algorithm learns from: a rollout, or a part of one, as tensors."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import paddle
from numpy.typing import ArrayLike, DTypeLike
from paddle import Tensor

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Nest, NestLike, leaves, map_nest, take_rows
from parl_algos.data.actions import MASK
from parl_algos.data.experience import RECURRENT_STATE
from parl_algos.data.teams import GLOBAL_STATE
from parl_algos.errors import InputError
from parl_algos.models.network import (
    UNROLLED,
    Outputs,
    PolicyNetwork,
    forward,
    join_outputs,
    unroll,
)
from parl_algos.ops import Distribution, Joint, Policy, policy_distribution
from parl_algos.ops.device import Place, is_accelerator
from parl_algos.ops.heads import ActionHead
from parl_algos.ops.tape.graph import Untraceable
from parl_algos.ops.tape.tracer import IMAGES, Held, Traceable, are_large_images
from parl_algos.ops.tensors import as_rows, remember

_ESTIMATES = ("log_prob", "value", "advantage", "returns")


class Timeline(NamedTuple):
    """A whole rollout as :func:`~parl_algos.ops.gae` takes it: each field is ``[T, N]``."""

    rewards: np.ndarray | Tensor
    values: np.ndarray | Tensor
    next_values: np.ndarray | Tensor
    terminated: np.ndarray | Tensor
    truncated: np.ndarray | Tensor


class Inputs(Protocol):
    """What a batch needs of an agent's actor."""

    head: ActionHead
    network: PolicyNetwork
    state_size: int

    @property
    def place(self) -> "Place | None":
        """Where the model's weights are."""

    def tensors(self, obs: Nest) -> Nest:
        """Turn observations into the model's input."""

    def arrays(self, obs: Nest) -> Nest:
        """Likewise, but leave it in arrays."""

    def tensor(self, array: ArrayLike, dtype: DTypeLike = ...) -> Tensor:
        """Copy an array to the model's device."""


@dataclasses.dataclass
class Source:
    """A rollout's columns, which a batch and all its minibatches share."""

    columns: dict[str, Any]
    """Arrays of ``[rows, ...]``, or nests of them. Estimates have a number for each agent in each
    row, and may be tensors."""
    actor: Inputs
    rng: np.random.Generator
    progress: float = 0.0
    estimate_again: Callable[[], None] | None = None
    """Rewrites the columns ``value``, ``advantage`` and ``returns``."""
    timeline: Callable[[], Timeline] | None = None
    turns: np.ndarray | None = None
    """For a team, bool ``[rows, agents]``: the turns to learn from."""
    global_state: Callable[[Nest], Nest] | None = None
    """For a team: turns global states into the critic's input."""
    has_usual_size: bool = True
    """False where the number of rows to learn from depends on what happened."""
    has_idle_rows: bool = False
    """Whether that is only because a simulator spent some steps on resets."""

    def observations(self, rows: np.ndarray) -> Nest:
        """Return the model's input for some rows."""
        if is_accelerator(self.actor.place):
            return self.take_on_device(self._uploaded_obs, rows)
        return self.actor.tensors(take_rows(self.columns["obs"], rows))

    def global_states(self, rows: np.ndarray) -> Nest | None:
        """Return the critic's further input for some rows, if it has one."""
        if self.global_state is None:
            return None
        states = self.columns.get(GLOBAL_STATE, self.columns["obs"])
        return self.global_state(take_rows(states, rows))

    def take_on_device(self, column: Nest, rows: np.ndarray) -> Nest:
        """Index tensors."""
        if np.array_equal(rows, np.arange(len(leaves(column)[0]))):
            return column
        index = self.actor.tensor(rows, np.int64)
        return map_nest(lambda tensor: paddle.gather(tensor, index), column)

    def unroll(self, network: PolicyNetwork, grid: np.ndarray) -> Outputs:
        """Run a recurrent network along each column of ``grid``, which holds row numbers."""

        def step(rows: np.ndarray, state: Tensor) -> tuple[Outputs, Tensor]:
            outputs = forward(
                network, self.observations(rows), state, True, self.global_states(rows)
            )
            return outputs, outputs.state

        if RECURRENT_STATE in self.columns:
            stored = self.columns[RECURRENT_STATE][grid]
        else:
            stored = np.zeros((*grid.shape, self.actor.state_size), np.float32)
        first = self.columns["first"][grid]
        steps, _ = unroll(step, list(grid), self.actor.tensor(stored[0]), first, stored)
        return join_outputs(steps)

    def record_log_probs_by_agent(self, grid: np.ndarray) -> None:
        """Note how likely each of a team's actions is, under the weights as they are."""
        everything = RolloutBatch(self, grid)
        if self.actor.state_size:
            policy = self.unroll(self.actor.network, grid).policy
        else:
            policy = self.actor.network.policy(everything.obs)
        joint = cast(Joint, self.actor.head.distribution(policy, everything.action_mask))
        self.columns["log_prob"] = _log_prob_by_agent(joint, everything.action).numpy().ravel()

    @functools.cached_property
    def _uploaded_obs(self) -> Nest:
        """All observations on the model's device, so that no minibatch uploads its own again."""
        return self.actor.tensors(self.columns["obs"])


class RolloutBatch(Traceable):
    """B rows of a rollout, as a :class:`RolloutAlgorithm` gets them from its agent.

    Fields are tensors on the model's device, without gradient. :meth:`evaluate` applies the
    action space, any masks and any recurrence, so that an algorithm need not know of them.

    In a team's rows, ``obs`` and ``action`` are dicts by agent. Values, advantages and
    probabilities have one number for each turn that was taken, and not for each row. So a loss
    that is written for one agent covers all, and leaves out those that are away.
    """

    def __init__(
        self, source: Source, grid: np.ndarray, counted: np.ndarray | None = None, /
    ) -> None:
        # Each column of the grid holds the row numbers of one sequence. Padding is not counted.
        self._source = source
        self._actor = source.actor
        self._grid = grid
        self._counted = counted
        self._rows = grid.ravel() if counted is None else grid[counted]
        self._has_usual_size = source.has_usual_size
        self._network = source.actor.network
        self._head: ActionHead | None = source.actor.head
        self._agents = None if source.turns is None else source.turns.shape[1]

    def __len__(self) -> int:
        return len(self._rows)

    @functools.cached_property
    def progress(self) -> float:
        """The share of the run that is done, from 0 to 1, for schedules."""
        return self._source.progress

    @functools.cached_property
    def obs(self) -> Nest:
        """The observations as the model takes them, normalised if the agent does that."""
        return self._source.observations(self._rows)

    @functools.cached_property
    def action(self) -> Nest:
        """The actions that were drawn, in the policy's units and before any clipping."""
        return map_nest(self._action_tensor, self._arrays("action"))

    @functools.cached_property
    def action_mask(self) -> Tensor | None:
        """Bool ``[B, mask_size]``, or None where every action is legal."""
        if MASK not in self._source.columns:
            return None
        return self._actor.tensor(self._arrays(MASK), np.bool_)

    @functools.cached_property
    def log_prob(self) -> Tensor:
        """Each action's log-probability under the weights that chose it, ``[B]``."""
        self._record_log_probs()
        return self._floats("log_prob")

    @functools.cached_property
    def value(self) -> Tensor:
        """The values that the advantages were estimated from, ``[B]``."""
        return self._floats("value")

    @functools.cached_property
    def advantage(self) -> Tensor:
        """The generalised advantage estimates, ``[B]``."""
        return self._floats("advantage")

    @functools.cached_property
    def returns(self) -> Tensor:
        """The value's targets, which are the advantages plus the values, ``[B]``."""
        return self._floats("returns")

    @property
    def timeline(self) -> Timeline:
        """The whole rollout in the order of time, for returns of another kind than ``advantage``.

        It is ``(rewards, values, next_values, terminated, truncated)``, each ``[T, N]``. Flattened,
        they line up with the batch's rows. Only a simulator that spends steps on its resets leaves
        idle rows among them, for which there are :meth:`to_timeline` and :meth:`from_timeline`.

        Raises:
            InputError: This is a minibatch, a team's batch, or one of whole episodes.
        """
        timeline = self._source.timeline
        grid = self._grid.ravel()
        if timeline is None or not np.array_equal(grid, np.arange(timeline().rewards.size)):
            raise InputError("only a whole rollout has a timeline, and this batch is none")
        return timeline()

    def to_timeline(self, numbers: Tensor) -> Tensor:
        """Lay out a whole rollout's ``[B]`` as ``[T, N]``. An idle row gets some other row's."""
        if self._counted is not None:
            nearest = np.maximum(self._counted.cumsum() - 1, 0)
            numbers = self._source.take_on_device(numbers, nearest)
        return numbers.reshape(list(self._grid.shape))

    def from_timeline(self, numbers: Tensor) -> Tensor:
        """Undo :meth:`to_timeline`."""
        return self._source.take_on_device(numbers.flatten(), self._rows)

    @functools.cached_property
    def outputs(self) -> Outputs:
        """The network's ``policy`` and ``value`` for all rows, good for one gradient step.

        For an algorithm that sets ``steps_once``, the advantages may have come from this pass.
        """
        return self._forward(self._network)

    def evaluate(self, network: PolicyNetwork) -> tuple[Distribution, Tensor]:
        """Run a model on the rows; return its distribution and its values ``[B]``, with gradients.

        A recurrent model is unrolled along each sequence, from the state that was stored for it.

        Raises:
            InputError: The model's outputs do not fit the action space.
        """
        policy, value, _ = self._forward(network)
        return self.distribution(policy), as_rows("the model's value", value, len(self._entries))

    def distribution(self, policy: Policy) -> Distribution:
        """Return the distribution that a model's ``policy`` stands for, under the rows' masks."""
        if self._head is None:
            return policy_distribution(policy)
        distribution = self._head.distribution(policy, self.action_mask)
        if self._agents is None:
            return distribution
        return _Turns(cast(Joint, distribution), self._turn_index)

    def minibatches(self, size: int, sequence_length: int = 16) -> Iterator["RolloutBatch"]:
        """Shuffle the rows by the agent's generator, and yield each once, about ``size`` at a time.

        Rows that are left over are spread among the minibatches. For a recurrent model, rows stay
        together in sequences of ``sequence_length`` steps, or ``size`` if that is less, and
        gradients flow back to the start of each.

        Raises:
            InputError: ``size`` is larger than the batch.
        """
        size = check_count("size", size)
        if size > self._grid.size:
            raise InputError(
                f"a minibatch of {size} rows is larger than the rollout, which has "
                f"{self._grid.size}; make it smaller, or raise rollout_steps or num_envs"
            )
        self._record_log_probs()
        if self._actor.state_size:
            length = min(check_count("sequence_length", sequence_length), size)
            grid, counted = self._sequences(length)
        else:
            grid = self._rows[None]
            counted = None
        order = self._source.rng.permutation(grid.shape[1])
        if self._source.has_idle_rows and not self._actor.state_size:
            return self._equal_minibatches(self._rows[order], size)
        count = min(max(len(self) // size, 1), len(order))
        grid = grid[:, order]
        counted = None if counted is None else counted[:, order]
        least, longer = divmod(len(order), count)
        edges = [i * least + min(i, longer) for i in range(count + 1)]
        return (
            type(self)(self._source, grid[:, a:b], None if counted is None else counted[:, a:b])
            for a, b in itertools.pairwise(edges)
        )

    def _equal_minibatches(self, rows: np.ndarray, size: int) -> Iterator["RolloutBatch"]:
        """Fill the last one up with rows of the first, so that one tape serves every rollout."""
        count = math.ceil(len(rows) / size)
        for its_rows in np.resize(rows, (count, 1, size)):
            minibatch = type(self)(self._source, its_rows)
            minibatch._has_usual_size = True
            yield minibatch

    def recompute_advantages(self) -> None:
        """Estimate ``value``, ``advantage`` and ``returns`` anew, by the model as it is now."""
        if self._source.estimate_again is not None:
            self._source.estimate_again()
            for name in ("value", "advantage", "returns"):
                vars(self).pop(name, None)

    def contents(self) -> tuple[object, ...]:
        """Return the arguments of a :class:`GivenBatch` like this one, with arrays for tensors.

        :meta private:
        """
        source = self._source
        if self._actor.state_size:
            raise Untraceable(UNROLLED)
        if not self._has_usual_size:
            raise Untraceable("its batches differ in size, as episodes or turns do")
        if any(map(are_large_images, leaves(source.columns["obs"]))):
            raise Untraceable(IMAGES)
        fields = {
            "obs": self._actor.arrays(self._arrays("obs")),
            "action": map_nest(_as_model_action, self._arrays("action")),
            "action_mask": self._arrays(MASK) if MASK in source.columns else None,
            "progress": float(source.progress),
        }
        entries = self._entries if self._agents else self._rows
        for name in _ESTIMATES:
            if name in source.columns:
                fields[name] = source.columns[name][entries].astype(np.float32, copy=False)
        if self._agents is not None:
            fields["_global_states"] = self._global_states
            fields["_turn_index"] = self._turn_index
        return Held(self._network), fields, self._head, self._agents

    def with_contents(self, contents: Any) -> "GivenBatch":
        """:meta private:"""
        return GivenBatch(*contents)

    def _arrays(self, name: str) -> Any:
        return map_nest(lambda column: column.take(self._rows, 0), self._source.columns[name])

    @functools.cached_property
    def _entries(self) -> np.ndarray:
        """Where this batch's numbers are in a column of estimates."""
        turns = self._source.turns
        if turns is None:
            return self._rows
        row, agent = np.nonzero(turns[self._rows])
        return self._rows[row] * turns.shape[1] + agent

    @functools.cached_property
    def _turn_index(self) -> Tensor:
        """Where a team's turns are among ``[B, agents]``."""
        turns = cast(np.ndarray, self._source.turns)
        return self._actor.tensor(np.flatnonzero(turns[self._rows]), np.int64)

    @functools.cached_property
    def _global_states(self) -> Nest | None:
        return self._source.global_states(self._rows)

    def _floats(self, name: str) -> Tensor:
        column = self._source.columns[name]
        if isinstance(column, Tensor):
            return self._source.take_on_device(column, self._entries)
        array = column[self._entries]
        tensor = self._actor.tensor(array)
        remember(tensor, array.astype(np.float32, copy=False))
        return tensor

    def _action_tensor(self, action: np.ndarray) -> Tensor:
        action = _as_model_action(action)
        return self._actor.tensor(action, action.dtype)

    def _record_log_probs(self) -> None:
        """Fill in the log-probabilities, unless the actor reported them as it acted."""
        columns = self._source.columns
        if "log_prob" not in columns:
            log_prob = self.distribution(self.outputs.policy).log_prob(self.action)
            columns["log_prob"] = np.zeros(self._grid.size, np.float32)
            columns["log_prob"][self._rows] = log_prob.numpy()

    def _sequences(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Cut each column of the grid into pieces of ``length``, and pad the last piece."""
        steps = len(self._grid)
        # Without stored states, only the whole sequence's start is known.
        length = min(length, steps) if RECURRENT_STATE in self._source.columns else steps
        padding = (0, -steps % length), (0, 0)
        counted = np.ones_like(self._grid, bool) if self._counted is None else self._counted
        pieces = -(-steps // length)
        grid = np.hstack(np.split(np.pad(self._grid, padding, "edge"), pieces))
        counted = np.hstack(np.split(np.pad(counted, padding), pieces))
        used = counted.any(axis=0)
        return grid[:, used], counted[:, used]

    def _pass(self, network: PolicyNetwork) -> Outputs:
        if not self._actor.state_size:
            return forward(network, self.obs, None, True, self._global_states)
        policy, value, _ = self._source.unroll(network, self._grid)
        if self._counted is None:
            return Outputs(policy, value)
        return Outputs(*self._source.take_on_device((policy, value), np.flatnonzero(self._counted)))

    def _forward(self, network: PolicyNetwork) -> Outputs:
        policy, value, _ = self._pass(network)
        if self._agents is None:
            return Outputs(policy, value)
        shape = [len(self), self._agents]
        if value is None or list(value.shape) != shape:
            found = None if value is None else list(value.shape)
            raise InputError(
                f"the model's value must have shape {shape}, one for each agent, got {found}"
            )
        return Outputs(policy, paddle.gather(value.flatten(), self._turn_index))


class GivenBatch(RolloutBatch):
    """A batch of tensors that belongs to no rollout: of PARL's ``learn``, or of a trace.

    Args:
        network: What ``outputs`` come from.
        fields: ``obs``, ``action``, ``advantage`` and any further ones, by name.
        head: Without one, the form of the policy decides its distribution.
        agents: The size of a team.
    """

    def __init__(
        self,
        network: PolicyNetwork,
        fields: Mapping[str, Any],
        head: ActionHead | None = None,
        agents: int | None = None,
    ) -> None:
        self._network = network
        self._fields = {"_global_states": None, **fields}
        self._head = head
        self._agents = agents
        vars(self).update(self._fields)
        self._entries = np.arange(len(fields["advantage"]))
        self._rows = np.arange(len(self._entries) // (agents or 1))

    def contents(self) -> tuple[object, ...]:
        return Held(self._network), self._fields, self._head, self._agents

    def _pass(self, network: PolicyNetwork) -> Outputs:
        return forward(network, self.obs, None, True, self._global_states)


def _as_model_action(action: np.ndarray) -> np.ndarray:
    return action.astype(np.float32 if action.dtype.kind == "f" else np.int64, copy=False)


class _Turns(Distribution):
    """A team's distributions, with a row for each turn that was taken."""

    def __init__(self, joint: Joint, turns: Tensor) -> None:
        self._joint = joint
        self._turns = turns

    def sample(self, rng: np.random.Generator) -> Nest:
        return self._joint.sample(rng)

    def mode(self) -> Nest:
        return self._joint.mode()

    def log_prob(self, actions: NestLike) -> Tensor:
        return paddle.gather(_log_prob_by_agent(self._joint, actions).flatten(), self._turns)

    def entropy(self) -> Tensor:
        parts = cast(dict[str, Distribution], self._joint.parts).values()
        by_agent = paddle.stack([part.entropy() for part in parts], axis=1)
        return paddle.gather(by_agent.flatten(), self._turns)


def _log_prob_by_agent(joint: Joint, actions: Any) -> Tensor:
    parts = cast(dict[str, Distribution], joint.parts)
    return paddle.stack([part.log_prob(actions[name]) for name, part in parts.items()], axis=1)
