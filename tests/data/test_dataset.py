import copy
import json
import pickle
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_equal

from parl_algos.data import ArraySpec, Experience, load_dataset, save_dataset
from parl_algos.data.dataset import check_fits
from parl_algos.errors import DamagedFileError, InputError, MissingPackageError, UserError
from tests.memory.oracle import same

# Three episodes: rows 0 to 1 terminate, 2 to 4 meet a time limit, 5 to 6 are unfinished.
STATES = np.arange(7, dtype=np.float32)[:, None].repeat(2, axis=1)
SHARED = {"actions": STATES[:, :1] - 3, "rewards": STATES[:, 0] * 10}
EPISODES = {
    "states": STATES,
    **SHARED,
    "discounts": np.float32([1, 0, 1, 1, 1, 1, 1]),
    "episode_start_index": np.array([0, 2, 5]),
}
D4RL = {
    "observations": STATES,
    **SHARED,
    "terminals": np.arange(7) == 1,
    "timeouts": np.arange(7) == 4,
}
RIGHT = Experience(
    obs=STATES[[0, 1, 2, 3, 5]],
    action=np.float32([[-3], [-2], [-1], [0], [2]]),
    reward=np.float32([0, 10, 20, 30, 50]),
    discount=np.float32([1, 0, 1, 1, 1]),
    next_obs=STATES[[1, 1, 3, 4, 6]],
    last=np.array([False, True, False, True, True]),
)


def write_hdf5(path, **columns):
    with h5py.File(path, "w") as file:
        for name, column in columns.items():
            file[name] = column


@pytest.fixture(params=["dict", "data.npz", "packed.npz", "data.hdf5"])
def store(request, tmp_path):
    writers = {"data.npz": np.savez, "packed.npz": np.savez_compressed, "data.hdf5": write_hdf5}

    def store(columns):
        if request.param == "dict":
            return columns
        writers[request.param](tmp_path / request.param, **columns)
        return tmp_path / request.param

    return store


@pytest.mark.parametrize("columns", [EPISODES, D4RL], ids=["episodes", "d4rl"])
@pytest.mark.parametrize(
    "untidy",
    [
        lambda column: column,
        lambda column: column.reshape(len(column), -1),
        lambda column: column.astype(np.float64),
        lambda column: np.asfortranarray(column.astype(">f4")),
    ],
    ids=["clean", "columns", "float64", "big-endian"],
)
def test_untidy_files_give_the_rows_of_a_clean_one(store, columns, untidy):
    columns = {name: untidy(column) for name, column in columns.items()}
    assert same(load_dataset(store({**columns, "infos/qpos": np.full(3, np.nan)})), RIGHT)


def test_lists_nests_and_an_open_npz_are_taken(tmp_path):
    assert same(load_dataset({name: column.tolist() for name, column in D4RL.items()}), RIGHT)
    nested = load_dataset({**EPISODES, "states": {"a": (STATES,)}})
    assert_equal(nested.next_obs, {"a": (RIGHT.next_obs,)})
    np.savez(tmp_path / "data", **EPISODES)
    with np.load(tmp_path / "data.npz") as opened:
        assert same(load_dataset(opened), RIGHT)


@pytest.mark.parametrize("marked", [True, False])
def test_next_observations_keep_every_row(store, marked):
    following = np.float32([1, -1, 3, 4, -4, 6, 7])[:, None].repeat(2, axis=1)
    columns = {**D4RL, "next_observations": following}
    rows = load_dataset(store({k: v for k, v in columns.items() if marked or k != "timeouts"}))
    assert_equal(rows.next_obs, following)
    assert rows.discount.tolist() == [1, 0, 1, 1, 1, 1, 1]
    assert rows.last.tolist() == [0, 1, 0, 0, 1, 0, 1]


def test_a_row_that_terminated_and_timed_out_is_kept():
    assert same(load_dataset({**D4RL, "timeouts": D4RL["timeouts"] | D4RL["terminals"]}), RIGHT)


