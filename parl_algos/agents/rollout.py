"""The agent of every on-policy algorithm."""

import functools
import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count, check_model_method, check_number
from parl_algos._base.nest import Nest
from parl_algos.agents.action_checks import check_drawn_actions
from parl_algos.agents.actor import SamplingActor
from parl_algos.agents.advantages import Rollout
from parl_algos.agents.observations import Observations
from parl_algos.agents.policy import PolicyAgent, losses_of
from parl_algos.algorithms import RolloutAlgorithm, Update
from parl_algos.algorithms.batch import RolloutBatch, Source
from parl_algos.core import Algorithm
from parl_algos.data import Experience, PolicyStep
from parl_algos.data.actions import MASK
from parl_algos.errors import InputTypeError
from parl_algos.models.actor_critic import keeping_passes, keeps_own_passes
from parl_algos.models.network import Outputs, PolicyNetwork, forward, join_outputs
from parl_algos.ops.device import is_accelerator
from parl_algos.ops.heads import ActionHead
from parl_algos.ops.tensors import read

# From this many numbers in an observation, a pass costs more than keeping what acting computed.
_LARGE_OBSERVATION = 2048


class RolloutAgent(PolicyAgent):
    """Drives any :class:`~parl_algos.algorithms.RolloutAlgorithm`, such as PPO.

    It samples from the policy, in any action space and under any masks, and keeps each copy's
    recurrent state. After each rollout it estimates the advantages, and gives the algorithm a
    :class:`~parl_algos.algorithms.RolloutBatch`.

    Args:
        rollout_steps: The steps of each environment copy in one update.
        gamma: The discount.
        gae_lambda: The decay of the advantage's trace.
        action_masks: Whether to use the masks that an environment offers.
        lagged: Whether copies of the agent, with older weights, choose the actions. Acting then
            records their log-probabilities, by which the algorithm can correct for that.
        **options: Those of :class:`PolicyAgent`, as are the first three arguments.

    Raises:
        InputError: A number is out of range, or a space is of another kind.
    """

    _own_actor: SamplingActor

    def __init__(
        self,
        algorithm: Algorithm,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        rollout_steps: int = 128,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        action_masks: bool = True,
        lagged: bool = False,
        **options: Any,
    ) -> None:
        self._gamma = check_number("gamma", gamma, 0, 1)
        options |= {"gamma": gamma, "action_masks": action_masks}
        super().__init__(algorithm, observation_space, action_space, **options)
        self.rollout_steps = check_count("rollout_steps", rollout_steps)
        self._gae_lambda = check_number("gae_lambda", gae_lambda, 0, 1)
        self.state_size = self._own_actor.state_size

        # Weights stand still during a rollout, so one pass over all its rows gives the values and
        # log-probabilities. Only where passes are costly does acting keep its own: with their
        # graph if one step is all that the algorithm takes, and otherwise as extras.
        size = sum(math.prod(part.shape) for part in self._own_actor.observations.parts)
        passes_are_costly = size >= _LARGE_OBSERVATION or self.state_size > 0
        self._steps_once = self._algorithm_steps_once()
        self._keeps_graph = passes_are_costly and self._steps_once and not lagged
        # On an accelerator, one more pass costs less than reading those at every step.
        keeps_extras = not self._steps_once and not is_accelerator(self._own_actor.place)
        if lagged:
            self._own_actor.extras = ("log_prob",)
        elif passes_are_costly and keeps_extras:
            self._own_actor.extras = ("log_prob", "value")

        self._state: Tensor | None = None  # Of each copy that is being trained on.
        self._steps: list[Experience] = []
        self._passes: list[Outputs] = []
        self._latest_action: Nest | None = None
        self._lagged = lagged

    def act(self, obs: Nest, action_mask: np.ndarray | None = None) -> Any:
        """Sample training actions for ``[N, ...]``; continuous ones are not yet clipped.

        ``action_mask`` is bool ``[N, mask_size]``; by default any that the observations hold.
        """
        action_mask = self._mask_for(obs, action_mask)
        state = self._state_for(obs)
        if self._keeps_graph:
            step = self._step_with_graph(obs, state, action_mask)
        else:
            step = self._own_actor.step(obs, state, action_mask, self.rng)
        self._state, self._acting_extras = step.state, step.info
        self._latest_action = step.action
        if action_mask is not None:
            self._acting_extras[MASK] = action_mask
        if state is not None:
            self._acting_extras["state"], self._acting_extras["next_state"] = read(
                [state, step.state]
            )
        return step.action

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Add the step that followed :meth:`act`, of all copies at once, to the rollout.

        Raises:
            InputError: Its actions are not in the policy's units, as :meth:`act` gave them.
        """
        extras = self._take_extras(step)
        self._reset_state(extras.setdefault("episode_over", step.last))
        self._steps.append(step._replace(extras=extras))

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Have the algorithm learn from the rollout, and return its losses by name."""
        steps, passes = self._steps, self._passes
        self._drop_rollout()
        if not steps:
            return {}
        if self._state is not None:
            self._state = self._state.detach()
        rollout = Rollout(steps, self._gamma, self._gae_lambda)
        rollout.reward = self._scaled(rollout.reward)
        with self._own_actor.exclusive():
            update = self._learn_from(self._as_batch(rollout, passes, progress))
        # Only now, so that the whole rollout was normalised alike.
        self._measure(rollout.columns["obs"])
        return losses_of(update, self.alg)

    def restart(self) -> None:
        """Drop the rollout under way, and the recurrent state."""
        super().restart()
        self._drop_rollout()
        self._state = None

    def pass_on(self, step: Experience) -> None:
        """Reset the recurrent state of the copies whose episodes ended at ``step``."""
        self._reset_state(dict(step.extras).get("episode_over", step.last))

    def acting_state(self) -> dict[str, Any]:
        """Return each copy's recurrent state."""
        return {"recurrent_state": None if self._state is None else self._state.numpy()}

    def load_acting_state(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`acting_state` returned."""
        saved = state["recurrent_state"]
        self._state = None if saved is None else self._own_actor.tensor(saved)

    def state_dict(self) -> dict[str, Any]:
        """Return all that acting and learning depend on, each copy's recurrent state included."""
        return {**super().state_dict(), **self.acting_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        super().load_state_dict(state)
        self.load_acting_state(state)

    def _build_actor(self, observations: Observations, head: ActionHead) -> SamplingActor:
        return SamplingActor(self.alg.model, observations, head, self._network(head))

    def _network(self, head: ActionHead) -> PolicyNetwork:
        if not isinstance(self.alg, RolloutAlgorithm):
            raise InputTypeError(
                f"algorithm must be a RolloutAlgorithm, got {type(self.alg).__name__}"
            )
        if getattr(self.alg.model, "state_size", 0):
            check_model_method(self.alg.model, "policy_and_value(obs, state)", "a recurrent policy")
        return self.alg

    def _algorithm_steps_once(self) -> bool:
        return getattr(self.alg, "steps_once", False)

    def _learn_from(self, batch: RolloutBatch) -> Update:
        return self.alg.update(batch)

    def _state_for(self, obs: Nest) -> Tensor | None:
        if not self.state_size:
            return None
        copies = self._own_actor.observations.count(obs)
        if self._state is not None and len(self._state) == copies:
            return self._state
        return self._own_actor.initial_state(copies)

    def _reset_state(self, ended: np.ndarray) -> None:
        if self._state is not None and ended.any():
            self._state = self._state * self._own_actor.tensor(~ended[:, None])

    def _step_with_graph(
        self, obs: Nest, state: Tensor | None, mask: np.ndarray | None
    ) -> PolicyStep:
        actor = self._own_actor
        if keeps_own_passes(self.alg.model):
            with actor.exclusive(), keeping_passes(self.alg.model, is_first=not self._steps):
                outputs = forward(actor.network, actor.tensors(obs), state, with_value=False)
            return actor.draw(outputs, state, mask, self.rng)
        with actor.exclusive():
            outputs = forward(actor.network, actor.tensors(obs), state, with_value=True)
        del self._passes[len(self._steps) :]  # An action that was never observed leaves no pass.
        self._passes.append(outputs)
        return actor.draw(outputs, state, mask, self.rng)

    def _take_extras(self, step: Experience) -> dict[str, Any]:
        """Add a step to the rewards' statistics, and return its extras with those of acting."""
        if step.action is not self._latest_action and not self._lagged:
            check_drawn_actions(step.action, self._latest_action, self._own_actor.head)
        self._latest_action = None
        self._measure_rewards(step)
        # A loop of the user's own may not pass on what acting recorded.
        extras = {**self._acting_extras, **dict(step.extras)}
        self._acting_extras = {}
        self._note_masks(extras)
        return extras

    def _drop_rollout(self) -> None:
        self._steps, self._passes = [], []

    def _as_batch(self, rollout: Rollout, passes: list[Outputs], progress: float) -> RolloutBatch:
        """Complete the rollout's columns, and return it whole."""
        actor, columns = self._own_actor, rollout.columns
        estimate_again = functools.partial(rollout.estimate_again, self._values)
        source = Source(columns, actor, self.rng, progress, estimate_again, rollout.timeline)
        grid = np.arange(math.prod(rollout.shape)).reshape(rollout.shape)
        batch = RolloutBatch(source, grid)
        if "value" in columns:
            values = columns["value"]
        elif self._steps_once:
            if len(passes) == len(grid):
                batch.outputs = join_outputs(passes)
            values = cast(Tensor, batch.outputs.value).detach()
        else:
            with actor.inference():
                distribution, values = batch.evaluate(actor.network)
                log_prob, values = read([distribution.log_prob(batch.action), values])
            columns.setdefault("log_prob", log_prob)
        rollout.estimate_advantages(values, self._values)
        return batch

    def _values(self, obs: Nest, state: np.ndarray | None) -> Tensor:
        actor = self._own_actor
        with actor.inference():
            inputs = actor.tensors(obs)
            if state is None:
                return self.alg.value(inputs)
            return forward(actor.network, inputs, actor.tensor(state), True).value
