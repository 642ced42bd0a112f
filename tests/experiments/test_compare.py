import csv
import json
import shutil
import sys

import gymnasium
import numpy as np
import pytest

from parl_algos import compare
from parl_algos.cli import main
from parl_algos.errors import InputError
from parl_algos.run import plot
from tests.tasks import Counter, train


@pytest.fixture
def runs(tmp_path):
    def make(name, scores, success=None, step=100, costs=None, **settings):
        """Make a folder with a run for each score, which is that of its last evaluation."""
        for seed, score in enumerate(scores):
            folder = tmp_path / name / f"seed-{seed}"
            folder.mkdir(parents=True)
            config = {"algo": "ppo", "env": "Maze-v0", "steps": 100, "seed": seed, **settings}
            (folder / "config.json").write_text(json.dumps(config))
            rate = "" if success is None else success[seed]
            cost = "" if costs is None else costs[seed]
            rows = "" if score is None else f"50,1,999,0,,5\n{step},2,{score},0,{rate},{cost}\n"
            header = "step,seconds,mean_return,std_return,success_rate,info/cost\n"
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
    (alone,) = compare(runs("b", [7]))
    assert (alone["mean"], alone["iqm"], alone["ci_low"], alone["ci_high"]) == (7, 7, None, None)


def test_the_interval_is_students(runs):
    (three,) = compare(runs("a", [100, 110, 120]))
    assert (three["ci_low"], three["ci_high"]) == pytest.approx((85.16, 134.84), abs=0.005)
    (two,) = compare(runs("b", [-1, 1]))  # With one degree of freedom, t is Cauchy's.
    assert two["ci_high"] == pytest.approx(np.tan(0.475 * np.pi))
    (equal,) = compare(runs("c", [0.1] * 3))
    assert equal["ci_low"] == equal["mean"] == equal["ci_high"]


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_interval_covers_the_true_mean_19_times_in_20(runs, tmp_path, seeds):
    for number, scores in enumerate(np.random.default_rng(seeds).normal(7, 3, (150, seeds))):
        runs(str(number), scores, lr=number + 1)
    covered = [group["ci_low"] <= 7 <= group["ci_high"] for group in compare(tmp_path)]
    assert 0.9 < np.mean(covered) < 0.995


