"""Training on tapes is training on eager Paddle, whatever the network does or has done to it."""

import copy
import dataclasses
import functools
import math
import pickle
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from paddle import nn

from parl_algos.agents import ReplayAgent
from parl_algos.algorithms import DQN, PPO
from parl_algos.core import SGD, Adam, Loss, Model, pure
from parl_algos.errors import InputError, InputTypeError, NonFiniteError
from parl_algos.models import MLP, ActorCritic, QNetwork
from parl_algos.ops.tape import tapes
from tests.algorithms_in_small import ALGORITHMS, small_run
from tests.tasks import ACTION_SPACES, Jobs, Match, Nested, assert_same_state, train

pytestmark = pytest.mark.usefixtures("native")

NEVER_TRACED = ("reinforce", "qmix")
BOX = spaces.Box(-1, 1, (4,))


def without_tapes(monkeypatch, function):
    with monkeypatch.context() as patch:
        patch.setattr(tapes.Tapes, "call", lambda *_, **__: None)
        return function()


@pytest.fixture
def reasons():
    lines = []
    with tapes.telling_of_eager_code(lines.append):
        yield lines


def assert_trains_alike(monkeypatch, descents, tmp_path, algo, env, **settings):
    """Compare the weights after 20 steps or more, as a share of how far they have moved."""
    starts = []

    def weights(folder):
        def note(run):
            starts.append(run.agent.get_weights()) if not starts else None

        return train(algo, env, tmp_path / folder, callbacks=[note], **settings).get_weights()

    traced = weights("traced")
    counts = copy.copy(descents)
    eager = without_tapes(monkeypatch, lambda: weights("eager"))
    assert counts.on_tape + counts.eager >= 20
    moves = [np.linalg.norm(eager[name] - starts[0][name]) for name in eager]
    for name in eager:
        assert np.linalg.norm(traced[name] - eager[name]) < 1e-2 * max(moves), name
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_trains_as_it_does_eagerly(algo, tmp_path, monkeypatch, descents):
    env, settings = small_run(algo, tmp_path)
    steps = {"bc": 20, "iql": 20, "cql": 20, "reinforce": 300}.get(
        algo, 100 if "warmup_steps" in settings else 200
    )
    if algo == "mappo":
        env, settings = "mpe2.simple_speaker_listener_v4", {**settings, "env_kwargs": {}}
        pytest.importorskip("mpe2")
    counts = assert_trains_alike(
        monkeypatch, descents, tmp_path, algo, env, steps=steps, **settings
    )
    assert (counts.on_tape if algo in NEVER_TRACED else counts.eager) == 0


ROLLOUTS = {"num_envs": 2, "rollout_steps": 9, "batch_size": 7, "epochs": 2, "steps": 108}
REPLAYS = {"warmup_steps": 8, "batch_size": 5, "steps": 60, "updates_per_step": 1}
VARIANTS = {
    **{
        f"sac, masked {name}": ("sac", functools.partial(Match, space, True), REPLAYS)
        for name, space in ACTION_SPACES.items()
    },
    **{
        f"masked {name}": ("ppo", functools.partial(Match, space, True), ROLLOUTS)
        for name, space in ACTION_SPACES.items()
    },
    "uneven choices": (
        "ppo",
        functools.partial(Match, spaces.MultiDiscrete([2] * 9 + [90])),
        ROLLOUTS,
    ),
    "nested observations": ("ppo", Nested, {**ROLLOUTS, "clip_value_loss": True}),
    "a stop on KL": ("ppo", Nested, {**ROLLOUTS, "steps": 216, "target_kl": 0.002, "lr": 0.005}),
    "decays": ("ppo", Jobs, {**ROLLOUTS, "clip_decay": True, "lr_schedule": "linear"}),
    **{
        name: ("ppo", Jobs, {**ROLLOUTS, "optimizer": name}) for name in ("sgd", "adamw", "rmsprop")
    },
    **{name: ("dqn", Jobs, {**REPLAYS, "activation": name}) for name in ("elu", "gelu", "silu")},
    "priorities": ("dqn", Jobs, {**REPLAYS, "priority_exponent": 0.6, "n_step": 3}),
    "twin priorities": ("sac", Nested, {**REPLAYS, "priority_exponent": 0.6, "alpha": 0.1}),
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_so_does_each_feature(variant, tmp_path, monkeypatch, descents, reasons):
    algo, env, settings = VARIANTS[variant]
    assert_trains_alike(monkeypatch, descents, tmp_path, algo, env, hidden_sizes=8, **settings)
    assert not reasons


@pure
class Users(Model):
    """A network with something of each kind that a callback could change."""

    offset = 0.0

    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.LayerNorm(8))
        self.head = MLP([8, 8, 2], seed=0)
        self.gain = 1.0
        self.flips = False
        self.scales = np.ones(2, "float32")
        self.options = types.SimpleNamespace(power=1, terms=[0.0])
        self.register_buffer("shift", paddle.zeros([2]))

    def forward(self, obs):
        q = self.head(self.body(obs * INPUT_SCALE)) * self.gain + self.shift + self.offset
        q = q * paddle.to_tensor(self.scales) * self.options.power + sum(self.options.terms)
        return -q if self.flips or not self.training else q


