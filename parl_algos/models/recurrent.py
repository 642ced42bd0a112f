"""The ready network with a memory."""

from collections.abc import Sequence

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Nest, Seed
from parl_algos.core import Model
from parl_algos.errors import InputError
from parl_algos.models.actor_critic import ActorCritic
from parl_algos.models.encoder import ObservationEncoder
from parl_algos.models.mlp import orthogonal
from parl_algos.ops import Policy


class RecurrentActorCritic(Model):
    """An encoder, an LSTM cell, and an :class:`ActorCritic` on the cell's output.

    Each method takes one step: observations ``[B, ...]`` and a float32 state ``[B, state_size]``,
    which is zero at an episode's start. It returns the next state last. Agents treat any model
    that has a ``state_size`` and such a ``policy_and_value`` as recurrent.

    Args:
        observation_space: What :class:`ObservationEncoder` takes.
        action_space: What :func:`~parl_algos.agents.action_head` takes.
        hidden_sizes: The tanh layers of each head; by default 64, and none after a CNN.
        lstm_size: The cell's width.
        center_frames: Passed to each :class:`NatureCNN`.
        any_image_layout: Passed to the :class:`ObservationEncoder`.
        initial_log_std: Where the log standard deviation of continuous actions starts.
        seed: Anything that ``numpy.random.default_rng`` takes.

    Attributes:
        state_size: Twice ``lstm_size``: the output and the cell state, side by side.

    Raises:
        InputError: A space is of another kind. From the methods: the state has another shape.
    """

    accepts_uint8 = True
    """Tells agents to pass uint8 observations as they are. Other models get float32."""
    gives_log_std = True
    """Tells PPO that the second of a policy's pair is never PARL's plain deviation."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        hidden_sizes: Sequence[int] | None = None,
        lstm_size: int = 64,
        *,
        center_frames: bool = False,
        any_image_layout: bool | None = None,
        initial_log_std: float = 0.0,
        seed: Seed = None,
    ) -> None:
        super().__init__()
        rng, size = np.random.default_rng(seed), check_count("lstm_size", lstm_size)
        self.state_size = 2 * size
        self.encoder = ObservationEncoder(
            observation_space,
            center_frames=center_frames,
            any_image_layout=any_image_layout,
            seed=rng,
        )
        self.image_parts = self.encoder.image_parts
        self.cell = paddle.nn.LSTMCell(self.encoder.size, size)
        for weight in (self.cell.weight_ih, self.cell.weight_hh):
            gates = [orthogonal(rng, size, weight.shape[1], 1.0) for _ in range(4)]
            weight.set_value(np.concatenate(gates))
        # The second gate starts open, so that the cell remembers before it has learned to.
        self.cell.bias_ih.set_value(np.repeat(np.array([0, 1, 0, 0], np.float32), size))
        self.cell.bias_hh.set_value(np.zeros(4 * size, np.float32))
        if hidden_sizes is None:
            hidden_sizes = () if self.encoder.has_images else (64,)
        self.heads = ActorCritic(
            spaces.Box(-1, 1, (size,)),
            action_space,
            hidden_sizes,
            initial_log_std=initial_log_std,
            seed=rng,
        )

    def policy(self, obs: Nest, state: Tensor) -> tuple[Policy, Tensor]:
        """Return logits ``[B, A]``, or a mean and a log deviation; and the next state."""
        output, state = self._step(obs, state)
        return self.heads.policy(output), state

    def value(self, obs: Nest, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values ``[B]``, and the next state."""
        output, state = self._step(obs, state)
        return self.heads.value(output), state

    def policy_and_value(self, obs: Nest, state: Tensor) -> tuple[Policy, Tensor, Tensor]:
        """Return the policy, the values and the next state."""
        output, state = self._step(obs, state)
        policy, value = self.heads.policy_and_value(output)
        return policy, value, state

    def forward(self, obs: Nest, state: Tensor) -> tuple[Policy, Tensor]:
        """Return probabilities ``[B, A]``, or a mean and a log deviation; and the next state."""
        output, state = self._step(obs, state)
        return self.heads(output), state

    def _step(self, obs: Nest, state: Tensor) -> tuple[Tensor, Tensor]:
        code = self.encoder(obs)
        if paddle.in_dynamic_mode() and list(state.shape) != [len(code), self.state_size]:
            raise InputError(
                f"state must have shape {[len(code), self.state_size]}, got {list(state.shape)}"
            )
        output, pair = self.cell(code, tuple(paddle.split(state, 2, axis=1)))
        return output, paddle.concat(list(pair), axis=1)
