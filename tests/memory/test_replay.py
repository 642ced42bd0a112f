import copy
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from parl_algos._base.nest import leaves
from parl_algos.data import ArraySpec, Experience
from parl_algos.errors import InputError, InputTypeError
from parl_algos.memory import ReplayMemory, storage
from tests.memory.oracle import counting, rewards, same


def by_index(memory):
    return memory.sample_batch_by_index(np.arange(len(memory)))


def test_imports_no_paddle():
    code = "import sys, parl_algos.memory; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("obs_dim", "act_dim", "obs_shape", "action", "action_shape", "action_dtype"),
    [
        (3, 2, (3,), [0.5, 1], (2,), np.float32),
        ((2, 3), 0, (2, 3), 7, (), np.int32),
        ([4], 0, (4,), np.array([7.0]), (), np.int32),
        (np.int64(1), 1, (1,), 0.5, (1,), np.float32),
    ],
)
def test_parl_shapes_and_dtypes(obs_dim, act_dim, obs_shape, action, action_shape, action_dtype):
    memory = ReplayMemory(1e6, obs_dim, act_dim)
    memory.append(np.zeros(obs_shape), action, np.array([1.0]), np.ones(obs_shape).tolist(), 1.0)
    assert (memory.max_size, memory.size(), len(memory)) == (1_000_000, 1, 1)
    assert [(part.shape, part.dtype) for part in memory.sample_batch(5)] == [
        ((5, *obs_shape), np.float32),
        ((5, *action_shape), action_dtype),
        ((5,), np.float32),
        ((5, *obs_shape), np.float32),
        ((5,), bool),
    ]


def test_a_new_row_takes_the_index_of_the_oldest():
    memory = ReplayMemory(4, 1, 1)
    memory.extend(counting([1, 2, 3, 4, 5, 6]))
    assert rewards(memory) == [5, 6, 3, 4]


def test_rows_are_copied_in_and_out():
    memory, rows = ReplayMemory(4, 1, 1), counting([1])
    memory.append_step(rows)
    rows.obs[:] = 9
    batch = memory.sample(3, n_step=2, gamma=1)
    assert batch.extras == ()
    for leaf in leaves(batch):
        assert leaf.flags.c_contiguous
        leaf[:] = 0
    assert memory.sample(1).obs == 1


def test_a_time_limit_that_is_only_a_jump_keeps_its_successor():
    memory = ReplayMemory(4, 1, 0, seed=0)
    memory.append([1], 0, 1, [2], 0)
    memory.append([10], 0, 2, [11], 0)
    batch = memory.sample(50, n_step=2, gamma=0.5)
    rows = set(zip(batch.reward, batch.next_obs[:, 0], batch.discount, batch.last, strict=True))
    assert rows == {(1, 2, 1, True), (2, 11, 1, False)}


def test_terminated_and_truncated_at_once_is_terminated():
    memory = ReplayMemory(4, 1, 0)
    memory.append([1], 0, 1, [2], True, True)
    batch = memory.sample(1)
    assert (batch.discount, batch.last) == (0, True)


def test_negative_zero_comes_back_as_it_went_in():
    memory, obs = ReplayMemory(4, 1, 1), np.array([[1.0], [-0.0]], np.float32)
    memory.extend(counting([0, 0])._replace(obs=obs, next_obs=np.zeros((2, 1))))
    assert same(by_index(memory)[0], obs)


@pytest.mark.parametrize(
    ("terminal", "truncated", "discount"),
    [(False, False, 0.25), (False, True, 0.25), (True, False, 0)],
)
def test_three_steps_worked_by_hand(terminal, truncated, discount):
    memory = ReplayMemory(8, 1, 0, seed=0)
    memory.append([0], 0, 1, [1], False)
    memory.append([1], 0, 2, [2], False)
    memory.append([2], 0, 4, [3], terminal, truncated)
    batch = memory.sample(50, n_step=3, gamma=0.5)
    row = batch.obs[:, 0].argmin()
    assert (batch.reward[row], batch.discount[row], batch.next_obs[row]) == (3, discount, 3)
    assert batch.last[row] == (terminal or truncated)


