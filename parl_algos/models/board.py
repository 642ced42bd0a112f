"""A small convolutional network for the board of a game."""

import math

import paddle
from gymnasium import spaces
from paddle import Tensor, nn

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Nest, leaves
from parl_algos.data.spaces import SMALLEST_IMAGE_SIDE, nest_of_space
from parl_algos.models.encoder import ObservationEncoder

_KERNEL = 3


def board_shape(space: spaces.Space) -> tuple[int, int, int] | None:
    """Return a board's ``(height, width, planes)``, or None if the leaf ``space`` is no board.

    A board has sides of 3 to 35. Its planes come first or last; one of whole numbers needs none.
    """
    shape = space.shape or ()
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        return None
    if len(shape) == 2 and space.dtype.kind != "f":  # type: ignore[union-attr]
        shape = (*shape, 1)
    elif len(shape) == 3 and _has_planes_first(shape):
        shape = (*shape[1:], shape[0])
    if len(shape) != 3 or not all(_KERNEL <= side < SMALLEST_IMAGE_SIDE for side in shape[:2]):
        return None
    return shape[0], shape[1], shape[2]


def has_board(space: spaces.Space) -> bool:
    """Say whether any part of an observation is a board."""
    return any(map(board_shape, leaves(nest_of_space(space))))


def _has_planes_first(shape: tuple[int, ...]) -> bool:
    """Boards are nearly square, and may have more planes than squares in a row, as chess does."""
    return len(shape) == 3 and abs(shape[1] - shape[2]) < abs(shape[0] - shape[1])


class BoardEncoder(nn.Layer):
    """Gives each board in an observation two 3x3 convolutions, and all else the usual encoder.

    Args:
        space: The observation space. A board has sides of 3 to 35, and its planes first or last.
        channels: Of the first convolution. The second has twice as many.

    Attributes:
        size: The width of the result.
    """

    def __init__(self, space: spaces.Space, channels: int = 32) -> None:
        super().__init__()
        channels = check_count("channels", channels)
        self.parts = nn.LayerList()
        for part in leaves(nest_of_space(space)):
            if board_shape(part) is None:
                self.parts.append(ObservationEncoder(part, any_image_layout=True))
            else:
                self.parts.append(_Board(part, channels))
        self.size = sum(part.size for part in self.parts)

    def forward(self, obs: Nest) -> Tensor:
        """Map a ``[B, ...]`` tensor, or a tuple or dict of them, to float32 ``[B, size]``."""
        codes = [part(leaf) for part, leaf in zip(self.parts, leaves(obs), strict=True)]
        return paddle.concat(codes, axis=1)


class _Board(nn.Layer):
    def __init__(self, space: spaces.Space, channels: int) -> None:
        super().__init__()
        height, width, planes = board_shape(space) or (0, 0, 0)
        self._has_planes_first = _has_planes_first(space.shape or ())
        self._shape = [-1, height, width, planes]
        self.layers = nn.Sequential(
            nn.Conv2D(planes, channels, _KERNEL, padding=1),
            nn.ReLU(),
            nn.Conv2D(channels, 2 * channels, _KERNEL),
            nn.ReLU(),
        )
        self.size = 2 * channels * math.prod(side - _KERNEL + 1 for side in (height, width))

    def forward(self, board: Tensor) -> Tensor:
        if not self._has_planes_first:
            board = board.reshape(self._shape).transpose([0, 3, 1, 2])
        return self.layers(board).reshape([-1, self.size])
