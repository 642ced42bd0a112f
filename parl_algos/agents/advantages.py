"""A rollout: T steps of N environments with A agents each, and the advantage of each turn.

A turn is an agent's action. Its transition runs to that agent's next turn, or to its ending, and
holds all the rewards between. With one agent, every step is a turn.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import Nest, join_rows, leaves, map_nest, take_rows
from parl_algos.algorithms.batch import Timeline
from parl_algos.data import Experience, StepType, Trajectory
from parl_algos.data.actions import MASK
from parl_algos.data.experience import EPISODE_OVER, RECURRENT_STATE
from parl_algos.data.teams import (
    GLOBAL_STATE,
    NEXT_GLOBAL_STATE,
    NEXT_PRESENT,
    PRESENT,
    REWARDS,
    TERMINATED,
    is_of_team,
)
from parl_algos.errors import InputError, InputTypeError
from parl_algos.ops import gae
from parl_algos.ops.device import is_on_device
from parl_algos.ops.returns import gae_of_arrays
from parl_algos.ops.tensors import as_array, as_tensor

ValueFunction = Callable[[Nest, np.ndarray | None, Nest | None], np.ndarray | Tensor]
"""Maps observations ``[B, ...]``, with any recurrent and global states, to each agent's value."""


class _Transitions(NamedTuple):
    """What follows an action at each step, ``[T, N, A]``."""

    reward: np.ndarray
    terminated: np.ndarray
    final_step: np.ndarray
    """The step whose ``next_obs`` the agent goes on from."""
    goes_on: np.ndarray
    """Whether its next turn is at the step after that, in the same episode."""
    is_whole: np.ndarray
    """False where the agent is still away at the rollout's end, and may yet be paid."""


