"""What an on-policy algorithm learns from: a rollout, or a part of one, as tensors."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Nest, leaves, map_nest, take_rows
from parl_algos.data.actions import MASK
from parl_algos.errors import InputError
from parl_algos.models.network import Outputs, PolicyNetwork, forward, unroll
from parl_algos.ops import Categorical, DiagonalNormal, Distribution, Policy
from parl_algos.ops.device import is_accelerator
from parl_algos.ops.tensors import as_rows, remember


class Timeline(NamedTuple):
    """A whole rollout as :func:`~parl_algos.ops.gae` takes it: each field is ``[T, N]``."""

    rewards: np.ndarray | Tensor
    values: np.ndarray | Tensor
    next_values: np.ndarray | Tensor
    terminated: np.ndarray | Tensor
    truncated: np.ndarray | Tensor


@dataclasses.dataclass
class Source:
    """What a batch and all its minibatches share."""

    columns: dict[str, Any]
    """Arrays of ``[rows, ...]``, or nests of them, by name. Estimates may be tensors."""
    actor: Any
    rng: np.random.Generator
    progress: float = 0.0
    estimate_again: Callable[[], None] | None = None
    """Rewrites the columns ``value``, ``advantage`` and ``returns``."""
    timeline: Callable[[], Timeline] | None = None

    @functools.cached_property
    def uploaded_obs(self) -> Nest:
        """All observations on the model's device, so that no minibatch uploads its own again."""
        return self.actor.tensors(self.columns["obs"])


