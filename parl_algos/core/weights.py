"""The weights of any Paddle layer: read, written with checks, and followed by a target network."""

import copy
from collections.abc import Mapping

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number, check_same_shapes
from parl_algos._base.nest import TensorLike
from parl_algos.errors import InputTypeError
from parl_algos.ops.device import (
    computing_on,
    has_accelerator,
    is_elsewhere,
    is_on_device,
    name_of,
    place_of,
)
from parl_algos.ops.kernels.updates import blend, fused_blend
from parl_algos.ops.private_api import can_fuse
from parl_algos.ops.tensors import moved, overwrite


def get_weights(layer: paddle.nn.Layer) -> dict[str, np.ndarray]:
    """Return copies of the parameters and persistent buffers, by name."""
    return {name: tensor.numpy() for name, tensor in layer.state_dict().items()}


def set_weights(layer: paddle.nn.Layer, weights: Mapping[str, TensorLike]) -> None:
    """Overwrite every weight, or none if a name or a shape does not fit."""
    assign(layer.state_dict(), weights)


def assign(tensors: Mapping[str, Tensor], values: Mapping[str, TensorLike]) -> None:
    """Overwrite every tensor with the value of its name, or none if one does not fit."""
    if not isinstance(values, Mapping):
        raise InputTypeError(f"weights must be a dict of arrays, got {type(values).__name__}")
    arrays = {name: np.asarray(value) for name, value in values.items()}
    check_same_shapes(tensors, arrays)
    arrays = {name: array.astype(_numpy_dtype(tensors[name])) for name, array in arrays.items()}
    for name, array in arrays.items():
        overwrite(tensors[name], array)


class Blend:
    """Moves one layer's weights toward another's. A weight that is shared moves once."""

    def __init__(self, source: paddle.nn.Layer, target: paddle.nn.Layer) -> None:
        ours, theirs = source.state_dict(), target.state_dict()
        check_same_shapes(theirs, ours)
        pairs = {id(theirs[name]): (ours[name], theirs[name]) for name in ours}.values()
        self._all = [(ours, theirs) for ours, theirs in pairs if ours is not theirs]
        self._counters = [pair for pair in self._all if not paddle.is_floating_point(pair[1])]
        floats = [pair for pair in self._all if paddle.is_floating_point(pair[1])]
        self._sources = [source for source, _ in floats]
        self._targets = [target for _, target in floats]
        self._scratch: list[Tensor] = []

    def __call__(self, decay: float) -> None:
        """Set each target to ``decay * target + (1 - decay) * source``. Counters are copied."""
        for source, target in self._counters if decay else self._all:
            is_alike = source.dtype == target.dtype
            overwrite(target, source.detach() if is_alike else source.detach().astype(target.dtype))
        if decay and self._targets:
            self._blend(1 - decay)

    def _blend(self, share: float) -> None:
        sources, targets = self._sources, self._targets
        if not has_accelerator():
            blend(sources, targets, share)
            return
        sources = [moved(s, t.place) for s, t in zip(sources, targets, strict=True)]
        with computing_on(targets[0].place):
            if not (is_on_device(targets[0]) and can_fuse([*targets, *sources])):
                blend(sources, targets, share)
                return
            if not self._scratch or is_elsewhere(self._scratch[0], targets[0].place):
                self._scratch = [paddle.zeros_like(target) for target in targets]
            fused_blend(sources, targets, self._scratch, share)


def _numpy_dtype(tensor: Tensor) -> np.dtype:
    return np.dtype(str(tensor.dtype).rpartition(".")[2])


class TargetNetwork:
    """Keeps ``.model``, a frozen copy of ``source`` on its device, always in eval mode."""

    def __init__(self, source: paddle.nn.Layer) -> None:
        self.model = copy.deepcopy(source)
        for layer in self.model.sublayers(include_self=True):
            layer.training = False
        for parameter in self.model.parameters():
            parameter.stop_gradient = True
        self._source = source
        # Parameters last as long as their layer, but a layer may replace a buffer at any time.
        self._blend = None if source.buffers() else Blend(source, self.model)

    def follow_source(self) -> None:
        """Move the copy to the source's device, if the source has moved."""
        place = place_of(self._source) if has_accelerator() else None
        if place is not None and str(place) != str(place_of(self.model)):
            self.model.to(device=name_of(place))

    def update(self, decay: float) -> None:
        """Set the copy to ``decay * copy + (1 - decay) * source``, running statistics included.

        Raises:
            InputError: ``decay`` is not from 0 to 1.
        """
        self.follow_source()
        blend = self._blend or Blend(self._source, self.model)
        blend(check_number("decay", decay, 0, 1))
