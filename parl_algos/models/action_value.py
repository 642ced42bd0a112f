"""The built-in networks that value logged actions of any space: IQL's, and that of ``estimate``."""

from collections.abc import Sequence

import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Nest, Seed, leaves
from parl_algos.core import Model
from parl_algos.data.actions import choice_sizes
from parl_algos.data.spaces import nest_of_space
from parl_algos.models.encoder import ObservationEncoder
from parl_algos.models.inputs import EncoderFactory, Inputs, size_of, with_critic_only
from parl_algos.models.mlp import MLP, run_together
from parl_algos.models.network import parameters_of
from parl_algos.ops import Policy
from parl_algos.ops.device import seeded_generator
from parl_algos.ops.heads import action_head


class QCritics(Model):
    """One or two critics of an observation and an action of any space. Choices become one-hot.

    Args:
        inputs: Makes their encoders, which they share.
        action_space: What :func:`~parl_algos.agents.action_head` takes.
        hidden_sizes: The ReLU layers of each.
        critics: 1 or 2.
        seed: Of the first weights.
    """

    def __init__(
        self,
        inputs: Inputs,
        action_space: spaces.Space,
        hidden_sizes: Sequence[int],
        critics: int,
        seed: Seed = None,
    ) -> None:
        super().__init__()
        rng = seeded_generator(seed)
        self.encoder = inputs.encoder()
        self.critic_only_encoder = inputs.critic_only_encoder()
        parts = [_in_policy_units(part) for part in leaves(nest_of_space(action_space))]
        self.action_encoder = ObservationEncoder(spaces.Tuple(parts), seed=rng)
        width = self.encoder.size + size_of(self.critic_only_encoder) + self.action_encoder.size
        count = check_count("critics", critics, 1, 2)
        self.critics = paddle.nn.LayerList(
            [MLP([width, *hidden_sizes, 1], seed=rng) for _ in range(count)]
        )

    def value(self, obs: Nest, action: Nest) -> Tensor | tuple[Tensor, ...]:
        """Return ``[B, 1]``, or a pair of such, for actions in the policy's units."""
        codes = with_critic_only(self.encoder(obs), self.critic_only_encoder, obs)
        values = run_together(list(self.critics), [*codes, self.action_encoder(action)])
        return tuple(values) if len(values) > 1 else values[0]


def _in_policy_units(part: spaces.Space) -> spaces.Space:
    if sizes := choice_sizes(part):
        return spaces.MultiDiscrete(sizes)
    return spaces.Box(-1, 1, (action_head(part).width,))


class ActorValueQCritic(Model):
    """A stochastic policy, a state value and two Q critics, each with an encoder of its own.

    Observations are ``[B, ...]``, or a tuple or dict of such. Actions are in the policy's units.

    Args:
        observation_space: What :class:`ObservationEncoder` takes.
        action_space: What :func:`~parl_algos.agents.action_head` takes.
        hidden_sizes: The ReLU layers of each network.
        encoder: In the place of an :class:`ObservationEncoder`: a class or function of the
            observation space, which gives a layer with a ``size``, to float32 ``[B, size]``.
        critic_only: Keys of a ``Dict`` observation that the policy does not see.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.

    Raises:
        InputError: A space is of another kind.
    """

    accepts_uint8 = True
    """Tells agents to pass uint8 observations as they are. Other models get float32."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        hidden_sizes: Sequence[int] = (256, 256),
        *,
        encoder: EncoderFactory | None = None,
        critic_only: Sequence[str] = (),
        seed: Seed = None,
    ) -> None:
        super().__init__()
        rng = seeded_generator(seed)
        head = action_head(action_space)
        inputs = Inputs(observation_space, encoder, critic_only, rng, any_image_layout=True)
        self.critic_only = inputs.critic_only
        self.image_parts = inputs.image_parts

        self.actor_encoder = inputs.encoder()
        self.actor = MLP([self.actor_encoder.size, *hidden_sizes, head.width], seed=rng)
        self.log_std = None
        if head.continuous_size:
            zero = paddle.nn.initializer.Constant(0.0)
            self.log_std = self.create_parameter([head.continuous_size], default_initializer=zero)

        self.value_encoder = inputs.encoder()
        self.critic_only_encoder = inputs.critic_only_encoder()
        width = self.value_encoder.size + size_of(self.critic_only_encoder)
        self.value_head = MLP([width, *hidden_sizes, 1], seed=rng)
        self.q_critics = QCritics(inputs, action_space, hidden_sizes, 2, rng)

    def policy(self, obs: Nest) -> Policy:
        """Return logits and means ``[B, width]``; with any means, also log deviations ``[D]``."""
        output = self.actor(self.actor_encoder(obs))
        return output if self.log_std is None else (output, self.log_std)

    def state_value(self, obs: Nest) -> Tensor:
        """Return V, ``[B, 1]``."""
        codes = with_critic_only(self.value_encoder(obs), self.critic_only_encoder, obs)
        return run_together([self.value_head], codes)[0]

    def value(self, obs: Nest, action: Nest) -> tuple[Tensor, Tensor]:
        """Return both critics' Q, each ``[B, 1]``."""
        return self.q_critics.value(obs, action)

    def forward(self, obs: Nest) -> Policy:
        """Return :meth:`policy`."""
        return self.policy(obs)

    def get_actor_params(self) -> list[Tensor]:
        """Return the parameters of the policy."""
        deviations = [] if self.log_std is None else [self.log_std]
        return [*parameters_of(self.actor_encoder, self.actor), *deviations]

    def get_value_params(self) -> list[Tensor]:
        """Return the parameters of V."""
        return parameters_of(self.value_encoder, self.critic_only_encoder, self.value_head)

    def get_critic_params(self) -> list[Tensor]:
        """Return the parameters of both Q."""
        return self.q_critics.parameters()
