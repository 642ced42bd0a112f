"""The tuned layers against plain Paddle layers that hold the same weights."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle import nn

from parl_algos.core._one_backward import one_backward
from parl_algos.core._threads import use_threads
from parl_algos.errors import InputError
from parl_algos.models import MLP, NatureCNN
from parl_algos.ops import _paddle_private


@pytest.fixture(params=[True, False], ids=["private", "public"])
def either_api(request, monkeypatch):
    monkeypatch.setattr(_paddle_private, "ENABLED", request.param and _paddle_private.ENABLED)


def close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-4, atol=2e-5 * np.abs(expected).max())


def outputs_and_gradients(layer, x, weights):
    for parameter in layer.parameters():
        parameter.clear_gradient(False)
    with one_backward():
        output = layer(x)
    (output * paddle.to_tensor(weights)).sum().backward()
    return output.numpy(), [None if p.grad is None else p.grad.numpy() for p in layer.parameters()]


def with_random_biases(layer, rng):
    for parameter in layer.parameters()[1::2]:
        parameter.set_value(rng.normal(0, 0.1, parameter.shape).astype("float32"))
    return layer


class PlainCNN(nn.Layer):
    def __init__(self, tuned, channels):
        super().__init__()
        self.convs = nn.LayerList(
            [nn.Conv2D(channels, 32, 8, 4), nn.Conv2D(32, 64, 4, 2), nn.Conv2D(64, 64, 3, 1)]
        )
        self.dense = nn.Linear(*tuned.dense.weight.shape)
        for ours, theirs in zip(self.parameters(), tuned.parameters(), strict=True):
            value = theirs.numpy()
            ours.set_value(value.transpose(3, 2, 0, 1).copy() if value.ndim == 4 else value)

    def forward(self, x):
        x = x.astype("float32") / 255
        for conv in self.convs:
            x = nn.functional.relu(conv(x))
        return nn.functional.relu(self.dense(x.transpose([0, 2, 3, 1]).flatten(1)))


@pytest.mark.parametrize(
    ("shape", "batch", "dtype"),
    [((4, 84, 84), 11, "uint8"), ((3, 50, 46), 1, "uint8"), ((1, 37, 43), 17, "float32")],
)
def test_cnn_gives_the_outputs_and_gradients_of_plain_layers(shape, batch, dtype, either_api):
    rng = np.random.default_rng(0)
    tuned = with_random_biases(NatureCNN(shape, seed=1), rng)
    x = paddle.to_tensor(rng.integers(0, 256, (batch, *shape)).astype(dtype))
    weights = rng.normal(size=(batch, 512)).astype("float32")
    output, gradients = outputs_and_gradients(tuned, x, weights)
    expected, expected_gradients = outputs_and_gradients(PlainCNN(tuned, shape[0]), x, weights)
    close(output, expected)
    for ours, theirs in zip(gradients, expected_gradients, strict=True):
        close(ours, theirs.transpose(2, 3, 1, 0) if theirs.ndim == 4 else theirs)


def test_cnn_native_path_gives_the_same_outputs_and_an_input_gradient():
    tuned = NatureCNN((2, 36, 36), seed=1)
    x = paddle.to_tensor(np.random.default_rng(0).uniform(0, 255, (3, 2, 36, 36)).astype("float32"))
    expected = tuned(x).numpy()
    x.stop_gradient = False
    output = tuned(x)
    output.sum().backward()
    close(output.numpy(), expected)
    assert np.abs(x.grad.numpy()).max() > 0


def test_cnn_gives_the_same_bits_with_any_number_of_threads():
    rng = np.random.default_rng(0)
    cnn = NatureCNN((2, 36, 36), seed=1)
    x = paddle.to_tensor(rng.integers(0, 256, (30, 2, 36, 36), dtype="uint8"))
    weights = rng.normal(size=(30, 512)).astype("float32")
    results = []
    for threads in (1, 3):
        with use_threads(threads, cnn):
            output, gradients = outputs_and_gradients(cnn, x, weights)
        results.append([output, *gradients])
    for one, three in zip(*results, strict=True):
        assert_array_equal(one, three)


def test_a_frozen_convolution_gets_no_gradient():
    cnn = NatureCNN((1, 36, 36), seed=1)
    cnn.convolutions[0].weight.stop_gradient = True
    x = paddle.to_tensor(np.full((2, 1, 36, 36), 99, "uint8"))
    _, gradients = outputs_and_gradients(cnn, x, np.ones((2, 512), "float32"))
    assert [gradient is None for gradient in gradients] == [True] + [False] * 7


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("sizes", [(5, 3), (7, 512, 16, 1)])
@pytest.mark.parametrize("frozen", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_mlp_gives_the_outputs_and_gradients_of_plain_layers(activation, sizes, frozen, either_api):
    rng = np.random.default_rng(0)
    tuned, layers = MLP(sizes, activation, seed=1), []
    for source in tuned.layers:
        layers += [
            nn.Linear(*source.weight.shape),
            {"relu": nn.ReLU, "tanh": nn.Tanh}[activation](),
        ]
        layers[-2].set_state_dict(source.state_dict())
    x, weights = (rng.normal(size=(9, n)).astype("float32") for n in (sizes[0], sizes[-1]))
    results = []
    for layer in (tuned, nn.Sequential(*layers[:-1])):
        for name, parameter in layer.named_parameters():
            parameter.stop_gradient = name.endswith(frozen)
        tensor = paddle.to_tensor(x, stop_gradient=False)
        output, gradients = outputs_and_gradients(layer, tensor, weights)
        assert [g is None for g in gradients] == [p.stop_gradient for p in layer.parameters()]
        results.append([output, tensor.grad.numpy(), *(g for g in gradients if g is not None)])
    for ours, theirs in zip(*results, strict=True):
        close(ours, theirs)


def test_mlp_takes_further_leading_axes():
    mlp, x = MLP((4, 8, 2), seed=0), paddle.randn([3, 5, 4])
    close(mlp(x).numpy().reshape(15, 2), mlp(x.reshape([15, 4])).numpy())


def test_orthogonal_weights_have_their_gain():
    first, last = (layer.weight.numpy() for layer in MLP((4, 16, 3), output_gain=0.01).layers)
    assert_allclose(first @ first.T, 2 * np.eye(4), atol=1e-5)
    assert_allclose(last.T @ last, 1e-4 * np.eye(3), atol=1e-9)


def test_wrong_shapes_are_named():
    with pytest.raises(InputError, match=r"\[\.\.\., 4\], got \[2, 5\]"):
        MLP((4, 2))(paddle.zeros([2, 5]))
    with pytest.raises(InputError, match=r"got \[1, 36, 36, 1\]"):
        NatureCNN((1, 36, 36))(paddle.zeros([1, 36, 36, 1]))
    with pytest.raises(InputError, match="at least 36"):
        NatureCNN((4, 20, 20))


@pytest.mark.parametrize("together", [True, False])
def test_several_calls_add_up_in_one_backward_pass_or_in_several(together):
    rng = np.random.default_rng(0)
    tuned = with_random_biases(NatureCNN((1, 36, 36), seed=1), rng)
    plain = PlainCNN(tuned, 1)
    batches = [paddle.to_tensor(rng.integers(0, 256, (n, 1, 36, 36), "uint8")) for n in (3, 9, 2)]
    for layer in (tuned, plain):
        # The third call's graph is never used, and must add nothing.
        with one_backward({} if together else None):
            first, second, _ = (layer(x).square().sum() for x in batches)
        for loss in [first + 2 * second] if together else [first, 2 * second]:
            loss.backward()
    for ours, theirs in zip(tuned.parameters(), plain.parameters(), strict=True):
        expected = theirs.grad.numpy()
        close(ours.grad.numpy(), expected.transpose(2, 3, 1, 0) if expected.ndim == 4 else expected)


@pytest.mark.parametrize("build", [lambda: MLP((36, 5, 1)), lambda: NatureCNN((1, 36, 36))])
def test_a_users_own_autograd_calls_work(build):
    layer = build()
    x = paddle.rand([2, 36] if isinstance(layer, MLP) else [2, 1, 36, 36])
    loss, bias = layer(x).sum(), layer.parameters()[-1]
    once = paddle.grad(loss, bias, retain_graph=True)[0].numpy()
    loss.backward(retain_graph=True)
    loss.backward()
    close(bias.grad.numpy(), 2 * once)
