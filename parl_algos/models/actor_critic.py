"""The ready network of the on-policy algorithms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos.core import Model
from parl_algos.errors import InputError
from parl_algos.models.encoder import ObservationEncoder
from parl_algos.models.mlp import MLP


class ActorCritic(Model):
    """A stochastic policy and a state value, each an :class:`MLP` on one shared encoder.

    Every method takes a batch of observations: ``[B, ...]``, or a tuple or dict of such tensors.

    Args:
        observation_space: What :class:`ObservationEncoder` takes.
        action_space: ``Discrete``, or a ``Box`` of D numbers.
        hidden_sizes: The tanh layers of each head. By default 64 and 64, and none after a CNN.
        center_frames: Passed to each :class:`NatureCNN`.
        seed: Anything that ``numpy.random.default_rng`` takes. Weights start orthogonal.

    Raises:
        InputError: A space is of another kind.
    """

    accepts_uint8 = True
    """Tells agents to pass uint8 observations as they are. Other models get float32."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        hidden_sizes: Sequence[int] | None = None,
        *,
        center_frames: bool = False,
        seed: Any = None,
    ) -> None:
        super().__init__()
        rng = np.random.default_rng(seed)
        if isinstance(action_space, spaces.Discrete):
            outputs, self.log_std = int(action_space.n), None
        elif isinstance(action_space, spaces.Box):
            outputs = math.prod(action_space.shape)
            zero = paddle.nn.initializer.Constant(0.0)
            self.log_std = self.create_parameter([outputs], default_initializer=zero)
        else:
            raise InputError(f"action_space must be Discrete or a Box, got {action_space}")
        self.encoder = ObservationEncoder(observation_space, center_frames=center_frames, seed=rng)
        if hidden_sizes is None:
            hidden_sizes = () if self.encoder.has_images else (64, 64)
        sizes = [self.encoder.size, *hidden_sizes]
        self.actor = MLP([*sizes, outputs], "tanh", output_gain=0.01, seed=rng)
        self.critic = MLP([*sizes, 1], "tanh", output_gain=1.0, seed=rng)

    def policy(self, obs: Any) -> Any:
        """Return logits ``[B, A]``, or a mean ``[B, D]`` and a log standard deviation ``[D]``."""
        return self._policy(self.encoder(obs))

    def value(self, obs: Any) -> Tensor:
        """Return each observation's value, ``[B]``."""
        return self.critic(self.encoder(obs)).squeeze(1)

    def policy_and_value(self, obs: Any) -> tuple[Any, Tensor]:
        """Return :meth:`policy` and :meth:`value`, from one pass through the encoder."""
        code = self.encoder(obs)
        return self._policy(code), self.critic(code).squeeze(1)

    def forward(self, obs: Any) -> Any:
        """Return probabilities ``[B, A]``, or a mean and a log standard deviation."""
        policy = self.policy(obs)
        return paddle.nn.functional.softmax(policy) if self.log_std is None else policy

    def _policy(self, code: Tensor) -> Any:
        output = self.actor(code)
        return output if self.log_std is None else (output, self.log_std)
