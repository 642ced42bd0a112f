"""``read_table`` and ``parl-algos dataset``: a log as it was really saved gives the clean rows."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from parl_algos._base.nest import leaves
from parl_algos.cli import main
from parl_algos.data import csv_log, load_dataset, read_table, save_dataset
from parl_algos.errors import InputError, InputTypeError

CLEAN = """\
run,level,flow rate,valve,profit
a,1.5,1200.25,0.5,1
a,2.5,900,0.25,2
a,3.5,-3,0.75,0.5
b,-1,0,1,-1
b,-2,1e3,0,-2
b,-3,7,0.125,0.25
"""
COLUMNS = {"obs": "level,flow rate", "action": "valve", "reward": "profit", "episode": "run"}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def read(tmp_path, text, encoding="utf-8", **columns):
    path = tmp_path / "log.csv"
    path.write_bytes(text.encode(encoding))
    return read_table(path, **{**COLUMNS, **columns})


def assert_same(first, second):
    for ours, theirs in zip(leaves(first), leaves(second), strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_each_row_gets_its_successor_and_an_episodes_last_only_clones(tmp_path):
    rows = read(tmp_path, CLEAN)
    assert rows.obs.dtype == rows.action.dtype == np.float32
    assert rows.obs[:, 0].tolist() == [1.5, 2.5, 3.5, -1, -2, -3]
    assert rows.next_obs[[0, 1, 3, 4], 1].tolist() == [900, -3, 1000, 7]
    assert rows.action.tolist() == [[0.5], [0.25], [0.75], [1], [0], [0.125]]
    assert rows.reward.tolist() == [1, 2, 0.5, -1, -2, 0.25]
    assert rows.discount.tolist() == [1] * 6
    assert np.flatnonzero(rows.last).tolist() == [2, 5]
    assert np.flatnonzero(rows.extras["clone_only"]).tolist() == [2, 5]


def with_lines(change):
    return "".join(f"{change(number, line)}\n" for number, line in enumerate(CLEAN.splitlines()))


def with_last(name, cells):
    return with_lines(lambda number, line: f"{line},{cells[number - 1] if number else name}")


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
LINES = CLEAN.splitlines(keepends=True)
UNTIDY = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace("flow rate", "flow_rate").replace(",", "   "),
    "decimal commas": GERMAN,
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands with a point": GERMAN.replace("1200,25", "1.200,25").replace("1e3", "1.000"),
    "thousands with a comma": CLEAN.replace("1200.25", '"1,200.25"'),
    "a title": f'Line 4: "level" and valve\nExported 2026-01-05,by the historian\n\n{CLEAN}',
    "a title of the names": f"run level flow_rate valve profit of May\n{CLEAN}",
    "empty rows": CLEAN.replace("b,-1", "\n,,,,\n  \nb,-1") + "\n,,,,\n",
    "letter case": CLEAN.replace(LINES[0], "RUN, Level ,Flow_Rate,Valve,PROFIT\n"),
    "dates and text": with_lines(
        lambda n, line: f'2026-01-0{n} 12:00,{line},"ok, no\nfault"' if n else f"time,{line},note"
    ),
    "a separator at each end": CLEAN.replace("\n", ",\n"),
    "a separator after each row": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "a typographic minus": CLEAN.replace("-", "\u2212"),
    "padding": CLEAN.replace(",", " , "),
    "interleaved": "".join(LINES[i] for i in (0, 1, 4, 5, 2, 6, 3)),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_log_gives_the_rows_of_the_clean_one(tmp_path, name):
    assert_same(read(tmp_path, UNTIDY[name]), read(tmp_path, CLEAN))


DAYS = pd.date_range("2026-01-30", periods=6)
TIMES = {
    "ISO": [f"2026-03-02T06:0{minute}:00+01:00" for minute in range(6)],
    "a day first": [f"{day:%d.%m.%Y} 06:00" for day in DAYS],
    "a day first, unseen": [f"0{day}/02/2026" for day in range(1, 7)],
    "a month first": [f"{day.month}/{day.day}/26 6:00 PM" for day in DAYS],
    "a month by name": [f"{day:%d-%b-%y} 06:00:00" for day in DAYS],
    "a clock at midnight": ["23:58", "23:59", "0:00", "0:01", "0:02", "0:03"],
    "a date and a clock": [f"2026-03-02,06:0{minute}" for minute in range(6)],
    "numbers": [str(1_700_000_000 + 60 * minute) for minute in range(6)],
}


@pytest.mark.parametrize("form", TIMES)
@pytest.mark.parametrize("direction", [1, -1])
def test_a_log_with_times_is_read_oldest_first(tmp_path, form, direction):
    header, *lines = with_last("day,clock" if "," in TIMES[form][0] else "Time", TIMES[form]).split(
        "\n"
    )
    assert_same(read(tmp_path, "\n".join([header, *lines[::direction]])), read(tmp_path, CLEAN))


def minutes(*numbers):
    times = pd.Timestamp("2026-03-02") + pd.to_timedelta(numbers, "min")
    return pd.DataFrame({"at": times, "x": np.float32(numbers), "u": 0.5})


@pytest.mark.parametrize("as_index", [False, True])
def test_a_gap_among_even_steps_is_asked_about(as_index):
    table = minutes(*range(20), *range(30, 40))[::-1]
    table = table.set_index("at") if as_index else table
    with pytest.raises(InputError, match=r"a step takes 60 s, but 1 of .* 660.*max_gap=90"):
        read_table(table, "x", "u")
    rows = read_table(table, "x", "u", max_gap=90)
    assert rows.obs[rows.last, 0].tolist() == [19, 39]
    assert read_table(table, "x", "u", time="none").obs[:2, 0].tolist() == [39, 38]


def test_uneven_steps_are_no_gaps_and_shuffled_ones_are_refused():
    assert read_table(minutes(0, 1, 5, 7, 20, 21), "x", "u").last.sum() == 1
    with pytest.raises(InputError, match="not in the order of 'at': 2 of 5 steps go back"):
        read_table(minutes(0, 2, 1, 4, 3, 5), "x", "u")
    table = minutes(*[0, 1, 2] * 4).assign(done=[0, 0, 1] * 4)
    assert read_table(table, "x", "u", terminated="done").last.sum() == 4


def test_columns_that_cannot_be_meant_so_are_refused():
    table = {"x": [1, 2, 3], "u": [4, 5, 6], "e": [0, 0, 0], "done": [0, 1, 1]}
    with pytest.raises(InputError, match="'u' is in both obs and action"):
        read_table(table, "x,u", "u")
    with pytest.raises(InputError, match="'done' stays true after an episode has terminated"):
        read_table(table, "x", "u", episode="e", terminated="done")
    with pytest.raises(InputError, match="max_gap needs a column of times"):
        read_table(table, "x", "u", max_gap=1)


def test_other_encodings_keep_their_episodes_apart(tmp_path):
    text = CLEAN.replace("a,", "Süd,").replace("b,", "Sød,")
    for encoding in ("utf-16", "cp1252"):
        assert_same(read(tmp_path, text, encoding), read(tmp_path, CLEAN))


def test_chunks_do_not_show(tmp_path, monkeypatch):
    whole = read(tmp_path, CLEAN)
    monkeypatch.setattr(csv_log, "_CHUNK_CELLS", 10)
    for name in ("interleaved", "empty rows", "thousands with a point"):
        assert_same(read(tmp_path, UNTIDY[name]), whole)
    with pytest.raises(InputError, match="line 7, column 'valve'"):
        read(tmp_path, CLEAN.replace("0.125", "?"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("900", ""), "line 3, column 'flow rate': the number is missing"),
        (CLEAN.replace("900", "Bad Input"), "line 3, column 'flow rate': .*got 'Bad Input'"),
        (CLEAN.replace("900", "NaN"), "line 3, column 'flow rate': .*got 'NaN'"),
        (CLEAN.replace("900", "inf"), "line 3, column 'flow rate': .*got 'inf'"),
        (CLEAN.replace("900", '"9,00"'), "line 3, column 'flow rate': .*got '9,00'"),
        (GERMAN.replace("900", "9.5"), "line 3, column 'flow rate': .*-12,5, got '9.5'"),
        (UNTIDY["a title"].replace("900", "-"), "line 6, column 'flow rate'"),
        (UNTIDY["dates and text"].replace("900", "n/a"), "line 4, column 'flow rate'"),
        (UNTIDY["dates and text"].replace("a,2.5,900,0.25,2", ",,,,"), "line 4, .* missing"),
        (CLEAN.replace("b,-2", ",-2"), "line 6, column 'run': the episode is missing"),
        (CLEAN.replace("2.5", "2,5"), "line 3: it has more than the header's 5 cells"),
        (CLEAN.replace("valve", "valves"), "no column 'valve', .*Did you mean 'valves'"),
        (CLEAN.replace("profit", "profit,profit"), "2 columns are named 'profit'"),
        (CLEAN + "Total,1.5,3104.25,2.625,0.75\n", "line 8 holds the sums of the rows above"),
        (LINES[0], "no rows below its header"),
        ("".join(LINES[1:]), "needs a header with the columns level"),
        ("", "needs a header"),
        (CLEAN.replace("900", '"900'), "not a table"),
        (
            with_last("note", ["", '"check', "", 'pipe 2"', "", ""]),
            "line 3, column 'note': a quote",
        ),
        (with_last("spare", "777777").replace("900,", ""), "line 3: it has 5 cells, and the .* 6"),
        (CLEAN.replace(",0.", ",low").replace(",1,-1", ",max,-1"), "Give each label a number"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, text, message):
    with pytest.raises(InputError, match=f"log.csv: .*{message}"):
        read(tmp_path, text)


def test_a_number_that_can_be_read_in_two_ways_is_asked_about(tmp_path):
    text = "x;u\n7;0\n1.234;1\n"
    columns = {"obs": "x", "action": "u", "reward": None, "episode": None}
    with pytest.raises(InputError, match=r"line 3, column 'x': '1.234' may have .*decimal=','"):
        read(tmp_path, text, **columns)
    assert read(tmp_path, text, **columns, decimal=",").obs[1, 0] == 1234
    assert read(tmp_path, text, **columns, decimal=".").obs[1, 0] == np.float32(1.234)
    assert read(tmp_path, text.replace(";", ","), **columns).obs[1, 0] == np.float32(1.234)


def test_a_frame_and_a_dict_give_the_same_and_stay_as_they_were(tmp_path):
    rows = read(tmp_path, CLEAN)
    frame = pd.read_csv(tmp_path / "log.csv").set_axis(range(60, 0, -10))
    arrays = {name: column.to_numpy(copy=True) for name, column in frame.items()}
    assert_same(read_table(frame, frame.columns[1:3], "valve", "profit", "run"), rows)
    assert_same(read_table(frame.astype(str), **COLUMNS), rows)
    assert_same(read_table(arrays, **COLUMNS), rows)
    assert arrays["level"].tolist() == frame["level"].tolist() == rows.obs[:, 0].tolist()
    arrays["level"][4] = np.nan
    with pytest.raises(InputError, match="row 4, column 'level': the number is missing"):
        read_table(arrays, **COLUMNS)
    with pytest.raises(InputError, match=r"valve has the shape \(5,\), and level \(6,\)"):
        read_table({**arrays, "valve": np.zeros(5)}, **COLUMNS)


def test_arrays_keep_their_axes_and_dicts_of_names_give_dicts():
    table = {
        "camera": np.arange(2 * 36 * 36, dtype=np.uint8).reshape(2, 36, 36),
        "joints": np.ones((2, 3)),
        "clock": 1e9 + np.arange(2.0),
        "gear": [3, 4],
        "legal": [[1, 0], [1, 1]],
    }
    obs = {"image": "camera", "body": ["joints", "clock"]}
    rows = read_table(table, obs, "gear", action_mask="legal")
    assert rows.obs["image"].shape == (2, 36, 36) and rows.obs["image"].dtype == np.uint8
    assert rows.obs["body"].tolist() == [[1, 1, 1, 1e9], [1, 1, 1, 1e9 + 1]]
    assert rows.action.tolist() == [3, 4] and rows.action.dtype == np.int64
    assert rows.extras["action_mask"].tolist() == [[True, False], [True, True]]
    assert rows.extras["clone_only"].all()


PAID_AT_THE_END = {"x": range(6), "u": [0, 1] * 3, "r": [0, 0, 5] * 2, "e": [1, 1, 1, 2, 2, 2]}


def test_a_reward_that_time_limits_would_lose_is_refused():
    with pytest.raises(InputError, match=r"100% of the reward .*terminated=True"):
        read_table(PAID_AT_THE_END, "x", "u", "r", "e")
    with pytest.raises(InputError, match="20% of the reward"):
        read_table({"x": range(41), "u": [0] * 41, "r": [-1] * 40 + [10]}, "x", "u", "r")


def test_terminated_ends_episodes_for_good():
    every = read_table(PAID_AT_THE_END, "x", "u", "r", "e", terminated=True)
    assert every.discount.tolist() == [1, 1, 0] * 2 and not every.extras["clone_only"].any()
    flags = {**PAID_AT_THE_END, "done": ["no", "FALSE", "True", "0", "false", "yes"]}
    assert_same(read_table(flags, "x", "u", "r", terminated="done"), every)
    with pytest.raises(InputError, match="row 2, column 'r': expected true, false, 1 or 0"):
        read_table(PAID_AT_THE_END, "x", "u", terminated="r")


def test_episodes_of_very_unequal_lengths_are_remarked_on(caplog):
    table = {"x": range(30), "u": [0] * 30, "r": [1] * 30, "e": [0] * 4 + [1] * 6 + [2] * 20}
    read_table(table, "x", "u", "r", "e")
    assert "4 to 20 rows" in caplog.text


@pytest.mark.parametrize(
    "arguments", [{"obs": []}, {"action": 3}, {"reward": ["r"]}, {"source": [[1, 2]]}]
)
def test_an_argument_of_another_type_is_named(arguments):
    with pytest.raises(InputTypeError, match=f"{next(iter(arguments))} must"):
        read_table(**{"source": PAID_AT_THE_END, "obs": "x", "action": "u", **arguments})


def test_memory_is_in_proportion_to_the_numbers_and_not_to_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_log, "_CHUNK_CELLS", 10_000)
    monkeypatch.setattr(csv_log, "_HEAD_BYTES", 10_000)
    monkeypatch.setattr(csv_log, "_SAMPLE_ROWS", 100)
    path = tmp_path / "log.csv"
    path.write_text("x,u,note\n" + "".join(f"{i},0.5,{i:0>200}z\n" for i in range(30_000)))
    tracemalloc.start()
    rows = read_table(path, "x", "u")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rows.last) == 30_000
    assert peak < path.stat().st_size / 2


def test_the_command_says_what_it_understood(tmp_path, capsys):
    rows = read(tmp_path, GERMAN)
    log, out = str(tmp_path / "log.csv"), str(tmp_path / "log.npz")
    flags = [word for name, value in COLUMNS.items() for word in (f"--{name}", value)]
    assert main(["dataset", log, out, *flags]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "6 rows in 2 episodes, of 3 to 3 rows: 0 terminated, and 2 met a time limit" in printed
    assert "obs flow rate -3 1200.25 action valve 0 1 reward profit -2 2" in printed
    assert "The logged return is 0.375 +/- 3.125" in printed
    assert_same(load_dataset(out), rows)

    assert main(["dataset", log, log, *flags]) == 2
    assert (tmp_path / "log.csv").read_text() == GERMAN
    assert main(["train", "bc", "--dataset", log]) == 2
    assert "parl-algos dataset" in capsys.readouterr().err


def test_a_stored_file_of_version_2_opens(tmp_path):
    rows = read(tmp_path, CLEAN)
    assert_same(load_dataset(FIXTURES / "dataset-v2.npz"), rows)
    save_dataset(tmp_path / "again.npz", rows)
    assert_same(load_dataset(tmp_path / "again.npz"), rows)
