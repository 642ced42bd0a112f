import csv
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import parl_algos
from parl_algos.cli import main
from parl_algos.errors import InputError
from parl_algos.run.experiments.study import Trial, declared_space, read_space
from parl_algos.run.recipes.registry import recipes
from tests.algorithms_in_small import ALGORITHMS, OFFLINE
from tests.tasks import Counter, train

search = pytest.importorskip("parl_algos.run.experiments.search")
STORED = Path(__file__).parents[1] / "fixtures" / "study-v1"


def trials_of(study_dir):
    return list(csv.DictReader((study_dir / "trials.csv").read_text().splitlines()))


@pytest.mark.slow
def test_a_killed_study_goes_on_and_a_trial_that_turns_nan_fails_alone(tmp_path, capsys):
    space, study = tmp_path / "space.json", tmp_path / "study"
    space.write_text('{"--lr": ["1e30", 0.001, 0.002], "hidden-sizes": ["4,4"]}', "utf-16")
    command = ["tune", "a2c", "CartPole-v1", "--study-dir", str(study), "--jobs", "2"]
    first = ["--space", str(space), "--steps", "400", "--optimizer", "sgd", "--eval-episodes", "2"]
    first += ["--trials", "3", "--fresh-seeds", "1"]
    with subprocess.Popen([sys.executable, "-m", "parl_algos", *command, *first]) as process:
        deadline = time.monotonic() + 120
        while not list(study.glob("trials/trial-*/checkpoints/step-*")):
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.02)
        process.kill()
    begun = trials_of(study)
    assert "running" in [trial["state"] for trial in begun]

    assert main(command) == main([*command, "--resume", "--steps", "800"]) == 2
    assert main([*command, "--resume"]) == 0
    assert "On fresh seeds" in capsys.readouterr().err
    trials = trials_of(study)
    assert [trial["lr"] for trial in trials[: len(begun)]] == [trial["lr"] for trial in begun]
    outcomes = {(trial["lr"] == "1e+30", trial["state"]) for trial in trials}
    assert (len(trials), outcomes) == (3, {(True, "failed"), (False, "finished")})
    groups = {(group["label"].split("-")[0], group["runs"]) for group in parl_algos.compare(study)}
    assert groups == {("winner", 1), ("defaults", 1)}

    winner = max(trials, key=lambda trial: float(trial["score"] or "-inf"))
    config = train("a2c", "CartPole-v1", tmp_path / "best", config=study / "best.json").run_config
    found = config["lr"], config["hidden_sizes"], config["steps"], config["optimizer"]
    assert found == (float(winner["lr"]), [4, 4], 400, "sgd")


class Costly(Counter):
    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"cost": 2.5}


@pytest.mark.slow
def test_a_trial_whose_code_raises_fails_alone_and_a_cost_scores_the_others(tmp_path):
    def misfortune(run):
        if run.run_dir.name == "trial-0":
            raise FileNotFoundError("prices.csv")

    options = {"steps": 200, "eval_episodes": 1, "fresh_seeds": 0, "callbacks": [misfortune]}
    options |= {"space": {"gamma": [0.5, 0.9]}, "minimize": "info/cost", "jobs": 2}
    parl_algos.tune("a2c", Costly, trials=2, study_dir=tmp_path, **options)
    failed, finished = trials_of(tmp_path)
    assert failed["error"].startswith("FileNotFoundError: prices.csv")
    assert (finished["state"], finished["score"]) == ("finished", "2.5")
    (group,) = parl_algos.compare(tmp_path / "trials" / "trial-1")
    assert (group["column"], group["mean"]) == ("info/cost", 2.5)


def test_a_stored_study_of_version_1_opens(tmp_path):
    study = shutil.copytree(STORED, tmp_path / "study")
    options = {"trials": 2, "fresh_seeds": 0, "resume": True, "progress": False}
    tuned = parl_algos.tune("a2c", "CartPole-v1", study_dir=study, **options)
    assert tuned["settings"] == {
        "steps": 400,
        "eval_episodes": 2,
        "lr": 0.000672,
        "hidden_sizes": [4],
    }


