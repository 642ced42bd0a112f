"""Which ordinary layers run on the kernels, and that they give plain Paddle's results."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose
from paddle import nn

from parl_algos.core import use_kernels
from parl_algos.ops import private_api


def results(layer, x):
    layer.clear_gradients()
    x = paddle.to_tensor(x, stop_gradient=False)
    output = layer(x)
    weights = np.random.default_rng(1).normal(size=output.shape).astype("float32")
    (output * paddle.to_tensor(weights)).sum().backward()
    return [output.numpy(), x.grad.numpy(), *(p.grad.numpy() for p in layer.parameters())]


def hooked():
    layers = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))
    layers[1].register_forward_post_hook(lambda layer, inputs, output: output * 2)
    return layers


def repeated():
    shared, relu = nn.Linear(5, 5), nn.ReLU()
    return nn.Sequential(shared, relu, shared, relu)


def convolutions(padding):
    first, second = nn.Conv2D(4, 5, 3, 2, 1), nn.Conv2D(5, 3, 3, padding=padding)
    features = 3 * (4 + 2 * padding) * (6 + 2 * padding)
    return nn.Sequential(first, nn.ReLU(), second, nn.Tanh(), nn.Flatten(), nn.Linear(features, 2))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


IMAGES = (3, 4, 12, 16)


@pytest.mark.parametrize(
    ("build", "shape", "operators"),
    [
        (lambda: nn.Linear(5, 3), (4, 5), 1),
        (lambda: nn.Linear(5, 3), (2, 4, 5), 0),
        (lambda: nn.Linear(5, 3, bias_attr=False), (4, 5), 0),
        (lambda: Doubled(5, 3), (4, 5), 0),
        (lambda: nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3), nn.Tanh()), (4, 5), 1),
        (lambda: nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.ReLU(), nn.Linear(7, 3)), (4, 5), 2),
        (lambda: nn.Sequential(nn.ReLU(), nn.Linear(5, 7), Doubled(7, 3)), (4, 5), 1),
        (hooked, (4, 5), 2),
        (repeated, (4, 5), 1),
        (lambda: nn.Conv2D(4, 32, 8, 4), IMAGES, 1),
        (lambda: nn.Conv2D(4, 32, 8, 4, 1), IMAGES, 1),
        (lambda: nn.Conv2D(16, 32, (3, 4), (1, 2), (2, 1)), (3, 16, 9, 11), 1),
        (lambda: convolutions(padding=0), IMAGES, 2),
        (lambda: convolutions(padding=1), IMAGES, 3),
        (lambda: nn.Conv2D(4, 6, 3, padding="SAME"), IMAGES, 0),
        (lambda: nn.Conv2D(4, 6, 3, padding=[1, 0, 2, 1]), IMAGES, 0),
        (lambda: nn.Conv2D(4, 6, 3, padding=1, padding_mode="reflect"), IMAGES, 0),
        (lambda: nn.Conv2D(4, 6, 3, dilation=2), IMAGES, 0),
        (lambda: nn.Conv2D(4, 6, 3, groups=2), IMAGES, 0),
        (lambda: nn.Conv2D(4, 6, 3, bias_attr=False), IMAGES, 0),
        (lambda: nn.Conv2D(16, 6, 3, data_format="NHWC"), IMAGES, 0),
    ],
)
def test_ordinary_layers_give_the_same_results(build, shape, operators, native_calls):
    rng, layer = np.random.default_rng(0), build()
    for parameter in layer.parameters():
        parameter.set_value(rng.normal(0, 0.3, parameter.shape).astype("float32"))
    x = rng.normal(size=shape).astype("float32")
    with use_kernels(layer):
        ours = results(layer, x)
    assert len(native_calls) == operators
    for actual, expected in zip(ours, results(layer, x), strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=2e-5 * np.abs(expected).max())
    assert len(native_calls) == operators


def test_blocks_may_overlap_and_an_error_ends_one(native, native_calls):
    layer, x = nn.Linear(3, 2), paddle.ones([1, 3])
    before = native.thread_count()
    with use_kernels(layer, threads=3):
        with pytest.raises(KeyError), use_kernels(layer, threads=2):
            raise KeyError
        assert native.thread_count() == 3
        layer(x)
    layer(x)
    assert native_calls == ["dense_stacks"]
    assert native.thread_count() == before


@pytest.mark.parametrize("shape", [(256, 255), (8, 3, 64, 64)])
def test_an_input_of_the_wrong_width_gets_paddles_error(shape):
    layer = nn.Linear(256, 256) if len(shape) == 2 else nn.Conv2D(4, 32, 3)
    with use_kernels(layer), pytest.raises(ValueError, match="InvalidArg"):
        layer(paddle.zeros(shape))


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "bool", "float64"])
def test_arrays_of_any_layout_become_tensors_of_their_own(dtype, native):
    block = (np.arange(24).reshape(4, 6) % 5).astype(dtype)
    for array in (block, block.T, block[::-1, ::2], block[1, 1, ...], block[:0]):
        tensor = private_api.to_tensor(array, paddle.CPUPlace())
        assert tensor.stop_gradient
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
        assert tensor.data_ptr() != array.ctypes.data
