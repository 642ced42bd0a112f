"""The built-in network of the on-policy algorithms."""

import contextlib
from collections.abc import Iterator, Sequence

import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos._base.nest import Nest, Seed
from parl_algos.core import Model
from parl_algos.models.atari import NatureCNN
from parl_algos.models.encoder import ObservationEncoder
from parl_algos.models.inputs import EncoderFactory, Inputs
from parl_algos.models.mlp import MLP, run_together
from parl_algos.ops import Policy
from parl_algos.ops.device import seeded_generator
from parl_algos.ops.heads import action_head


class ActorCritic(Model):
    """A stochastic policy and a state value, each an :class:`MLP` on one shared encoder.

    Every method takes a batch of observations: ``[B, ...]``, or a tuple or dict of such tensors.

    Args:
        observation_space: What :class:`ObservationEncoder` takes.
        action_space: What :func:`~parl_algos.agents.action_head` takes.
        hidden_sizes: The tanh layers of each head. By default 64 and 64, and none after a CNN.
        center_frames: Passed to each :class:`NatureCNN`.
        any_image_layout: Passed to the :class:`ObservationEncoder`.
        initial_log_std: Where the log standard deviation of continuous actions starts.
        encoder: In the place of an :class:`ObservationEncoder`: a class or function of the
            observation space, which gives a layer with a ``size``, to float32 ``[B, size]``.
        critic_only: Keys of a ``Dict`` observation that the policy does not see.
        seed: Of the weights, which start orthogonal. By default Paddle's generator gives one.

    Raises:
        InputError: A space is of another kind.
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
        head = action_head(action_space)
        self._is_one_choice = isinstance(action_space, spaces.Discrete)
        if head.continuous_size:
            start = paddle.nn.initializer.Constant(check_number("initial_log_std", initial_log_std))
            self.log_std = self.create_parameter([head.continuous_size], default_initializer=start)
        else:
            self.log_std = None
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
        if hidden_sizes is None:
            hidden_sizes = () if self.encoder.has_images else (64, 64)
        width = self.encoder.size
        self.actor = MLP([width, *hidden_sizes, head.width], "tanh", output_gain=0.01, seed=rng)
        if self.critic_only_encoder is not None:
            width += self.critic_only_encoder.size
            hidden_sizes = hidden_sizes or (64, 64)  # A CNN does not stand before those parts.
        self.critic = MLP([width, *hidden_sizes, 1], "tanh", output_gain=1.0, seed=rng)

    def policy(self, obs: Nest) -> Policy:
        """Return logits and means ``[B, width]``; with any means, also log deviations ``[D]``."""
        return self._policy(self.actor(self.encoder(obs)))

    def value(self, obs: Nest) -> Tensor:
        """Return each observation's value, ``[B]``."""
        return self._value(self.encoder(obs), obs)

    def policy_and_value(self, obs: Nest) -> tuple[Policy, Tensor]:
        """Return :meth:`policy` and :meth:`value`, from one pass through the encoder."""
        code = self.encoder(obs)
        if self.critic_only_encoder is not None:
            return self._policy(self.actor(code)), self._value(code, obs)
        output, value = run_together([self.actor, self.critic], [code])
        return self._policy(output), value.squeeze(1)

    def forward(self, obs: Nest) -> Policy:
        """Return probabilities ``[B, A]`` for a ``Discrete`` space, and otherwise the policy."""
        policy = self.policy(obs)
        return paddle.nn.functional.softmax(policy) if self._is_one_choice else policy

    def _value(self, code: Tensor, obs: Nest) -> Tensor:
        if self.critic_only_encoder is not None:
            code = paddle.concat([code, self.critic_only_encoder(obs)], axis=1)
        return self.critic(code).squeeze(1)

    def _policy(self, output: Tensor) -> Policy:
        return output if self.log_std is None else (output, self.log_std)


def cnns_of(model: paddle.nn.Layer) -> list[NatureCNN]:
    """Return the CNNs of a built-in :class:`ActorCritic`, and nothing for any other model."""
    if type(model) is not ActorCritic or not isinstance(model.encoder, ObservationEncoder):
        return []
    images = [model.encoder.parts[i] for i in model.encoder.image_parts]
    return [image.cnn for image in images if type(image.cnn) is NatureCNN]


@contextlib.contextmanager
def keeping_passes(cnns: Sequence[NatureCNN], is_first: bool) -> Iterator[None]:
    """Keep the convolutions' outputs for the next pass with gradients, which is on the same images.

    ``is_first`` begins a rollout, and drops whatever an abandoned one has left.
    """
    for cnn in cnns:
        if is_first:
            cnn._kept.clear()
        cnn._kept.is_keeping = True
    try:
        yield
    finally:
        for cnn in cnns:
            cnn._kept.is_keeping = False
