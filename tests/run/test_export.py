import copy
import os
import subprocess
import sys

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy.testing import assert_allclose, assert_equal

from parl_algos import Agent, Algorithm, train
from parl_algos._base.nest import map_nest, named_leaves
from parl_algos.cli import main
from parl_algos.errors import InputError, InputTypeError, MissingPackageError
from parl_algos.models import MLP
from parl_algos.ops import export as exporting
from parl_algos.run import export
from parl_algos.run.build import build_agent
from parl_algos.run.recipes.registry import find_recipe
from tests.tasks import ACTION_SPACES, one_hot

needs_onnx = pytest.mark.skipif(sys.version_info >= (3, 13), reason="paddle2onnx ends at 3.12")

# Runs each model on each NAME-SIZE.in.npz beside it, and writes NAME-SIZE.out.npz.
DEPLOYED = """
import pathlib, sys
import numpy as np

def paddle_model(path):
    from paddle import inference
    config = inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    def run(inputs):
        assert sorted(predictor.get_input_names()) == sorted(inputs)
        for name, value in inputs.items():
            predictor.get_input_handle(name).copy_from_cpu(value)
        predictor.run()
        names = predictor.get_output_names()
        return {name: predictor.get_output_handle(name).copy_to_cpu() for name in names}
    return run

def onnx_model(path):
    import onnxruntime
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs)))

for path in map(pathlib.Path, sys.argv[1:]):
    run = (onnx_model if path.suffix == ".onnx" else paddle_model)(path)
    for file in path.parent.glob(f"{path.stem}-*.in.npz"):
        np.savez(str(file).replace(".in.npz", ".out.npz"), **run(dict(np.load(file))))
assert "parl_algos" not in sys.modules
"""

# From a string, as in a REPL: there is no source for Paddle to read.
TYPED_IN = """
import paddle

class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = paddle.nn.Conv2D(2, 3, 3), paddle.nn.BatchNorm2D(3)
        self.dropout, self.head = paddle.nn.Dropout(), paddle.nn.Linear(12, 2)
        self.scale = paddle.to_tensor([0.5, 0.25])

    def policy(self, x):
        if len(x.shape) == 4 and x.shape[1] == 2:
            x = self.norm(self.convolution(x / 255))
        self.latest = x.reshape([x.shape[0], -1])
        return self.head(self.dropout(self.latest)) * self.scale, paddle.zeros([2])

    value = policy_and_value = policy
"""
OFFSET = paddle.to_tensor([0.1, -0.2])


class Branching(paddle.nn.Layer):
    def __init__(self, last=paddle.tanh):
        super().__init__()
        self.mlp, self.last = MLP([3, 8, 2], seed=0), last

    def policy(self, x):
        y = self.mlp(x).reshape([len(x), -1]) + OFFSET
        if y.shape[0] > 1:
            y = -y
        return self.last(y), paddle.zeros([2])

    value = policy_and_value = policy


class HalfBlind(Branching):
    def policy(self, obs):
        return self.mlp(obs["seen"]), paddle.zeros([2])


class BranchingLogits(Branching):
    def policy(self, x):
        y = self.mlp(x)
        if y.sum() > 0:
            y = -y
        return y


def typed_in():
    namespace = {"__name__": "__main__"}
    exec(TYPED_IN, namespace)
    return namespace["Net"]()


def box(*shape):
    return spaces.Box(-3.0, 9.0, shape)


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


