"""Images of every usual layout get a CNN, and Atari's ids mean what they seem to."""

import json
import shutil

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import parl_algos
from parl_algos.env import make_env
from parl_algos.models import (
    ActorCritic,
    ActorQCritic,
    NatureCNN,
    ObservationEncoder,
    RecurrentActorCritic,
)
from tests.run.test_stored_runs import FIXTURES, size
from tests.tasks import Pictures, train

FRAMES = np.random.default_rng(0).integers(0, 256, (2, 6, 40, 44), np.uint8)
STACK = FRAMES.reshape(2, 2, 3, 40, 44)


def has_cnn(agent):
    return any(weight.ndim == 4 for weight in agent.get_weights().values())


@pytest.mark.parametrize(
    ("images", "low", "high", "channels"),
    [
        (FRAMES, 0, 255, 6),
        (FRAMES[:, 0], 0, 255, 1),
        (FRAMES.transpose(0, 2, 3, 1), 0, 255, 6),
        (STACK, 0, 255, 6),
        (STACK.transpose(0, 1, 3, 4, 2), 0, 255, 6),
        (FRAMES[:, :4, :, :, None], 0, 255, 4),
        (FRAMES.astype(np.float32), 0, 255, 6),
        (FRAMES[:, 0] / np.float32(255), 0, 1, 1),
        (FRAMES.transpose(0, 2, 3, 1) / np.float32(127.5) - 1, -1, 1, 6),
        (280 + FRAMES.astype(np.float64) * (30 / 255), 280, 310, 6),
        (FRAMES.astype(np.uint16) * 257, 0, 65535, 6),
        ((FRAMES.astype(np.int16) - 128).astype(np.int8), -128, 127, 6),
    ],
)
def test_every_layout_is_seen_as_the_same_channels(images, low, high, channels):
    space = spaces.Box(low, high, images.shape[1:], images.dtype)
    encoder = ObservationEncoder(space, seed=1)
    wanted = NatureCNN((channels, 40, 44), seed=1)(paddle.to_tensor(FRAMES[:, :channels]))
    assert_allclose(
        encoder(paddle.to_tensor(images.astype(np.float32))).numpy(), wanted.numpy(), atol=1e-4
    )


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 5), (10, 25), (0, 255)])
def test_bytes_are_scaled_by_their_bounds(low, high):
    images = np.random.default_rng(0).integers(low, high, FRAMES.shape, np.uint8, endpoint=True)
    encoder = ObservationEncoder(spaces.Box(low, high, images.shape[1:], np.uint8), seed=1)
    pixels = (images.astype(np.float32) - low) * (255 / (high - low))
    wanted = NatureCNN(images.shape[1:], seed=1)(paddle.to_tensor(pixels))
    assert_allclose(encoder(paddle.to_tensor(images)).numpy(), wanted.numpy(), atol=1e-4)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.inf, (3, 36, 36)),
        spaces.Box(0, np.finfo(np.float32).max, (3, 36, 36)),
        spaces.Box(0, np.iinfo(np.int32).max, (3, 36, 36), np.int32),
        spaces.Box(0, np.ones((3, 36, 36), np.float32).cumsum(axis=0)),
        spaces.Box(-1, 1, (36, 36)),
        spaces.Box(0, 1, (3, 35, 36)),
    ],
)
def test_what_has_no_range_of_pixels_is_no_image(space):
    assert not ObservationEncoder(space).has_images


@pytest.mark.parametrize(
    ("algo", "kind", "options"),
    [
        ("ppo", ActorCritic, {"rollout_steps": 2, "epochs": 1}),
        ("ppo", RecurrentActorCritic, {"rollout_steps": 2, "epochs": 1, "recurrent": True}),
        ("td3", ActorQCritic, {"memory_size": 9}),
    ],
)
def test_a_network_built_by_hand_is_the_one_that_train_builds(tmp_path, algo, kind, options):
    agent = train(algo, Pictures, tmp_path, steps=2, num_envs=1, hidden_sizes=(4,), **options)
    by_hand = kind(agent.observation_space, agent.action_space, (4,))
    by_hand.set_weights(agent.get_weights())
    assert by_hand.image_parts == [0]


