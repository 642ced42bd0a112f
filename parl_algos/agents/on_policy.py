"""The agent that learns from each short rollout once."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import join_rows, take_rows
from parl_algos._kernels.one_backward import one_backward
from parl_algos.agents._normalize import standardized
from parl_algos.agents._stochastic import StochasticAgent, join_outputs
from parl_algos.data import Experience
from parl_algos.ops import gae

_LOSSES = ("total_loss", "pi_loss", "vf_loss", "entropy")
# From this many numbers in an observation, a forward pass costs more than autograd's bookkeeping.
_LARGE_OBSERVATION = 2048


class OnPolicyAgent(StochasticAgent):
    """Drives :class:`~parl_algos.algorithms.A2C`.

    With a recurrent model, gradients flow back to the start of each rollout.

    Args:
        rollout_steps: The steps of each environment copy in one update.
        gamma: The discount.
        gae_lambda: The decay of the advantage's trace.
        lr: The learning rate.
        lr_decay: Whether it falls linearly to 0 over the run.
        entropy_coeff: The weight of the entropy in the loss: negative to reward it.
        normalize_advantages: Whether to standardise each rollout's advantages.
        **options: Those of :class:`PolicyAgent`, as are the first three arguments.

    Raises:
        InputError: A number is out of range, or a space is of another kind.
    """

    def __init__(
        self,
        algorithm: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        rollout_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        lr: float = 7e-4,
        lr_decay: bool = False,
        entropy_coeff: float = -0.01,
        normalize_advantages: bool = False,
        **options: Any,
    ) -> None:
        self._gamma = check_number("gamma", gamma, 0, 1)
        super().__init__(algorithm, observation_space, action_space, gamma=gamma, **options)
        self.rollout_steps = check_count("rollout_steps", rollout_steps)
        self._lambda = check_number("gae_lambda", gae_lambda, 0, 1)
        self._lr, self._lr_decay = check_number("lr", lr, 0), lr_decay
        self._entropy_coeff = check_number("entropy_coeff", entropy_coeff)
        self._normalize_advantages = normalize_advantages
        # Weights stand still during a rollout, so the passes that chose the actions can be the
        # ones that are differentiated. For a small network one more pass over all rows is quicker.
        size = sum(math.prod(part.shape) for part in self._observations.parts)
        self._keeps_graph = size >= _LARGE_OBSERVATION or self.state_size > 0
        self._steps: list[Experience] = []
        self._outputs: list[Any] = []
        self._notes: dict[Any, Any] = {}

    def act(self, obs: Any) -> np.ndarray:
        """Sample training actions for ``[N, ...]``; continuous ones are not yet clipped."""
        if not self._keeps_graph:
            return super().act(obs)
        memory = [self._state_for(obs)] if self.state_size else []
        with one_backward(self.alg, self._notes):
            policy, value, *memory = self.alg.model.policy_and_value(self._tensors(obs), *memory)
        self._state = memory[0] if memory else None
        self._outputs[len(self._steps) :] = [(policy, value, self._state)]
        return self._draw(policy, self.rng)

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Add the step that followed :meth:`act`, of all copies at once, to the rollout."""
        if self._rewards:
            self._rewards.update(step.reward, step.last)
        self._steps.append(step)
        self._reset_state(step.extras["episode_over"] if step.extras else step.last)

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Learn from the rollout, and return A2C's four losses by name."""
        steps, outputs = self._steps, self._outputs
        self._steps, self._outputs, self._notes = [], [], {}
        if not steps:
            return {}
        reward, discount, last = (
            np.stack([getattr(step, name) for step in steps])
            for name in ("reward", "discount", "last")
        )
        if len(outputs) == len(steps):
            policy, values = join_outputs([output[:2] for output in outputs])
            self._state = None if self._state is None else self._state.detach()
        else:
            obs = join_rows([step.obs for step in steps])
            with one_backward(self.alg):
                policy, values = self.alg.model.policy_and_value(self._tensors(obs))
        estimates = values.numpy().reshape(reward.shape)
        advantages, returns = gae(
            self._tensor(self._rewards(reward) if self._rewards else reward),
            estimates,
            self._next_values(steps, outputs, estimates, discount, last),
            discount == 0,
            last,
            self._gamma,
            self._lambda,
        )
        if self._normalize_advantages:
            advantages = standardized(advantages)
        losses = self.alg.learn_from_outputs(
            policy,
            values,
            join_rows([step.action for step in steps]),
            advantages.flatten(),
            returns.flatten(),
            self._lr * (1 - progress) if self._lr_decay else self._lr,
            self._entropy_coeff,
        )
        # Only now, so that the whole rollout was normalised alike.
        if self._observations.normalizes:
            self._observations.measure(join_rows([step.obs for step in steps]))
        return _named(losses)

    def learn(
        self, obs: Any, actions: Any, advantages: Any, target_values: Any
    ) -> dict[str, float]:
        """Update from arrays of ``[B, ...]``, with actions as :meth:`act` gives them.

        Raises:
            InputError: A shape does not fit.
        """
        obs = self._tensors(self._observations.as_batch(obs)[0])
        return _named(
            self.alg.learn(obs, actions, advantages, target_values, self._lr, self._entropy_coeff)
        )

    def restart(self) -> None:
        """Drop the rollout under way."""
        super().restart()
        self._steps, self._outputs, self._notes = [], [], {}

    def _next_values(
        self,
        steps: list[Experience],
        outputs: list[Any],
        values: np.ndarray,
        discount: np.ndarray,
        last: np.ndarray,
    ) -> np.ndarray:
        """Return the value of each step's true successor, ``[T, N]``."""
        next_values = np.roll(values, -1, axis=0)
        # The next row is not the successor at a time limit, nor at the rollout's end.
        unseen = last.copy()
        unseen[-1] = True
        unseen &= discount != 0
        if unseen.any():
            obs = self._tensors(
                join_rows(
                    [take_rows(s.next_obs, rows) for s, rows in zip(steps, unseen, strict=True)]
                )
            )
            with self._inference():
                if self.state_size:
                    states = np.stack([output[2].numpy() for output in outputs])[unseen]
                    found = self.alg.model.policy_and_value(obs, self._tensor(states))[1]
                else:
                    found = self.alg.value(obs)
            next_values[unseen] = found.numpy().ravel()
        return next_values

    def _policy(self, obs: Any) -> Any:
        return self.alg.model.policy(obs)


def _named(losses: tuple[Tensor, ...]) -> dict[str, float]:
    return {name: loss.item() for name, loss in zip(_LOSSES, losses, strict=True)}
