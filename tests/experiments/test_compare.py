import csv
import json

import pytest

from parl_algos import compare
from parl_algos.cli import main
from parl_algos.errors import InputError


@pytest.fixture
def runs(tmp_path):
    def make(name, scores, success=None, step=100, **settings):
        """Make a folder with a run for each score, which is that of its last evaluation."""
        for seed, score in enumerate(scores):
            folder = tmp_path / name / f"seed-{seed}"
            folder.mkdir(parents=True)
            config = {"algo": "ppo", "env": "Maze-v0", "steps": 100, "seed": seed, **settings}
            (folder / "config.json").write_text(json.dumps(config))
            rate = "" if success is None else success[seed]
            rows = "" if score is None else f"50,1,999,0,\n{step},2,{score},0,{rate}\n"
            header = "step,seconds,mean_return,std_return,success_rate\n"
            (folder / "evaluations.csv").write_text(header + rows)
        return tmp_path / name

    return make


def test_the_numbers_worked_by_hand(runs):
    (group,) = compare(runs("a", [3, 100, 1, 2], success=[0, 1, 0.5, 0.5]))
    assert (group["runs"], group["mean"], group["iqm"], group["success_rate"]) == (
        4,
        26.5,
        2.5,
        0.5,
    )
    # Of the 256 resamples, 5 have a mean below 1.5, and 5 one above 75.5; the next are those.
    assert (group["ci_low"], group["ci_high"]) == (1.5, 75.5)
    (alone,) = compare(runs("b", [7]))
    assert (alone["mean"], alone["iqm"], alone["ci_low"], alone["ci_high"]) == (7, 7, None, None)


def test_only_runs_that_differ_in_their_seed_are_pooled(runs, tmp_path):
    runs("a", [5, 7], threads=1)
    runs("b", [4], lr=0.5)
    runs("c", [3], wrappers=["mine:Noisy"])
    runs("d", [2], env_kwargs={"size": 9})
    runs("e", [1], steps=50)
    runs("f", [9], env="Other-v0")
    runs("g", [0], algo="a2c")
    groups = compare(tmp_path)
    assert [(group["runs"], group["mean"]) for group in groups] == [
        *[(2, 6), (1, 4), (1, 3), (1, 2), (1, 1), (1, 0)],
        (1, 9),
    ]
    assert groups[1]["label"] == "PPO, env_kwargs=none, lr=0.5, steps=100, wrappers=none"
    assert [group["label"] for group in groups[-2:]] == ["A2C", "PPO"]


def test_unfinished_and_unevaluated_runs_are_named(runs, caplog):
    (group,) = compare(runs("a", [1, None], step=60))
    assert (group["runs"], group["steps"]) == (1, 60)
    assert "seed-0 has not finished" in caplog.text
    assert "seed-1 is left out" in caplog.text
    with pytest.raises(InputError, match="nothing to compare"):
        compare(runs("b", [None]))


def test_the_command_keeps_labels_as_text(runs, tmp_path, capsys):
    folders = str(runs("a", [-1, -2], success=[1, 0])), str(runs("b", [-5], lr=0.1))
    out, labels = tmp_path / "table.csv", ["--label", "=mine", "--label", "a, b"]
    assert main(["compare", *folders, *labels, "--json", "--out", str(out)]) == 0
    assert [group["label"] for group in json.loads(capsys.readouterr().out)] == ["=mine", "a, b"]
    table = list(csv.DictReader(out.read_text().splitlines()))
    assert [(row["label"], row["mean"]) for row in table] == [("'=mine", "-1.5"), ("a, b", "-5.0")]
    assert main(["compare", folders[0]]) == 0
    line = "Maze-v0 2 100 -1.50 -2.00 to -1.00 -1.50 50% PPO"
    assert capsys.readouterr().out.splitlines()[1].split() == line.split()
    assert main(["compare", *folders, "--label", "one"]) == 2
    assert main(["compare", str(tmp_path / "absent")]) == 2