INPUT_SCALE = 1.0


def doubled(function):
    return functools.wraps(function)(lambda *arguments: 2 * function(*arguments))


def retyped(alg, _):
    alg.model.body[1].__class__ = nn.Sigmoid
    alg.model.body[1].name = None


CHANGES = {
    "a float": lambda alg, _: setattr(alg.model, "gain", 3.0),
    "a float to a tensor": lambda alg, _: setattr(alg.model, "gain", paddle.full([2], 3.0)),
    "a flag": lambda alg, _: setattr(alg.model, "flips", True),
    "an array in place": lambda alg, _: alg.model.scales.fill(2),
    "an inner object": lambda alg, _: setattr(alg.model.options, "power", 3),
    "a list in place": lambda alg, _: alg.model.options.terms.append(1.0),
    "a buffer in place": lambda alg, _: alg.model.shift.set_value(np.float32([1, 2])),
    "a buffer": lambda alg, _: setattr(alg.model, "shift", paddle.ones([2])),
    "a weight in place": lambda alg, _: alg.model.body[0].bias.set_value(np.ones(8, "float32")),
    "a frozen weight": lambda alg, _: setattr(alg.model.body[0].weight, "stop_gradient", True),
    "a layer": lambda alg, _: alg.model.body.__setitem__(1, nn.ReLU()),
    "a further layer": lambda alg, _: alg.model.body.append(nn.Sigmoid()),
    "a layer's class": retyped,
    "an activation": lambda alg, _: alg.model.head.set_activation("tanh"),
    "the mode": lambda alg, _: alg.model.eval(),
    "a hook": lambda alg, _: alg.model.body[2].register_forward_post_hook(lambda _, x, y: y * y),
    "a pre-hook": lambda alg, _: alg.model.register_forward_pre_hook(lambda _, x: x[0] * 2),
    "a gradient's hook": lambda alg, _: alg.model.body[0].weight.register_hook(lambda g: -g),
    "a method": lambda alg, _: setattr(alg.model.head, "forward", doubled(alg.model.head.forward)),
    "a class's method": lambda _, patch: patch.setattr(Users, "forward", doubled(Users.forward)),
    "a method of Paddle's": lambda _, patch: patch.setattr(nn.Tanh, "forward", lambda _, x: x),
    "a class's number": lambda _, patch: patch.setattr(Users, "offset", 2.0),
    "a global": lambda _, patch: patch.setitem(globals(), "INPUT_SCALE", 2.0),
    "gamma": lambda alg, _: setattr(alg, "gamma", 0.1),
    "the loss": lambda alg, _: setattr(alg, "huber", True),
    "the target": lambda alg, _: setattr(alg, "td_target", lambda batch, _: batch.reward),
    "the rate": lambda alg, _: setattr(alg, "lr", 0.1),
    "the clipping": lambda alg, _: setattr(alg.optimizer, "max_grad_norm", 1e-9),
    "the optimiser": lambda alg, _: setattr(alg, "optimizer", Adam(alg.model.head.parameters())),
    "its minimize": lambda alg, _: setattr(alg.optimizer, "minimize", lambda loss: None),
}


def transitions(seed):
    rng = np.random.default_rng(seed)
    obs, next_obs = rng.normal(size=(2, 9, 4)).astype("float32")
    return obs, rng.integers(2, size=9), rng.normal(size=9) * 3, next_obs, rng.random(9) < 0.3


