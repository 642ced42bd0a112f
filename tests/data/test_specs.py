import types

import numpy as np
import pytest
from gymnasium import spaces

from parl_algos._base import machine
from parl_algos.data import (
    ArraySpec,
    BoundedArraySpec,
    Trajectory,
    Transition,
    sample_spec,
    spec_from_dataset,
    spec_from_space,
)
from parl_algos.errors import InputError, InputTypeError

BOX = spaces.Box(np.float32([0, -np.inf, 2, -np.inf]), np.float32([1, -3, np.inf, np.inf]))
SPACE = spaces.Dict(
    box=BOX,
    image=spaces.Box(0, 255, (2, 2), np.uint8),
    rest=spaces.Tuple(
        [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(3)]
    ),
)


def test_spaces_keep_their_shapes_dtypes_and_bounds():
    assert spec_from_space(SPACE) == {
        "box": BoundedArraySpec(4, np.float32, BOX.low, BOX.high),
        "image": BoundedArraySpec((2, 2), np.uint8),
        "rest": (
            BoundedArraySpec((), np.int64, -1, 1),
            BoundedArraySpec(2, np.int64, 0, [1, 4]),
            BoundedArraySpec(3, np.int8, 0, 1),
        ),
    }


def test_specs_differ_by_shape_dtype_or_bounds():
    specs = [ArraySpec(1), ArraySpec(()), ArraySpec(1, int), BoundedArraySpec(1, maximum=1)]
    assert len({*specs, BoundedArraySpec(1, maximum=2), ArraySpec([1], "float32", "name")}) == 5


@pytest.mark.parametrize("seed", range(20))
def test_random_data_lies_in_the_space(seed):
    data = sample_spec(spec_from_space(SPACE), seed=seed)
    assert data in SPACE
    np.testing.assert_equal(sample_spec(spec_from_space(SPACE), seed=seed), data)


def test_random_data_has_the_outer_axes_and_reaches_both_bounds():
    spec = (BoundedArraySpec((), np.int32, -1, 1), ArraySpec(3, bool), ArraySpec((), np.uint64))
    whole, flags, large = sample_spec(spec, (20, 5), seed=0)
    assert (whole.shape, whole.dtype, set(whole.ravel())) == ((20, 5), np.int32, {-1, 0, 1})
    assert (flags.shape, flags.dtype, large.dtype) == ((20, 5, 3), bool, np.uint64)
    widest = np.finfo(np.float64).max
    assert np.isfinite(sample_spec(BoundedArraySpec(9, float, -widest, widest), seed=0)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ArraySpec((-1,)), InputError, "shape"),
        (lambda: ArraySpec(2, object), InputTypeError, "dtype"),
        (lambda: ArraySpec(2, "real"), InputTypeError, "dtype"),
        (lambda: BoundedArraySpec(2, float, 1, 0), InputError, "at most"),
        (lambda: BoundedArraySpec(2, float, [0, 0, 0], 1), InputError, "minimum must fit"),
        (lambda: BoundedArraySpec(2, np.uint8, 0, 256), InputError, "maximum must fit"),
        (lambda: spec_from_space(spaces.Text(4)), InputTypeError, "Text"),
        (lambda: sample_spec({"a": 3}), InputTypeError, "spec.a"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_episode_dicts_specs_keep_its_shapes():
    episodes = {
        "states": np.zeros((5, 3)),
        "actions": np.zeros(5, np.int64),
        "rewards": np.zeros((5, 1), np.float32),
        "discounts": np.ones(5, np.float32),
    }
    steps, transition = spec_from_dataset(episodes), spec_from_dataset(episodes, as_transition=True)
    assert (type(steps), type(transition)) == (Trajectory, Transition)
    assert steps.reward == transition.next_time_step.reward == ArraySpec(1, np.float32)
    assert steps.observation == transition.time_step.observation == ArraySpec(3, np.float64)
    assert steps.action == transition.action_step.action == ArraySpec((), np.int64)


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/jobs/one", "jobs/memory.max"), ("4:memory:/unseen", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(membership, limit_file, tmp_path, monkeypatch):
    files = {"cgroup": f"1:cpu:/\n{membership}", limit_file: "3000000000\n", "memory.max": "max"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=10**12))
    machine.check_fits_in_ram("it", 1000, "shrink it")
    with pytest.raises(InputError, match=r"it needs 4\.0 GB of RAM.*shrink it"):
        machine.check_fits_in_ram("it", 4 * 10**9, "shrink it")


@pytest.mark.parametrize(("quota", "cores"), [("350000", 3), ("50000", 1), ("max", None)])
def test_the_cpu_quota_of_an_outer_cgroup_counts(quota, cores, tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "cgroup").write_text("0::/job")
    (tmp_path / "job" / "cpu.max").write_text("max 100000\n")
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    assert machine.core_limit() == cores