BOUNDED = spaces.Box(np.float32([-2, 0]), np.float32([2, 10]))
HALF_BOUNDED = spaces.Box(np.float32([-np.inf, 0, -0.1]), np.float32([np.inf, np.inf, 0.1]))
NESTED = spaces.Dict(
    goal=box(),
    parts=spaces.Tuple([spaces.Discrete(3, start=1), box(2, 2), spaces.MultiDiscrete([2, 3])]),
    bits=spaces.MultiBinary(3),
    camera=pixels(36, 40, 3),
)
# The algorithm, the two spaces, the user's network and other settings.
CASES = {
    "discrete": ("a2c", box(4), spaces.Discrete(3, start=-1), None, {}),
    "unbounded": ("a2c", spaces.Box(-3, 9, (4,), np.float64), HALF_BOUNDED, None, {}),
    "whole": ("a2c", spaces.Discrete(9), spaces.Box(0, 20, (2, 2), np.int64), None, {}),
    "atari": ("a2c", pixels(4, 84, 84), spaces.Discrete(6), None, {}),
    "centred": ("a2c", pixels(2, 36, 36), BOUNDED, None, {"center_frames": True}),
    "ddpg": ("ddpg", box(3), BOUNDED, None, {}),
    "nested": ("td3", NESTED, BOUNDED, None, {}),
    "sac": ("sac", box(3), BOUNDED, None, {}),
    "reinforce": ("reinforce", box(3), spaces.Discrete(3), None, {}),
    "lstm": ("a2c", box(3), BOUNDED, None, {"recurrent": True}),
    "reinforce_lstm": ("reinforce", box(3), spaces.Discrete(3), None, {"recurrent": True}),
    "masked": ("ppo", box(3), spaces.Discrete(4), None, {"recurrent": True}),
    "masked_dict": ("ppo", box(3), ACTION_SPACES["dict"], None, {}),
    "masked_dqn": ("dqn", box(3), spaces.Discrete(4, start=2), None, {}),
    "grey": ("dqn", spaces.Box(0, 1, (36, 40)), spaces.Discrete(3), None, {"dueling": False}),
    "colour_stack": ("ppo", pixels(2, 36, 36, 3), BOUNDED, None, {}),
    "multi": ("a2c", box(3), ACTION_SPACES["multi"], None, {}),
    "bits": ("reinforce", box(3), ACTION_SPACES["bits"], None, {}),
    "tuple": ("ppo", box(3), ACTION_SPACES["tuple"], None, {}),
    "masked_branching": ("a2c", box(3), spaces.Discrete(2), BranchingLogits, {}),
    "typed_in": ("a2c", pixels(2, 4, 4), BOUNDED, typed_in, {}),
    "unread_input": ("a2c", spaces.Dict(seen=box(3), unseen=box(1)), BOUNDED, HalfBlind, {}),
    "branching": ("a2c", box(3), BOUNDED, Branching, {}),
}
# Each conversion starts a process, so ONNX leaves out the cases that add no operation.
ONNX_CASES = ["unbounded", "whole", "centred", "nested", "sac", "masked", "masked_dict", "typed_in"]
ONNX_CASES += ["masked_dqn", "colour_stack"]
SIZES = (1, 7)


def observations(agent, size):
    space = batch_space(agent.observation_space, size)
    space.seed(size)
    return space.sample()


def make_agent(name, model=None):
    algo, obs_space, action_space, own, settings = CASES[name]
    recipe = find_recipe(algo)(normalize_obs=True, hidden_sizes=(16,), **settings)
    agent = build_agent(recipe, model or own, obs_space, action_space)
    agent.trained_with_masks = name.startswith("masked")
    agent.as_actor().observations.measure(observations(agent, 20))
    # A new policy's outputs are near zero, where a wrong scale would not show.
    rng, weights = np.random.default_rng(0), agent.get_weights()
    for key, value in weights.items():
        if value.ndim == 2 and value.size < 1000:
            weights[key] = value + rng.normal(0, 0.3, value.shape)
        elif key.endswith("background"):
            weights[key] = rng.uniform(100, 150, value.shape)
    agent.set_weights(weights)
    return agent


def inputs_and_outputs(agent, size):
    obs = observations(agent, size)
    dtypes = {part.name: part.dtype for part in agent.as_actor().observations.parts}
    inputs = {name: value.astype(dtypes[name]) for name, value in named_leaves(obs, "obs")}
    rng, mask = np.random.default_rng(0), None
    if agent.trained_with_masks:
        space = copy.deepcopy(agent.action_space)
        space.seed(size)
        actions = [space.sample() for _ in range(size)]
        mask = np.stack([np.concatenate(one_hot(agent.action_space, each)) for each in actions])
        inputs["action_mask"] = mask = mask | (rng.random(mask.shape) < 0.3)
    if not agent.state_size:
        return inputs, dict(named_leaves(agent.predict(obs, action_mask=mask), "action"))
    state = rng.uniform(-1, 1, (size, agent.state_size)).astype(np.float32)
    action, next_state = agent.predict(obs, state, action_mask=mask)
    return {**inputs, "state": state}, {"action": action, "next_state": next_state}