class Lottery(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.np_random.normal(0, 300), True, False, {}


def test_seeds_score_the_same_where_only_luck_counts(tmp_path):
    for seed in range(3):
        train("a2c", Lottery, tmp_path / str(seed), seed=seed, steps=40, eval_every=40)
    (group,) = compare(tmp_path)
    assert group["runs"] == 3
    assert group["ci_low"] == group["ci_high"] != 0


def test_runs_older_than_eval_seed_had_episodes_of_their_own(runs, tmp_path):
    runs("old", [1, 3])
    runs("same", [9, 9, 5], eval_seed=None)
    runs("new", [7], eval_seed=1_000_000)
    found = [(group["label"], group["runs"], group["mean"]) for group in compare(tmp_path)]
    assert found == [("PPO, eval_seed=1000000", 1, 7), ("PPO, eval_seed=none", 3, 3)]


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


def test_a_label_names_another_task_also_between_algorithms(runs, tmp_path):
    runs("a", [2], env_kwargs={"size": 9})
    runs("b", [1], env_kwargs={"size": 5}, algo="dqn")
    labels = [group["label"] for group in compare(tmp_path)]
    assert labels == ['PPO, env_kwargs={"size":9}', 'DQN, env_kwargs={"size":5}']


def test_lambdas_with_other_values_are_kept_apart_under_their_folders_names(tmp_path):
    def env_of(**config):
        return lambda: Counter(**config)

    for name, length in {"short": 1, "long": 20}.items():
        for seed in (0, 1):
            env = env_of(lengths=(length,), nan_in="hunter2")
            options = {"seed": seed, "steps": 40, "eval_every": 40, "eval_episodes": 1}
            train("a2c", env, tmp_path / name / str(seed), **options)
    found = [(group["label"], group["runs"], group["mean"]) for group in compare(tmp_path)]
    assert found == [("A2C, env as in long", 2, 20), ("A2C, env as in short", 2, 1)]
    picture = plot(tmp_path, tmp_path / "curves.svg", y="mean_return").read_text()
    assert "env as in long (2 seeds)" in picture
    assert "scrypt" not in picture


@pytest.mark.parametrize(
    ("holding", "name"),
    [
        (lambda text: {"env_kwargs": {"size": 3, "login": [text]}}, "env_kwargs[login]"),
        # As configs of version 1 have them.
        (lambda text: {"code_values": {"env": repr(text)}}, "env"),
        (lambda text: {"env": f"<code mine:Sim({text!r})>"}, "env"),
        (lambda text: {"wrappers": [f"<code mine:Login(key={text!r})>"]}, "wrappers.0"),
    ],
)
def test_no_text_that_may_be_a_secret_is_shown(runs, tmp_path, holding, name):
    runs("a", [2, 2], **holding("hunter2"))
    runs("b", [1], **holding("hunter3"))
    groups = compare(tmp_path, tmp_path / "table.csv")
    assert [group["label"] for group in groups] == [
        f"PPO, {name} as in a",
        f"PPO, {name} as in b/seed-0",
    ]
    assert "hunter" not in (tmp_path / "table.csv").read_text()
    assert "hunter" not in plot(tmp_path, tmp_path / "curves.svg").read_text()


def test_each_unfinished_run_is_apart(runs, tmp_path):
    runs("a", [1, 3])
    runs("b", [None, None, 50, 40], step=60)
    found = [(g["label"], g["runs"], g["mean"], g["finished"]) for g in compare(tmp_path)]
    assert found == [
        ("PPO", 2, 2, True),
        ("PPO, seed 2, unfinished", 1, 50, False),
        ("PPO, seed 3, unfinished", 1, 40, False),
    ]
    (early,) = compare(runs("c", [8, 9], step=60, stop_at_return=8))
    assert (early["runs"], early["finished"]) == (2, True)


@pytest.mark.parametrize("run_id", [{}, {"run_id": "abc"}])
def test_each_seed_counts_once(runs, tmp_path, caplog, run_id):
    shutil.copytree(runs("a", [1, 3], **run_id), tmp_path / "copy")
    runs("again", [100], threads=2)
    (group,) = compare(tmp_path)
    assert (group["runs"], group["mean"]) == (2, 2)
    assert caplog.text.count("is left out: it has the settings and the seed of") == 3


def test_a_copy_from_before_the_end_is_the_same_run(runs, tmp_path):
    runs("backup", [9], step=60, run_id="abc")
    runs("run", [1], run_id="abc")
    assert [group["mean"] for group in compare(tmp_path)] == [1]


def test_runs_are_found_at_any_depth_among_links_and_other_files(runs, tmp_path):
    top = tmp_path / "top"
    runs("top/a", [1])
    runs("top/1/2/3/4/5/6/7", [2], lr=0.2)
    runs("top/a/seed-0/further", [3], lr=0.3)
    (top / "linked").symlink_to(runs("elsewhere", [4], lr=0.4))
    runs("beside", [5], lr=0.5)
    (top / "config.json").write_text('{"steps": 100}')
    for name, target in {"loop": top, "up": tmp_path, "self": "self", "broken": "absent"}.items():
        (top / "a" / name).symlink_to(target)
    assert [(g["runs"], g["mean"]) for g in compare(top)] == [(1, 4), (1, 3), (1, 2), (1, 1)]


@pytest.mark.slow
def test_the_work_is_linear_in_the_runs(runs, tmp_path, capsys):
    def calls_for(count):
        for number in range(count):
            runs(f"{count}/{number}", [number], lr=number + 1, code_values={"env": str(number)})
        calls = 0

        def tally(*_):
            nonlocal calls
            calls += 1

        main(["compare", str(tmp_path / str(count))])  # Imports are no work of the comparison.
        sys.setprofile(tally)
        try:
            main(["compare", str(tmp_path / str(count))])
        finally:
            sys.setprofile(None)
        return calls

    few, more, most = map(calls_for, (20, 40, 160))
    assert most - more == pytest.approx(6 * (more - few), rel=0.05)


def test_a_metric_of_ones_own_decides(runs, tmp_path, capsys):
    runs("a", [9, 9], costs=[0.003, 0.005])
    runs("b", [1, 1], costs=[0.001, 0.002], lr=0.5)

    def ranking(**objective):
        return [(group["column"], group["mean"]) for group in compare(tmp_path, **objective)]

    assert ranking() == [("mean_return", 9), ("mean_return", 1)]
    assert ranking(minimize="info/cost") == [("info/cost", 0.0015), ("info/cost", 0.004)]
    assert ranking(maximize="info/cost") == [("info/cost", 0.004), ("info/cost", 0.0015)]
    assert main(["compare", str(tmp_path), "--minimize", "info/cost"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[3:5] == ["info/cost", "0.0015"]

    runs("c", [5], costs=[0], lr=0.1, minimize="info/cost")
    assert ranking()[0] == ("info/cost", 0)
    runs("d", [5], lr=0.2, maximize="success_rate")
    with pytest.raises(InputError, match=r"different numbers.*Choose one with maximize or"):
        ranking()
    with pytest.raises(
        InputError, match=r"d/seed-0/evaluations\.csv has no finite number for info"
    ):
        ranking(minimize="info/cost")
    with pytest.raises(InputError, match="Did you mean 'info/cost'"):
        ranking(minimize="info/cots")
    with pytest.raises(InputError, match="not both"):
        ranking(minimize="info/cost", maximize="mean_return")


def test_unevaluated_runs_are_named(runs, caplog):
    (group,) = compare(runs("a", [1, None]))
    assert group["runs"] == 1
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
    line = "Maze-v0 2 100 -1.50 -7.85 to 4.85 -1.50 50% PPO"
    assert capsys.readouterr().out.splitlines()[1].split() == line.split()
    assert main(["compare", *folders, "--label", "one"]) == 2
    assert main(["compare", str(tmp_path / "absent")]) == 2