def history(model, change=None):
    """Return each loss, action and the last weights. ``change`` comes after the fourth update."""
    alg = DQN(model, lr=0.01, adam_epsilon=1e-3)
    agent = ReplayAgent(alg, BOX, spaces.Discrete(2))
    seen = []
    for update in range(8):
        if change and update == 4:
            with pytest.MonkeyPatch.context() as patch:
                change(alg, patch)
                return seen + steps_of(alg, agent, range(4, 8))
        seen += steps_of(alg, agent, [update])
    return seen


def steps_of(alg, agent, updates):
    seen = []
    for update in updates:
        seen += [alg.learn(*transitions(update)).item(), *agent.predict(transitions(9)[0])]
        seen += [x for weight in alg.get_weights().values() for x in weight.ravel()]
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_run_takes_effect_at_once(change, monkeypatch, descents):
    traced = history(Users(), CHANGES[change])
    assert descents.on_tape >= 4
    eager = without_tapes(monkeypatch, lambda: history(Users(), CHANGES[change]))
    assert_allclose(traced, eager, rtol=1e-3, atol=1e-4)
    unchanged = history(Users())
    assert len(unchanged) != len(eager) or not np.allclose(unchanged, eager, rtol=1e-3, atol=1e-4)


class Unmarked(Users):
    def forward(self, obs):
        self.gain *= 0.9
        return super().forward(obs)


@pure
class SetsAnAttribute(Users):
    def forward(self, obs):
        self.gain *= 0.9
        return super().forward(obs)


@pure
class GrowsAList(Users):
    def forward(self, obs):
        self.options.terms.append(0.01)
        return super().forward(obs)


@pure
class CountsInABuffer(Users):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", paddle.zeros([1]))

    def forward(self, obs):
        self.calls.add_(paddle.ones([1]))
        return super().forward(obs)


@pure
class BranchesOnAValue(Users):
    def forward(self, obs):
        return super().forward(obs) * (2 if obs[0, 0] > 0 else 1)


@pure
class Drops(Users):
    def forward(self, obs):
        return super().forward(nn.functional.dropout(obs, 0.3, training=self.training))


@pure
class KnowsItIsTraced(Users):
    def forward(self, obs):
        return super().forward(obs) * (2 if isinstance(obs, paddle.Tensor) else -1)


GLOBAL_TENSOR = paddle.ones([2])


@pure
class ReadsAGlobalTensor(Users):
    def forward(self, obs):
        return GLOBAL_TENSOR * super().forward(obs)


@pure
class Draws(Users):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def forward(self, obs):
        return super().forward(obs) + self.rng.normal()


@pytest.mark.parametrize(
    "kind, reason",
    [
        (Unmarked, "Unmarked.forward is not marked @pure"),
        (SetsAnAttribute, "it sets SetsAnAttribute.gain"),
        (GrowsAList, "it changes a list"),
        (CountsInABuffer, ""),
        (BranchesOnAValue, "Paddle cannot trace it"),
        (Drops, "a tape lacks the operation dropout"),
        (KnowsItIsTraced, "other results than Paddle"),
        (ReadsAGlobalTensor, "it reads the global GLOBAL_TENSOR"),
        (Draws, "it draws random numbers"),
    ],
)
def test_a_network_that_is_not_pure_runs_eagerly_and_says_why(
    kind, reason, monkeypatch, descents, reasons
):
    traced = history(kind())
    assert not descents.on_tape
    assert [line.partition(" runs eagerly: ")[0] for line in reasons] == ["DQN.loss", "Acting"]
    assert all(reason in line for line in reasons)
    assert_array_equal(traced, without_tapes(monkeypatch, lambda: history(kind())))


def test_numbers_may_change_at_every_step_without_a_new_trace(monkeypatch):
    traces, trace = [], tapes._trace
    monkeypatch.setattr(tapes, "_trace", lambda job: traces.append(job) or trace(job))
    alg = DQN(Users())
    for update in range(9):
        alg.gamma = alg.model.gain = 1 - update / 10
        alg.learn(*transitions(update))
    assert len(traces) == 1


@dataclasses.dataclass
class Config:
    k: float = 0.0


CONFIG = Config()
TABLE = {"k": 0.0}
w = paddle.ones([1])  # A global of the attribute's name, which no loss reads.


def swallowing(k):
    try:
        return math.log1p(k)
    except Exception:
        return 0.0


