"""A built-in network's inputs: whose encoder reads the observation, and what only critics see."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import paddle
from gymnasium import Space
from paddle import Tensor

from parl_algos._base.attributes import name_of_code
from parl_algos._base.checks import can_call_with, check_count
from parl_algos._base.nest import Nest, map_nest, pick
from parl_algos.core.state import held_by
from parl_algos.data import sample_spec, spec_from_space
from parl_algos.data.spaces import check_critic_only, keys_in, kind_of, map_space, split_space
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models.encoder import ObservationEncoder, image_parts_of
from parl_algos.models.network import traits_of

EncoderFactory: TypeAlias = Callable[[Space], paddle.nn.Layer]
"""Makes a layer with a ``size``, which maps observations of the space to ``[B, size]``."""

_TRIAL_ROWS = 3


class Inputs:
    """Makes the encoders of one network.

    Args:
        space: The whole observation space.
        encoder: Makes the user's encoder, which takes the place of an :class:`ObservationEncoder`.
        critic_only: Keys that the policy does not see. They always get the built-in encoder.
        rng: For the built-in encoders' weights, as are the other arguments for those.

    Attributes:
        image_parts: For the network's trait of that name.

    Raises:
        InputError: The space lacks one of the keys, or has no others.
    """

    def __init__(
        self,
        space: Space,
        encoder: EncoderFactory | None,
        critic_only: Sequence[str],
        rng: np.random.Generator,
        *,
        center_frames: bool = False,
        any_image_layout: bool | None = None,
    ) -> None:
        self.critic_only = (critic_only,) if isinstance(critic_only, str) else tuple(critic_only)
        self._visible = space
        self._hidden = None
        if self.critic_only:
            check_critic_only(self.critic_only, [space])
            visible, self._hidden = split_space(space, self.critic_only)
            self._visible = space if visible is None else visible
        self._factory = encoder
        self._rng = rng
        self._center_frames = center_frames
        self._any_image_layout = any_image_layout
        self.image_parts = image_parts_of(space, any_image_layout) if encoder is None else None

    def encoder(self) -> "ObservationEncoder | PartsEncoder":
        """Return a new encoder of all that the policy sees."""
        if self._factory is not None:
            return PartsEncoder(self._visible, _custom_encoder(self._factory, self._visible))
        built_in = self._built_in(self._visible)
        return built_in if self._hidden is None else PartsEncoder(self._visible, built_in)

    def critic_only_encoder(self) -> "PartsEncoder | None":
        """Return a new encoder of the parts that only critics see, if there are any."""
        if self._hidden is None:
            return None
        return PartsEncoder(self._hidden, self._built_in(self._hidden))

    def _built_in(self, space: Space) -> ObservationEncoder:
        return ObservationEncoder(
            space,
            center_frames=self._center_frames,
            any_image_layout=self._any_image_layout,
            seed=self._rng,
        )


class PartsEncoder(paddle.nn.Layer):
    """Gives a ``layer`` those parts of an observation that its ``space`` has."""

    def __init__(self, space: Space, layer: paddle.nn.Layer) -> None:
        super().__init__()
        self.layer = layer
        self.size = int(layer.size)
        self.is_custom = type(layer) is not ObservationEncoder
        self.has_images = not self.is_custom and layer.has_images
        self._casts_bytes = self.is_custom and not traits_of(layer).accepts_uint8
        self._structure = map_space(lambda _: None, space)

    def forward(self, obs: Nest) -> Tensor:
        """Map a batch of observations to ``[B, size]``."""
        parts = pick(self._structure, obs)
        return self.layer(map_nest(_without_bytes, parts) if self._casts_bytes else parts)

    def can_read(self, obs: Nest) -> bool:
        """Say whether ``obs`` holds its parts. That of ``predict`` lacks the critic's own."""
        return _holds(self._structure, obs)


def with_critic_only(code: Tensor, encoder: PartsEncoder | None, obs: Nest) -> list[Tensor]:
    """Return a critic's inputs: ``code``, and that of the parts which only critics see."""
    return [code] if encoder is None else [code, encoder(obs)]


