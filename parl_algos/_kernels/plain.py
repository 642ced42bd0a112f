"""Lend the tuned kernels to the ordinary dense and convolutional layers of a user's network."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import paddle
from paddle import Tensor, nn

from parl_algos._base.tuning import is_tuned
from parl_algos._kernels.chain import Chain, runs_tuned
from parl_algos._kernels.stages import Convolution, Dense, Stage, Transpose
from parl_algos._paddle.private_api import has_hooks, plain_convolution_geometry, sublayers_in_order

_ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh"}


@contextlib.contextmanager
def tuned_layers(models: Iterable[nn.Layer]) -> Iterator[None]:
    """Replace the layers' ``forward`` inside the block. Subclasses keep theirs, and hooks run."""
    forwards = _FORWARDS if is_tuned() else {}
    found = {id(layer): layer for model in models for layer in model.sublayers(include_self=True)}
    layers = [x for x in found.values() if type(x) in forwards and "forward" not in vars(x)]
    for layer in layers:  # Not a bound method, which could not be pickled.
        vars(layer)["forward"] = functools.partial(forwards[type(layer)], layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
        _chain.cache_clear()  # A chain holds on to the weights that it last saw.


@functools.lru_cache(maxsize=256)
def _chain(owner: int, *stages: Stage) -> Chain:
    return Chain(*stages)


def _dense_layers(owner: Any, layers: Iterable[Any], x: Any) -> Tensor | None:
    """Run ``Linear`` layers, each with at most one activation, or return None."""
    if not (isinstance(x, Tensor) and runs_tuned(x) and x.ndim == 2):
        return None
    stages: list[Dense] = []
    parameters: list[Tensor] = []
    for layer in layers:
        if layer is not owner and (has_hooks(layer) or not _is_unchanged(layer)):
            return None
        if type(layer) is nn.Linear and (bias := layer.bias) is not None:
            stages.append(Dense(stages[-1].outputs if stages else x.shape[1], bias.shape[0]))
            parameters += layer.weight, bias
        elif type(layer) in _ACTIVATIONS and stages and not stages[-1].activation:
            stages[-1] = Dense(*stages[-1][:2], _ACTIVATIONS[type(layer)])
        else:
            return None
    return _chain(id(owner), *stages)(x, parameters) if stages else None


def _is_unchanged(layer: nn.Layer) -> bool:
    own = vars(layer).get("forward")
    return own is None or getattr(own, "func", None) is _linear


def _linear(layer: Any, input: Tensor) -> Tensor:
    result = _dense_layers(layer, [layer], input)
    return nn.Linear.forward(layer, input) if result is None else result


def _sequential(layer: Any, input: Any) -> Any:
    result = _dense_layers(layer, sublayers_in_order(layer), input)
    return nn.Sequential.forward(layer, input) if result is None else result


def _convolution(layer: Any, x: Tensor) -> Tensor:
    geometry = plain_convolution_geometry(layer)
    if geometry and layer.bias is not None and len(x.shape) == 4 and runs_tuned(x):
        (channels, height, width), (outputs, _, *kernel) = x.shape[1:], layer.weight.shape
        stage = Convolution((height, width, channels), outputs, (kernel[0], kernel[1]), *geometry)
        if min(stage.shape) > 0:
            chain = _chain(
                id(layer),
                Transpose((channels, height, width), (1, 2, 0)),
                stage,
                Transpose(stage.shape, (2, 0, 1)),
            )
            weight = paddle.transpose(layer.weight, [2, 3, 1, 0]).contiguous()
            if (result := chain(x, [weight, layer.bias])) is not None:
                return result
    return nn.Conv2D.forward(layer, x)


_FORWARDS: dict[type, Any] = {
    nn.Linear: _linear,
    nn.Conv2D: _convolution,
    nn.Sequential: _sequential,
}
