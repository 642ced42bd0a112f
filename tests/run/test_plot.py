import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from parl_algos.errors import InputError
from parl_algos.run import plot
from parl_algos.run.experiments.plot import draw
from parl_algos.run.store.metrics import Scalars
from parl_algos.run.store.tables import read_curve

HEADER = "step,seconds,episode_return,episode_length\n"


@pytest.fixture
def run(tmp_path):
    def make(returns, algo="td3", env="Pendulum-v1", **settings):
        """Make a run whose episodes end every 100 steps."""
        folder = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({"algo": algo, "env": env, **settings}))
        rows = [f"{100 * i},0.1,{value},100\n" for i, value in enumerate(returns, 1)]
        (folder / "metrics.csv").write_text(HEADER + "".join(rows))
        return folder

    return make


def panels(*folders, y=None, x="step", labels=None):
    return draw(folders, y, x, labels).axes


def labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_runs_are_grouped_by_environment_and_by_the_settings_that_matter(run):
    pendulum, pong = panels(
        run([1, 2], seed=0, steps=200, threads=1, tau=0.005),
        run([1, 2], seed=1, steps=200, threads=2, versions={"python": "3.12"}),
        run([1, 2], seed=0, steps=200, tau=0.5),
        run([1, 2], "mine", seed=0, tau=0.1),
        run([1, 2], "a2c", "Pong", seed=0),
        run([1, 2], "a2c", "pong", seed=1),
    )
    assert (pendulum.get_title(), pong.get_title()) == ("Pendulum-v1", "Pong")
    assert labels(pendulum) == ["TD3, tau=0.005 (2 seeds)", "TD3, tau=0.5", "MINE"]
    assert labels(pong) == ["A2C (2 seeds)"]


def test_a_curve_has_one_budget_and_each_seed_once(run):
    folders = [run([0], seed=0, steps=200), run([0, 2], seed=0, steps=200)]
    folders += [run([4, 8], seed=1, steps=200), run([50, 50], seed=2, steps=999)]
    (axes,) = panels(*folders)
    assert labels(axes) == ["TD3, steps=200 (2 seeds)", "TD3, steps=999"]
    assert axes.lines[0].get_xydata().tolist() == [[100, 2], [200, 5]]


def test_the_mean_and_band_end_with_the_shortest_seed(run):
    short = run([0, 2], seed=0)
    (axes,) = panels(short, run([1, 4, 50], seed=1), run([8, 9, 7, 6], seed=2), short)
    mean, *tails = (line.get_xydata().tolist() for line in axes.lines)
    assert mean == [[100, 3], [200, 5]]
    assert tails == [[[200, 4], [300, 50]], [[200, 9], [300, 7], [400, 6]]]
    corners = {tuple(point) for point in axes.collections[0].get_paths()[0].vertices}
    assert corners == {(100, 0), (100, 8), (200, 2), (200, 9)}


def test_seeds_with_no_steps_in_common_are_drawn_one_by_one(run):
    late = run([], seed=1)
    (late / "metrics.csv").write_text(HEADER + "500,1,7,500\n")
    (axes,) = panels(run([1, 2], seed=0), late)
    drawn = [line.get_xydata().tolist() for line in axes.lines]
    assert drawn == [[[100, 1], [200, 2]], [[500, 7]]]


def test_returns_are_averaged_over_a_twentieth_of_the_run(run):
    (axes,) = panels(run([10 if i == 50 else 0 for i in range(100)]))
    assert_allclose(axes.lines[0].get_ydata()[47:54], [0, 2, 2, 2, 2, 2, 0])


def test_an_offline_run_shows_its_evaluations(run):
    folder = run([], dataset="expert.npz")
    (folder / "evaluations.csv").write_text("step,seconds,mean_return\n5,1,-9.5\n10,2,-3\n")
    (axes,) = panels(folder)
    assert axes.lines[0].get_xydata().tolist() == [[5, -9.5], [10, -3]]
    assert (labels(axes), axes.get_xlabel()) == (["TD3, evaluations"], "updates")


