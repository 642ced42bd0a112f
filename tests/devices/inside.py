"""What runs on the mock device, which is Paddle's default here. See ``test_mock_device.py``."""

import logging

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import parl_algos
from parl_algos._base.nest import leaves, map_nest
from parl_algos.algorithms import TD3
from parl_algos.cli import main
from parl_algos.errors import InputError
from parl_algos.models import ActorQCritic
from parl_algos.run import device_check, export
from tests.algorithms_in_small import ALGORITHMS, small_run
from tests.devices.counting import CountUpdates
from tests.tasks import ACTION_SPACES, Crash, Jobs, Match, Pictures, crash_at, train

BOX = spaces.Box(-1, 1, (3,))


def places(agent):
    networks = [agent.alg.model, getattr(agent.alg, "target_model", agent.alg.model)]
    tensors = [tensor for network in networks for tensor in network.state_dict().values()]
    return {str(tensor.place)[len("Place(") : -1] for tensor in tensors}


def assert_close_weights(found, expected):
    found, expected = found.get_weights(), expected.get_weights()
    assert found.keys() == expected.keys()
    for name in found:
        assert_allclose(found[name], expected[name], atol=2e-4, err_msg=name)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_an_algorithm_trains_resumes_evaluates_and_exports_as_on_the_cpu(algo, tmp_path):
    env, settings = small_run(algo, tmp_path)
    # Each operation on the mock is slow, so the runs are short.
    steps = 12 if "dataset" in settings else 32
    settings |= {"steps": steps, "checkpoint_every": steps // 2}
    untrained = []

    def note_weights(run):
        untrained.append(run.agent.get_weights())

    cpu = train(algo, env, tmp_path / "cpu", device="cpu", callbacks=[note_weights], **settings)
    assert any(np.abs(cpu.get_weights()[k] - v).max() > 4e-4 for k, v in untrained[0].items())
    assert places(cpu) == {"cpu"}

    for first, second in [("mock:0", "cpu"), ("cpu", "mock:1")]:
        run = tmp_path / f"to-{second}".replace(":", "")
        with pytest.raises(Crash):
            train(algo, env, run, device=first, callbacks=[crash_at(steps * 3 // 4)], **settings)
        resumed = train(algo, env, run, device=second, resume=True)
        assert places(resumed) == {second}
        assert_close_weights(resumed, cpu)

    options = {"episodes": 2, "env_kwargs": settings["env_kwargs"]}
    score = parl_algos.evaluate(resumed, env, **options)["mean_return"]
    assert score == pytest.approx(parl_algos.evaluate(cpu, env, **options)["mean_return"], abs=0.01)
    export(resumed, tmp_path / "policy.safetensors")
    export(resumed, tmp_path / "model")
    assert places(resumed) == {"mock:1"}
    obs = resumed.observation_space.sample()
    from_file = parl_algos.load(tmp_path / "policy.safetensors", device="cpu")
    mask = np.ones(resumed.as_actor().head.mask_size, bool) if resumed.trained_with_masks else None
    found, on_device, expected = (
        leaves(map_nest(np.ravel, each.predict(obs, action_mask=mask)))
        for each in (from_file, resumed, cpu)
    )
    assert_allclose(np.hstack(found), np.hstack(expected), atol=1e-3)
    assert_allclose(np.hstack(on_device), np.hstack(expected), atol=1e-3)


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", Jobs, {"recurrent": True, "rollout_steps": 4, "epochs": 2}),
        ("ppo", lambda: Match(ACTION_SPACES["dict"], masked=True), {"rollout_steps": 4}),
        ("a2c", Pictures, {"center_frames": True, "optimizer": "rmsprop", "lr": 1e-5}),
        ("dqn", Jobs, {"warmup_steps": 8, "batch_size": 4, "priority_exponent": 0.6}),
        ("dqn", Jobs, {"warmup_steps": 8, "batch_size": 4, "recurrent": True, "burn_in": 1}),
    ],
)
def test_masks_images_recurrence_and_priorities_match_the_cpu(algo, env, settings, tmp_path):
    found, expected = (
        train(algo, env, tmp_path / device, device=device, steps=20, num_envs=2, **settings)
        for device in ("mock", "cpu")
    )
    assert places(found) == {"mock:0"}
    assert_close_weights(found, expected)


@pytest.mark.parametrize(
    ("algo", "env", "settings", "most_operations", "acting_steps", "optimizer_steps"),
    [
        ("td3", "Pendulum-v1", {"warmup_steps": 0}, 150, 1, 1.5),
        ("sac", "Pendulum-v1", {"warmup_steps": 0}, 260, 1, 3),
        ("dqn", "CartPole-v1", {"warmup_steps": 0}, 100, 1, 1),
        ("a2c", "pong", {"num_envs": 2}, 320, 5, 1),
    ],
)
def test_an_update_takes_few_operations_and_a_read_for_each_step(
    algo, env, settings, most_operations, acting_steps, optimizer_steps, tmp_path
):
    counts = CountUpdates(skipped=2, updates=2)
    train(algo, env, tmp_path, device="mock", callbacks=[counts], **settings)
    assert most_operations / 2 < counts.operations.total() / 2 <= most_operations
    assert acting_steps <= counts.reads.total() / 2 <= acting_steps + optimizer_steps


@pytest.fixture(scope="module")
def td3_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("td3")
    env, settings = small_run("td3", run)
    train("td3", env, run, steps=16, **settings)
    return run


@pytest.mark.parametrize("device", ["cpu", "mock:1"])
def test_weights_stay_where_they_are_whatever_the_default(td3_run, device, tmp_path):
    agent = parl_algos.load(td3_run, device=device)
    other = parl_algos.load(td3_run, device="mock:0")
    assert paddle.get_device() == "mock:0"
    other.save(tmp_path / "agent")
    for change in (
        lambda: agent.restore(tmp_path / "agent"),
        lambda: agent.alg.sync_target(0),
        lambda: agent.alg.sync_target(0.5),
        lambda: agent.learn(np.ones((4, 3)), *np.ones((2, 4, 1)), np.ones((4, 3)), [0] * 4),
        lambda: agent.set_weights(other.get_weights()),
        lambda: other.alg.model.sync_weights_to(agent.alg.model, 0.5),
    ):
        change()
        assert places(agent) == {device}
    assert_close_weights(agent, other)


def test_loading_onto_a_device_leaves_the_cpus_generator_alone(td3_run):
    def draw_after(action):
        paddle.set_device("cpu")
        try:
            paddle.seed(3)
            action()
            return paddle.rand([4]).numpy()
        finally:
            paddle.set_device("mock:0")

    after_loading = draw_after(lambda: parl_algos.load(td3_run, device="mock"))
    assert_array_equal(after_loading, draw_after(lambda: None))


def test_a_cpu_model_learns_from_tensors_on_the_device():
    model = ActorQCritic(BOX, BOX, [8], seed=0).to("cpu")
    twin = TD3(ActorQCritic(BOX, BOX, [8], seed=0), seed=0)
    rng = np.random.default_rng(0)
    shapes = [(4, 3), (4, 3), (4, 1), (4, 3), (4, 1)]
    batch = [paddle.to_tensor(rng.random(shape, np.float32)) for shape in shapes]
    assert not batch[2].place.is_cpu_place()
    assert float(TD3(model, seed=0).learn(*batch)) == pytest.approx(float(twin.learn(*batch)))
    assert all(parameter.place.is_cpu_place() for parameter in model.parameters())


class OnlyOnTheCpu(ActorQCritic):
    def policy(self, obs):
        if not self.parameters()[0].place.is_cpu_place():
            raise RuntimeError("this model is on the device")
        return super().policy(obs)


def test_collectors_keep_off_the_device(tmp_path):
    env, settings = small_run("td3", tmp_path)
    del settings["hidden_sizes"]
    options = {"device": "cpu", "collectors": 1, "model": OnlyOnTheCpu, "steps": 300}
    assert train("td3", env, tmp_path, **options, **settings).steps == 300


def test_a_device_that_fails_is_passed_over_or_refused(monkeypatch, caplog, tmp_path):
    def without_cudnn(*arguments, **keywords):
        raise RuntimeError("C++ Traceback ...\nError Message Summary:\n-----\nno libcudnn.so")

    monkeypatch.setattr(paddle.nn.functional, "conv2d", without_cudnn)
    with caplog.at_level(logging.WARNING):
        assert places(train("a2c", "CartPole-v1", tmp_path / "auto", steps=40)) == {"cpu"}
    assert "mock:0 fails a small product and convolution: no libcudnn.so." in caplog.text
    with pytest.raises(InputError, match=r"no libcudnn.so. Install the driver .* device='cpu'"):
        train("a2c", "CartPole-v1", tmp_path / "named", device="mock")
    assert not (tmp_path / "named").exists()


@pytest.mark.parametrize(
    ("device", "message"),
    [("mock:2", "sees cpu, mock:0, mock:1. Use one of those"), ("npu:1", "plug-in"), ("0", "auto")],
)
def test_a_device_that_is_not_there_is_refused(device, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train("a2c", "CartPole-v1", tmp_path, device=device)


def test_the_check_passes_and_notices_a_wrong_kernel(monkeypatch, capsys):
    assert main(["info", "--check"]) == 0
    assert capsys.readouterr().out.count("agrees") == 6

    monkeypatch.setattr(device_check, "_CASES", {"TD3": device_check._CASES["twin critics (TD3)"]})
    tanh = paddle.tanh
    monkeypatch.setattr(paddle, "tanh", lambda x: tanh(x if x.place.is_cpu_place() else -x))
    assert main(["info", "--check", "--device", "mock:1"]) == 1
    printed = capsys.readouterr()
    assert "DIFFERS" in printed.out
    assert "use --device cpu" in printed.err
