"""The built-in network of DQN."""

from collections.abc import Sequence

from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Nest, Seed
from parl_algos.core import Model
from parl_algos.errors import InputError
from parl_algos.models.inputs import EncoderFactory, Inputs
from parl_algos.models.mlp import MLP
from parl_algos.ops.device import seeded_generator


class QNetwork(Model):
    """A Q value for each action, from an :class:`MLP` with ReLUs on an encoder.

    Args:
        observation_space: What :class:`ObservationEncoder` takes.
        action_space: A ``Discrete`` space of A actions.
        hidden_sizes: By default 256 and 256, and none after a CNN.
        dueling: Let the last layer give a state's value and each action's advantage, which sum
            to Q with the advantages' mean removed (Wang et al., 2016, equation 9).
        quantiles: Above 1, the network gives so many quantiles of each action's return.
        center_frames: Passed to each :class:`NatureCNN`.
        any_image_layout: Passed to the :class:`ObservationEncoder`.
        encoder: In the place of an :class:`ObservationEncoder`: a class or function of the
            observation space, which gives a layer with a ``size``, to float32 ``[B, size]``.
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
        hidden_sizes: Sequence[int] | None = None,
        *,
        dueling: bool = False,
        quantiles: int = 1,
        center_frames: bool = False,
        any_image_layout: bool = True,
        encoder: EncoderFactory | None = None,
        seed: Seed = None,
    ) -> None:
        super().__init__()
        if not isinstance(action_space, spaces.Discrete):
            raise InputError(f"action_space must be Discrete, got {action_space}")
        rng = seeded_generator(seed)
        self._actions, self._dueling = int(action_space.n), dueling
        inputs = Inputs(
            observation_space,
            encoder,
            (),
            rng,
            center_frames=center_frames,
            any_image_layout=any_image_layout,
        )
        self.encoder = inputs.encoder()
        self.image_parts = inputs.image_parts
        if hidden_sizes is None:
            hidden_sizes = () if self.encoder.has_images else (256, 256)
        self._quantiles = check_count("quantiles", quantiles)
        outputs = (self._actions + dueling) * self._quantiles
        self.head = MLP([self.encoder.size, *hidden_sizes, outputs], seed=rng)

    def forward(self, obs: Nest) -> Tensor:
        """Map ``[B, ...]``, or a tuple or dict of such tensors, to float32 ``[B, A]``."""
        if self._quantiles > 1:
            return self.quantiles(obs).mean(axis=2)
        return self._by_action(self.head(self.encoder(obs)))

    def quantiles(self, obs: Nest) -> Tensor:
        """Return the quantiles whose mean is Q, ``[B, A, quantiles]``."""
        output = self.head(self.encoder(obs))
        return self._by_action(output.reshape([-1, self._actions + self._dueling, self._quantiles]))

    def _by_action(self, output: Tensor) -> Tensor:
        if not self._dueling:
            return output
        value, advantage = output.split([1, self._actions], axis=1)
        return value + advantage - advantage.mean(axis=1, keepdim=True)
