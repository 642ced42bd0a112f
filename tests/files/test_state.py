import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from parl_algos._base.files import atomic_path, remove_partial_files
from parl_algos._base.state_files import load_state, save_state
from parl_algos.errors import DamagedFileError, InputError, InputTypeError

FORMAT = {"kind": "example", "version": 1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=np.float32).reshape(2, 3).T,
        np.arange(10)[::-2],
        np.array(2.5),
        np.zeros((0, 3), np.int32),
        np.array([True, False]),
        np.array([np.nan, -0.0, np.inf], np.float16),
        np.array([2**64 - 1], np.uint64),
    ],
    ids=repr,
)
def test_arrays_keep_their_bits(array, path):
    save_state(path, {"a": array}, **FORMAT)
    found = load_state(path, **FORMAT)["a"]
    assert (found.dtype, found.shape, found.tobytes()) == (
        array.dtype,
        array.shape,
        array.tobytes(),
    )


def test_json_values_survive_and_tuples_become_lists(path):
    state = {"big": 2**127 + 1, "tree": (0.1, {"é": None}, np.int32(3), True), "low": -np.inf}
    save_state(path, state, **FORMAT)
    assert load_state(path, **FORMAT) == {**state, "tree": [0.1, {"é": None}, 3, True]}
    assert load_state(path, only=["big"], **FORMAT) == {"big": 2**127 + 1}


def test_keys_that_spell_the_same_path_stay_apart(path):
    state = {"a/b": np.array([1]), "a": {"b": np.array([2])}}
    save_state(path, state, **FORMAT)
    np.testing.assert_equal(load_state(path, **FORMAT), state)


@pytest.mark.parametrize("value", [object(), {1: 2}, b"bytes"])
def test_what_cannot_be_stored_is_named(value, path):
    with pytest.raises(InputTypeError, match="state/outer/0"):
        save_state(path, {"outer": [value]}, **FORMAT)
    assert not path.exists()


def test_no_cut_or_flipped_bit_is_misread(path):
    state = {"weights": np.arange(3, dtype=np.float32), "step": 7}
    save_state(path, state, **FORMAT)
    data = path.read_bytes()
    for place in range(len(data)):
        path.write_bytes(data[:place])
        with pytest.raises(DamagedFileError, match=path.name):
            load_state(path, **FORMAT)
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        try:
            found = load_state(path, **FORMAT)
        except InputError:
            continue
        np.testing.assert_equal(found, state)


def test_an_absent_foreign_or_newer_file_is_named(path):
    with pytest.raises(InputError, match="no example file"):
        load_state(path, **FORMAT)
    save_state(path, {}, kind="example", version=2)
    with pytest.raises(InputError, match=r"version 2.*upgrade"):
        load_state(path, **FORMAT)
    with pytest.raises(DamagedFileError, match="expected 'parl-algos/other'"):
        load_state(path, kind="other", version=2)
    assert load_state(path, kind="example", version=3) == {}


def test_version_1_still_opens():
    found = load_state(Path(__file__).parents[1] / "fixtures/memory-state-v1.safetensors", **FORMAT)
    np.testing.assert_equal(found, {"weights": [np.array([0, 1, 2])], "step": 7})


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(path):
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_path(path) as scratch:
        scratch.write_text("half")
        raise OSError("the disk is full")
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_killed_write_keeps_the_old_file_and_can_be_swept_up(path):
    path.write_text("old")
    code = (
        "import os, sys; from parl_algos._base.files import atomic_path\n"
        "with atomic_path(sys.argv[1]) as scratch:\n"
        "    scratch.write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    assert path.read_text() == "old"
    assert len(os.listdir(path.parent)) == 2
    remove_partial_files(path.parent)
    assert list(path.parent.iterdir()) == [path]


def test_folders_are_made_and_the_mode_is_that_of_any_new_file(tmp_path):
    save_state(tmp_path / "a/b/state", {}, **FORMAT)
    (tmp_path / "plain").touch()
    assert (tmp_path / "a/b/state").stat().st_mode == (tmp_path / "plain").stat().st_mode
