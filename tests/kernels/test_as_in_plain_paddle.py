"""On the kernels, a user's network behaves as it does in plain Paddle."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from paddle import nn
from paddle.static import InputSpec

from parl_algos.algorithms import A2C, TD3
from parl_algos.core import use_kernels
from parl_algos.models import MLP, ActorCritic, ActorQCritic, NatureCNN
from parl_algos.models.actor_critic import cnns_of, keeping_passes
from tests.tasks import train

NETWORKS = {
    "mlp": (lambda: MLP((5, 33, 3), "tanh", seed=0), [4, 5]),
    "cnn": (lambda: NatureCNN((1, 36, 36), seed=0), [2, 1, 36, 36]),
    "linear": (lambda: nn.Sequential(nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 3)), [4, 5]),
    "conv2d": (lambda: nn.Sequential(nn.Conv2D(2, 5, 3), nn.Tanh()), [2, 2, 7, 6]),
}


@pytest.fixture(params=NETWORKS)
def network(request):
    paddle.seed(0)
    build, shape = NETWORKS[request.param]
    return build(), paddle.rand(shape)


def close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-4, atol=2e-5 * np.abs(expected).max())


def gradients(layer):
    return [np.zeros(p.shape) if p.grad is None else p.grad.numpy() for p in layer.parameters()]


def hook_on_the_output(layer, x):
    y = layer(x)
    y.register_hook(lambda gradient: gradient * -3)
    y.square().sum().backward()
    return gradients(layer)


def hooks_on_the_input_and_a_weight(layer, x):
    x.register_hook(lambda gradient: gradient * 2)
    layer.parameters()[0].register_hook(lambda gradient: gradient + 1)
    layer(x).square().sum().backward()
    return [x.grad.numpy(), *gradients(layer)]


def forward_hooks_on_every_layer(layer, x):
    for each in layer.sublayers(include_self=True):
        each.register_forward_post_hook(lambda _, inputs, output: output * 2)
    return [layer(x).numpy()]


def retained_graph(layer, x):
    y = layer(x)
    y.sum().backward(retain_graph=True)
    y.square().sum().backward()
    return gradients(layer)


def grad_of_some_tensors(layer, x):
    loss = layer(x).square().sum()
    found = paddle.grad(loss, [x, layer.parameters()[-1]])
    assert all(parameter.grad is None for parameter in layer.parameters())
    return [gradient.numpy() for gradient in found]


def gradient_penalty(layer, x):
    y = layer(x)
    (slope,) = paddle.grad(y.square().sum(), x, create_graph=True)
    (slope.square().sum() + 1e-3 * y.mean()).backward()
    return [x.grad.numpy(), *gradients(layer)]


def hessian_vector_product(layer, x):
    # Paddle's own conv2d gets this wrong unless its input is among the variables.
    variables = [x, *layer.parameters()]
    first = paddle.grad(layer(x).square().sum(), variables, create_graph=True)
    second = paddle.grad(sum(gradient.sum() for gradient in first), variables)
    return [gradient.numpy() for gradient in second]


def to_static(layer, x, full_graph=True):
    y = paddle.jit.to_static(layer, full_graph=full_graph)(x)
    y.square().sum().backward()
    return [y.numpy(), *gradients(layer)]


def to_static_by_bytecode(layer, x):
    return to_static(layer, x, full_graph=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "use",
    [
        hook_on_the_output,
        hooks_on_the_input_and_a_weight,
        forward_hooks_on_every_layer,
        retained_graph,
        grad_of_some_tensors,
        gradient_penalty,
        hessian_vector_product,
        to_static,
        to_static_by_bytecode,
    ],
)
def test_each_use_gives_what_plain_paddle_gives(use, network, native_calls, monkeypatch):
    def run():
        layer, x = copy.deepcopy(network[0]), network[1].detach()
        x.stop_gradient = False
        with use_kernels(layer):
            layer(x)
            return use(layer, x)

    ours = run()
    assert native_calls
    native_calls.clear()
    monkeypatch.setenv("PARL_ALGOS_TUNE", "0")
    for actual, expected in zip(ours, run(), strict=True):
        close(actual, expected)
    assert not native_calls


def test_hooks_on_the_layers_of_an_mlp_are_called():
    mlp, x = MLP((5, 7, 3), seed=0), paddle.rand([2, 5])
    mlp.layers[0].register_forward_post_hook(lambda _, inputs, output: output * 0)
    close(mlp(x).numpy(), np.tile(mlp.layers[1].bias.numpy(), (2, 1)))


def test_an_input_that_was_changed_in_place_is_an_error(network, native):
    layer, x = network
    with use_kernels(layer):
        y = layer(x)
    x.scale_(2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("spoil", [lambda g: g[:1], lambda g: g.astype("float64")])
def test_a_hook_that_returns_an_unfit_gradient_is_an_error(spoil, native):
    y = MLP((5, 3), seed=0)(paddle.rand([4, 5]))
    y.register_hook(spoil)
    with pytest.raises(RuntimeError, match=r"another shape|float32"):
        y.sum().backward()


def test_a_third_derivative_is_an_error_and_not_zero(native):
    mlp, x = MLP((2, 3, 1), "tanh", seed=0), paddle.rand([4, 2])
    x.stop_gradient = False
    (first,) = paddle.grad(mlp(x).sum(), x, create_graph=True)
    (second,) = paddle.grad(first.sum(), x, create_graph=True)
    with pytest.raises(Exception, match="PARL_ALGOS_TUNE=0"):
        second.sum().backward()


def test_threads_may_share_a_network(network, native_calls):
    layer, x = network
    batches = [paddle.rand([64, *x.shape[1:]]) for _ in range(4)]
    with use_kernels(layer, threads=2), paddle.no_grad():
        expected = [layer(batch).numpy() for batch in batches]

        def predict(batch):
            with paddle.no_grad():
                return layer(batch).numpy()

        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(predict, batches * 20))
    assert_array_equal(found, expected * 20)
    assert len(native_calls) >= 84


class Users(nn.Layer):
    """A2C's network from ordinary layers. ``meddle`` gets the output of ``block``."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.stem, self.block = nn.Linear(4, 128), nn.Linear(128, 128)
        self.actor, self.critic = nn.Linear(128, 2), nn.Linear(128, 1)
        self.first_weight = self.block.weight.numpy()

    def meddle(self, y):
        pass

    def policy_and_value(self, obs):
        y = self.block(paddle.tanh(self.stem(obs)))
        if not y.stop_gradient:
            self.meddle(y)
        return self.actor(y), self.critic(y)

    def policy(self, obs):
        return self.policy_and_value(obs)[0]

    def value(self, obs):
        return self.policy_and_value(obs)[1]