def test_any_recorded_quantity_against_steps_or_time(run, tmp_path):
    folder = run([])
    rows = "100,10,1,100,4\n200,30,2,100,\n300,40,3,100,6\n"
    (folder / "metrics.csv").write_text(f"{HEADER.strip()},info/Cost\n{rows}")
    (folder / "evaluations.csv").write_text("step,seconds,mean_return\n300,40,7\n")
    (folder / "logged.csv").write_text("step,seconds,'=mine\n200,30,nan\n250,35,8\n")
    scalars = Scalars(folder / "events.out.tfevents.parl-algos", 0, {})
    scalars.add(150, {"loss/entropy": 0.5})
    scalars.close()
    y = ["info/Cost", "mean_return", "=mine", "loss/entropy"]
    drawn = [axes.lines[0].get_xydata().tolist() for axes in panels(folder, y=y)]
    assert drawn == [[[100, 4], [300, 6]], [[300, 7]], [[250, 8]], [[150, 0.5]]]
    drawn = [axes.lines[0].get_xdata().tolist() for axes in panels(folder, y=y, x="seconds")]
    assert drawn == [[10, 40], [40], [35], [20]]
    with pytest.raises(InputError, match="Did you mean 'mean_return'"):
        plot(folder, tmp_path / "curves.png", y="mean_retrun")


def test_episodes_before_the_first_reported_success_had_none(run):
    folder = run([])
    (folder / "metrics.csv").write_text(f"{HEADER.strip()},is_success\n1,0,0,1,\n2,0,0,1,1\n")
    assert panels(folder, y="is_success")[0].lines[0].get_ydata().tolist() == [0, 1]


def test_labels_name_curves_and_a_folder_of_runs_stands_for_them(run, tmp_path):
    folders = run([1, 2], seed=0), run([1, 2], seed=1), run([3, 4], seed=2)
    (axes,) = panels(*folders, labels=["_old $", "_old $", "new"])
    assert labels(axes) == ["_old $ (2 seeds)", "new"]
    assert labels(panels(tmp_path)[0]) == ["TD3 (3 seeds)"]


def test_a_long_legend_stays_inside_the_picture(run):
    folders = [run([1, 2], tau=i, dataset=f"{i}/{'Long-Path/' * 12}") for i in range(14)]
    figure = draw([*folders, run([1], env="Other-v0")], None, "step", None)
    figure.draw_without_rendering()
    for axes in figure.axes:
        box = axes.get_legend().get_window_extent()
        assert all(figure.bbox.contains(*corner) for corner in box.corners())
        assert not box.overlaps(axes.bbox)
        assert axes.bbox.height > 2 * figure.dpi


def test_a_notebook_shows_the_result(run, tmp_path):
    picture = plot(run([1, 2]), tmp_path / "curves.png")
    assert picture._repr_png_().startswith(b"\x89PNG")
    assert picture.parent._repr_png_() is None


def test_a_run_without_episodes_is_left_out_aloud(run, caplog):
    empty = run([], seed=1)
    assert labels(panels(run([1]), empty)[0]) == ["TD3"]
    assert f"{empty} is left out" in caplog.text


@pytest.mark.parametrize(("suffix", "magic"), [("SVG", b"<?xml"), ("pdf", b"%PDF")])
def test_formats(run, tmp_path, suffix, magic):
    out = tmp_path / "new" / f"curves.{suffix}"
    assert plot(str(run([1, 2], env="$\\odd$")), out) == out
    assert out.read_bytes().startswith(magic)


