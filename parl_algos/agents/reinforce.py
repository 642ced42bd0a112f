"""REINFORCE's agent, whose rollouts are whole episodes."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import LONGEST_EPISODE, check_count, check_model_method
from parl_algos._base.nest import Nest, leaves, pack, stack_rows, take_rows
from parl_algos.agents.advantages import Windows, as_windows
from parl_algos.agents.policy import losses_of
from parl_algos.agents.rollout import RolloutAgent
from parl_algos.algorithms import PolicyGradient
from parl_algos.algorithms.batch import RolloutBatch, Source
from parl_algos.data import Experience, Trajectory
from parl_algos.data.actions import MASK
from parl_algos.errors import InputError
from parl_algos.models.network import PolicyNetwork
from parl_algos.ops import Policy
from parl_algos.ops.heads import ActionHead

_log = logging.getLogger(__name__)
_LONG_EPISODE = 2000
_ENDLESS_EPISODE = 5000
_REMEDY = "Give the environment a time limit (max_episode_steps), or use ppo or a2c."


class _Step(NamedTuple):
    """One step of one copy or, stacked, of many."""

    obs: Nest
    action: Nest
    reward: np.ndarray
    extras: dict[str, np.ndarray]


class ReinforceAgent(RolloutAgent):
    """Drives :class:`~parl_algos.algorithms.PolicyGradient`, with or without a recurrent model.

    Returns are those that were seen: nothing is bootstrapped, not even at a time limit.

    Args:
        gamma: The discount.
        episodes_per_update: How many finished episodes make a batch.
        baseline: Whether to subtract, and train, ``model.value(obs)``.
        normalize_returns: Whether to standardise each batch's returns, less any baseline.
        action_masks: Whether to use the masks that an environment offers.
        **options: Those of :class:`PolicyAgent`, as are the first three arguments.

    Raises:
        InputError: A number is out of range, or a space is of another kind.
        InputTypeError: The model lacks ``value`` for a baseline, or ``policy`` for actions that
            are neither ``Discrete`` nor a ``Box``.
    """

    def __init__(
        self,
        algorithm: PolicyGradient,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        gamma: float = 0.99,
        episodes_per_update: int = 4,
        baseline: bool = False,
        normalize_returns: bool = True,
        action_masks: bool = True,
        **options: Any,
    ) -> None:
        self._baseline, self._normalize_returns = baseline, normalize_returns
        options |= {"rollout_steps": 1, "gamma": gamma, "action_masks": action_masks}
        super().__init__(algorithm, observation_space, action_space, **options)
        # An episode outlasts updates, so nothing that acting computed is still good at its end.
        self._keeps_graph, self._own_actor.extras = False, ()
        self._episodes_per_update = check_count("episodes_per_update", episodes_per_update)
        self._running: list[list[_Step]] = []
        self._finished: list[list[_Step]] = []
        self._has_warned = False
        self._may_be_endless = True

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Add the step that followed :meth:`act`, of all copies at once, to their episodes.

        Raises:
            InputError: An episode has passed 100,000 steps.
        """
        mask = self._take_extras(step).get(MASK)
        self._running += [[] for _ in step.last[len(self._running) :]]
        for copy, last in enumerate(step.last):
            obs, action = take_rows(step.obs, copy), take_rows(step.action, copy)
            extras = {} if mask is None else {MASK: mask[copy]}
            self._running[copy].append(_Step(obs, action, step.reward[copy], extras))
            if last:
                self._finished.append(self._running[copy])
                self._running[copy] = []
                self._may_be_endless = False
            elif len(self._running[copy]) >= _LONG_EPISODE:
                self._mind_long_episode(copy)
        self._reset_state(step.last)

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Learn if enough episodes have finished, and return ``{"loss": ...}`` or nothing.

        Raises:
            InputError: Half the run is over, and its first episodes have not ended in 5,000 steps.
        """
        if self._may_be_endless and progress >= 0.5:
            self._refuse_endless_episodes()
        if len(self._finished) < self._episodes_per_update:
            return {}
        episodes, self._finished = self._finished, []
        lengths = np.array([[len(episode)] for episode in episodes])
        times = np.arange(lengths.max())
        padded = [steps + steps[-1:] * (len(times) - len(steps)) for steps in episodes]
        obs, action, reward, extras = stack_rows([stack_rows(steps) for steps in padded])
        last = times == lengths - 1
        batch = Experience(obs, action, reward, 1.0 - last, obs, last, extras or ())
        losses = self._learn_from_windows(as_windows(batch))
        self._own_actor.measure(take_rows(obs, times < lengths))
        return losses

    def learn(self, batch: Experience | Trajectory) -> dict[str, float]:
        """Make one update from windows ``[B, T, ...]``, with actions as :meth:`act` gives them.

        A recurrent state is zero at each window's start and at each episode's. Episodes that do
        not finish inside their window add no loss; if none finishes, the result is empty. An
        ``Experience`` may hold masks, as ``extras["action_mask"]``.

        Raises:
            InputTypeError: ``batch`` is of another type.
            InputError: A shape does not fit.
        """
        windows = as_windows(batch)
        self._measure_if_first(self._own_actor.observations.as_batch(windows.columns["obs"])[0])
        return self._learn_from_windows(windows)

    def _learn_from_windows(self, windows: Windows) -> dict[str, float]:
        if not windows.finishes.any():
            return {}
        with self._own_actor.exclusive():
            # Any algorithm with PolicyGradient's learn_from_outputs will do.
            kind = type(self.alg) if isinstance(self.alg, PolicyGradient) else PolicyGradient
            rows = self._windows_as_batch(windows)
            update = kind.update(self.alg, rows, self._baseline, self._normalize_returns)
        return losses_of(update, self.alg)

    def restart(self) -> None:
        """Drop the episodes under way."""
        super().restart()
        self._running = []

    def state_dict(self) -> dict[str, Any]:
        """Return all that acting and learning depend on, the episodes not yet used included."""
        return {
            **super().state_dict(),
            "running": [_as_columns(episode) for episode in self._running],
            "finished": [_as_columns(episode) for episode in self._finished],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        super().load_state_dict(state)
        self._running = [self._as_episode(columns) for columns in state["running"]]
        self._finished = [self._as_episode(columns) for columns in state["finished"]]
        self._may_be_endless = False  # Earlier episodes may have ended.

    def _refuse_endless_episodes(self) -> None:
        length = max(map(len, self._running), default=0)
        if length >= _ENDLESS_EPISODE:
            raise InputError(
                f"no episode has ended in {length:,} steps of each copy, and REINFORCE learns only "
                f"from whole episodes, so the policy is as it began. {_REMEDY}"
            )

    def _mind_long_episode(self, copy: int) -> None:
        length = len(self._running[copy])
        if length > LONGEST_EPISODE:
            raise InputError(
                f"the episode of copy {copy} has passed REINFORCE's limit of "
                f"{LONGEST_EPISODE:,} steps. {_REMEDY}"
            )
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "An episode has not ended after %d steps, and REINFORCE learns only from whole "
                "episodes. %s",
                length,
                _REMEDY,
            )

    def _network(self, head: ActionHead) -> PolicyNetwork:
        model = self.alg.model
        gives_probabilities = isinstance(head.space, spaces.Discrete | spaces.Box)
        if getattr(model, "state_size", 0):
            return model
        if self._baseline:
            check_model_method(model, "value(obs)", "a baseline")
        if not gives_probabilities:
            check_model_method(model, "policy(obs)", f"REINFORCE on {head.space}")
        return _Network(self.alg if gives_probabilities else model, model, self._baseline)

    def _windows_as_batch(self, windows: Windows) -> RolloutBatch:
        columns = dict(windows.columns)
        columns["obs"] = self._own_actor.observations.as_batch(columns["obs"])[0]
        returns = windows.returns(self._scaled(windows.reward), self._gamma).ravel()
        columns |= {"returns": returns, "advantage": returns, "value": np.zeros_like(returns)}
        grid = np.arange(returns.size).reshape(windows.reward.shape)
        return RolloutBatch(Source(columns, self._own_actor, self.rng), grid, windows.finishes)

    def _as_episode(self, columns: list[np.ndarray]) -> list[_Step]:
        actor = self._own_actor
        extras: dict[str, None] = {}
        structure = (actor.observations.structure, actor.head.spec, None, extras)
        if len(columns) > len(leaves(structure)):
            extras[MASK] = None
        return [_Step(*pack(structure, row)) for row in zip(*columns, strict=True)]


class _Network(NamedTuple):
    """Takes the policy from one object and, only for a baseline, the value from the model."""

    policy_source: PolicyNetwork
    model: PolicyNetwork
    baseline: bool

    def policy(self, obs: Nest) -> Policy:
        return self.policy_source.policy(obs)

    def value(self, obs: Nest) -> Tensor | None:
        return self.model.value(obs) if self.baseline else None

    def policy_and_value(self, obs: Nest, *state: Tensor) -> tuple[Policy, Tensor | None]:
        return self.policy(obs), self.value(obs)


def _as_columns(episode: list[_Step]) -> list[np.ndarray]:
    return leaves(stack_rows(episode)) if episode else []