class RolloutBatch:
    """B rows of a rollout, as a :class:`RolloutAlgorithm` gets them from its agent.

    Fields are tensors on the model's device, without gradient. :meth:`evaluate` applies the
    action space, any masks and any recurrence, so that an algorithm need not know of them.
    """

    def __init__(
        self, source: Source, grid: np.ndarray, counted: np.ndarray | None = None, /
    ) -> None:
        # Each column of the grid holds the row numbers of one sequence. Padding is not counted.
        self._source, self._actor = source, source.actor
        self._grid, self._counted = grid, counted
        self._rows = grid.ravel() if counted is None else grid[counted]

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def progress(self) -> float:
        """The share of the run that is done, from 0 to 1, for schedules."""
        return self._source.progress

    @functools.cached_property
    def obs(self) -> Nest:
        """The observations as the model takes them, normalised if the agent does that."""
        return self._observations(self._rows)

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
        they line up with the batch's rows.

        Raises:
            InputError: This is a minibatch, or a batch of whole episodes.
        """
        timeline = self._source.timeline
        if timeline is None or not np.array_equal(self._rows, np.arange(timeline().rewards.size)):
            raise InputError("only a whole rollout has a timeline, and this batch is none")
        return timeline()

    @functools.cached_property
    def outputs(self) -> Outputs:
        """The network's ``policy`` and ``value`` for all rows, good for one gradient step.

        For an algorithm that sets ``steps_once``, these are the passes that chose the actions.
        """
        return self._forward(self._actor.network)

    def evaluate(self, network: PolicyNetwork) -> tuple[Distribution, Tensor]:
        """Run a model on the rows; return its distribution and its values ``[B]``, with gradients.

        A recurrent model is unrolled along each sequence, from the state that was stored for it.

        Raises:
            InputError: The model's outputs do not fit the action space.
        """
        policy, value, _ = self._forward(network)
        return self.distribution(policy), as_rows("the model's value", value, len(self))

    def distribution(self, policy: Policy) -> Distribution:
        """Return the distribution that a model's ``policy`` stands for, under the rows' masks."""
        return self._actor.head.distribution(policy, self.action_mask)

    def minibatches(self, size: int, sequence_length: int = 16) -> Iterator["RolloutBatch"]:
        """Shuffle the rows by the agent's generator, and yield each once, about ``size`` at a time.

        Rows that are left over are spread among the minibatches. For a recurrent model, rows stay
        together in sequences of ``sequence_length`` steps, or ``size`` if that is less, and
        gradients flow back to the start of each.

        Raises:
            InputError: ``size`` is larger than the batch.
        """
        size = check_count("size", size)
        if size > len(self):
            raise InputError(
                f"a minibatch of {size} rows is larger than the rollout, which has {len(self)}; "
                "make it smaller, or raise rollout_steps or num_envs"
            )
        self._record_log_probs()
        if self._actor.state_size:
            length = min(check_count("sequence_length", sequence_length), size)
            grid, counted = self._sequences(length)
        else:
            grid, counted = self._rows[None], None
        order = self._source.rng.permutation(grid.shape[1])
        count = min(len(self) // size, len(order))
        return (
            type(self)(self._source, grid[:, part], None if counted is None else counted[:, part])
            for part in np.array_split(order, count)
        )

    def recompute_advantages(self) -> None:
        """Estimate ``value``, ``advantage`` and ``returns`` anew, by the model as it is now."""
        if self._source.estimate_again is not None:
            self._source.estimate_again()
            for name in ("value", "advantage", "returns"):
                vars(self).pop(name, None)

    def _arrays(self, name: str) -> Any:
        return take_rows(self._source.columns[name], self._rows)

    def _floats(self, name: str) -> Tensor:
        column = self._source.columns[name]
        if isinstance(column, Tensor):
            return self._take_on_device(column, self._rows)
        array = column[self._rows]
        tensor = self._actor.tensor(array)
        remember(tensor, array.astype(np.float32, copy=False))
        return tensor

    def _observations(self, rows: np.ndarray) -> Nest:
        if is_accelerator(self._actor.place):
            return self._take_on_device(self._source.uploaded_obs, rows)
        return self._actor.tensors(take_rows(self._source.columns["obs"], rows))

    def _take_on_device(self, column: Nest, rows: np.ndarray) -> Nest:
        if np.array_equal(rows, np.arange(len(leaves(column)[0]))):
            return column
        index = self._actor.tensor(rows, np.int64)
        return map_nest(lambda tensor: paddle.gather(tensor, index), column)

    def _action_tensor(self, action: np.ndarray) -> Tensor:
        return self._actor.tensor(action, np.float32 if action.dtype.kind == "f" else np.int64)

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
        length = min(length, steps) if "state" in self._source.columns else steps
        padding = (0, -steps % length), (0, 0)
        counted = np.ones_like(self._grid, bool) if self._counted is None else self._counted
        pieces = -(-steps // length)
        grid = np.hstack(np.split(np.pad(self._grid, padding, "edge"), pieces))
        counted = np.hstack(np.split(np.pad(counted, padding), pieces))
        used = counted.any(axis=0)
        return grid[:, used], counted[:, used]

    def _forward(self, network: PolicyNetwork) -> Outputs:
        actor, columns = self._actor, self._source.columns
        if not actor.state_size:
            return forward(network, self.obs, None, with_value=True)
        if "state" in columns:
            state = actor.tensor(columns["state"][self._grid[0]])
        else:
            state = actor.initial_state(self._grid.shape[1])
        observations = [self._observations(rows) for rows in self._grid]
        continues = [actor.tensor(~columns["first"][rows, None]) for rows in self._grid]
        policy, value, _ = unroll(network, observations, state, continues)
        if self._counted is None or self._counted.all():
            return Outputs(policy, value)
        index = actor.tensor(np.flatnonzero(self._counted), np.int64)
        return Outputs(*map_nest(lambda rows: paddle.gather(rows, index), (policy, value)))


def policy_or_distribution(batch: RolloutBatch) -> Policy | Distribution:
    """Return the policy of ``batch.outputs``: as it is if that says all, or its distribution."""
    policy = batch.outputs.policy
    distribution = batch.distribution(policy)
    is_plain = batch.action_mask is None and isinstance(distribution, Categorical | DiagonalNormal)
    return policy if is_plain else distribution