def test_the_command_needs_neither_paddle_nor_pyplot(run, tmp_path):
    code = (
        "import sys; from parl_algos.cli import main; code = main(sys.argv[1:]);"
        "sys.exit(code or len({'paddle', 'matplotlib.pyplot'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", code, "plot", run([1, 2])]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "curves.png\n"), done.stderr
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_bad_input(run, tmp_path):
    good, bare, out = run([1]), run([1]), tmp_path / "curves.png"
    (bare / "metrics.csv").unlink()
    for folders, path, message in [
        ([], out, "at least one"),
        ([good, tmp_path / "absent"], out, "holds no run"),
        ([good, bare], out, "has no metrics.csv"),
        ([run([])], out, "nothing to draw"),
        ([good], tmp_path / "curves.txt", r"must end in \.png or \.svg or \.pdf"),
    ]:
        with pytest.raises(InputError, match=message):
            plot(folders, path)
    assert not out.exists()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffstep,episode_return\r\n10,-1.5\r\n2000,3\r\n".encode(),
        "step\tepisode_return\n10\t\u22121.5\n2000\t3".encode("utf-16"),
        b"sep=;\nMy run\n\nStep; Episode Return;\n10;-1,5;\n;;\n2000;3;\n",
        b'episode_return,note,step\n3,"a, b",2e3\n"-1,5",caf\xe9,10\n',
        b"step;episode_return\n10;-1,5\n2.000;3\n",
        b'step,episode_return\n10,-1.5\n"2,000",3\n',
        b"step,episode_return,length\n10,-1.5,9\n2000,3,9\n2100,4",
        b"step,episode_return\n10,-1.5\n2000,3\n\0\0\0",
        b'step,episode_return,note\n10,-1.5,"two\nlines"\n2000,3,\n',
    ],
)
def test_tables_as_spreadsheets_and_crashes_leave_them(tmp_path, content):
    (tmp_path / "metrics.csv").write_bytes(content)
    steps, returns = read_curve(tmp_path / "metrics.csv", "episode_return")
    assert np.stack([steps, returns]).tolist() == [[10, 2000], [-1.5, 3]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("12.000,1,5,9", "step must be a whole number without separators"),
        ("1.5,1,5,9", "step must be"),
        ("Total,1,5,9", "step must be"),
        ('20,1,"1,234",9', "episode_return must be a plain number"),
        ("20,1,nan,9", "episode_return must be"),
        ("20,1,,9", "episode_return must be"),
        ("20,1,5,5,9", "expected 4 fields, got 5"),
        ("# resumed", "expected 4 fields, got 1"),
        ('20,1,5,"9\n30,1,5,9', "it is not CSV"),
        ("20,1,5", "expected 4 fields, got 3"),
    ],
)
def test_a_doubtful_row_is_refused_by_its_line(tmp_path, row, message):
    (tmp_path / "metrics.csv").write_text(f"{HEADER}10,1,2,9\n{row}\n")
    with pytest.raises(InputError, match=f"line 3: {message}"):
        read_curve(tmp_path / "metrics.csv", "episode_return")


def test_a_table_without_its_header_is_refused(tmp_path):
    (tmp_path / "metrics.csv").write_text("10,1,2,9\n")
    with pytest.raises(InputError, match="needs a header"):
        read_curve(tmp_path / "metrics.csv", "episode_return")


def test_a_point_that_may_group_thousands_is_refused_among_semicolons(tmp_path):
    (tmp_path / "metrics.csv").write_text("step;episode_return\n10;950\n20;1.250\n")
    with pytest.raises(InputError, match=r"line 3: .* got '1\.250'"):
        read_curve(tmp_path / "metrics.csv", "episode_return")


def test_titles_and_axes_are_in_the_users_words(run):
    (own,), (offline,) = (panels(run([1], env=env)) for env in ("<code lift:Lift>", "<none>"))
    assert (own.get_title(), offline.get_title()) == ("Lift", "a data set")

    folder = run([1])
    (folder / "metrics.csv").write_text("step,seconds,episode_return,info/cost\n100,1,1,5\n")
    (folder / "evaluations.csv").write_text("step,seconds,mean_return\n")
    assert panels(folder, y="info/cost")[0].get_ylabel() == "info/cost, in training"
    with pytest.raises(InputError, match=r"there are episode_return, info/cost\."):
        panels(folder, y="mean_return")