@pure
class Idioms(nn.Layer):
    """Each loss is ``w`` times a number that is 0, or harmless, until ``k`` changes."""

    K = 0.0

    def __init__(self):
        super().__init__()
        self.w = self.create_parameter([], default_initializer=nn.initializer.Constant(1))
        self.k = 0.0

    def type_test(self, k):
        return self.w * (self.k if isinstance(self.k, float) else 0.0)

    def type_test_of_an_argument(self, k):
        return self.w * (k if np.isscalar(k) else 0.0)

    def swallowed_error(self, k):
        return self.w * swallowing(self.k)

    def branch(self, k):
        return self.w * (self.k if self.k > 0.5 else 0.0)

    def by_its_class(self, k):
        return self.w * self.__class__.K

    def global_settings(self, k):
        return self.w * (CONFIG.k + TABLE["k"])

    def global_noise(self, k):
        return self.w * self.k * paddle.to_tensor(np.random.randn())

    def beyond_float32(self, k):
        return self.w / (1 - self.k) * -(2e7 - (2e7 + k))


@pytest.mark.parametrize(
    "name, is_traced",
    [
        ("type_test", True),
        ("type_test_of_an_argument", False),
        ("swallowed_error", True),
        ("branch", True),
        ("by_its_class", False),
        ("global_settings", True),
        ("global_noise", False),
        ("beyond_float32", True),
    ],
)
def test_a_number_that_starts_at_zero_is_followed(name, is_traced, monkeypatch, descents):
    def losses():
        np.random.seed(0)
        model = Idioms()
        optimizer = SGD(model.parameters(), 0.0)
        found = []
        for k in [0.0] * 4 + [0.999999, 0.7]:
            model.k = Idioms.K = CONFIG.k = TABLE["k"] = k
            found.append(optimizer.descend(getattr(model, name), k)["loss"])
        return found

    traced = losses()
    assert descents.on_tape == 6 * is_traced
    assert_allclose(traced, without_tapes(monkeypatch, losses), rtol=1e-6)
    assert all(traced[4:])


def test_a_run_says_what_runs_eagerly(tmp_path, capsys):
    settings = {"steps": 20, "warmup_steps": 8, "batch_size": 4, "progress": True}
    train("dqn", "CartPole-v1", tmp_path, model=lambda *_: Unmarked(), **settings)
    line = "DQN.loss runs eagerly: Unmarked.forward is not marked @pure."
    assert capsys.readouterr().err.splitlines().count(line) == 1


@pytest.mark.parametrize("fault", [np.nan, np.inf, 1e30])
def test_a_loss_that_is_not_finite_changes_nothing(fault, descents):
    alg = DQN(QNetwork(BOX, spaces.Discrete(2), seed=0))
    for update in range(3):
        alg.learn(*transitions(update))
    before = copy.deepcopy(alg.state_dict())
    obs, action, reward, *rest = transitions(3)
    reward[0] = fault
    with pytest.raises(NonFiniteError, match="the loss is"):
        alg.learn(obs, action, reward, *rest)
    assert_same_state(alg.state_dict(), before)
    alg.learn(*transitions(4))
    assert descents.on_tape == 4


@pytest.mark.parametrize("action", [-1, 2, 2**24 + 1, 2**40])
def test_an_action_out_of_range_is_refused_on_a_tape_too(action, descents):
    obs, actions, numbers, next_obs, terminal = transitions(0)
    dqn = DQN(QNetwork(BOX, spaces.Discrete(2)))
    ppo = PPO(ActorCritic(BOX, spaces.Discrete(2)))
    for learn in (
        lambda given: dqn.learn(obs, given, numbers, next_obs, terminal),
        lambda given: ppo.learn(paddle.to_tensor(obs), given, *[numbers] * 4),
    ):
        for _ in range(3):
            learn(actions)
        with pytest.raises(InputError, match="from 0 to 1"):
            learn(np.r_[action, actions[1:]])
    assert descents.on_tape == 6


def test_a_callback_finds_the_gradients_where_paddle_leaves_them(monkeypatch):
    def gradients():
        alg = DQN(Users())
        for update in range(5):
            alg.model.clear_gradients(update % 2 == 0)
            alg.learn(*transitions(update))
        return np.concatenate([each.grad.numpy().ravel() for each in alg.model.parameters()])

    assert_allclose(gradients(), without_tapes(monkeypatch, gradients), rtol=1e-3, atol=1e-4)