def size_of(encoder: PartsEncoder | None) -> int:
    """Return the width of an encoder that a network may lack."""
    return 0 if encoder is None else encoder.size


def has_custom_encoder(model: paddle.nn.Layer) -> bool:
    """Say whether a built-in network inside ``model`` was given an encoder of the user's."""
    return any(isinstance(each, PartsEncoder) and each.is_custom for each in model.sublayers())


def _holds(structure: object, obs: object) -> bool:
    if not (isinstance(structure, Mapping) and isinstance(obs, Mapping)):
        return True
    return all(key in obs and _holds(part, obs[key]) for key, part in structure.items())


def _without_bytes(tensor: Tensor) -> Tensor:
    return tensor.astype("float32") if tensor.dtype == paddle.uint8 else tensor


def _custom_encoder(factory: EncoderFactory, space: Space) -> paddle.nn.Layer:
    """Call the user's factory, and try what it gives on a few observations."""
    if isinstance(factory, paddle.nn.Layer) or not callable(factory):
        raise InputTypeError(
            "encoder must be a class or function that takes the observation space, since a "
            f"network may need several; got {factory!r:.80}"
        )
    if not can_call_with(factory, space):
        raise InputTypeError(
            f"encoder must take the observation space alone, and {name_of_code(factory)} takes "
            f"{inspect.signature(factory)}. Bind other arguments with functools.partial"
        )
    try:
        layer = factory(space)
        _check_is_encoder(layer)
        code = _trial_code(layer, space)
    except KeyError as error:
        raise InputError(
            f"the encoder reads the key {error}, and its observations have only "
            f"{keys_in(space)!s:.200}. Keys of critic_only never reach it"
        ) from error
    shape = list(code.shape) if isinstance(code, Tensor) else f"a {type(code).__name__}"
    if shape != [_TRIAL_ROWS, layer.size]:
        raise InputError(
            f"the encoder's size is {layer.size}, so it must map {_TRIAL_ROWS} observations to "
            f"[{_TRIAL_ROWS}, {layer.size}], got {shape}"
        )
    if code.dtype != paddle.float32:
        raise InputTypeError(f"the encoder must give float32, got {code.dtype}")
    return layer


def _check_is_encoder(layer: object) -> None:
    if not isinstance(layer, paddle.nn.Layer):
        raise InputTypeError(f"encoder must give a Paddle layer, got {type(layer).__name__}")
    if not hasattr(layer, "size"):
        raise InputTypeError(
            f"the encoder {type(layer).__name__} has no size; set self.size to its output's width"
        )
    check_count("the encoder's size", layer.size)
    trained = set(map(id, layer.parameters()))
    for part in layer.sublayers(include_self=True):
        for held in held_by(part, paddle.nn.Layer):
            weights = [each for each in held.value.parameters() if not each.stop_gradient]
            if not trained.issuperset(map(id, weights)):
                raise InputError(
                    f"the encoder's layer {type(part).__name__}.{held.path} is in a plain list or "
                    "dict, so it would be neither trained nor saved; use paddle.nn.LayerList"
                )


def _trial_code(layer: paddle.nn.Layer, space: Space) -> Tensor:
    def as_input(part: Space, rows: np.ndarray) -> Tensor:
        if kind_of(part) in ("Discrete", "MultiDiscrete"):
            return paddle.to_tensor(rows.astype(np.int64))
        return paddle.to_tensor(rows if rows.dtype == np.uint8 else rows.astype(np.float32))

    obs = map_space(as_input, space, sample_spec(spec_from_space(space), _TRIAL_ROWS, seed=0))
    # In eval mode, so that the trial leaves no trace in running statistics.
    training = [each for each in layer.sublayers(include_self=True) if each.training]
    for each in training:
        each.training = False
    with paddle.no_grad():
        code = PartsEncoder(space, layer)(obs)
    for each in training:
        each.training = True
    return code
