import csv
import socket
from pathlib import Path

import numpy as np
import paddle
import psutil
import pytest
from numpy.testing import assert_array_equal

import parl_algos as parl
from parl_algos import utils
from parl_algos.errors import InputError, InputTypeError
from parl_algos.utils import time_stat


def test_gae_by_hand():
    # Errors 1 + 0.5 * 4 - 2 = 1 and 3 + 0.5 * 10 - 4 = 4; the trace decays by 0.25.
    advantages = utils.calc_gae(
        [1, 3], [np.float32([2]), np.float32([4])], np.ones(1) * 10, 0.5, 0.5
    )
    assert_array_equal(advantages, np.float64([2, 4]), strict=True)
    assert utils.calc_discount_sum_rewards((1, 2, 4), 0.5).tolist() == [3, 4, 4]
    assert utils.calc_discount_sum_rewards([], 0.5).shape == (0,)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (([1, 2], [1], 0), "values must have the shape"),
        (([[1, 2]], [1], 0), r"rewards must have the shape \[T\]"),
        (([1], [1], [0, 0]), "next_value must be one number"),
    ],
)
def test_gae_refuses_shapes_that_would_broadcast(args, words):
    with pytest.raises(InputError, match=words):
        utils.calc_gae(*args, 0.9, 0.9)


def test_schedulers():
    linear = utils.LinearDecayScheduler(2.0, 1e1)
    assert [linear.step(np.int64(5)) for _ in range(3)] == [1, 0, 0]
    pieces = [(0, "a"), (2, "b"), (5, "c"), (6, "d")]
    piecewise, resumed = utils.PiecewiseScheduler(pieces), utils.PiecewiseScheduler(pieces)
    assert [piecewise.step(), piecewise.step()] == ["a", "b"]
    resumed.load_state_dict(piecewise.state_dict())
    assert resumed.step(4) == "d"  # One long step passes two changes.
    for bad in ([], [(3, 1), (3, 2)], [1, 2]):
        with pytest.raises(InputError, match="rising steps"):
            utils.PiecewiseScheduler(bad)
    with pytest.raises(InputError, match="step_num"):
        linear.step(0)


def test_a_window_keeps_the_latest_values():
    window = utils.WindowStat(2)
    assert (window.mean, window.min, window.max) == (None, None, None)
    for value in (100, np.float32([1]), paddle.to_tensor(4.0)):
        window.add(value)
    assert (window.mean, window.min, window.max, window.count) == (2.5, 1, 4, 3)


def test_blocks_are_timed(monkeypatch):
    timer = utils.TimeStat(5)
    with monkeypatch.context() as patch:
        patch.setattr(time_stat.time, "perf_counter", iter([10, 11, 20, 23]).__next__)
        for _ in range(2):
            with timer:
                pass
    assert (timer.min, timer.mean, timer.max) == (1, 2, 3)


def test_csv_rows_keep_their_columns(tmp_path):
    table = utils.CSVLogger(tmp_path / "result.csv")
    table.log_dict({"loss": 1, "reward": 2})
    table.log_dict({"reward": 4, "loss": 3})
    with pytest.raises(InputError, match="keys"):
        table.log_dict({"loss": 5})
    assert (tmp_path / "result.csv").read_text() == "loss,reward\n1,2\n3,4\n"


def test_a_missing_method_is_named():
    class Plain(paddle.nn.Layer):
        def policy(self, obs):
            return obs

    utils.check_model_method(Plain(), "policy", "Mine")
    utils.check_model_method(paddle.nn.Linear(1, 1), "forward", "Mine")
    for method in ("value", "forward"):
        with pytest.raises(InputTypeError, match=f"Mine needs model.{method}.*Plain"):
            utils.check_model_method(Plain(), method, "Mine")


def test_machine_info_opens_no_socket(monkeypatch):
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr(socket, "gethostbyname", None)
    assert utils.machine_info.get_ip_address() in own | {"127.0.0.1"}


def test_a_gpu_build_without_a_gpu_has_none(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    for count in (0, 2):
        monkeypatch.setattr(paddle.device.cuda, "device_count", lambda count=count: count)
        assert (utils.get_gpu_count(), utils.is_gpu_available()) == (count, count > 0)


def test_names_under_import_as_parl():
    assert parl.utils.ReplayMemory is parl.memory.ReplayMemory
    with pytest.raises(AttributeError, match=r"does not provide parl\.utils\.kill_process"):
        _ = parl.utils.kill_process


def test_text_in_a_csv_file_is_never_a_formula_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r=1", Path("=cmd")]
    harmless = [-1.5, np.float32(-2), -np.inf, "-3e-4", "a=b", "'quoted'", "two\nlines"]
    table = utils.CSVLogger(tmp_path / "notes.csv")
    for value in [*formulas, *harmless]:
        table.log_dict({"=note": value})
    with (tmp_path / "notes.csv").open(newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'=note", *(f"'{text}" for text in formulas), *map(str, harmless)]
