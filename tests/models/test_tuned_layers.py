"""The tuned layers against plain Paddle layers that hold the same weights."""

import copy

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from paddle import nn

from parl_algos.algorithms import A2C
from parl_algos.core import use_kernels
from parl_algos.errors import InputError
from parl_algos.models import MLP, ActorCritic, NatureCNN
from parl_algos.ops import private_api
from tests.kernels.conftest import HAS_OPERATORS


@pytest.fixture(params=["private", "public", "private, no kernels", "public, no kernels"])
def either_api(request, monkeypatch):
    if "public" in request.param:
        monkeypatch.setattr(private_api, "ENABLED", False)
    if "no kernels" in request.param:
        monkeypatch.setenv("PARL_ALGOS_TUNE", "0")


def close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-4, atol=2e-5 * np.abs(expected).max())


def outputs_and_gradients(layer, x, weights):
    for parameter in layer.parameters():
        parameter.clear_gradient(False)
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


def test_cnn_gives_the_same_outputs_and_an_input_gradient():
    tuned = NatureCNN((2, 36, 36), seed=1)
    x = paddle.to_tensor(np.random.default_rng(0).uniform(0, 255, (3, 2, 36, 36)).astype("float32"))
    expected = tuned(x).numpy()
    x.stop_gradient = False
    output = tuned(x)
    output.sum().backward()
    close(output.numpy(), expected)
    assert np.abs(x.grad.numpy()).max() > 0


@pytest.mark.skipif(not HAS_OPERATORS, reason="Paddle's own products promise no such thing")
def test_cnn_gives_the_same_bits_with_any_number_of_threads():
    rng = np.random.default_rng(0)
    cnn = NatureCNN((2, 36, 36), seed=1)
    x = paddle.to_tensor(rng.integers(0, 256, (30, 2, 36, 36), dtype="uint8"))
    weights = rng.normal(size=(30, 512)).astype("float32")
    results = []
    for threads in (1, 3):
        with use_kernels(cnn, threads):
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


def test_mlp_reads_views_and_follows_changed_layers():
    mlp, block = MLP((4, 8, 2), seed=0), paddle.randn([9, 8])

    def by_hand(x):
        first, second = ((x.weight.numpy(), x.bias.numpy()) for x in mlp.layers)
        return np.maximum(x.numpy() @ first[0] + first[1], 0) @ second[0] + second[1]

    with paddle.no_grad():
        for x in (block[2:7, :4], block[:4].T, block[:, ::2], block.reshape([18, 4])[5:]):
            close(mlp(x).numpy(), by_hand(x))
        mlp.layers[1] = nn.Linear(8, 3)
        close(mlp(x).numpy(), by_hand(x))
        mlp.to(dtype="float64")
        close(mlp(x.astype("float64")).numpy(), by_hand(x))


def test_a_copy_of_an_mlp_reads_its_own_weights():
    mlp, x = MLP((4, 8, 2), seed=0), paddle.randn([3, 4])
    with paddle.no_grad():
        before, twin = mlp(x).numpy(), copy.deepcopy(mlp)
        twin.layers[1].bias.set_value(twin.layers[1].bias + 1)
        close(twin(x).numpy(), before + 1)
        assert_array_equal(mlp(x).numpy(), before)


def test_a_subclass_that_replaces_a_method_may_differentiate_twice():
    class Twice(A2C):
        def _losses(self, distribution, values, *rest):
            values.sum().backward(retain_graph=True)
            return super()._losses(distribution, values, *rest)

    space, losses = spaces.Box(0, 255, (1, 36, 36), np.uint8), []
    for kind in (Twice, A2C):
        algorithm = kind(ActorCritic(space, spaces.Discrete(2), (8,), seed=0))
        obs = paddle.to_tensor(np.full((2, 1, 36, 36), 99, "uint8"))
        losses.append(algorithm.learn(obs, [0, 1], [1.0, 2.0], [0.0, 1.0], 1e-3, -0.01)[0].item())
    assert_allclose(*losses, rtol=1e-4)


def test_a_network_may_take_gradients_inside_its_own_methods():
    class Sensitive(ActorCritic):
        def policy_and_value(self, obs):
            x = obs.detach()
            x.stop_gradient = False
            self.slope = paddle.grad(self.critic(x).sum(), x)[0].numpy()
            return super().policy_and_value(obs)

    model = Sensitive(spaces.Box(-1, 1, (4,)), spaces.Discrete(2), (), seed=0)
    weight = model.critic.layers[0].weight.numpy()
    A2C(model).learn(paddle.ones([2, 4]), [0, 1], [1.0, 2.0], [0.0, 1.0], 1e-3, -0.01)
    close(model.slope, np.tile(weight.T, (2, 1)))


@pytest.mark.parametrize("rows", [2, 600])
def test_the_gradient_of_an_mlps_input_alone_can_be_taken(rows):
    mlp, x = MLP((4, 8), seed=0), paddle.rand([rows, 4])
    x.stop_gradient = False
    expected = np.tile(mlp.layers[0].weight.numpy().sum(1), (rows, 1))
    close(paddle.grad(mlp(x).sum(), x)[0].numpy(), expected)