def test_a_stored_study_of_version_2_opens(tmp_path):
    study = shutil.copytree(STORED.with_name("study-v2"), tmp_path / "study")
    tuned = parl_algos.tune("a2c", "CartPole-v1", study_dir=study, resume=True, progress=False)
    assert (tuned["settings"]["lr"], tuned["settings"]["gamma"]) == (0.00764, 0.98)
    assert [float(trial["score"]) for trial in trials_of(study)] == [15.5, 10]


def test_the_search_closes_in_on_a_peak():
    space = read_space("ppo", {"gamma": {"low": 0, "high": 1}, "epochs": {"low": 1, "high": 3}}, "")
    trials = []
    for number in range(30):
        settings = search.suggest(space, trials, seed=0)
        trials.append(Trial(number, settings, "finished", -abs(settings["gamma"] - 0.8)))
    assert {trial.settings["epochs"] for trial in trials} == {1, 2, 3}
    assert sorted(trial.score for trial in trials[-10:])[5] > -0.1


def test_a_trial_is_given_up_below_the_median_from_its_second_evaluation():
    finished = [Trial(i, {}, "finished", i, [(1, i), (2, i), (3, i)]) for i in range(5)]
    assert search.should_prune([(1, 0), (2, 1.9)], finished)
    assert not search.should_prune([(1, 0), (2, 2.1)], finished)
    assert not search.should_prune([(1, 0)], finished)
    assert not search.should_prune([(1, 0), (2, 0)], finished[:4])


def test_a_lagging_run_is_stopped_and_recorded(tmp_path):
    study = shutil.copytree(STORED, tmp_path / "study")
    content = json.loads((study / "study.json").read_text())
    unbeatable = {"score": 1e6, "evaluations": [[i, 1e6] for i in range(1, 6)]}
    content["trials"] = [{**content["trials"][0], **unbeatable, "number": i} for i in range(5)]
    (study / "study.json").write_text(json.dumps(content))
    parl_algos.tune("a2c", "CartPole-v1", trials=6, study_dir=study, fresh_seeds=0, resume=True)
    assert trials_of(study)[5]["state"] == "pruned"
    assert len((study / "trials/trial-5/evaluations.csv").read_text().splitlines()) == 1 + 2


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_each_recipe_declares_a_space_that_it_accepts(algo):
    space = read_space(algo, declared_space(algo), algo)
    assert any(name.endswith("lr") for name in space)
    for seed in range(20):
        needed = {"dataset": "data.npz"} if algo in OFFLINE else {}
        recipes()[algo](**needed, **search.suggest(space, [], seed))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"learning_rate": [0.1]}', "no setting 'learning_rate'. Here it is 'lr'"),
        ('{"lr": []}', "one or more values"),
        ('{"lr": 0.1}', "one or more values"),
        ('{"lr": {"low": 0.1, "high": 0.1}}', "range of lr is empty"),
        ('{"lr": {"min": 0.1, "max": 1}}', "must have low and high"),
        ('{"gamma": {"low": 0, "high": 1, "log": true}}', "low must be above 0"),
        ('{"gamma": {"low": 0.5, "high": 2}}', "gamma must be"),
        ('{"optimizer": {"low": "adam", "high": "sgd"}}', "needs a list"),
        ('{"steps": [1, 2]}', "cannot be tuned"),
        ('{"gae-lambda": [1], "gae_lambda": [0]}', "given twice"),
        ('{"lr": [0.1,]}', "not valid JSON"),
        ("{}", "names no setting"),
        ("[]", "one JSON object"),
    ],
)
def test_a_bad_space_is_named_before_anything_is_written(tmp_path, text, message):
    (tmp_path / "space.json").write_text(text)
    with pytest.raises(InputError, match=message):
        parl_algos.tune(
            "a2c", "CartPole-v1", trials=1, study_dir=tmp_path / "s", space=tmp_path / "space.json"
        )
    assert not (tmp_path / "s").exists()