def test_shift_and_clipping_leave_the_source_alone():
    source = copy.deepcopy({**D4RL, "next_observations": STATES + 1})
    before = copy.deepcopy(source)
    rows = load_dataset(source, reward_shift=-0.5, action_clipping=(-1, [1.5]))
    assert same(rows.reward, np.float32([-0.5, 9.5, 19.5, 29.5, 39.5, 49.5, 59.5]))
    assert same(rows.action[:, 0], np.float32([-1, -1, -1, 0, 1, 1.5, 1.5]))
    rows.obs[:] = 99
    assert_equal(source, before)


@pytest.mark.parametrize("limits", [1, (1, -1), (0, [1, 2]), (0, np.nan), "ab"])
def test_bad_clipping_is_named(limits):
    with pytest.raises(InputError, match="action_clipping"):
        load_dataset(D4RL, action_clipping=limits)


@pytest.mark.parametrize(
    ("columns", "change", "message"),
    [
        (EPISODES, {"discounts": None}, "'discounts' is missing"),
        (EPISODES, {"states": None, "state": STATES}, "'states' is missing.*called 'state'"),
        (EPISODES, {"discounts": np.full(7, 2)}, r"discounts must lie in \[0, 1\]"),
        (EPISODES, {"episode_start_index": [0, 5, 2]}, "episode_start_index must hold rising"),
        (EPISODES, {"episode_start_index": [0, 9]}, "episode_start_index must hold rising"),
        (D4RL, {"observations": None}, "'observations' is missing"),
        (D4RL, {"terminals": None}, "'terminals' is missing"),
        (D4RL, {"observations": STATES[:6]}, "observations has 6 rows, but actions has 7"),
        (D4RL, {"rewards": np.where(D4RL["timeouts"], np.nan, 0)}, r"rewards .*NaN at index \[4\]"),
        (D4RL, {"rewards": STATES}, "rewards must have shape"),
        (D4RL, {"rewards": 1.0}, "rewards must have a row for each step"),
        (D4RL, {"actions": np.array([b"left"] * 7)}, "actions must be a number"),
        (D4RL, {"terminals": np.full(7, 0.5)}, "terminals must hold 0 or 1"),
        (D4RL, {"next_observations": np.ones((7, 3))}, "next_observations must have shape"),
        (D4RL, {name: column[:0] for name, column in D4RL.items()}, "has no rows"),
        (D4RL, {"terminals": np.zeros(7), "timeouts": np.ones(7)}, "no row has a successor"),
    ],
)
def test_faults_name_the_file_and_the_column(store, columns, change, message):
    source = store({key: value for key, value in (columns | change).items() if value is not None})
    with pytest.raises(UserError, match=message) as caught:
        load_dataset(source)
    assert str(caught.value).startswith("the data set" if isinstance(source, dict) else str(source))


@pytest.mark.parametrize("store", ["data.npz", "packed.npz", "data.hdf5"], indirect=True)
def test_a_file_cut_anywhere_is_named(store):
    path = store(D4RL)
    data = path.read_bytes()
    for length in range(0, len(data), 37):
        path.write_bytes(data[:length])
        with pytest.raises(DamagedFileError, match=path.name):
            load_dataset(path)


@pytest.mark.parametrize("store", ["data.npz", "packed.npz"], indirect=True)
def test_an_altered_npz_is_not_misread(store):
    path = store(EPISODES)
    data = path.read_bytes()
    for place in range(0, len(data), 3):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x11]) + data[place + 1 :])
        try:
            rows = load_dataset(path)
        except UserError:
            continue
        assert same(rows, RIGHT)


