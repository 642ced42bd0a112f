"""The built-in networks of the off-policy actor-critics."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Nest, Seed
from parl_algos.core import Model
from parl_algos.errors import InputError
from parl_algos.models.inputs import EncoderFactory, Inputs, size_of, with_critic_only
from parl_algos.models.mlp import MLP, run_together
from parl_algos.models.network import parameters_of
from parl_algos.ops.choice_table import ChoiceTable
from parl_algos.ops.device import seeded_generator
from parl_algos.ops.heads import action_head

_LOG_STD_RANGE = (-20.0, 2.0)


class ActorQCritic(Model):
    """An actor in [-1, 1], and one or two critics of an observation and an action.

    Each is an :class:`MLP` with ReLUs. The actor has one encoder, and the critics share another.
    Observations are ``[B, ...]``, or a tuple or dict of such; actions are float32 ``[B, D]``.

    If it is stochastic, it takes any action space. For one that is no ``Box``, the policy is what
    an :class:`~parl_algos.agents.ActionHead` takes. A critic then takes an action's D continuous
    numbers, or None, and gives a value for each combination of its discrete choices.

    Args:
        observation_space: What :class:`ObservationEncoder` takes.
        action_space: A ``Box`` of D numbers.
        hidden_sizes: The hidden layers of each network.
        any_image_layout: Passed to the :class:`ObservationEncoder`.
        critics: 1 for DDPG; 2 for TD3 and SAC.
        quantiles: Each critic's outputs: 1 for a Q value, or more for TQC.
        stochastic: Whether the actor gives a normal distribution, as SAC needs.
        encoder: In the place of an :class:`ObservationEncoder`: a class or function of the
            observation space, which gives a layer with a ``size``, to float32 ``[B, size]``.
        critic_only: Keys of a ``Dict`` observation that the policy does not see.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.

    Raises:
        InputError: A space is of another kind, or ``critics`` is not 1 or 2.
    """

    accepts_uint8 = True
    """Tells agents to pass uint8 observations as they are. Other models get float32."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        hidden_sizes: Sequence[int] = (256, 256),
        *,
        any_image_layout: bool | None = None,
        critics: int = 2,
        quantiles: int = 1,
        stochastic: bool = False,
        encoder: EncoderFactory | None = None,
        critic_only: Sequence[str] = (),
        seed: Seed = None,
    ) -> None:
        super().__init__()
        if not (stochastic or isinstance(action_space, spaces.Box)):
            raise InputError(f"action_space must be a Box, got {action_space}")
        rng = seeded_generator(seed)
        head = action_head(action_space)
        actions = head.continuous_size
        self._stochastic = stochastic
        self._width = head.width
        self._has_deviations = actions > 0
        inputs = Inputs(
            observation_space, encoder, critic_only, rng, any_image_layout=any_image_layout
        )
        self.actor_encoder = inputs.encoder()
        self.critic_encoder = inputs.encoder()
        self.critic_only_encoder = inputs.critic_only_encoder()
        self.critic_only = inputs.critic_only
        self.image_parts = inputs.image_parts
        width = self.actor_encoder.size
        self.actor = MLP([width, *hidden_sizes, head.width + stochastic * actions], seed=rng)
        count = check_count("critics", critics, 1, 2)
        width += size_of(self.critic_only_encoder)
        values = check_count("quantiles", quantiles) * ChoiceTable(action_space).size
        sizes = [width + actions, *hidden_sizes, values]
        self.critics = paddle.nn.LayerList([MLP(sizes, seed=rng) for _ in range(count)])

    def policy(self, obs: Nest) -> Tensor | tuple[Tensor, Tensor]:
        """Return actions ``[B, D]``; if stochastic, a mean and a log deviation, before the tanh."""
        code = self.actor_encoder(obs)
        if not self._stochastic:
            return run_together([self.actor], [code], squashes=True)[0]
        output = self.actor(code)
        if not self._has_deviations:
            return output
        return output[:, : self._width], output[:, self._width :].clip(*_LOG_STD_RANGE)

    def value(self, obs: Nest, action: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        """Return the critic's value ``[B, 1]`` or its quantiles, or a pair from two critics."""
        actions = [] if action is None else [action]
        values = run_together(list(self.critics), [*self._critic_inputs(obs), *actions])
        return tuple(values) if len(values) > 1 else values[0]

    def Q1(self, obs: Nest, action: Tensor) -> Tensor:
        """Return the first critic's value, ``[B, 1]``."""
        return run_together([self.critics[0]], [*self._critic_inputs(obs), action])[0]

    def forward(self, obs: Nest) -> Tensor | tuple[Tensor, Tensor]:
        """Return :meth:`policy`."""
        return self.policy(obs)

    def get_actor_params(self) -> list[Tensor]:
        """Return the parameters that the actor's loss trains."""
        return self.actor_encoder.parameters() + self.actor.parameters()

    def get_critic_params(self) -> list[Tensor]:
        """Return the parameters that the critics' loss trains."""
        return parameters_of(self.critic_encoder, self.critic_only_encoder, self.critics)

    def _critic_inputs(self, obs: Nest) -> list[Tensor]:
        return with_critic_only(self.critic_encoder(obs), self.critic_only_encoder, obs)


class EmbeddingActorQCritic(Model):
    """An actor in [-1, 1] and two critics, which also see learned embeddings of their inputs.

    Observations are ``[B, ...]``, or a tuple or dict of such; actions are float32 ``[B, D]``.

    Args:
        observation_space: What :class:`ObservationEncoder` takes, but no images.
        action_space: A ``Box`` of D numbers.
        hidden_sizes: The hidden layers of each network. Embeddings are as wide as the last.
        policy_checkpoints: Whether to keep two frozen copies of the policy too.
        encoder: In the place of an :class:`ObservationEncoder`: a class or function of the
            observation space, which gives a layer with a ``size``, to float32 ``[B, size]``.
        critic_only: Keys of a ``Dict`` observation that the policy does not see.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.

    Attributes:
        embeddings: The layer that is trained. Its ``of_state(obs)`` and
            ``of_pair(state_embedding, action)`` each give ``[B, width]``.
        fixed_embeddings: An earlier copy of it, which the actor and the critics use.
        candidate: With ``policy_checkpoints``, the copy that plays; otherwise None.
        checkpoint: Likewise, the one that has played best.

    Raises:
        InputError: A space is of another kind, or ``hidden_sizes`` is empty.
    """

    accepts_uint8 = True
    """Tells agents to pass uint8 observations as they are. Other models get float32."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        hidden_sizes: Sequence[int] = (256, 256),
        *,
        policy_checkpoints: bool = False,
        encoder: EncoderFactory | None = None,
        critic_only: Sequence[str] = (),
        seed: Seed = None,
    ) -> None:
        super().__init__()
        if not isinstance(action_space, spaces.Box):
            raise InputError(f"action_space must be a Box, got {action_space}")
        if not hidden_sizes:
            raise InputError("hidden_sizes must hold a width, which the embeddings have, got none")
        rng = seeded_generator(seed)
        actions = math.prod(action_space.shape)
        inputs = Inputs(observation_space, encoder, critic_only, rng, any_image_layout=True)
        if inputs.image_parts:
            raise InputError(
                "TD7's network is for vectors, and this is an image; give it an encoder, or use "
                "td3 or sac"
            )
        self.actor_encoder = inputs.encoder()
        self.critic_encoder = inputs.encoder()
        self.critic_only_encoder = inputs.critic_only_encoder()
        self.critic_only = inputs.critic_only
        width = hidden_sizes[-1]
        self.embeddings = _Embeddings(inputs.encoder(), actions, hidden_sizes, rng)
        self.fixed_embeddings = _frozen_copy(self.embeddings)
        self.actor_input = MLP([self.actor_encoder.size, width], seed=rng)
        self.actor = MLP([2 * width, *hidden_sizes, actions], seed=rng)
        self.critic_inputs, self.critics = paddle.nn.LayerList(), paddle.nn.LayerList()
        code_size = self.critic_encoder.size + size_of(self.critic_only_encoder)
        for _ in range(2):
            self.critic_inputs.append(MLP([code_size + actions, width], seed=rng))
            self.critics.append(MLP([3 * width, *hidden_sizes, 1], "elu", seed=rng))
        self.candidate = _frozen_copy(self.current_policy()) if policy_checkpoints else None
        self.checkpoint = _frozen_copy(self.current_policy()) if policy_checkpoints else None

    def current_policy(self) -> Model:
        """Return a layer that maps observations to actions, by the weights that are trained."""
        return _Policy(self.actor_encoder, self.actor_input, self.actor, self.fixed_embeddings)

    def policy(self, obs: Nest, state_embedding: Tensor | None = None) -> Tensor:
        """Return actions ``[B, D]``. Pass the fixed ``state_embedding`` if it is at hand."""
        return _embedded_policy(self, obs, state_embedding)

    def value(
        self, obs: Nest, action: Tensor, state_embedding: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return both critics' values, each ``[B, 1]``; ``state_embedding`` is as above."""
        if state_embedding is None:
            state_embedding = self.fixed_embeddings.of_state(obs)
        embeddings = [self.fixed_embeddings.of_pair(state_embedding, action), state_embedding]
        codes = with_critic_only(self.critic_encoder(obs), self.critic_only_encoder, obs)
        inputs = run_together(list(self.critic_inputs), [*codes, action])
        first, second = (
            critic(paddle.concat([_unit_mean_size(features), *embeddings], axis=1))
            for critic, features in zip(self.critics, inputs, strict=True)
        )
        return first, second

    def forward(self, obs: Nest) -> Tensor:
        """Return :meth:`policy`."""
        return self.policy(obs)

    def get_actor_params(self) -> list[Tensor]:
        """Return the parameters that the actor's loss trains."""
        return parameters_of(self.actor_encoder, self.actor_input, self.actor)

    def get_critic_params(self) -> list[Tensor]:
        """Return the parameters that the critics' loss trains."""
        encoders = self.critic_encoder, self.critic_only_encoder
        return parameters_of(*encoders, self.critic_inputs, self.critics)


class _Policy(Model):
    """Those parts of an :class:`EmbeddingActorQCritic` that act."""

    def __init__(self, *parts: paddle.nn.Layer) -> None:
        super().__init__()
        self.actor_encoder, self.actor_input, self.actor, self.fixed_embeddings = parts

    def forward(self, obs: Nest) -> Tensor:
        return _embedded_policy(self, obs, None)


def _embedded_policy(parts: paddle.nn.Layer, obs: Nest, state_embedding: Tensor | None) -> Tensor:
    if state_embedding is None:
        state_embedding = parts.fixed_embeddings.of_state(obs)
    features = _unit_mean_size(parts.actor_input(parts.actor_encoder(obs)))
    return run_together([parts.actor], [features, state_embedding], squashes=True)[0]


def _frozen_copy(layer: Model) -> Model:
    frozen = copy.deepcopy(layer)
    for parameter in frozen.parameters():
        parameter.stop_gradient = True
    return frozen


class _Embeddings(Model):
    def __init__(
        self,
        encoder: paddle.nn.Layer,
        actions: int,
        hidden_sizes: Sequence[int],
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        width = hidden_sizes[-1]
        self.state_network = MLP([encoder.size, *hidden_sizes, width], "elu", seed=rng)
        self.pair_network = MLP([width + actions, *hidden_sizes, width], "elu", seed=rng)

    def of_state(self, obs: Nest) -> Tensor:
        return _unit_mean_size(self.state_network(self.encoder(obs)))

    def of_pair(self, state_embedding: Tensor, action: Tensor) -> Tensor:
        return self.pair_network(paddle.concat([state_embedding, action], axis=1))


def _unit_mean_size(x: Tensor) -> Tensor:
    """The paper's AvgL1Norm, which keeps an embedding from growing or collapsing."""
    return x / x.abs().mean(axis=1, keepdim=True).clip(min=1e-8)