@pytest.mark.parametrize(
    ("algo", "shape", "high", "settings"),
    [
        ("a2c", (1, 36, 36), 310.0, {}),
        ("sac", (1, 36, 36), 10, {"warmup_steps": 2, "batch_size": 2, "memory_size": 9}),
        ("a2c", (64, 64), 255, {}),
        ("ppo", (2, 40, 40, 3), 1.0, {"recurrent": True, "rollout_steps": 4, "epochs": 1}),
        ("td3", (40, 40), 1.0, {"warmup_steps": 2, "batch_size": 2, "memory_size": 9}),
    ],
)
def test_a_run_gives_such_an_image_a_cnn(tmp_path, caplog, algo, shape, high, settings):
    options = {"env_kwargs": {"shape": shape, "high": high}, "num_envs": 1, "steps": 4, **settings}
    agent = train(algo, Pictures, tmp_path, normalize_obs=True, **options)
    assert has_cnn(agent)
    assert agent.state_dict()["observations"] == {}
    assert has_cnn(parl_algos.load(tmp_path))
    assert not caplog.text


def test_a_very_large_flattened_input_warns(tmp_path, caplog):
    agent = train("a2c", lambda: Pictures((84 * 84,)), tmp_path, steps=1, num_envs=1)
    assert not has_cnn(agent)
    assert "7056 numbers of each observation are flattened" in caplog.text


def test_a_run_that_was_stored_with_a_flattened_image_goes_on_so(tmp_path):
    run_dir = shutil.copytree(FIXTURES / "runs-v1" / "flat-image", tmp_path / "run")
    assert size(parl_algos.load(run_dir)) == pytest.approx(82.8653, abs=1e-3)
    for _ in range(2):  # The second time, it has a config of this release.
        steps = json.loads((run_dir / "config.json").read_text())["steps"] + 10
        agent = train("a2c", Pictures, run_dir, resume=True, steps=steps)
    assert size(agent) == pytest.approx(82.8960, abs=1e-3)
    options = {"init_from": run_dir, "hidden_sizes": 1, "steps": 1}
    assert not has_cnn(train("a2c", Pictures, tmp_path / "next", **options))


@pytest.mark.parametrize("env_kwargs", [{"grayscale": False}, {"grayscale": False, "stack_num": 1}])
def test_atari_in_colour_gets_a_cnn(tmp_path, env_kwargs):
    assert has_cnn(train("a2c", "pong", tmp_path, env_kwargs=env_kwargs, num_envs=1, steps=5))


def play(name):
    with make_env(name, seed=0) as env:
        env.reset()
        return [env.step(np.array([2 + step % 2]))[0] for step in range(30)][-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "meant", "warns"),
    [
        ("ALE/Pong", "ALE/Pong-v5", False),
        ("ale_py:ALE/Pong", "ALE/Pong-v5", False),
        ("PongNoFrameskip", "PongNoFrameskip-v4", False),
        ("PongDeterministic-v4", "PongNoFrameskip-v4", False),
        ("PongDeterministic-v0", "PongNoFrameskip-v0", False),
        ("Pong-v4", "PongNoFrameskip-v4", True),
        ("Pong-v0", "PongNoFrameskip-v0", True),
    ],
)
def test_an_atari_id_plays_what_it_means(caplog, name, meant, warns):
    assert_array_equal(play(name), play(meant))
    assert (f"played as {meant}, with a fixed frame skip of 4" in caplog.text) == warns
    assert not np.array_equal(play("ALE/Pong-v5"), play("pong"))


@pytest.mark.slow
def test_raw_screens_warn_and_an_older_run_on_them_goes_on(tmp_path, caplog):
    train("a2c", lambda: gymnasium.make("ALE/Pong-v5"), tmp_path, num_envs=1, steps=5)
    assert "single raw screens" in caplog.text
    # Such a run is too large for a fixture, so this one is made to look as those did.
    config = json.loads((tmp_path / "config.json").read_text())
    del config["run_id"], config["code_values"]
    config |= {"format_version": 1, "env": "ALE/Pong"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.warns(UserWarning, match="latest versioned"):
        agent = train("a2c", "ALE/Pong", tmp_path, resume=True)
        scores = parl_algos.evaluate(agent, "ALE/Pong", 1, env_kwargs={"max_episode_steps": 3})
    assert agent.observation_space.shape == (210, 160, 3)
    assert scores["lengths"] == [3]