class Hooked(Users):
    def meddle(self, y):
        y.register_hook(lambda gradient: gradient * 0)


def look_at_gradients(y):
    y.sum().backward(retain_graph=True)


class Retaining(Users):
    def meddle(self, y):
        look_at_gradients(y)


@pytest.mark.parametrize(("kind", "moves"), [(Hooked, False), (Retaining, True)])
def test_a_run_honours_hooks_and_retained_graphs(kind, moves, tmp_path, native_calls):
    model = train("a2c", "CartPole-v1", tmp_path, model=kind, steps=120).alg.model
    assert (model.block.weight.numpy() != model.first_weight).any() == moves
    assert "dense_stacks" in native_calls


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_callback_may_save_a_block(tmp_path, native):
    x, expected = paddle.rand([3, 128]), []

    def save(run):
        block = run.agent.alg.model.block
        paddle.jit.save(block, str(tmp_path / "block"), [InputSpec([None, 128])])
        expected.append(block(x).numpy())

    train("a2c", "CartPole-v1", tmp_path / "run", model=Users, steps=80, callbacks=[save])
    close(paddle.jit.load(str(tmp_path / "block"))(x).numpy(), expected[-1])
    assert (expected[0] != expected[-1]).any()


def test_a_subclass_of_an_algorithm_runs_the_same_operators(native_calls):
    class Shy(TD3):
        def predict(self, obs):
            return super().predict(obs) / 2

    space, x, calls = spaces.Box(-1, 1, (3,)), paddle.rand([8, 3]), []
    for kind in (TD3, Shy):
        native_calls.clear()
        kind(ActorQCritic(space, space, (16,)), policy_freq=1).learn(x, x, [0] * 8, x, [0] * 8)
        calls.append(list(native_calls))
    assert calls[0] == calls[1]
    assert calls[0].count("dense_stacks") == 5


@pytest.mark.parametrize("change", ["nothing", "a pixel", "a weight", "the order"])
def test_passes_that_acting_kept_serve_only_the_same_images_and_weights(change, native):
    space = spaces.Box(0, 255, (2, 36, 36), np.uint8)
    images = np.random.default_rng(0).integers(0, 255, (6, *space.shape), "uint8")

    def losses_and_weights(keeps):
        model, batch = ActorCritic(space, spaces.Discrete(2), seed=0), images.copy()
        for step in range(2 if keeps else 0):
            with keeping_passes(cnns_of(model), is_first=step == 0), paddle.no_grad():
                model.policy(paddle.to_tensor(batch[3 * step : 3 * step + 3]))
        if change == "a pixel":
            batch[-1, -1, 20, 20] += 1
        if change == "a weight":
            bias = model.encoder.parameters()[1]
            bias.set_value(bias + 0.1)
        if change == "the order":
            batch = batch[::-1].copy()
        losses = A2C(model).learn(paddle.to_tensor(batch), [0, 1] * 3, [1] * 6, [0] * 6, 1e-3, 0)
        return [x.numpy() for x in (*losses, *model.parameters())]

    for kept, fresh in zip(losses_and_weights(True), losses_and_weights(False), strict=True):
        assert_array_equal(kept, fresh)


FORKS_AND_SIGNALS = """
import os, signal, threading
from parl_algos.core import use_kernels
from parl_algos.models import MLP, NatureCNN
import paddle

def gradient(layer, x):
    layer.clear_gradients(False)
    layer(x).sum().backward()
    return layer.parameters()[0].grad.numpy().tobytes()

signal.signal(signal.SIGALRM, lambda *_: None)
for layer, shape in (MLP((300, 256, 256, 6)), [256, 300]), (NatureCNN(), [9, 4, 84, 84]):
    x = paddle.rand(shape)
    with use_kernels(layer, threads=2):
        expected = gradient(layer, x)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        print("signals", all(gradient(layer, x) == expected for _ in range(20)))
        signal.setitimer(signal.ITIMER_REAL, 0)

        # Another thread is inside a kernel, most likely, at each fork.
        done = threading.Event()
        def keep_busy():
            while not done.is_set():
                with paddle.no_grad():
                    layer(x)
        busy = threading.Thread(target=keep_busy)
        busy.start()
        statuses = []
        for _ in range(3):
            if (child := os.fork()) == 0:
                is_right = gradient(layer, x) == expected
                has_a_worker = len(os.listdir("/proc/self/task")) > 1
                os._exit(0 if is_right and has_a_worker else 1)
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        busy.join()
        print("forks", not any(statuses))
"""


def test_signals_and_forks_in_the_middle_of_a_kernel_change_nothing(native):
    command = [sys.executable, "-c", FORKS_AND_SIGNALS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["signals True", "forks True"] * 2, done.stderr