class Rollout:
    """Joins steps of ``[N, ...]``, whose extras are dicts that hold ``episode_over``.

    Args:
        steps: Any that waited from an earlier rollout come first.
        scale: Maps rewards to those that the algorithm is to learn from.
        whole_episodes: Whether a turn is learned from only once its episode has ended.

    Attributes:
        shape: ``(T, N)``.
        columns: ``obs``, ``action``, ``first`` and the extras, as ``[T * N, ...]`` with time first.
        is_of_team: Whether the steps have a team's columns.
        counted: Bool ``[T, N, A]``: the turns to learn from now.
    """

    def __init__(
        self,
        steps: Sequence[Experience],
        gamma: float,
        gae_lambda: float,
        scale: Callable[[np.ndarray], np.ndarray],
        *,
        whole_episodes: bool = False,
    ) -> None:
        self._steps = steps
        self._gamma = gamma
        self._gae_lambda = gae_lambda
        self._last = np.array([step.last for step in steps])
        self.shape = self._last.shape
        names = steps[-1].extras.keys()
        self.columns: dict[str, Any] = {
            "obs": join_rows([step.obs for step in steps]),
            "action": join_rows([step.action for step in steps]),
            **{name: join_rows([step.extras[name] for step in steps]) for name in names},
        }
        self.is_of_team = is_of_team(self.columns)
        self._episode_over = self.columns.pop(EPISODE_OVER).reshape(self.shape)
        first = np.zeros_like(self._episode_over)  # Of the first step, the stored state says so.
        first[1:] = self._episode_over[:-1]
        self.columns["first"] = first.ravel()

        self._transitions = self._follow_turns()
        self._reward = scale(self._transitions.reward)
        is_whole = self._transitions.is_whole
        if whole_episodes:
            # Summed like rewards, endings reach exactly the steps of the episodes that have one.
            is_whole = self._sum_to_ending(self._last, gamma=1.0)[..., None] > 0
        self._acted = self._by_agent(PRESENT) if PRESENT in names else np.ones_like(is_whole)
        self.counted = self._acted & is_whole

    def waiting_steps(self) -> list[Experience]:
        """Return the steps of the turns that are not counted yet, to go before the next rollout."""
        waits = self._acted & ~self.counted
        if not waits.any():
            return []
        is_kept = [*waits.any(axis=(1, 2)).tolist(), True]
        steps = []
        for t in np.flatnonzero(is_kept[:-1]).tolist():
            extras = {**self._steps[t].extras, PRESENT: waits[t]}
            if not is_kept[t + 1]:  # No recurrent state may cross the gap.
                extras[EPISODE_OVER] = np.ones_like(self._last[t])
            if self.is_of_team:
                extras[REWARDS] = self._transitions.reward[t] * waits[t]
                extras[TERMINATED] = self._transitions.terminated[t] & waits[t]
                extras["log_prob"] = self._by_agent("log_prob")[t]
            steps.append(self._steps[t]._replace(extras=extras))
        return steps

    def keep_earlier_log_probs(self) -> None:
        """Give the turns that have waited the log-probabilities of the weights that chose them."""
        for step, log_prob in zip(self._steps, self._by_agent("log_prob"), strict=True):
            if "log_prob" in step.extras:
                log_prob[:] = step.extras["log_prob"]

    def sum_returns(self) -> None:
        """Set ``returns`` and ``advantage`` to the rewards that were seen, with no bootstrap."""
        returns = self._sum_to_ending(self._reward[..., 0], self._gamma).ravel()
        self.columns |= {"returns": returns, "advantage": returns, "value": np.zeros_like(returns)}

    def estimate_advantages(self, values: np.ndarray | Tensor, value_of: ValueFunction) -> None:
        """Set the columns ``value``, ``advantage`` and ``returns``, from each row's values.

        They are arrays, unless ``values`` is on an accelerator: then they are tensors there, which
        spares a short rollout any read.
        """
        bootstraps, successor, truncated = self._successors()
        known = [values]
        if bootstraps.any():
            known.append(value_of(*self._after(bootstraps)))
        stays_on_device = isinstance(values, Tensor) and is_on_device(values)
        if stays_on_device:
            joined = paddle.concat([each.reshape([-1]) for each in known])
            next_values = paddle.gather(joined, as_tensor("rows", successor, "int64", like=joined))
        else:
            joined = np.concatenate([as_array("the model's value", v).ravel() for v in known])
            next_values = joined[successor]
        self.columns["value"] = joined[: self.counted.size]
        self._next_values = next_values

        length = len(self._steps)
        order = None if self.counted.all() else self._turns_first()

        def by_turn(column: np.ndarray | Tensor) -> np.ndarray | Tensor:
            column = column.reshape([length, -1])
            return column if order is None else np.take_along_axis(column, order, axis=0)

        reward = by_turn(self._reward)
        estimate = gae if stays_on_device else gae_of_arrays
        estimates = estimate(
            rewards=as_tensor("rewards", reward, like=joined) if stays_on_device else reward,
            values=by_turn(self.columns["value"]),
            next_values=by_turn(next_values),
            terminated=by_turn(self._transitions.terminated),
            truncated=by_turn(truncated),
            gamma=self._gamma,
            lam=self._gae_lambda,
        )
        for name, column in zip(("advantage", "returns"), estimates, strict=True):
            if order is not None:
                column = np.take_along_axis(column, order.argsort(axis=0), axis=0)
            self.columns[name] = column.reshape([-1])

    def estimate_again(self, value_of: ValueFunction) -> None:
        """As :meth:`estimate_advantages`, with values from the network as it is now."""
        columns = self.columns
        values = value_of(columns["obs"], columns.get(RECURRENT_STATE), columns.get(GLOBAL_STATE))
        self.estimate_advantages(as_array("the model's value", values), value_of)

    def timeline(self) -> Timeline:
        """Return what the latest advantages of one agent were estimated from."""
        return Timeline(
            rewards=self._reward[..., 0],
            values=self.columns["value"].reshape(self.shape),
            next_values=self._next_values.reshape(self.shape),
            terminated=self._transitions.terminated[..., 0],
            truncated=self._last,
        )

    def _by_agent(self, name: str) -> np.ndarray:
        return self.columns[name].reshape(*self.shape, -1)

    def _follow_turns(self) -> _Transitions:
        last = self._last[..., None]
        if self.is_of_team:
            reward = self._by_agent(REWARDS).copy()
            terminated = self._by_agent(TERMINATED).copy()
            acts_next = self._by_agent(NEXT_PRESENT)
        else:
            reward = np.array([step.reward for step in self._steps])[..., None]
            terminated = np.array([step.discount for step in self._steps])[..., None] == 0
            acts_next = ~last
        is_whole = acts_next | last
        goes_on = acts_next & ~last
        own_step = np.arange(len(last))[:, None, None] + np.zeros(reward.shape, np.int64)
        if is_whole.all():
            return _Transitions(reward, terminated, own_step, goes_on, is_whole)

        comes_back = acts_next.copy()
        final_step = own_step.copy()
        for t in reversed(range(len(last) - 1)):
            away = ~is_whole[t]
            reward[t] += away * reward[t + 1]
            terminated[t] |= away & terminated[t + 1]
            for column in (comes_back, final_step, goes_on, is_whole):
                column[t, away] = column[t + 1, away]
        # One that never came back goes on from the observation with which it left.
        final_step = np.where(comes_back, final_step, own_step)
        return _Transitions(reward, terminated, final_step, goes_on, is_whole)

    def _successors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Find the value that follows each turn: a later turn's, or that of a step's ``next_obs``.

        Returns:
            The steps whose ``next_obs`` must be valued, bool ``[T, N]``; for each turn, its
            successor's index among the turns' values and then those; and where a trace stops.
        """
        transitions = self._transitions
        length, copies, agents = self.counted.shape
        copy = np.arange(copies)[:, None]
        agent = np.arange(agents)
        next_step = np.minimum(transitions.final_step + 1, length - 1)
        is_in_rollout = transitions.goes_on & (transitions.final_step < length - 1)

        final_row = transitions.final_step * copies + copy
        bootstraps = np.zeros(length * copies, bool)
        bootstraps[final_row[self.counted & ~is_in_rollout & ~transitions.terminated]] = True
        valued_row = length * copies + bootstraps.cumsum()[final_row] - 1
        successor = np.where(is_in_rollout, next_step * copies + copy, valued_row) * agents + agent
        truncated = ~(is_in_rollout & self.counted[next_step, copy, agent])
        return bootstraps.reshape(self.shape), successor.ravel(), truncated

    def _after(self, chosen: np.ndarray) -> tuple[Nest, np.ndarray | None, Nest | None]:
        """Return the observations, and any recurrent and global states, that follow some steps."""
        steps = np.flatnonzero(chosen.any(axis=1)).tolist()
        obs = join_rows([take_rows(self._steps[t].next_obs, chosen[t]) for t in steps])
        state, global_state = (
            take_rows(self.columns[name], chosen.ravel()) if name in self.columns else None
            for name in ("next_state", NEXT_GLOBAL_STATE)
        )
        return obs, state, global_state

    def _turns_first(self) -> np.ndarray:
        """Return the order ``[T, N * A]`` in which each agent's turns follow one another."""
        return np.argsort(~self.counted.reshape(len(self._steps), -1), axis=0, kind="stable")

    def _sum_to_ending(self, reward: np.ndarray, gamma: float) -> np.ndarray:
        zeros = np.zeros(self.shape)
        return gae_of_arrays(reward, zeros, zeros, self._last, self._episode_over, gamma, 1.0)[1]