def test_rows_and_windows_are_equally_likely_across_unequal_lanes():
    memory = ReplayMemory(20, 1, 1, seed=0, num_writers=2)
    memory.extend(counting([0, 1]), writer=0)
    memory.extend(counting([2, 3, 4, 5, 6]), writer=1)
    shares = np.bincount(memory.sample(50_000).reward.astype(int)) / 50_000
    assert_allclose(shares, 1 / 7, atol=0.01)
    starts = memory.sample_sequences(50_000, 2).reward[:, 0].astype(int)
    assert_allclose(np.bincount(starts) / 50_000, [0.2, 0, 0.2, 0.2, 0.2, 0.2], atol=0.01)


def test_one_step_of_many_environments():
    memory = ReplayMemory(1000, 1, 1, num_writers=128)
    for step in range(3):
        memory.append_step(counting(np.arange(128) * 10 + step))
    windows = memory.sample_sequences(500, 3).reward
    assert_array_equal(windows % 10, np.tile([0, 1, 2], (500, 1)))
    assert len(memory) == 384


GOOD = {"obs": [1, 2], "act": 1, "reward": 0.0, "next_obs": [3, 4], "terminal": False}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"obs": [1, 2, 3]}, InputError, r"obs must have shape \(2,\), got \(3,\)"),
        ({"obs": 1.0}, InputError, "obs must have shape"),
        ({"obs": ([1, 2], {})}, InputError, "obs must be an array"),
        ({"obs": {"a": 1}}, InputTypeError, "obs must be a number"),
        ({"next_obs": [1, np.nan]}, InputError, r"next_obs must be finite.*NaN at index \[1\]"),
        ({"next_obs": [1, 1e300]}, InputError, "next_obs must be finite as float32"),
        ({"reward": float("nan")}, InputError, "reward must be finite"),
        ({"reward": None}, InputTypeError, "reward must be a number"),
        ({"act": 0.5}, InputError, "action must hold whole numbers"),
        ({"act": 2**40}, InputError, "action must hold whole numbers that fit int32"),
        ({"terminal": 0.5}, InputError, "terminal must hold 0 or 1"),
        ({"terminal": True, "truncated": np.nan}, InputError, "truncated must hold 0 or 1"),
        ({"writer": 1}, InputError, "writer, with num_writers=1,"),
        ({"writer": -1}, InputError, "writer"),
    ],
)
def test_a_bad_row_is_named_and_changes_nothing(change, error, message):
    memory = ReplayMemory(1, 2, 0)
    memory.append(**GOOD)
    before = copy.deepcopy(memory.state_dict())
    with pytest.raises(error, match=message):
        memory.append(**{**GOOD, **change})
    np.testing.assert_equal(memory.state_dict(), before)


