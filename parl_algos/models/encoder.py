"""Turn an observation of any supported space into one vector."""

import math

import numpy as np
import paddle
from gymnasium import spaces
from numpy.typing import ArrayLike
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.nest import leaves
from parl_algos._base.types import Nest, Seed
from parl_algos._envs.spaces import space_to_json
from parl_algos.models.atari import _FEATURES, _SMALLEST_SIDE, NatureCNN


def _leaf_spaces(space: spaces.Space) -> list[spaces.Space]:
    if isinstance(space, spaces.Dict):
        return [leaf for key in sorted(space) for leaf in _leaf_spaces(space[key])]
    if isinstance(space, spaces.Tuple):
        return [leaf for part in space for leaf in _leaf_spaces(part)]
    return [space]


class ObservationEncoder(paddle.nn.Layer):
    """Encodes each part of an observation, and joins the results.

    A uint8 image with sides of 36 or more, channels first or last, goes through a
    :class:`NatureCNN`. Discrete parts become one-hot. Anything else is flattened.

    Args:
        space: The observation space; dicts and tuples may be nested.
        center_frames: Passed to each :class:`NatureCNN`.
        seed: Seedthing that ``numpy.random.default_rng`` takes.

    Attributes:
        size: The width of the result.
        has_images: Whether any part goes through a CNN.

    Raises:
        InputError: The space is of a kind that has no fixed size.
    """

    def __init__(
        self, space: spaces.Space, *, center_frames: bool = False, seed: Seed = None
    ) -> None:
        super().__init__()
        space_to_json(space)  # Refuses the spaces that a run could not save.
        rng = np.random.default_rng(seed)
        self.parts = paddle.nn.LayerList(
            [_encoder(leaf, center_frames, rng) for leaf in _leaf_spaces(space)]
        )
        self.size = sum(part.size for part in self.parts)
        self.has_images = any(isinstance(part, _Image) for part in self.parts)
        self._is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        self._is_vector &= space.dtype != np.uint8

    def forward(self, obs: Nest) -> Tensor:
        """Map a ``[B, ...]`` tensor, or a tuple or dict of them, to float32 ``[B, size]``."""
        if self._is_vector and getattr(obs, "dtype", None) == paddle.float32:
            return obs
        codes = [part(leaf) for part, leaf in zip(self.parts, leaves(obs), strict=True)]
        return codes[0] if len(codes) == 1 else paddle.concat(codes, axis=1)


def _encoder(space: spaces.Space, center_frames: bool, rng: np.random.Generator) -> paddle.nn.Layer:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space.n if isinstance(space, spaces.Discrete) else space.nvec, space.start)
    shape = space.shape or ()
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8):
        return _Flat(math.prod(shape), 1.0)
    if len(shape) == 3 and sorted(shape)[1] >= _SMALLEST_SIDE:
        return _Image(shape, center_frames, rng)
    return _Flat(math.prod(shape), 1 / max(1, int(space.high.max())))


class _Flat(paddle.nn.Layer):
    def __init__(self, size: int, scale: float) -> None:
        super().__init__()
        self.size, self._scale = size, scale

    def forward(self, x: Tensor) -> Tensor:
        return x.astype("float32").reshape([-1, self.size]) * self._scale


class _OneHot(paddle.nn.Layer):
    def __init__(self, counts: ArrayLike, starts: ArrayLike) -> None:
        super().__init__()
        self._counts, self._starts = np.ravel(counts).tolist(), np.ravel(starts).tolist()
        self.size = sum(self._counts)

    def forward(self, x: Tensor) -> Tensor:
        x = x.astype("int64").reshape([-1, len(self._counts)])
        pairs = enumerate(zip(self._counts, self._starts, strict=True))
        codes = [functional.one_hot(x[:, i] - start, count) for i, (count, start) in pairs]
        return paddle.concat(codes, axis=1)


class _Image(paddle.nn.Layer):
    size = _FEATURES

    def __init__(
        self, shape: tuple[int, ...], center_frames: bool, rng: np.random.Generator
    ) -> None:
        super().__init__()
        self._channels_last = shape[2] < shape[0] and shape[2] < shape[1]
        shape = (shape[2], *shape[:2]) if self._channels_last else shape
        self.cnn = NatureCNN(shape, center_frames=center_frames, seed=rng)

    def forward(self, x: Tensor) -> Tensor:
        return self.cnn(x.astype("float32").transpose([0, 3, 1, 2]) if self._channels_last else x)