def steps_of_windows(batch: Experience | Trajectory) -> list[Experience]:
    """Check a batch of B windows ``[B, T, ...]``, and return it as T steps of B environments."""
    if isinstance(batch, Trajectory):
        types = np.asarray(batch.step_type)
        obs = batch.observation
        is_step = types != StepType.LAST
        last = (np.asarray(batch.next_step_type) == StepType.LAST) & is_step
        extras = {EPISODE_OVER: np.roll(types == StepType.FIRST, -1, axis=-1)}
    elif isinstance(batch, Experience):
        obs = batch.obs
        last = np.asarray(batch.last, bool)
        is_step = np.ones_like(last)
        extras = {EPISODE_OVER: last}
        if MASK in batch.extras:
            extras[MASK] = np.asarray(batch.extras[MASK], bool)
    else:
        raise InputTypeError(
            f"batch must be an Experience or a Trajectory, got {type(batch).__name__}"
        )
    reward = np.asarray(batch.reward, np.float32)
    if last.ndim != 2 or reward.shape != last.shape:
        raise InputError(
            "batch must have the leading axes [B, T] in every field, got endings "
            f"{last.shape} and rewards {reward.shape}"
        )
    obs = map_nest(np.asarray, obs)
    action = map_nest(np.asarray, batch.action)
    for name, column in {"obs": obs, "action": action, **extras}.items():
        for array in leaves(column):
            if array.shape[:2] != last.shape:
                raise InputError(
                    f"batch must have the leading axes [B, T] in every field, here {last.shape}, "
                    f"got {name} of shape {array.shape}"
                )
    extras[PRESENT] = is_step[..., None]
    windows = Experience(obs, action, reward, 1.0 - last, obs, last, extras)
    time_first = map_nest(lambda column: column.swapaxes(0, 1), windows)
    return [take_rows(time_first, t) for t in range(last.shape[1])]
