import sys

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal
from PIL import Image, ImageSequence

from parl_algos import evaluate
from parl_algos.data import load_dataset
from parl_algos.env import make_env
from parl_algos.errors import InputError, MissingPackageError
from parl_algos.run import evaluation, watchers


class Counter(gymnasium.Env):
    """Counts its steps, shows the count as a grey level, and pays the action."""

    observation_space = spaces.Dict(count=spaces.Discrete(99), length=spaces.Discrete(99))
    action_space = spaces.Box(-5, 5, (1,))

    def __init__(self, length=None, fps=10):
        self.fixed, self.metadata = length, {"render_modes": ["rgb_array"], "render_fps": fps}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.length = 0, self.fixed or int(self.np_random.integers(2, 7))
        return {"count": 0, "length": self.length}, {}

    def step(self, action):
        self.count += 1
        over, odd = self.count == self.length, self.length % 2 == 1
        obs = {"count": self.count, "length": self.length}
        return obs, float(action[0]), over and odd, over and not odd, {}

    def render(self):
        return np.full((15, 21, 3), 20 * self.count, np.uint8)


class Policy:
    def __init__(self, choose=lambda obs: [obs["count"] / 2]):
        self.predict = self.sample = choose


def gif(path):
    with Image.open(path) as image:
        pairs = [
            (np.array(frame.convert("RGB")), frame.info["duration"])
            for frame in ImageSequence.Iterator(image)
        ]
    return np.array([frame for frame, _ in pairs]), [duration for _, duration in pairs]


def test_a_gif_shows_the_first_episode_only_and_in_real_time(tmp_path):
    options = {"length": 7, "fps": 15}
    evaluate(Policy(), Counter, 20, env_kwargs=options, video=tmp_path / "new" / "a.gif")
    frames, durations = gif(tmp_path / "new" / "a.gif")
    assert frames.shape == (6, 15, 21, 3)
    assert frames[:, 0, 0, 0].tolist() == [20, 40, 60, 80, 100, 120]
    assert durations == [70, 60, 70, 70, 60, 70]


def test_a_fast_or_long_episode_skips_frames_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(watchers, "_GIF_FRAMES", 4)
    evaluate(Policy(), Counter, 1, env_kwargs={"length": 12, "fps": 50}, video=tmp_path / "a.gif")
    frames, durations = gif(tmp_path / "a.gif")
    assert (frames[:, 0, 0, 0].tolist(), durations) == ([20, 100, 180], [80, 80, 80])


def test_an_episode_of_one_step_gives_one_frame(tmp_path):
    evaluate(Policy(), Counter, 1, env_kwargs={"length": 1}, video=tmp_path / "a.gif")
    assert gif(tmp_path / "a.gif")[1] == [100]


def test_an_mp4_has_every_frame_even_with_odd_sides(tmp_path, capfd):
    evaluate(Policy(), Counter, 2, env_kwargs={"length": 5}, video=tmp_path / "a.mp4")
    about, *frames = imageio_ffmpeg.read_frames(str(tmp_path / "a.mp4"))
    assert (about["size"], about["fps"]) == ((22, 16), 10)
    assert_allclose([np.frombuffer(f, np.uint8).mean() for f in frames], [20, 40, 60, 80], atol=4)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("env", "options", "action", "size"),
    [
        ("Pendulum-v1", {}, [2.0], (250, 250)),
        ("pong", {"max_num_frames_per_episode": 600}, 2, (210, 160)),
    ],
)
def test_real_tasks_give_small_moving_gifs(tmp_path, env, options, action, size):
    evaluate(Policy(lambda _: action), env, 1, env_kwargs=options, video=tmp_path / "a.gif")
    frames, _ = gif(tmp_path / "a.gif")
    assert frames.shape[1:3] == size and len(frames) > 50
    assert (tmp_path / "a.gif").stat().st_size < 2000 * len(frames)


def test_a_recording_holds_the_scored_episodes_whole_and_in_order(tmp_path):
    scores = evaluate(Policy(), Counter, 20, record=tmp_path / "a.npz")
    rows, lengths = load_dataset(tmp_path / "a.npz"), scores["lengths"]
    count, length = np.concatenate([np.arange(n) for n in lengths]), np.repeat(lengths, lengths)
    assert len(lengths) == 20 and len(set(lengths)) > 2
    assert_equal(rows.obs, {"count": count, "length": length})
    assert_equal(rows.next_obs, {"count": count + 1, "length": length})
    assert_equal(rows.action, count[:, None] / 2)
    assert_equal(rows.reward, count / 2)
    assert_equal(rows.last, count + 1 == length)
    assert_equal(rows.discount == 0, (count + 1 == length) & (length % 2 == 1))


def test_an_episode_that_was_cut_ends_in_the_recording_and_bootstraps(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 2)
    evaluate(Policy(), Counter, 2, env_kwargs={"length": 9}, record=tmp_path / "a.npz")
    rows = load_dataset(tmp_path / "a.npz")
    assert (rows.last.tolist(), rows.discount.tolist()) == ([False, True] * 2, [1] * 4)


@pytest.mark.parametrize("video", ["a.gif", "a.mp4"])
def test_an_interrupted_evaluation_leaves_earlier_files(tmp_path, video):
    def choose(obs):
        if obs["count"] == 1:
            raise KeyboardInterrupt
        return [0.0]

    for name in (video, "a.npz"):
        (tmp_path / name).write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        evaluate(Policy(choose), Counter, 1, video=tmp_path / video, record=tmp_path / "a.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"] * 2


def test_bad_outputs_are_refused_before_any_step(tmp_path, monkeypatch):
    policy = Policy(lambda _: pytest.fail("it played"))
    (tmp_path / "file").touch()
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    for option, name, error, message in [
        ("video", "a.avi", InputError, r"video must end in \.gif or \.mp4"),
        ("video", "a.mp4", MissingPackageError, r"\[video\]"),
        ("record", "a.csv", InputError, r"record must end in \.npz"),
        ("record", "file/a.npz", InputError, "is a file"),
    ]:
        with pytest.raises(error, match=message):
            evaluate(policy, Counter, **{option: tmp_path / name})


@pytest.mark.filterwarnings("ignore:.*render")
def test_an_environment_that_was_made_without_rendering_is_refused(tmp_path):
    with pytest.raises(InputError, match="render=True"):
        evaluate(Policy(lambda _: 0), make_env("CartPole-v1"), video=tmp_path / "a.gif")
