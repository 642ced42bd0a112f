"""The agent that learns from whole episodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import leaves, map_nest, pack, stack_rows, take_rows
from parl_algos._kernels.one_backward import one_backward
from parl_algos.agents._normalize import standardized
from parl_algos.agents._stochastic import StochasticAgent, join_outputs
from parl_algos.data import Experience, StepType, Trajectory
from parl_algos.errors import InputError, InputTypeError
from parl_algos.ops import gae

_Step = tuple[Any, Any, Any]  # An observation, an action and a reward.


class ReinforceAgent(StochasticAgent):
    """Drives :class:`~parl_algos.algorithms.PolicyGradient`, with or without a recurrent model.

    Returns are those that were seen: nothing is bootstrapped, not even at a time limit.

    Args:
        gamma: The discount.
        episodes_per_update: How many finished episodes make a batch.
        baseline: Whether to subtract, and train, ``model.value(obs)``.
        normalize_returns: Whether to standardise each batch's returns, less any baseline.
        **options: Those of :class:`PolicyAgent`, as are the first three arguments.

    Raises:
        InputError: A number is out of range, or a space is of another kind.
        InputTypeError: A baseline is asked of a model without ``value``.
    """

    def __init__(
        self,
        algorithm: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        gamma: float = 0.99,
        episodes_per_update: int = 4,
        baseline: bool = False,
        normalize_returns: bool = True,
        **options: Any,
    ) -> None:
        self._gamma = check_number("gamma", gamma, 0, 1)
        super().__init__(algorithm, observation_space, action_space, gamma=gamma, **options)
        if baseline and not self.state_size and not hasattr(algorithm.model, "value"):
            name = type(algorithm.model).__name__
            raise InputTypeError(f"a baseline needs model.value(obs), which {name} does not define")
        self._episodes_per_update = check_count("episodes_per_update", episodes_per_update)
        self._baseline, self._normalize_returns = baseline, normalize_returns
        self._running: list[list[_Step]] = []
        self._finished: list[list[_Step]] = []

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Add the step that followed :meth:`act`, of all copies at once, to their episodes."""
        if self._rewards:
            self._rewards.update(step.reward, step.last)
        self._running += [[] for _ in step.last[len(self._running) :]]
        for i, last in enumerate(step.last):
            self._running[i].append((take_rows(step.obs, i), step.action[i], step.reward[i]))
            if last:
                self._finished.append(self._running[i])
                self._running[i] = []
        self._reset_state(step.last)

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Learn if enough episodes have finished, and return ``{"loss": ...}`` or nothing."""
        if len(self._finished) < self._episodes_per_update:
            return {}
        episodes, self._finished = self._finished, []
        lengths = np.array([[len(episode)] for episode in episodes])
        times = np.arange(lengths.max())
        padded = [stack_rows(steps + steps[-1:] * (len(times) - len(steps))) for steps in episodes]
        obs, action, reward = stack_rows(padded)
        last = times == lengths - 1
        losses = self.learn(Experience(obs, action, reward, 1.0 - last, obs, last))
        self._observations.measure(take_rows(obs, times < lengths))
        return losses

    def learn(self, batch: Experience | Trajectory) -> dict[str, float]:
        """Make one update from windows ``[B, T, ...]``, with actions as :meth:`act` gives them.

        A recurrent state is zero at each window's start and at each episode's. Episodes that do
        not finish inside their window add no loss; if none finishes, the result is empty.

        Raises:
            InputTypeError: ``batch`` is of another type.
            InputError: A shape does not fit.
        """
        obs, action, reward, first, last, real = _windows(batch)
        flat = map_nest(lambda x: np.reshape(x, (-1, *np.shape(x)[2:])), obs)
        if self._observations.count(self._observations.as_batch(flat)[0]) != last.size:
            raise InputError(f"observations must have the leading axes {last.shape}")
        # Time first from here on. A row counts if its episode's end is in the window.
        obs, action, reward, first, last, real = map_nest(
            lambda x: np.swapaxes(x, 0, 1), (obs, action, reward, first, last, real)
        )
        zeros, stop = np.zeros(last.shape), np.roll(first, -1, axis=0)
        counts = real & (gae(last, zeros, zeros, last, stop, 1.0, 1.0)[1].numpy() > 0)
        if not counts.any():
            return {}
        reward = self._rewards(reward) if self._rewards else reward
        returns = self._tensor(
            gae(reward, zeros, zeros, last, stop, self._gamma, 1.0)[1].numpy()[counts]
        )

        with one_backward(self.alg, {}):
            policy, values = self._outputs(obs, first, counts)
        advantages = returns if values is None else returns - values.detach().flatten()
        if self._normalize_returns:
            advantages = standardized(advantages)
        loss = self.alg.learn_from_outputs(policy, action[counts], advantages, values, returns)
        return {"loss": loss.item()}

    def restart(self) -> None:
        """Drop the episodes under way."""
        super().restart()
        self._running = []

    def state_dict(self) -> dict[str, Any]:
        """Return all that acting and learning depend on, the episodes not yet used included."""
        episodes = {"running": self._running, "finished": self._finished}
        stored = {
            name: [leaves(stack_rows(steps)) if steps else [] for steps in group]
            for name, group in episodes.items()
        }
        return {**super().state_dict(), **stored}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        super().load_state_dict(state)
        structure = (self._observations.structure, None, None)
        self._running, self._finished = (
            [
                [pack(structure, row) for row in zip(*columns, strict=True)]
                for columns in state[name]
            ]
            for name in ("running", "finished")
        )

    def _policy(self, obs: Any) -> Any:
        return self.alg.policy(obs)

    def _outputs(
        self, obs: Any, first: np.ndarray, counts: np.ndarray
    ) -> tuple[Any, Tensor | None]:
        """Return the policy, and any baseline, for the rows of ``[T, B]`` that count."""
        model = self.alg.model
        if not self.state_size:
            rows = self._tensors(take_rows(obs, counts))
            return self._policy(rows), model.value(rows) if self._baseline else None
        state, outputs = self._tensor(np.zeros((first.shape[1], self.state_size))), []
        for t, starts in enumerate(first):
            state = state * self._tensor(~starts[:, None])
            policy, value, state = model.policy_and_value(self._tensors(take_rows(obs, t)), state)
            outputs.append((policy, value))
        index = self._tensor(np.flatnonzero(counts), np.int64)
        policy, values = map_nest(lambda x: paddle.gather(x, index), join_outputs(outputs))
        return policy, values if self._baseline else None


def _windows(batch: Any) -> tuple[Any, ...]:
    """Return observations, actions, rewards, and which rows start, end and belong to an episode."""
    if isinstance(batch, Trajectory):
        obs, types = batch.observation, np.asarray(batch.step_type)
        first, real = types == StepType.FIRST, types != StepType.LAST
        last = (np.asarray(batch.next_step_type) == StepType.LAST) & real
    elif isinstance(batch, Experience):
        obs, last = batch.obs, np.asarray(batch.last, bool)
        first, real = np.roll(last, 1, axis=-1), np.ones_like(last)
    else:
        raise InputTypeError(
            f"batch must be an Experience or a Trajectory, got {type(batch).__name__}"
        )
    action, reward = np.asarray(batch.action), np.asarray(batch.reward, np.float32)
    if last.ndim != 2 or reward.shape != last.shape or action.shape[:2] != last.shape:
        raise InputError(
            "batch must have the leading axes [B, T] in every field, got endings "
            f"{last.shape}, rewards {reward.shape} and actions {action.shape}"
        )
    return obs, action, reward, first, last, real
