"""The kernels that take addresses: that they are used, what they refuse, and signals."""

import subprocess
import sys

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose
from paddle import nn
from parl_algos._kernels.one_backward import one_backward
from parl_algos._kernels.plain import tuned_layers
from parl_algos._kernels.stages import Dense

from parl_algos._base.tuning import _cpu_info
from parl_algos._kernels import chain, onednn
from parl_algos._paddle import private_api
from parl_algos.algorithms import A2C
from parl_algos.models import MLP, NatureCNN

pytestmark = pytest.mark.skipif(
    "avx2" not in _cpu_info().split(), reason="the kernels need Linux and a CPU with AVX2"
)
on_known_paddle = pytest.mark.skipif(not private_api.ENABLED, reason="reads private attributes")
READY = A2C.__new__(A2C)


@pytest.fixture
def passes(monkeypatch):
    """The shape of each result that went back through the kernels."""
    seen, backward = [], chain.Plan.backward

    def counted(plan, kept, weights, gradient, wanted):
        seen.append(list(gradient.shape))
        return backward(plan, kept, weights, gradient, wanted)

    monkeypatch.setattr(chain.Plan, "backward", counted)
    return seen


def results(layer, x):
    layer.clear_gradients()
    x = paddle.to_tensor(x, stop_gradient=False)
    with one_backward(READY):
        output = layer(x)
    weights = np.random.default_rng(1).normal(size=output.shape).astype("float32")
    (output * paddle.to_tensor(weights)).sum().backward()
    return [output.numpy(), x.grad.numpy(), *(p.grad.numpy() for p in layer.parameters())]


def test_the_ready_networks_train_on_the_kernels(passes):
    with one_backward(READY):
        loss = MLP((17, 256, 6))(paddle.rand([256, 17])).sum()
    loss.backward()
    assert passes == [[256, 6]]
    with one_backward(READY):
        loss = NatureCNN()(paddle.rand([9, 4, 84, 84])).sum()
    loss.backward()
    assert passes[1:] == [[9, 512], [9, 512], [8, 7, 7, 64], [1, 7, 7, 64]]


def hooked():
    layers = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))
    layers[1].register_forward_post_hook(lambda layer, inputs, output: output * 2)
    return layers


def repeated():
    shared, relu = nn.Linear(5, 5), nn.ReLU()
    return nn.Sequential(shared, relu, shared, relu)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


IMAGES = (3, 4, 12, 16)


@on_known_paddle
@pytest.mark.parametrize(
    ("build", "shape", "tuned"),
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
        (lambda: nn.Conv2D(4, 6, 3, padding="SAME"), IMAGES, 0),
        (lambda: nn.Conv2D(4, 6, 3, padding=[1, 0, 2, 1]), IMAGES, 0),
        (lambda: nn.Conv2D(4, 6, 3, padding=1, padding_mode="reflect"), IMAGES, 0),
        (lambda: nn.Conv2D(4, 6, 3, dilation=2), IMAGES, 0),
        (lambda: nn.Conv2D(4, 6, 3, groups=2), IMAGES, 0),
        (lambda: nn.Conv2D(4, 6, 3, bias_attr=False), IMAGES, 0),
        (lambda: nn.Conv2D(16, 6, 3, data_format="NHWC"), IMAGES, 0),
    ],
)
def test_ordinary_layers_give_the_same_results(build, shape, tuned, passes, monkeypatch):
    monkeypatch.setattr(chain, "_FEWEST_PRODUCTS", 1)
    rng, layer = np.random.default_rng(0), build()
    for parameter in layer.parameters():
        parameter.set_value(rng.normal(0, 0.3, parameter.shape).astype("float32"))
    x = rng.normal(size=shape).astype("float32")
    with tuned_layers([layer, layer]):
        ours = results(layer, x)
    for actual, expected in zip(ours, results(layer, x), strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=2e-5 * np.abs(expected).max())
    assert len(passes) == tuned


def test_ordinary_layers_are_left_alone_when_tuning_is_off(passes, monkeypatch):
    monkeypatch.setenv("PARL_ALGOS_TUNE", "0")
    layer = nn.Linear(256, 256)
    with tuned_layers([layer]):
        results(layer, np.ones((256, 256), "float32"))
    assert not passes


@pytest.mark.parametrize("shape", [(256, 255), (8, 3, 64, 64)])
def test_an_input_of_the_wrong_width_gets_paddles_error(shape):
    layer = nn.Linear(256, 256) if len(shape) == 2 else nn.Conv2D(4, 32, 3)
    with tuned_layers([layer]), paddle.no_grad(), pytest.raises(ValueError, match="InvalidArg"):
        layer(paddle.zeros(shape))


@on_known_paddle
@pytest.mark.parametrize("changed", ["input", "result"])
def test_a_change_in_place_is_refused(changed):
    layer, x = nn.Sequential(nn.Linear(256, 256), nn.Tanh()), paddle.rand([256, 256])
    with tuned_layers([layer]), one_backward(READY):
        y = layer(x)
    (x if changed == "input" else y).scale_(2.0)
    with pytest.raises(OSError, match="changed in place"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("name", "refused"),
    [("ref:any", True), ("x64:gemm:jit", True), ("gemm:jit:f32", True), ("brgemm:avx2", False)],
)
def test_slow_kernels_and_those_that_signals_corrupt_are_refused(name, refused, monkeypatch):
    monkeypatch.setattr(onednn, "kernel_name", lambda _: name)
    assert (chain._build_plan((Dense(3, 4),), 2, chain.Need.RESULT, 1) is None) == refused


STORM = """
import signal
from parl_algos.algorithms import A2C
from parl_algos._kernels.one_backward import one_backward
from parl_algos._kernels.threads import use_threads
from parl_algos.models import MLP, NatureCNN
import paddle

signal.signal(signal.SIGALRM, lambda *_: None)
cases = (MLP((300, 256, 256, 6)), [256, 300], 100), (NatureCNN(), [9, 4, 84, 84], 10)
for layer, shape, count in cases:
    x, seen = paddle.rand(shape), set()
    with use_threads(2, layer):
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        for _ in range(count):
            layer.clear_gradients()
            with one_backward(A2C.__new__(A2C)):
                layer(x).sum().backward()
            seen.add(layer.parameters()[0].grad.numpy().tobytes())
        signal.setitimer(signal.ITIMER_REAL, 0)
    print(len(seen))
"""


def test_signals_in_the_middle_of_a_kernel_change_nothing():
    done = subprocess.run([sys.executable, "-c", STORM], capture_output=True, timeout=120)
    assert done.stdout.split() == [b"1", b"1"], done.stderr


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "bool", "float64"])
def test_arrays_of_any_layout_become_tensors_of_their_own(dtype):
    block = (np.arange(24).reshape(4, 6) % 5).astype(dtype)
    for array in (block, block.T, block[::-1, ::2], block[1, 1, ...], block[:0]):
        tensor = private_api.to_tensor(array, paddle.CPUPlace())
        assert tensor.stop_gradient
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
        assert tensor.data_ptr() != array.ctypes.data
