import json

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from numpy.testing import assert_array_equal

from parl_algos._base.nest import leaves, map_nest
from parl_algos.data import load_dataset
from parl_algos.errors import DamagedFileError, InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IMAGE = spaces.Box(0, 255, (32, 40, 3), np.uint8)
NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (32, 32), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(n + 2) for n in range(11)] + [IMAGE]),
)


class Noise(gym.Env):
    """Episodes of two or three steps, which terminate and time out in turn."""

    action_space = spaces.Discrete(3)

    def __init__(self, space):
        self.observation_space, self.episode = space, 0
        space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        odd = self.episode % 2 == 1
        ends = odd and self.time == 2, self.time == 3
        return self.observation_space.sample(), self.episode + self.time / 4, *ends, {}


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def record(env, steps, **options):
        env.action_space.seed(0)
        episodes = []
        while steps:
            seen, rows = [env.reset(seed=steps)[0]], []
            while steps and not (rows and any(rows[-1][2:])):
                action, steps = env.action_space.sample(), steps - 1
                obs, reward, terminated, truncated, _ = env.step(action)
                seen.append(obs)
                rows.append((action, reward, terminated, truncated))
            columns = [
                map_nest(lambda *parts: np.stack(parts), *seen),
                *map(np.array, zip(*rows, strict=True)),
            ]
            names = ("observations", "actions", "rewards", "terminations", "truncations")
            episodes.append(EpisodeBuffer(infos={}, **dict(zip(names, columns, strict=True))))
        options |= {"observation_space": env.observation_space, "action_space": env.action_space}
        dataset = minari.create_dataset_from_buffers("test/noise-v0", episodes, **options)
        return tmp_path / "test/noise-v0", dataset

    return record


@pytest.mark.parametrize(
    ("make", "steps", "options"),
    [
        (lambda: gym.make("Pendulum-v1", max_episode_steps=3), 38, {}),
        (lambda: Noise(IMAGE), 7, {}),
        (lambda: Noise(IMAGE), 7, {"jpeg_encoding": False}),
        (lambda: Noise(NESTED), 6, {}),
    ],
    ids=["thirteen episodes", "jpeg", "raw images", "nested"],
)
def test_rows_match_what_minari_reads(record, make, steps, options):
    if options:
        pytest.importorskip("minari", "0.5.4", "earlier releases always store images as JPEG")
    folder, dataset = record(make(), steps, **options)
    episodes = [
        (
            map_nest(lambda leaf: leaf[:-1], episode.observations),
            episode.actions,
            episode.rewards.astype(np.float32),
            1 - episode.terminations,
            map_nest(lambda leaf: leaf[1:], episode.observations),
            np.arange(len(episode)) == len(episode) - 1,
        )
        for episode in dataset
    ]
    right = map_nest(lambda *parts: np.concatenate(parts), *episodes)
    assert len(right[2]) == steps
    for source in (folder, folder / "data", folder / "data/main_data.hdf5"):
        for found, due in zip(leaves(load_dataset(source)), leaves(right), strict=True):
            assert_array_equal(found, due)


def edit_metadata(folder, **changes):
    path = folder / "data/metadata.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_the_environment_that_the_file_names_is_not_imported(record, tmp_path, monkeypatch):
    folder, _ = record(gym.make("Pendulum-v1"), 3)
    (tmp_path / "named_by_the_file.py").write_text("raise SystemExit('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = json.dumps({"id": "Trap-v0", "entry_point": "named_by_the_file:Env"})
    edit_metadata(folder, env_spec=spec, observation_space=None)
    assert load_dataset(folder).obs.shape == (3, 3)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("rewards", None, "'rewards' is missing; episode_1"),
        ("rewards", [0, np.nan, 0], "episode_1: rewards must be finite"),
        ("observations", np.zeros((3, 32, 40, 3), np.uint8), "episode_1: observations has 3 rows"),
        ("observations", np.zeros((4, 99), np.uint8), "episode_1/observations is damaged"),
        ("actions", np.zeros((3, 2)), "episode_1: actions must have shape"),
    ],
)
def test_faults_name_the_episode_and_the_column(record, column, value, message):
    folder, _ = record(Noise(IMAGE), 5)
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        del file["episode_1"][column]
        if value is not None:
            file["episode_1"][column] = value
    with pytest.raises(InputError, match=f"noise-v0.*{message}"):
        load_dataset(folder)


def test_faults_of_the_folder_are_named(record):
    folder, _ = record(Noise(IMAGE), 5)
    huge = {"type": "Box", "dtype": "uint8", "shape": [10**7, 10**7]}
    edit_metadata(folder, observation_space=json.dumps(huge))
    with pytest.raises(InputError, match=r"observations.*GB of RAM"):
        load_dataset(folder)
    edit_metadata(folder, total_episodes=3)
    with pytest.raises(DamagedFileError, match="3 episodes are declared, and 2"):
        load_dataset(folder)
    (folder / "data/main_data.hdf5").unlink()
    with pytest.raises(InputError, match=r"holds data/main_data\.hdf5"):
        load_dataset(folder)
    edit_metadata(folder, data_format="arrow")
    with pytest.raises(InputError, match="stored as arrow"):
        load_dataset(folder)


def test_masks_in_the_infos_are_read(tmp_path):
    masks = np.array([[1, 0], [0, 1], [1, 1]], np.int8)
    with h5py.File(tmp_path / "main_data.hdf5", "w") as file:
        file["episode_0/observations"] = np.zeros((3, 1))
        file["episode_0/infos/action_mask"] = masks
        for name in ("actions", "rewards", "terminations", "truncations"):
            file[f"episode_0/{name}"] = [0, 1]
    extras = load_dataset(tmp_path).extras
    assert_array_equal(extras["action_mask"], masks[:2])
    assert_array_equal(extras["next_action_mask"], masks[1:])
