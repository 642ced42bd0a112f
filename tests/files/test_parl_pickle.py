import collections
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from parl_algos.core.parl_pickle import is_pickle, load_parl_weights
from parl_algos.errors import DamagedFileError, InputError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "parl-2.2.1-linear.ckpt"


def dump(tmp_path, value, protocol=4):
    path = tmp_path / "model.ckpt"
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def test_opens_a_file_that_parl_saved():
    weights = load_parl_weights(FIXTURE)
    assert is_pickle(FIXTURE)
    assert list(weights) == ["fc.weight", "fc.bias"]
    assert_array_equal(weights["fc.weight"], np.float32([[0, 1, 2], [3, 4, 5]]), strict=True)
    assert_array_equal(weights["fc.bias"], np.float32([-1, 0, 1]), strict=True)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_protocol_and_layout_comes_back(tmp_path, protocol):
    saved = collections.OrderedDict(
        fortran=np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        big_endian=np.array([1.5, -2], ">f4"),
        count=np.array(7),
        empty=np.zeros((0, 3), np.float16),
        mask=np.array([True, False]),
    )
    path = dump(tmp_path, saved, protocol)
    weights = load_parl_weights(path)
    assert is_pickle(path) and list(weights) == list(saved)
    for name, array in saved.items():
        assert_array_equal(weights[name], array.astype(array.dtype.name), strict=True)
        assert weights[name].flags.writeable


def test_numpy_1_names_and_paddles_other_spellings(tmp_path):
    class Tensor:
        def __reduce__(self):
            return tuple, (("linear_0.b_0", np.ones(2)),)

    saved = {
        "w@@.0": np.arange(4.0),
        "w@@.1": np.arange(4.0, 6.0),
        "b": Tensor(),
        "UnpackBigParamInfor@@": {"w": {"OriginShape": (2, 3), "slices": ["w@@.0", "w@@.1"]}},
    }
    path = dump(tmp_path, saved, protocol=2)
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    weights = {name: array.tolist() for name, array in load_parl_weights(path).items()}
    assert weights == {"b": [1, 1], "w": [[0, 1, 2], [3, 4, 5]]}


@pytest.mark.parametrize("key", ["w", "StructuredToParameterName@@"])
def test_a_call_in_the_file_is_refused_and_not_made(tmp_path, key):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(DamagedFileError, match=r"names \w+\.mkdir"):
        load_parl_weights(dump(tmp_path, {key: MakesAFolder()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "value",
    [[np.ones(1)], {"w": np.array([None])}, {"w": np.array(["a"])}, {"w": 1.0}, {3: np.ones(1)}],
    ids=["list", "objects", "text", "number", "unnamed"],
)
def test_anything_but_named_arrays_of_numbers_is_refused(tmp_path, value):
    with pytest.raises(DamagedFileError, match="refused"):
        load_parl_weights(dump(tmp_path, value))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole, path = FIXTURE.read_bytes(), tmp_path / "cut.ckpt"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(DamagedFileError, match=r"cut\.ckpt"):
            load_parl_weights(path)


def test_a_safetensors_header_that_starts_like_a_pickle_is_not_one(tmp_path):
    path = tmp_path / "state"
    path.write_bytes((0x0480).to_bytes(8, "little") + b"{}".ljust(0x0480))
    assert not is_pickle(path)


def test_a_missing_file(tmp_path):
    assert not is_pickle(tmp_path / "absent") and not is_pickle(tmp_path)
    with pytest.raises(InputError, match="no file"):
        load_parl_weights(tmp_path / "absent")