def test_more_data_than_ram_is_refused_unread(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**13, 2)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("states.npy", "w") as f:
        np.lib.format.write_array_header_1_0(f, header)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("states", (10**13, 2), "f4", chunks=(10, 2))
    for name in ("a.npz", "a.h5"):
        with pytest.raises(InputError, match=f"{name}.*states.*GB of RAM"):
            load_dataset(tmp_path / name)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickle_is_run(tmp_path):
    trap = np.array([Trap(tmp_path / "ran")] * 7)
    np.savez(tmp_path / "extra.npz", **D4RL, infos=trap)
    assert same(load_dataset(tmp_path / "extra.npz"), RIGHT)
    np.savez(tmp_path / "column.npz", **{**D4RL, "rewards": trap})
    with pytest.raises(InputError, match="rewards holds pickled"):
        load_dataset(tmp_path / "column.npz")
    (tmp_path / "data.pkl").write_bytes(pickle.dumps(trap))
    with pytest.raises(DamagedFileError, match=r"not an \.npz or HDF5"):
        load_dataset(tmp_path / "data.pkl")
    assert not (tmp_path / "ran").exists()


def test_hdf5_is_not_followed_into_other_files(tmp_path):
    write_hdf5(tmp_path / "other.h5", **D4RL)
    link = h5py.ExternalLink(tmp_path / "other.h5", "rewards")
    write_hdf5(tmp_path / "data.h5", **{**D4RL, "rewards": link})
    with pytest.raises(InputError, match="rewards is a link"):
        load_dataset(tmp_path / "data.h5")


def test_a_missing_file_or_package_is_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="absent: there is no such file"):
        load_dataset(tmp_path / "absent")
    write_hdf5(tmp_path / "data.h5", **D4RL)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(MissingPackageError, match=r"\[data\]"):
        load_dataset(tmp_path / "data.h5")


def test_what_is_saved_comes_back_exactly(tmp_path):
    obs = {"a/b": RIGHT.obs / np.float64(3), "file": (np.arange(5, dtype=np.uint8), RIGHT.last)}
    rows = RIGHT._replace(obs=obs, next_obs=obs, discount=RIGHT.discount / 2, extras={"x": obs})
    save_dataset(tmp_path / "any name", rows)
    found = load_dataset(tmp_path / "any name")
    assert same(found, rows)
    assert_equal(found, rows)


def test_a_bad_experience_does_not_replace_the_file(tmp_path):
    save_dataset(tmp_path / "data.npz", RIGHT)
    with pytest.raises(InputError, match="action has 2 rows"):
        save_dataset(tmp_path / "data.npz", RIGHT._replace(action=RIGHT.action[:2]))
    assert same(load_dataset(tmp_path / "data.npz"), RIGHT)


def test_version_1_still_opens_and_a_later_one_asks_for_an_upgrade(tmp_path):
    rows = load_dataset(Path(__file__).parents[1] / "fixtures/memory-dataset-v1.npz")
    obs, following = ({"goal": [7, 7, 8], "pose": (np.c_[x],)} for x in ([0, 1, 5], [1, 2, 6]))
    assert_equal(rows, (obs, [0, 1, 0], [1, 2, 3], [1, 1, 0], following, [0, 1, 1], ()))
    np.savez(tmp_path / "later.npz", parl_algos_dataset=json.dumps({"version": 3}))
    with pytest.raises(InputError, match=r"version 3.*upgrade"):
        load_dataset(tmp_path / "later.npz")


def test_sizes_are_checked_against_the_environment():
    fitted = check_fits(RIGHT, ArraySpec(2), ArraySpec((), np.int64), "data.npz")
    assert same(fitted.action, np.int64([-3, -2, -1, 0, 2]))
    for obs_spec, action_spec, message in [
        (ArraySpec(3), ArraySpec(1), r"observations have shape \(2,\), and the .* \(3,\)"),
        (ArraySpec(2), ArraySpec(4), "actions have shape"),
        ({"a": ArraySpec(2)}, ArraySpec(1), "observations must be a dict"),
    ]:
        with pytest.raises(InputError, match=f"data.npz does not fit.*{message}"):
            check_fits(RIGHT, obs_spec, action_spec, "data.npz")