@pytest.mark.parametrize("method", ["extend", "append_step"])
@pytest.mark.parametrize(
    ("field", "column"),
    [
        ("next_obs", [[1], [np.nan]]),
        ("discount", [1, 1.5]),
        ("discount", [1, -1e-12]),
        ("last", [0]),
    ],
)
def test_one_bad_row_refuses_the_batch(method, field, column):
    memory = ReplayMemory(4, 1, 1, num_writers=2)
    with pytest.raises(InputError, match=field):
        getattr(memory, method)(counting([1, 2])._replace(**{field: np.array(column)}))
    assert len(memory) == 0


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({}, "obs.a is missing"),
        ({"a": (1,), "b": 1}, "obs.b is not in"),
        ({"a": 1}, "obs.a must be"),
    ],
)
def test_a_wrong_nest_is_named(obs, message):
    memory = ReplayMemory(4, {"a": (ArraySpec(()),)}, 0)
    with pytest.raises(InputTypeError, match=message):
        memory.append(obs, 0, 0, {"a": (1,)}, False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ReplayMemory(0, 1, 1), "max_size"),
        (lambda: ReplayMemory(2.5, 1, 1), "max_size"),
        (lambda: ReplayMemory(2, 0, 1), "obs_dim"),
        (lambda: ReplayMemory(2, {"a": 3}, 1), "obs_dim.a"),
        (lambda: ReplayMemory(2, gym.spaces.Discrete(2), 1), "spec_from_space"),
        (lambda: ReplayMemory(2, 1, 1, num_writers=3), "num_writers"),
        (lambda: ReplayMemory(2, 1, 1, priority_exponent=-1), "priority_exponent"),
        (lambda: ReplayMemory(1e12, 100, 1), r"needs [\d,.]+ GB of RAM"),
        (lambda: ReplayMemory(2, 1, 1).sample(1), "empty"),
        (lambda: ReplayMemory(2, 1, 1, shared=os.name == "posix").sample_batch(1), "empty"),
        (lambda: ReplayMemory(2, 1, 1).sample(0), "batch_size"),
        (lambda: ReplayMemory(2, 1, 1, min_size=2).sample(1), "min_size is 2"),
        (lambda: ReplayMemory(2, 1, 1).sample_batch_by_index([0]), "batch_idx"),
        (lambda: ReplayMemory(2, 1, 1).sample_batch_by_index([0.5]), "integers"),
        (lambda: ReplayMemory(2, 1, 1).append_step(counting([1, 2])), "num_writers=2"),
        (lambda: ReplayMemory(2, 1, 1).extend(tuple(counting([1]))), "must be an Experience"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((InputError, InputTypeError), match=message):
        call()


def test_unused_rows_take_no_ram():
    before = psutil.Process().memory_info().rss
    memory = ReplayMemory(100_000, ArraySpec((4, 84, 84), np.uint8), 0, priority_exponent=1)
    frames = np.ones((4, 84, 84), np.uint8)
    memory.append(frames, 0, 0, frames, False)
    memory.sample(1)
    assert psutil.Process().memory_info().rss - before < 30e6


@pytest.mark.parametrize("at_once", [False, True])
def test_a_stack_costs_one_frame_a_row_however_often_the_ring_wraps(at_once):
    rng = np.random.default_rng(0)
    memory = ReplayMemory(500, ArraySpec((4, 8, 8), np.uint8), 0)
    for _ in range(40):
        frames = rng.integers(256, size=(104, 8, 8), dtype=np.uint8)
        seen = frames[np.arange(101)[:, None] + np.arange(4)]
        if at_once:
            zeros = np.zeros(100)
            memory.extend(Experience(seen[:-1], zeros, zeros, zeros + 1, seen[1:], zeros))
        for step in range(0 if at_once else 100):
            memory.append(seen[step], 0, 0, seen[step + 1], False)
    assert len(memory.state_dict()["lanes"][0]["pools"][0]["frames"]) < 500 + 6 * 4 + 50


def test_rows_that_share_nothing_stop_before_the_ram_runs_out(monkeypatch):
    def refuse(what, needed, remedy):
        raise InputError(what)

    memory, rng = ReplayMemory(50, ArraySpec((4, 256, 256), np.uint8), 0), np.random.default_rng(0)
    monkeypatch.setattr(storage, "check_fits_in_ram", refuse)
    with pytest.raises(InputError, match="share fewer frames"):
        for step in range(50):
            obs, next_obs = rng.integers(256, size=(2, 4, 256, 256), dtype=np.uint8)
            memory.append(obs, 0, step, next_obs, False)
    assert rewards(memory) == list(range(step))


def test_several_steps_ask_for_gamma():
    memory = ReplayMemory(9, 1, 1)
    memory.append([0], [0], 1, [1], False)
    memory.append([1], [0], 4, [2], True)
    with pytest.raises(InputError, match=r"n_step=3 .* needs gamma"):
        memory.sample(4, n_step=3)
    assert set(memory.sample(99).reward) == {1, 4}
    assert set(memory.sample(99, n_step=3, gamma=0.5).reward) == {3, 4}


def test_a_memory_without_a_seed_follows_numpys_global_one():
    def draws(seed):
        memory = ReplayMemory(99, 1, 1)
        memory.extend(counting(range(99)))
        np.random.seed(seed)
        return memory.make_index(20).tolist()

    assert draws(0) == draws(0) != draws(1)
