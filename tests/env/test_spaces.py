import json

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from parl_algos.data.actions import ActionScaler
from parl_algos.data.spaces import space_from_json, space_to_json
from parl_algos.errors import InputError, InputTypeError


def box(low, high, dtype=np.float32):
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


@pytest.mark.parametrize(
    "space",
    [
        box([-np.inf, 0.1], [4.8, np.inf]),
        spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
        spaces.Box(0, 255, (4, 84, 84), np.uint8),
        spaces.Box(0, 2**62 + 1, (), np.int64),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], np.int32, start=[[1, 0]]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
        spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Tuple([box([0], [1])]))]),
    ],
    ids=str,
)
def test_a_space_survives_strict_json(space):
    text = json.dumps(space_to_json(space), allow_nan=False, sort_keys=True)
    back = space_from_json(json.loads(text))
    assert back == space and repr(back) == repr(space) and len(text) < 300


def test_other_spaces_and_broken_descriptions_are_refused():
    with pytest.raises(InputTypeError, match=r"Text.*not supported"):
        space_to_json(spaces.Tuple([spaces.Text(4)]))
    for value in (None, {}, {"type": "Cone"}, {"type": "MultiBinary", "n": -1}):
        with pytest.raises(InputError, match="does not describe a space"):
            space_from_json(value)


def test_each_dimension_is_mapped_by_its_own_bounds():
    scaler = ActionScaler(box([0, -2, 3], [10, 0, 3]))
    assert scaler.bounded
    assert_array_equal(scaler.to_env([0, 0, 0]), np.float32([5, -1, 3]), strict=True)
    assert_array_equal(
        scaler.to_env([[1.0000001, -7, 1], [-0.5, 1, 0]]), [[10, -2, 3], [2.5, 0, 3]]
    )
    assert_array_equal(scaler.from_env([2.5, 0, 3]), np.float32([-0.5, 1, 0]), strict=True)


def test_a_dimension_without_two_bounds_is_clipped_and_not_scaled():
    largest = np.finfo(np.float32).max
    scaler = ActionScaler(box([0, -np.inf, -largest, 0], [np.inf, np.inf, largest, 4]))
    assert not scaler.bounded
    assert_array_equal([scaler.center, scaler.half_range], [[0, 0, 0, 2], [1, 1, 1, 2]])
    assert_array_equal(
        scaler.to_env([[-3, -3, -3, -3], [3, 3, 3, 0]]), [[0, -3, -3, 0], [3, 3, 3, 2]]
    )


def test_results_lie_in_the_space_whatever_its_dtype():
    space = box([-0.1], [0.3], np.float64)
    ends = ActionScaler(space).to_env(np.float32([[-1], [1]]))
    assert ends.dtype == np.float64 and all(end in space for end in ends)
    assert_allclose(ends, [[-0.1], [0.3]], rtol=1e-6)
    assert ActionScaler(box([0], [10], np.int64)).to_env([0.58]).tolist() == [8]


def test_a_wrong_shape_or_space_is_refused():
    with pytest.raises(InputError, match=r"shape \(2,\).*got \(3, 1\)"):
        ActionScaler(box([0, 0], [1, 1])).to_env(np.zeros((3, 1)))
    with pytest.raises(InputTypeError, match="Discrete"):
        ActionScaler(spaces.Discrete(2))