def deploy(folder, names, format):
    expected, graphs = {}, []
    for name in names:
        agent = make_agent(name)
        graphs.append(export(agent, folder / name, format)[0])
        for size in SIZES:
            inputs, expected[name, size] = inputs_and_outputs(agent, size)
            np.savez(folder / f"{name}-{size}.in.npz", **inputs)
    done = subprocess.run([sys.executable, "-c", DEPLOYED, *graphs], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder, expected


@pytest.fixture(scope="module")
def by_paddle(tmp_path_factory):
    return deploy(tmp_path_factory.mktemp("paddle"), CASES, "paddle")


@pytest.fixture(scope="module")
def by_onnx(tmp_path_factory):
    return deploy(tmp_path_factory.mktemp("onnx"), ONNX_CASES, "onnx")


def check_deployed(name, folder, expected):
    for size in SIZES:
        outputs = dict(np.load(folder / f"{name}-{size}.out.npz"))
        assert list(outputs) == list(expected[name, size])
        for key, value in expected[name, size].items():
            dtype = np.int64 if value.dtype == np.int8 else value.dtype  # As a MultiBinary has.
            assert (outputs[key].shape, outputs[key].dtype) == (value.shape, dtype)
            assert_allclose(outputs[key], value, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_paddle_predictor_matches_predict(by_paddle, name):
    check_deployed(name, *by_paddle)


@pytest.mark.slow
@needs_onnx
@pytest.mark.parametrize("name", ONNX_CASES)
def test_onnxruntime_matches_predict(by_onnx, name):
    check_deployed(name, *by_onnx)


@pytest.mark.slow
@needs_onnx
def test_an_onnx_file_holds_no_constant_that_nothing_reads(by_onnx):
    import onnx

    files = list(by_onnx[0].glob("*.onnx"))
    assert files
    for graph in (onnx.load(file).graph for file in files):
        read = {name for node in graph.node for name in node.input}
        assert {node.output[0] for node in graph.node if node.op_type == "Constant"} <= read
        assert {tensor.name for tensor in graph.initializer} <= read


def test_inputs_are_named_after_the_leaves(by_paddle):
    inputs = np.load(by_paddle[0] / "nested-1.in.npz")
    assert {name: value.dtype.name for name, value in inputs.items()} == {
        "obs.bits": "float32",
        "obs.camera": "uint8",
        "obs.goal": "float32",
        "obs.parts.0": "int64",
        "obs.parts.1": "float32",
        "obs.parts.2": "int64",
    }


@pytest.mark.parametrize("name", ["ddpg", "typed_in", "branching"])
def test_export_is_quiet_and_leaves_the_agent_as_it_was(tmp_path, capfd, recwarn, name):
    agent = make_agent(name)
    model, obs = agent.alg.model, observations(agent, 3)
    action, state = agent.predict(obs), agent.state_dict()
    attributes = [dict(vars(layer)) for layer in model.sublayers(include_self=True)]

    files = export(agent, tmp_path / "new" / "policy")

    assert files == [tmp_path / "new/policy.json", tmp_path / "new/policy.pdiparams"]
    assert sorted((tmp_path / "new").iterdir()) == files
    assert capfd.readouterr() == ("", "") and not recwarn.list
    assert [vars(layer) for layer in model.sublayers(include_self=True)] == attributes
    assert all(isinstance(buffer, paddle.Tensor) for buffer in model.buffers())
    assert_equal(agent.state_dict(), state)
    assert_equal(agent.predict(obs), action)


def test_training_goes_on_as_if_there_had_been_no_export(tmp_path):
    exported, untouched = make_agent("ddpg"), make_agent("ddpg")
    export(exported, tmp_path / "policy")
    obs, before = observations(exported, 4), exported.get_weights()
    for agent in (exported, untouched):
        agent.learn(obs, np.zeros((4, 2)), np.ones(4), obs, np.zeros(4))
    assert_equal(exported.state_dict(), untouched.state_dict())
    assert all(map_nest(lambda a, b: (a != b).any(), before, exported.get_weights()).values())


def test_the_command_prints_the_files(tmp_path, capsys):
    agent = train("a2c", "CartPole-v1", steps=40, eval_every=0, run_dir=tmp_path / "run")
    capsys.readouterr()
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "v1.2")]) == 0
    assert capsys.readouterr().out.split() == [
        f"{tmp_path}/v1.2.json",
        f"{tmp_path}/v1.2.pdiparams",
    ]
    obs = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    assert_equal(paddle.jit.load(str(tmp_path / "v1.2"))(obs).numpy(), agent.predict(obs))


