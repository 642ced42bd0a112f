"""CrossQ's network: critics with batch renormalisation (Ioffe, 2017)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.nest import Nest, Seed, map_nest
from parl_algos.models.actor_q import ActorQCritic
from parl_algos.models.mlp import linear
from parl_algos.ops.device import seeded_generator

_MOMENTUM = 0.99
_EPSILON = 1e-3
_MOST_RESCALING = 3.0
_MOST_SHIFT = 5.0


class RenormalizedActorQCritic(ActorQCritic):
    """A stochastic actor, and two critics that normalise the input of each of their layers.

    ``value`` goes by running statistics, and :meth:`joint_values` by those of its batch. No pass
    changes any, so that a loss stays pure: pass what it reports to :meth:`follow`.

    Args:
        observation_space: What :class:`ObservationEncoder` takes.
        action_space: A ``Box`` of D numbers.
        hidden_sizes: The actor's hidden layers.
        critic_sizes: Those of each critic.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.
        **options: ``any_image_layout``, ``encoder`` and ``critic_only``, of :class:`ActorQCritic`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        hidden_sizes: Sequence[int] = (256, 256),
        critic_sizes: Sequence[int] = (512, 512),
        *,
        seed: Seed = None,
        **options: Any,
    ) -> None:
        rng = seeded_generator(seed)
        super().__init__(
            observation_space, action_space, hidden_sizes, stochastic=True, seed=rng, **options
        )
        width = self.critics[0].layers[0].weight.shape[0]
        self.critics = paddle.nn.LayerList([_Critic([width, *critic_sizes, 1], rng) for _ in "12"])

    def joint_values(
        self, obs: Nest, action: Tensor, next_obs: Nest, next_action: Tensor, correction: float
    ) -> tuple[list[Tensor], Tensor]:
        """Pass both halves of a batch through the critics together.

        ``correction`` is 0 for plain batch normalisation, and 1 for renormalisation.

        Returns:
            Each critic's values ``[2 * B]``, with the next ones last; and the batch's moments.
        """
        both = map_nest(
            lambda *halves: paddle.concat(halves), (obs, action), (next_obs, next_action)
        )
        inputs = paddle.concat([*self._critic_inputs(both[0]), both[1]], axis=1)
        values, moments = zip(
            *(each.by_batch(inputs, correction) for each in self.critics), strict=True
        )
        return list(values), paddle.stack(moments)

    def follow(self, moments: Tensor) -> None:
        """Move the running statistics toward the ``moments`` that :meth:`joint_values` gave."""
        for critic, own in zip(self.critics, moments.numpy(), strict=True):
            critic.moments.set_value(_MOMENTUM * critic.moments.numpy() + (1 - _MOMENTUM) * own)


class _Critic(paddle.nn.Layer):
    """``moments`` has the running means and variances of all layers' inputs, side by side."""

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator) -> None:
        super().__init__()
        self._widths = list(sizes[:-1])
        self.layers = paddle.nn.LayerList([linear(rng, *shape, None) for shape in pairwise(sizes)])
        self.scales = paddle.nn.ParameterList([self._filled(size, 1.0) for size in self._widths])
        self.shifts = paddle.nn.ParameterList([self._filled(size, 0.0) for size in self._widths])
        first_moments = np.repeat(np.array([[0], [1]], np.float32), sum(self._widths), axis=1)
        self.register_buffer("moments", paddle.to_tensor(first_moments))

    def forward(self, x: Tensor) -> Tensor:
        for index, (mean, variance) in enumerate(self._running_moments()):
            x = self._layer(index, (x - mean) * (variance + _EPSILON).rsqrt())
        return x

    def by_batch(self, x: Tensor, correction: float) -> tuple[Tensor, Tensor]:
        moments = []
        for index, (running_mean, running_variance) in enumerate(self._running_moments()):
            mean = x.mean(axis=0)
            variance = (x - mean).square().mean(axis=0)
            moments.append(paddle.stack([mean, variance]))
            deviation = (variance + _EPSILON).sqrt()
            running_deviation = (running_variance + _EPSILON).sqrt()
            # Algorithm 1: constants that bring the result to what the running statistics give.
            r = (deviation.detach() / running_deviation).clip(1 / _MOST_RESCALING, _MOST_RESCALING)
            d = ((mean.detach() - running_mean) / running_deviation).clip(-_MOST_SHIFT, _MOST_SHIFT)
            factor = (1 + correction * (r - 1)) / deviation
            x = self._layer(index, (x - mean) * factor + correction * d)
        return x.flatten(), paddle.concat(moments, axis=1).detach()

    def _layer(self, index: int, normalized: Tensor) -> Tensor:
        x = self.layers[index](normalized * self.scales[index] + self.shifts[index])
        return x if index == len(self._widths) - 1 else functional.relu(x)

    def _running_moments(self) -> list[list[Tensor]]:
        return [part.unbind(axis=0) for part in self.moments.split(self._widths, axis=1)]

    def _filled(self, size: int, value: float) -> Tensor:
        return self.create_parameter(
            [size], default_initializer=paddle.nn.initializer.Constant(value)
        )
