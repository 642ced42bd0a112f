"""Model, Algorithm and Agent."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

from parl_algos import Agent, Algorithm, Model
from parl_algos.algorithms import TD3
from parl_algos.core import use_kernels
from parl_algos.errors import DamagedFileError, InputError, InputTypeError
from parl_algos.models import ActorQCritic
from parl_algos.ops.device import resolve_device
from tests.tasks import Counter, Nested, assert_same_state


class Net(Model):
    def __init__(self, width=2, fill=None):
        super().__init__()
        self.first, self.last = paddle.nn.Linear(2, 2), paddle.nn.Linear(2, width)
        self.register_buffer("seen", paddle.zeros([1], "int64"))
        if fill is not None:
            self.set_weights({k: np.full(v.shape, fill) for k, v in self.get_weights().items()})

    def forward(self, x):
        return self.last(self.first(x))


class Regression(Algorithm):
    """A user's algorithm, on Paddle's own optimiser, that skips the base constructor."""

    counters = ("calls",)

    def __init__(self, model):
        self.model, self.calls, self.rng = model, 0, np.random.default_rng()
        self.optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())

    def learn(self):
        self.calls += 1
        x = paddle.to_tensor(self.rng.normal(size=(4, 2)).astype("float32"))
        (self.model(x) - self.calls).square().mean().backward()
        self.optimizer.step()
        self.optimizer.clear_grad()


def td3(seed):
    model = ActorQCritic(Counter.observation_space, Nested.action_space, (8,), seed=seed)
    return TD3(model, seed=seed)


def test_sync_blends_weights_and_copies_counters():
    source, target = Net(fill=10), Net(fill=2)
    source.sync_weights_to(target, decay=0.75)
    weights = target.get_weights()
    assert weights.pop("seen") == 10
    assert {float(x) for array in weights.values() for x in array.flat} == {4}
    source.sync_weights_to(target)
    assert_same_state(source.get_weights(), target.get_weights())
    with pytest.raises(InputError, match="another model"):
        source.sync_weights_to(source)


def test_get_weights_gives_copies():
    net = Net(fill=1)
    net.get_weights()["first.bias"][:] = 9
    assert_allclose(net.first.bias.numpy(), [1, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("last.bias"), "lack the tensor 'last.bias'"),
        (lambda w: w.update(extra=np.zeros(1)), "'extra' that the model lacks"),
        (
            lambda w: w.update({"last.bias": np.zeros(3)}),
            r"'last.bias' must have shape \[2\], got \[3\]",
        ),
    ],
)
def test_weights_that_do_not_fit_change_nothing(change, message):
    net, weights = Net(fill=1), Net(fill=2).get_weights()
    change(weights)
    with pytest.raises(InputError, match=message):
        net.set_weights(weights)
    assert_same_state(net.get_weights(), Net(fill=1).get_weights())


def test_paddles_optimiser_is_restored_although_its_names_differ(tmp_path):
    first = Agent(Regression(Net()))
    for _ in range(3):
        first.alg.learn()
    first.save(tmp_path / "deep" / "agent.ckpt")
    second = Agent(Regression(Net()))
    assert second.alg.model.first.weight.name != first.alg.model.first.weight.name
    second.restore(tmp_path / "deep" / "agent.ckpt")
    first.alg.learn()
    second.alg.learn()
    assert_same_state(first.state_dict(), second.state_dict())


def test_the_next_update_is_the_same_after_a_restore(tmp_path):
    batch = [np.random.default_rng(0).normal(size=shape) for shape in [(4, 2), (4, 2), 4, (4, 2)]]
    first, second = Agent(td3(0)), Agent(td3(1))
    for _ in range(3):
        first.alg.learn(*batch, [0, 0, 1, 0])
    first.save(tmp_path / "agent")
    second.restore(tmp_path / "agent")
    for agent in (first, second):
        agent.alg.learn(*batch, [0, 0, 1, 0])
    assert_same_state(first.state_dict(), second.state_dict())
    assert second.alg.updates == 4


def test_a_file_of_another_architecture_or_algorithm_changes_nothing(tmp_path):
    Agent(Regression(Net(3))).save(tmp_path / "wide")
    Agent(td3(0)).save(tmp_path / "td3")
    (tmp_path / "cut").write_bytes((tmp_path / "wide").read_bytes()[:-5])
    agent = Agent(Regression(Net()))
    before = agent.state_dict()
    for name, error, message in [
        ("wide", InputError, "'last.weight' must have shape"),
        ("td3", InputError, "another algorithm"),
        ("cut", DamagedFileError, "damaged"),
        ("absent", InputError, "check the path"),
    ]:
        with pytest.raises(error, match=message):
            agent.restore(tmp_path / name)
        assert_same_state(agent.state_dict(), before)


def test_weights_alone_also_reset_the_target(tmp_path):
    first, second = Agent(td3(0)), Agent(td3(1))
    first.save(tmp_path / "weights", first.alg.model)
    second.restore(tmp_path / "weights")
    assert_same_state(second.alg.target_model.get_weights(), first.get_weights())


def test_one_model_can_be_taken_from_a_whole_agent(tmp_path):
    Agent(Regression(Net(fill=3))).save(tmp_path / "agent")
    other = Net()
    Agent(Regression(Net())).restore(tmp_path / "agent", other)
    assert_allclose(other.last.bias.numpy(), [3, 3])


def test_train_and_eval_leave_the_target_in_eval_mode():
    agent = Agent(td3(0))
    agent.eval()
    assert (agent.training, agent.alg.model.actor.training) == (False, False)
    agent.train()
    assert (agent.alg.model.actor.training, agent.alg.target_model.actor.training) == (True, False)


def test_an_agent_needs_an_algorithm():
    with pytest.raises(InputTypeError, match="algorithm must be an Algorithm, got Net"):
        Agent(Net())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpu:99", "is not there: Paddle sees cpu"),
        ("NPU:1", "Use device='cpu', or install Paddle's plug-in"),
        ("xpu", "install Paddle's XPU wheel"),
        ("gpu:-1", "must be auto, cpu, or a device such as gpu"),
    ],
)
def test_a_device_that_is_absent_is_refused(name, words):
    with pytest.raises(InputError, match=words):
        resolve_device(name)


@pytest.mark.parametrize(
    ("layer", "sizes", "threads"),
    [("Conv2D", (4, 8, 3), 3), ("Linear", (256, 256), 3), ("Linear", (64, 64), 1)],
)
def test_without_the_kernels_only_small_products_keep_to_one_thread(
    layer, sizes, threads, monkeypatch
):
    asked = []
    monkeypatch.setenv("PARL_ALGOS_TUNE", "0")
    monkeypatch.setattr(paddle.base.core, "set_num_threads", asked.append)
    with use_kernels(getattr(paddle.nn, layer)(*sizes), threads=3):
        assert asked == [threads]
