"""A ready agent's ``predict`` as tensor operations only, which can be exported."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import pack
from parl_algos.agents._observations import Part
from parl_algos.agents.policy import PolicyAgent


class PredictGraph:
    """Maps the leaves of an observation, and any recurrent state, to what ``predict`` returns.

    Attributes:
        inputs: Each input's shape and dtype, by name.
        outputs: The outputs' names.
    """

    def __init__(self, agent: PolicyAgent) -> None:
        self._agent, self._state_size = agent, getattr(agent, "state_size", 0)
        self.inputs = {p.name: ((None, *p.shape), p.dtype) for p in agent._observations.parts}
        self.outputs = ["action"]
        if self._state_size:
            self.inputs["state"] = ((None, self._state_size), "float32")
            self.outputs.append("next_state")

    def compute(self, *tensors: Tensor) -> Any:
        """Return the action, or the action and the next state."""
        agent: Any = self._agent
        if self._state_size:
            action, state = agent._best_action(self._observation(tensors[:-1]), tensors[-1])
            return self._to_env(action), state
        return self._to_env(agent._best_action(self._observation(tensors)))

    # Where Paddle rewrites the user's source, it must leave this NumPy code alone.
    @paddle.jit.not_to_static
    def _observation(self, tensors: tuple[Tensor, ...]) -> Any:
        observations = self._agent._observations
        return pack(observations.structure, map(_prepared, observations.parts, tensors))

    @paddle.jit.not_to_static
    def _to_env(self, action: Tensor) -> Tensor:
        space, scaler = self._agent.action_space, self._agent._scaler
        if scaler is None:
            return action + int(space.start) if space.start else action
        scaled = action.reshape([-1, scaler.center.size]) * _row(scaler.half_range)
        scaled = scaled + _row(scaler.center)
        whole = space.dtype.kind != "f"
        scaled = paddle.round(scaled) if whole else scaled
        scaled = paddle.minimum(paddle.maximum(scaled, _row(scaler.low)), _row(scaler.high))
        scaled = scaled.reshape([-1, *space.shape])
        return scaled.astype("int64") if whole else scaled


def _prepared(part: Part, tensor: Tensor) -> Tensor:
    if part.model_dtype != part.dtype:
        tensor = tensor.astype(part.model_dtype)
    if part.moments is None:
        return tensor
    return part.moments.standardize(tensor, lambda array: paddle.assign(np.asarray(array)[None]))


def _row(array: np.ndarray) -> Tensor:
    # Paddle's graph file is JSON, which has no infinity.
    return paddle.assign(np.nan_to_num(array).reshape(1, -1))