def test_a_copy_of_an_algorithm_trains_its_own_weights_alike():
    alg = DQN(Users())
    for update in range(3):
        alg.learn(*transitions(update))
    twin = copy.deepcopy(alg)
    losses = [[each.learn(*transitions(i)).item() for i in range(3)] for each in (alg, twin)]
    assert losses[0] == losses[1]
    assert_same_state(alg.state_dict(), twin.state_dict())
    assert not pickle.loads(pickle.dumps(alg.optimizer._tapes))._traces


def test_threads_trace_and_predict_side_by_side():
    agents = [
        ReplayAgent(DQN(QNetwork(BOX, spaces.Discrete(5), seed=seed)), BOX, spaces.Discrete(5))
        for seed in range(2)
    ]
    obs = np.random.default_rng(0).normal(size=(80, 4)).astype("float32")
    expected = [agent.predict(obs) for agent in agents]  # So many rows run eagerly.

    def is_right(rows):
        with ThreadPoolExecutor(1) as fresh:  # A thread that starts while another one traces.
            found = fresh.submit(agents[rows % 2].predict, obs[: rows % 80 + 1]).result()
        return (found == expected[rows % 2][: rows % 80 + 1]).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(0, 400, 7)))


@pure
def squared_error(layer, x, target, limit):
    error = layer(x).flatten() - target
    return Loss(error.square().mean(), skips_step=error.abs().max() > limit, error=error)


@pytest.mark.parametrize("traced", [False, True])
def test_descend_reports_and_steps_as_worked_by_hand(traced, monkeypatch, descents):
    if not traced:
        monkeypatch.setenv("PARL_ALGOS_TUNE", "0")
    layer = nn.Linear(1, 1)
    layer.weight.set_value(np.float32([[2]]))
    optimizer = Adam(layer.parameters(), 0.5)
    x, target = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([1.0, 1.0])
    for limit, skips, weight in [(2.5, 1, 2), (3.5, 0, 1.5)]:
        report = optimizer.descend(squared_error, layer, x, target, limit)
        assert report.pop("error").tolist() == [1, 3]
        assert report == {"loss": 5, "skips_step": skips}
        assert layer.weight.item() == pytest.approx(weight, 1e-5)
    assert optimizer.state_dict()["counts"] == [1, 1]
    assert descents.on_tape == 2 * traced


def test_descend_and_pure_refuse_what_they_cannot_take():
    layer = nn.Linear(1, 2)
    optimizer, x = Adam(layer.parameters()), paddle.ones([3, 1])
    with pytest.raises(InputTypeError, match=r"must be a function, got Tensor.*use minimize"):
        optimizer.descend(layer(x).sum())
    with pytest.raises(InputTypeError, match="must return a scalar tensor or a Loss, got tuple"):
        optimizer.descend(pure(lambda model, x: (model(x).sum(), 1)), layer, x)
    with pytest.raises(InputError, match=r"must be one number, got the shape \[3, 2\]"):
        optimizer.descend(pure(lambda model, x: model(x)), layer, x)
    with pytest.raises(InputTypeError, match="pure marks a function or a class"):
        pure(layer)


def test_a_function_that_is_made_anew_for_each_step_is_only_named(caplog, reasons):
    layer = nn.Linear(1, 1)
    optimizer = Adam(layer.parameters())
    for _ in range(120):
        optimizer.descend(lambda: layer(paddle.ones([1, 1])).sum())
    assert [line.rpartition(": ")[2] for line in reasons] == ["it is not marked @pure."]
    assert not caplog.messages


@pytest.mark.slow
def test_a_network_stays_marked_in_another_process():
    cloudpickle = pytest.importorskip("cloudpickle")

    @pure
    class Local(nn.Linear):
        def forward(self, obs):
            return super().forward(obs) * 2

    command = [sys.executable, "-c", LEARNS_FROM_STDIN]
    done = subprocess.run(command, input=cloudpickle.dumps(Local), capture_output=True)
    assert done.stdout.split() == [b"learned"], done.stderr.decode()


LEARNS_FROM_STDIN = """
import pickle, sys
from parl_algos.algorithms import DQN
from parl_algos.ops.tape.tapes import telling_of_eager_code
with telling_of_eager_code(print):
    DQN(pickle.load(sys.stdin.buffer)(1, 2)).learn([[1.0]], [0], [1.0], [[1.0]], [True])
print("learned")
"""
