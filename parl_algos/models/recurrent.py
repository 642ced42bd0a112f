"""The built-in networks with a memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Nest, Seed
from parl_algos.core import Model
from parl_algos.errors import InputError
from parl_algos.memory.windows import History
from parl_algos.models.actor_critic import ActorCritic
from parl_algos.models.inputs import EncoderFactory, Inputs, PartsEncoder
from parl_algos.models.mlp import orthogonal
from parl_algos.models.network import UNROLLED, parameters_of, unroll
from parl_algos.ops import Policy
from parl_algos.ops.device import seeded_generator
from parl_algos.ops.private_api import to_tensor
from parl_algos.ops.tape.graph import Untraceable
from parl_algos.ops.tape.tracer import Traceable

FOR_CRITIC = "for_critic"
"""With ``critic_only``, the heads take a dict. This key has the code of those parts."""

_FEATURES = "features"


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
        encoder: In the place of an :class:`ObservationEncoder`: a class or function of the
            observation space, which gives a layer with a ``size``, to float32 ``[B, size]``.
        critic_only: Keys of a ``Dict`` observation that the policy does not see.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.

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
        encoder: EncoderFactory | None = None,
        critic_only: Sequence[str] = (),
        seed: Seed = None,
    ) -> None:
        super().__init__()
        rng = seeded_generator(seed)
        size = check_count("lstm_size", lstm_size)
        self.state_size = 2 * size
        inputs = Inputs(
            observation_space,
            encoder,
            critic_only,
            rng,
            center_frames=center_frames,
            any_image_layout=any_image_layout,
        )
        self.encoder = inputs.encoder()
        self.critic_only_encoder = inputs.critic_only_encoder()
        self.critic_only = inputs.critic_only
        self.image_parts = inputs.image_parts
        self.cell = lstm_cell(self.encoder.size, size, rng)
        if hidden_sizes is None:
            hidden_sizes = () if self.encoder.has_images else (64,)
        self.heads = ActorCritic(
            _space_of_heads(size, self.critic_only_encoder),
            action_space,
            hidden_sizes,
            initial_log_std=initial_log_std,
            critic_only=[FOR_CRITIC] if self.critic_only else [],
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

    def policy_and_value(self, obs: Nest, state: Tensor) -> tuple[Policy, Tensor | None, Tensor]:
        """Return the policy, the values and the next state; no values without ``critic_only``."""
        output, state = self._step(obs, state)
        if isinstance(output, dict) and FOR_CRITIC not in output:
            return self.heads.policy(output), None, state
        policy, value = self.heads.policy_and_value(output)
        return policy, value, state

    def forward(self, obs: Nest, state: Tensor) -> tuple[Policy, Tensor]:
        """Return probabilities ``[B, A]``, or a mean and a log deviation; and the next state."""
        output, state = self._step(obs, state)
        return self.heads(output), state

    def _step(self, obs: Nest, state: Tensor) -> tuple[Nest, Tensor]:
        output, state = lstm_step(self.cell, self.encoder(obs), state)
        return _input_of_heads(output, self.critic_only_encoder, obs), state


@dataclasses.dataclass(frozen=True)
class Sequences(Traceable):
    """What a replay algorithm gets for ``obs`` and ``next_obs`` if its model is recurrent.

    It stands for B observations with their past. Pass it to the model as it is.
    """

    history: History
    """With the model's inputs for its ``obs``."""
    successors: Nest | None = None
    """If it stands for ``next_obs``, those."""

    def __len__(self) -> int:
        return len(self.history.rows)

    def contents(self) -> NoReturn:
        raise Untraceable(UNROLLED)


