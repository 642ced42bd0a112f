"""What A2C's and REINFORCE's agents share: drawing from a policy, and its recurrent state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import map_nest
from parl_algos.agents.policy import PolicyAgent
from parl_algos.errors import InputError


class StochasticAgent(PolicyAgent):
    """Acts by a distribution that the model gives. A subclass defines ``_policy``."""

    def __init__(self, algorithm: Any, *spaces: Any, **options: Any) -> None:
        super().__init__(algorithm, *spaces, **options)
        self.state_size = int(getattr(algorithm.model, "state_size", 0))
        self._state: Tensor | None = None  # Of each copy that is being trained on.

    def act(self, obs: Any) -> np.ndarray:
        """Sample training actions for ``[N, ...]``; continuous ones are not yet clipped."""
        if not self.state_size:
            return super().act(obs)
        with self._inference():
            action, self._state = self._explore(self._tensors(obs), self.rng, self._state_for(obs))
        return action

    def restart(self) -> None:
        """Forget the episodes under way, and the recurrent state."""
        super().restart()
        self._state = None

    def state_dict(self) -> dict[str, Any]:
        """Return all that acting and learning depend on, each copy's recurrent state included."""
        state = None if self._state is None else self._state.numpy()
        return {**super().state_dict(), "recurrent_state": state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        super().load_state_dict(state)
        saved = state["recurrent_state"]
        self._state = None if saved is None else self._tensor(saved)

    def _policy(self, obs: Any) -> Any:
        """Return logits, or a mean and a log deviation, from a model that is not recurrent."""
        raise NotImplementedError

    def _state_for(self, obs: Any) -> Tensor:
        shape = [self._observations.count(obs), self.state_size]
        fits = self._state is not None and list(self._state.shape) == shape
        return self._state if fits else self._tensor(np.zeros(shape))

    def _reset_state(self, rows: np.ndarray) -> None:
        if self._state is not None and rows.any():
            self._state = self._state * self._tensor(~rows[:, None])

    def _best_action(self, obs: Any, state: Tensor | None = None) -> Any:
        if state is None:
            return _mode(self._policy(obs))
        policy, _, state = self.alg.model.policy_and_value(obs, state)
        return _mode(policy), state

    def _explore(self, obs: Any, rng: np.random.Generator, state: Tensor | None = None) -> Any:
        if state is None:
            return self._draw(self._policy(obs), rng)
        policy, _, state = self.alg.model.policy_and_value(obs, state)
        return self._draw(policy, rng), state

    def _draw(self, policy: Any, rng: np.random.Generator) -> np.ndarray:
        if isinstance(policy, Tensor) != (self._scaler is None):
            wanted = "a mean and a log standard deviation" if self._scaler else "one tensor"
            raise InputError(f"the model's policy must give {wanted} for {self.action_space}")
        if self._scaler is None:
            logits = self._check_width(policy.numpy())
            return (logits + rng.gumbel(size=logits.shape)).argmax(-1)
        mean, log_std = self._check_width(policy[0].numpy()), policy[1].numpy()
        return mean + np.exp(log_std) * rng.standard_normal(mean.shape, dtype=np.float32)


def join_outputs(outputs: list[tuple[Any, Tensor]]) -> tuple[Any, Tensor]:
    """Join the ``(policy, value)`` pairs of several steps along the batch axis."""
    if not isinstance(outputs[0][0], Tensor):
        outputs = [
            ((mean, log_std.expand(mean.shape)), value) for (mean, log_std), value in outputs
        ]
    return map_nest(lambda *parts: paddle.concat(parts), *outputs)


def _mode(policy: Any) -> Tensor:
    return policy[0] if isinstance(policy, tuple | list) else paddle.argmax(policy, axis=-1)