def test_save_inference_model_writes_forward_in_eval_mode(tmp_path):
    class Sum(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.mlp, self.dropout = MLP([3, 4, 2], seed=0), paddle.nn.Dropout()

        def forward(self, x, y):
            return self.dropout(self.mlp(x)) + y

    agent = Agent(Algorithm(model := Sum()))
    agent.save_inference_model(tmp_path / "sum", [[None, 3], [None, 2]], ["float32", "float32"])
    x, y = paddle.ones([5, 3]), paddle.ones([5, 2])
    loaded = paddle.jit.load(str(tmp_path / "sum"))
    assert_allclose(loaded(x, y).numpy(), model.mlp(x).numpy() + 1, atol=1e-6)
    assert model.dropout.training


@pytest.mark.parametrize(
    ("out", "format", "message"),
    [
        ("folder", None, "is a folder"),
        ("absent/", None, "is a folder"),
        ("config.json/policy", None, "is a file"),
        ("config", None, "is not a Paddle model"),
        ("policy", "torch", "format must be 'paddle', 'onnx' or 'safetensors'"),
        ("policy.onnx", "paddle", "ends in .onnx"),
    ],
)
def test_bad_places_and_formats_are_refused(tmp_path, monkeypatch, out, format, message):
    monkeypatch.chdir(tmp_path)
    os.mkdir("folder")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match=message):
        export(make_agent("discrete"), out, format)
    assert sorted(os.listdir()) == ["config.json", "folder"]
    assert (tmp_path / "config.json").read_text() == "{}"


def test_only_ready_agents_are_exported():
    with pytest.raises(InputTypeError, match="save_inference_model"):
        export(Agent(Algorithm()), "policy")


def test_a_network_that_leaves_paddle_is_refused_and_earlier_files_stay(tmp_path):
    before = {path: path.read_bytes() for path in export(make_agent("ddpg"), tmp_path / "policy")}
    agent = make_agent("branching", Branching(lambda y: paddle.to_tensor(np.tanh(y.numpy()))))
    with pytest.raises(InputError, match=r"Branching cannot be exported .* without \.numpy"):
        export(agent, tmp_path / "policy")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert agent.predict(np.zeros(3)).shape == (2,)


@needs_onnx
def test_an_operation_that_onnx_lacks_is_an_error_and_not_a_crash(tmp_path):
    with pytest.raises(
        InputError, match=r"convert Branching .*unsupported operators.* paddle format"
    ):
        export(make_agent("branching", Branching(paddle.lgamma)), tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("version", "remedy"), [((3, 12), r'pip install ".\[onnx\]"'), ((3, 13), "Python 3.10 to 3.12")]
)
def test_onnx_without_its_converter_gives_the_remedy(tmp_path, monkeypatch, version, remedy):
    agent = make_agent("discrete")
    monkeypatch.setitem(sys.modules, "paddle2onnx", None)
    monkeypatch.setattr(exporting, "_PYTHON", version)
    with pytest.raises(MissingPackageError, match=remedy):
        export(agent, tmp_path / "policy.onnx")