class RecurrentNetwork(Model):
    """Gives the network of any replay algorithm a memory: an encoder and an LSTM go before it.

    Its methods are those of its ``heads``. They take what :meth:`remember` gave, or the
    observations of a replayed batch, along whose past they unroll the LSTM (Kapturowski et al.,
    2019). In an actor-critic, only the critics' loss trains the encoder and the LSTM.

    Args:
        observation_space: What :class:`ObservationEncoder` takes.
        heads: Maps the ``Box`` of the features to a network, such as a :class:`QNetwork` or an
            :class:`ActorQCritic`. The features are the LSTM's output, and beside it its input.
            With ``critic_only`` it gets a ``Dict``, whose key ``for_critic`` is for critics alone.
        lstm_size: The cell's width.
        center_frames: Passed to each :class:`NatureCNN`.
        encoder: In the place of an :class:`ObservationEncoder`: a class or function of the
            observation space, which gives a layer with a ``size``, to float32 ``[B, size]``.
        critic_only: Keys of a ``Dict`` observation that the policy does not see.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.

    Attributes:
        state_size: Twice ``lstm_size``: the output and the cell state, side by side.

    Raises:
        InputError: The space is of another kind, or ``lstm_size`` is not positive.
    """

    accepts_uint8 = True
    """Tells agents to pass uint8 observations as they are. Other models get float32."""

    def __init__(
        self,
        observation_space: spaces.Space,
        heads: Callable[[spaces.Space], paddle.nn.Layer],
        lstm_size: int = 64,
        *,
        center_frames: bool = False,
        encoder: EncoderFactory | None = None,
        critic_only: Sequence[str] = (),
        seed: Seed = None,
    ) -> None:
        super().__init__()
        rng = seeded_generator(seed)
        size = check_count("lstm_size", lstm_size)
        self.state_size = 2 * size
        inputs = Inputs(observation_space, encoder, critic_only, rng, center_frames=center_frames)
        self.encoder = inputs.encoder()
        self.critic_only_encoder = inputs.critic_only_encoder()
        self.critic_only = inputs.critic_only
        self.image_parts = inputs.image_parts
        self.cell = lstm_cell(self.encoder.size, size, rng)
        self.heads = heads(_space_of_heads(size + self.encoder.size, self.critic_only_encoder))

    def remember(self, obs: Nest, state: Tensor) -> tuple[Nest, Tensor]:
        """Step from float32 ``[B, state_size]``; return the features and the next state."""
        code = self.encoder(obs)
        output, state = lstm_step(self.cell, code, state)
        features = paddle.concat([output, code], axis=1)
        return _input_of_heads(features, self.critic_only_encoder, obs), state

    def forward(self, obs: Nest | Sequences) -> Any:
        """Call the heads, for Q values."""
        return self.heads(self._features(obs))

    def policy(self, obs: Nest | Sequences) -> Any:
        """Call the heads' ``policy``."""
        with paddle.no_grad():
            features = self._features(obs)
        return self.heads.policy(features)

    def value(self, obs: Nest | Sequences, action: Tensor) -> Any:
        """Call the heads' ``value``."""
        return self.heads.value(self._features(obs), action)

    def Q1(self, obs: Nest | Sequences, action: Tensor) -> Tensor:
        """Call the heads' ``Q1``."""
        return self.heads.Q1(self._features(obs), action)

    def get_actor_params(self) -> list[Tensor]:
        """Return the parameters that the actor's loss trains."""
        return self.heads.get_actor_params()

    def get_critic_params(self) -> list[Tensor]:
        """Return the parameters that the critics' loss trains."""
        own = parameters_of(self.encoder, self.critic_only_encoder, self.cell)
        return own + self.heads.get_critic_params()

    def _features(self, obs: Nest | Sequences) -> Nest:
        if not isinstance(obs, Sequences):
            return obs
        past = obs.history
        codes = self.encoder(past.obs)
        by_step = codes.reshape([*past.first.shape, -1]).unbind(axis=0)
        step = functools.partial(lstm_step, self.cell)

        def run(steps: slice, state: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            return unroll(step, by_step[steps], state, past.first[steps], past.state[steps])

        def take(rows: Tensor, index: np.ndarray) -> Tensor:
            return paddle.gather(rows, to_tensor(index, rows.place))

        state = to_tensor(past.state[0], codes.place)
        if past.burn_in:
            with paddle.no_grad():
                _, states = run(slice(past.burn_in), state)
            state = states[-1]
        outputs, states = run(slice(past.burn_in, None), state)
        if obs.successors is not None:
            return self.remember(obs.successors, take(paddle.concat(states), past.final_rows))[0]
        own_rows = past.rows + past.burn_in * past.first.shape[1]
        remembered = take(paddle.concat(outputs), past.rows)
        features = paddle.concat([remembered, take(codes, own_rows)], axis=1)
        if self.critic_only_encoder is None:
            return features
        return {_FEATURES: features, FOR_CRITIC: take(self.critic_only_encoder(past.obs), own_rows)}


def _space_of_heads(size: int, critic_only_encoder: PartsEncoder | None) -> spaces.Space:
    features = spaces.Box(-np.inf, np.inf, (size,))
    if critic_only_encoder is None:
        return features
    for_critic = spaces.Box(-np.inf, np.inf, (critic_only_encoder.size,))
    return spaces.Dict({_FEATURES: features, FOR_CRITIC: for_critic})


def _input_of_heads(features: Tensor, critic_only_encoder: PartsEncoder | None, obs: Nest) -> Nest:
    """The critic's own parts go past the LSTM, whose state the policy reads."""
    if critic_only_encoder is None:
        return features
    if not critic_only_encoder.can_read(obs):
        return {_FEATURES: features}
    return {_FEATURES: features, FOR_CRITIC: critic_only_encoder(obs)}


def lstm_cell(inputs: int, size: int, rng: np.random.Generator) -> paddle.nn.LSTMCell:
    """Return a cell with orthogonal weights."""
    cell = paddle.nn.LSTMCell(inputs, size)
    for weight in (cell.weight_ih, cell.weight_hh):
        gates = [orthogonal(rng, size, weight.shape[1], 1.0) for _ in range(4)]
        weight.set_value(np.concatenate(gates))
    # The second gate starts open, so that the cell remembers before it has learned to.
    cell.bias_ih.set_value(np.repeat(np.array([0, 1, 0, 0], np.float32), size))
    cell.bias_hh.set_value(np.zeros(4 * size, np.float32))
    return cell


def lstm_step(cell: paddle.nn.LSTMCell, code: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and the next state. A state is the output and the cell's, side by side."""
    if paddle.in_dynamic_mode():
        shape = [len(code), 2 * cell.hidden_size]
        if list(state.shape) != shape:
            raise InputError(f"state must have shape {shape}, got {list(state.shape)}")
    output, pair = cell(code, tuple(paddle.split(state, 2, axis=1)))
    return output, paddle.concat(list(pair), axis=1)
