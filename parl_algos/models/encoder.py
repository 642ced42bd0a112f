"""Turn an observation of any supported space into one vector."""

import logging
import math
from typing import Any, cast

import numpy as np
import paddle
from gymnasium import spaces
from numpy.typing import ArrayLike
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.nest import Nest, Seed, leaves
from parl_algos.core.former_images import Rebuildable, former_rule, is_former_rule, was_image
from parl_algos.data.spaces import (
    SMALLEST_IMAGE_SIDE,
    has_channels_last,
    is_image,
    nest_of_space,
    space_to_json,
)
from parl_algos.models.atari import _FEATURES, NatureCNN
from parl_algos.ops.device import seeded_generator
from parl_algos.ops.tensors import is_traced

_log = logging.getLogger(__name__)
_LARGE_FLAT_INPUT = 5000
_BYTE_RANGE = (0.0, 255.0)


class ObservationEncoder(paddle.nn.Layer, Rebuildable):
    """Encodes each part of an observation, and joins the results.

    An image is scaled by its bounds, and goes through a :class:`NatureCNN`. Discrete parts become
    one-hot. Anything else is flattened.

    An image has sides of 36 or more, and channels first or last; it may be a stack of such. It is
    uint8, or has the same finite bounds at every pixel. A grey one, ``[H, W]``, is uint8 or runs
    from 0 to 1 or 255.

    Args:
        space: The observation space; dicts and tuples may be nested.
        center_frames: Passed to each :class:`NatureCNN`.
        any_image_layout: False leaves the CNN to uint8 with three axes, read as from 0 to 255.
            The default is as True, except for weights that were stored while it was False.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.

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
        any_image_layout: bool | None = None,
        seed: Seed = None,
    ) -> None:
        super().__init__()
        space_to_json(space)  # Refuses the spaces that a run could not save.
        rng = seeded_generator(seed)
        self.parts = paddle.nn.LayerList()
        for part in leaves(nest_of_space(space)):
            pixel_range = _pixel_range(part, any_image_layout)
            if pixel_range is None:
                self.parts.append(_flattener(part))
            else:
                self.parts.append(_Image(part, pixel_range, center_frames, rng))
            with former_rule():
                self.changed_by_image_rule |= _pixel_range(part, any_image_layout) != pixel_range
        self.size = sum(part.size for part in self.parts)
        self.image_parts = [i for i, part in enumerate(self.parts) if isinstance(part, _Image)]
        self.has_images = bool(self.image_parts)
        self._is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        self._is_vector &= space.dtype != np.uint8

    def forward(self, obs: Nest) -> Tensor:
        """Map a ``[B, ...]`` tensor, or a tuple or dict of them, to float32 ``[B, size]``."""
        is_tensor = isinstance(obs, Tensor) or is_traced(obs)
        if self._is_vector and is_tensor and cast(Tensor, obs).dtype == paddle.float32:
            return obs
        codes = [part(leaf) for part, leaf in zip(self.parts, leaves(obs), strict=True)]
        return codes[0] if len(codes) == 1 else paddle.concat(codes, axis=1)


def warn_of_large_flat_inputs(model: paddle.nn.Layer) -> None:
    """Say so if a built-in encoder inside ``model`` flattens what may well be an image."""
    largest = max((each.size for each in model.sublayers() if isinstance(each, _Flat)), default=0)
    if largest >= _LARGE_FLAT_INPUT:
        _log.warning(
            "%d numbers of each observation are flattened into an MLP. If they are an image, give "
            "it a channel axis, sides of %d or more and finite bounds, and it gets a CNN.",
            largest,
            SMALLEST_IMAGE_SIDE,
        )


def image_parts_of(space: spaces.Space, any_image_layout: bool | None = True) -> list[int]:
    """Return the positions of the leaves that an encoder gives a CNN."""
    parts = leaves(nest_of_space(space))
    return [i for i, part in enumerate(parts) if _pixel_range(part, any_image_layout)]


def _pixel_range(space: Any, any_layout: bool | None) -> tuple[float, float] | None:
    """Return the values of black and of white, or None if the part gets no CNN."""
    if any_layout is False or is_former_rule():
        if not was_image(space, bool(any_layout)):
            return None
        if space.dtype == np.uint8:
            return _BYTE_RANGE
    elif not is_image(space):
        return None
    low = float(space.low.min())
    high = float(space.high.max())
    return (low, high) if low < high else _BYTE_RANGE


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

    def __init__(
        self,
        space: spaces.Box,
        pixel_range: tuple[float, float],
        center_frames: bool,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        shape, axes = space.shape, len(space.shape)
        self._order = None
        if has_channels_last(shape):
            self._order = [*range(axes - 2), axes, axes - 2, axes - 1]
            shape = (*shape[:-3], shape[-1], *shape[-3:-1])
        self._shape = [math.prod(shape[:-2]), *shape[-2:]]
        self._low, high = pixel_range
        self._scale = 255 / (high - self._low)
        self._is_scaled = pixel_range != _BYTE_RANGE
        if self._is_scaled and space.dtype == np.uint8:
            # Tells these weights from those of the same shapes that saw the image divided by 255.
            self.register_buffer("pixel_range", paddle.to_tensor(pixel_range))
        self.cnn = NatureCNN(self._shape, center_frames=center_frames, seed=rng)

    def forward(self, x: Tensor) -> Tensor:
        if self._is_scaled:
            x = (x.astype("float32") - self._low) * self._scale
        if self._order:
            x = x.astype("float32").transpose(self._order)
        return self.cnn(x if len(x.shape) == 4 else x.reshape([-1, *self._shape]))
