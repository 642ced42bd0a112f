"""Turn an observation of any supported space into one vector."""

import logging
import math

import numpy as np
import paddle
from gymnasium import spaces
from numpy.typing import ArrayLike
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.nest import leaves
from parl_algos._base.spaces import nest_of_space
from parl_algos._base.types import Nest, Seed
from parl_algos._envs.spaces import space_to_json
from parl_algos.models.atari import _FEATURES, _SMALLEST_SIDE, NatureCNN

_log = logging.getLogger(__name__)
_LARGE_FLAT_INPUT = 5000
_PIXEL_RANGES = ((0, 255), (0, 1), (-1, 1))


class ObservationEncoder(paddle.nn.Layer):
    """Encodes each part of an observation, and joins the results.

    An image with sides of 36 or more goes through a :class:`NatureCNN`. Discrete parts become
    one-hot. Anything else is flattened.

    Args:
        space: The observation space; dicts and tuples may be nested.
        center_frames: Passed to each :class:`NatureCNN`.
        any_image_layout: Without it, an image is uint8 with three axes, channels first or last.
            With it, as in a run, an image may also be grey ``[H, W]``, a stack ``[S, H, W, C]``
            or ``[S, C, H, W]``, and of floats from 0 to 1 or 255 or, unless grey, from -1 to 1.
        seed: Anything that ``numpy.random.default_rng`` takes.

    Attributes:
        size: The width of the result.
        has_images: Whether any part goes through a CNN.
        image_parts: The positions of those parts among the observation's leaves.

    Raises:
        InputError: The space is of a kind that has no fixed size.
    """

    def __init__(
        self,
        space: spaces.Space,
        *,
        center_frames: bool = False,
        any_image_layout: bool = False,
        seed: Seed = None,
    ) -> None:
        super().__init__()
        space_to_json(space)  # Refuses the spaces that a run could not save.
        rng = np.random.default_rng(seed)
        self.parts = paddle.nn.LayerList()
        for part in leaves(nest_of_space(space)):
            is_image = _is_image(part, any_image_layout)
            self.parts.append(_Image(part, center_frames, rng) if is_image else _flattener(part))
        self.size = sum(part.size for part in self.parts)
        self.image_parts = [i for i, part in enumerate(self.parts) if isinstance(part, _Image)]
        self.has_images = bool(self.image_parts)
        self._is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        self._is_vector &= space.dtype != np.uint8

    def forward(self, obs: Nest) -> Tensor:
        """Map a ``[B, ...]`` tensor, or a tuple or dict of them, to float32 ``[B, size]``."""
        if self._is_vector and getattr(obs, "dtype", None) == paddle.float32:
            return obs
        codes = [part(leaf) for part, leaf in zip(self.parts, leaves(obs), strict=True)]
        return codes[0] if len(codes) == 1 else paddle.concat(codes, axis=1)


def warn_of_large_flat_inputs(model: paddle.nn.Layer) -> None:
    """Say so if a ready encoder inside ``model`` flattens what may well be an image."""
    largest = max((each.size for each in model.sublayers() if isinstance(each, _Flat)), default=0)
    if largest >= _LARGE_FLAT_INPUT:
        _log.warning(
            "%d numbers of each observation are flattened into an MLP. If they are an image, give "
            "it as uint8, with its axes and with sides of %d or more, and it gets a CNN.",
            largest,
            _SMALLEST_SIDE,
        )


def image_parts_of(space: spaces.Space) -> list[int]:
    """Return the positions of the leaves that an encoder with ``any_image_layout`` gives a CNN."""
    return [i for i, part in enumerate(leaves(nest_of_space(space))) if _is_image(part, True)]


def _is_image(space: spaces.Space, any_layout: bool) -> bool:
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return False
    sides = space.shape[-3:-1] if _has_channels_last(space.shape) else space.shape[-2:]
    if min(sides) < _SMALLEST_SIDE:
        return False
    if space.dtype == np.uint8:
        return any_layout or len(space.shape) == 3
    # A table of floats from -1 to 1 is more often a window of features than a picture.
    ranges = _PIXEL_RANGES if len(space.shape) > 2 else _PIXEL_RANGES[:2]
    return any_layout and any((space.low == a).all() and (space.high == b).all() for a, b in ranges)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-1] < min(shape[-3:-1])


def _flattener(space: spaces.Space) -> paddle.nn.Layer:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space.n if isinstance(space, spaces.Discrete) else space.nvec, space.start)
    size = math.prod(space.shape or ())
    if isinstance(space, spaces.Box) and space.dtype == np.uint8:
        return _Flat(size, 1 / max(1, int(space.high.max())))
    return _Flat(size, 1.0)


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
    """Brings an image to ``[B, C, H, W]`` from 0 to 255; a stack's frames become channels."""

    size = _FEATURES

    def __init__(self, space: spaces.Box, center_frames: bool, rng: np.random.Generator) -> None:
        super().__init__()
        shape, axes = space.shape, len(space.shape)
        self._order = None
        if _has_channels_last(shape):
            self._order = [*range(axes - 2), axes, axes - 2, axes - 1]
            shape = (*shape[:-3], shape[-1], *shape[-3:-1])
        self._shape = [math.prod(shape[:-2]), *shape[-2:]]
        self._low, self._scale = 0.0, 1.0
        if space.dtype != np.uint8:
            self._low = float(space.low.min())
            self._scale = 255 / (float(space.high.max()) - self._low)
        self.cnn = NatureCNN(self._shape, center_frames=center_frames, seed=rng)

    def forward(self, x: Tensor) -> Tensor:
        if self._scale != 1:
            x = (x.astype("float32") - self._low) * self._scale
        if self._order:
            x = x.astype("float32").transpose(self._order)
        return self.cnn(x if len(x.shape) == 4 else x.reshape([-1, *self._shape]))
