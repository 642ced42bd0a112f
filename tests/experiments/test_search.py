"""What a study tries and chooses, with formulas in the place of training."""

import errno
import functools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import parl_algos
from parl_algos.errors import InputError, NonFiniteError, UserError
from parl_algos.models import ActorCritic
from parl_algos.run.experiments import jobs
from parl_algos.run.recipes.base import Objective
from tests.tasks import Counter, train

pytest.importorskip("optuna")
STORED = Path(__file__).parents[1] / "fixtures" / "study-v1"
GAMMAS = {"gamma": {"low": 0, "high": 1}}


class Formula:
    """Stands in for a run's process, and evaluates once whenever it is looked at.

    The return peaks where gamma is 0.8, and the cost is least where it is 0.2.
    """

    def __init__(self, job, threads):
        self.had_company = False
        self.job, self.error, self.step = job, None, 0
        self.settings, self.stopping = job.request.settings, False
        self.started.append(self)
        self.ended_before = sum(other.has_stopped() for other in self.started)
        job.run_dir.mkdir(parents=True, exist_ok=True)
        (job.run_dir / "evaluations.csv").write_text("step,mean_return,info/cost\n")
        if "seed" in job.name:
            config = {"algo": "a2c", "env": "CartPole-v1", **self.settings}
            (job.run_dir / "config.json").write_text(json.dumps(config))

    def has_stopped(self):
        return self.stopping or self.step >= self.settings["steps"]

    def has_ended(self):
        if not self.stopping:
            self.error = self.errors.get(self.job.name)
            self.stopping = self.error is not None
        if not self.stopping:
            self.evaluate()
        return self.has_stopped()

    def evaluate(self):
        gamma, every = self.settings.get("gamma", 0.99), self.settings["eval_every"]
        self.step += every
        with (self.job.run_dir / "evaluations.csv").open("a") as table:
            print(self.step, -abs(gamma - 0.8), abs(gamma - 0.2), sep=",", file=table)
        objective = Objective.of(self.settings.get("maximize"), self.settings.get("minimize"))
        settings = SimpleNamespace(objective=objective, eval_every=every)
        run = SimpleNamespace(run_dir=self.job.run_dir, settings=settings, stop=self.stop)
        for callback in self.job.callbacks:
            callback.on_evaluation(run)

    def stop(self):
        self.stopping = True

    def kill(self):
        raise AssertionError("a run was killed before it could save")


@pytest.fixture(autouse=True)
def formula(monkeypatch):
    Formula.started, Formula.errors = [], {}
    monkeypatch.setattr(jobs, "_Process", Formula)


@pytest.fixture
def tune(tmp_path):
    def call(algo="a2c", env="CartPole-v1", **options):
        options = {"steps": 400, "fresh_seeds": 0, "jobs": 1, "progress": False, **options}
        return parl_algos.tune(algo, env, study_dir=tmp_path / "study", **options)

    return call


@pytest.fixture
def trials(tmp_path):
    return lambda: json.loads((tmp_path / "study" / "study.json").read_text())["trials"]


@pytest.mark.parametrize("jobs", [1, 4])
@pytest.mark.parametrize(
    ("space", "size"),
    [
        ({"gamma": [0.5, 0.9]}, 2),
        ({"gamma": [0.5, 0.8], "rollout_steps": {"low": 1, "high": 6, "log": True}}, 12),
        ({"hidden_sizes": [[4], "4", [4, 4]], "gamma": [0.5, "0.5"]}, 2),
    ],
)
def test_each_point_of_a_small_space_is_tried_once(tune, trials, caplog, space, size, jobs):
    tune(space=space, trials=size, jobs=jobs)
    assert len({json.dumps(trial["settings"]) for trial in trials()}) == size
    assert not caplog.text
    tune(trials=size + 3, resume=True)
    assert len(trials()) == size
    assert "The space has no more to try" in caplog.text


def test_a_narrow_range_is_not_rounded_to_a_few_values(tune, trials):
    tune(space={"gamma": {"low": 0.999, "high": 0.9999, "log": True}}, trials=6)
    assert len({trial["settings"]["gamma"] for trial in trials()}) == 6


def test_settings_that_do_not_fit_each_other_cost_no_trial(tune, trials):
    tune("ppo", space={"rollout_steps": [8, 32], "batch_size": [8, 32]}, num_envs=1, trials=4)
    tried = sorted(tuple(trial["settings"].values()) for trial in trials())
    assert tried == [(8, 8), (32, 8), (32, 32)]


def test_a_search_on_many_jobs_learns_from_its_trials_and_prunes_by_them(tune, trials):
    tune(space=GAMMAS, trials=30, jobs=24)
    assert all(run.ended_before >= i / 2 for i, run in enumerate(Formula.started) if i >= 8)
    misses = sorted(abs(trial["settings"]["gamma"] - 0.8) for trial in trials()[-12:])
    assert misses[6] < 0.2  # Half of all random draws miss by 0.3 or more.
    states = [trial["state"] for trial in trials()]
    assert "pruned" in states[:8]  # Those all began before any had ended.
    assert states.count("pruned") >= 8


def test_a_cost_decides_the_score_the_pruning_the_winner_and_the_verdict(tune, trials, capsys):
    tuned = tune(space=GAMMAS, trials=20, minimize="info/cost", fresh_seeds=2, progress=True)
    costs = [abs(trial["settings"]["gamma"] - 0.2) for trial in trials()]
    assert abs(tuned["settings"]["gamma"] - 0.2) == min(costs) < 0.05
    for number, (trial, cost) in enumerate(zip(trials(), costs, strict=True)):
        if trial["state"] == "pruned":
            assert cost > min(costs[:number])
        else:
            assert trial["score"] == pytest.approx(cost)
    assert any(trial["state"] == "pruned" for trial in trials())
    assert (tuned["winner"]["column"], tuned["winner"]["mean"]) == ("info/cost", min(costs))
    assert tuned["defaults"]["mean"] == pytest.approx(0.79)
    assert "no better" not in capsys.readouterr().err
    assert json.loads(tuned["config"].read_text())["minimize"] == "info/cost"
    with pytest.raises(InputError, match="cannot change minimize"):
        tune(resume=True, minimize="std_return")


@pytest.mark.parametrize("given", [{}, {"eval_seed": 7}])
def test_the_winner_and_the_defaults_meet_the_same_new_episodes(tune, given):
    tune(space=GAMMAS, trials=1, fresh_seeds=2, **given)
    trial, *fresh = (run.settings.get("eval_seed", 1_000_000) for run in Formula.started)
    assert trial == given.get("eval_seed", 1_000_000)
    assert len(fresh) == 4
    assert len(set(fresh)) == 1
    assert abs(fresh[0] - trial) > 10_000  # Each copy of the environment adds its number.


def test_a_winner_that_fails_on_a_fresh_seed_says_so(tune):
    Formula.errors["winner seed 2"] = NonFiniteError()
    tuned = tune(space=GAMMAS, trials=1, fresh_seeds=3)
    assert tuned["winner"]["label"] == "winner, failed on 1 of 3 seeds"


def test_a_resume_tries_failed_trials_again_unless_they_diverged(tune, trials):
    Formula.errors = {"trial 0": FileNotFoundError("prices.csv"), "trial 1": NonFiniteError("NaN")}
    tune(space=GAMMAS, trials=3, jobs=3)
    assert [trial["state"] for trial in trials()] == ["failed", "failed", "finished"]
    Formula.errors = {}
    tune(resume=True)
    assert [trial["state"] for trial in trials()] == ["finished", "failed", "finished"]


def test_a_full_disk_is_no_trials_fault_and_the_others_may_save(tune, trials):
    Formula.errors["trial 0"] = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(OSError, match="No space"):
        tune(space=GAMMAS, trials=5, jobs=2)
    assert [trial["state"] for trial in trials()] == ["running", "running"]
    assert Formula.started[1].stopping


@pytest.mark.parametrize(
    ("algo", "env", "given"),
    [
        ("a2c", "CartPole-v1", {"model": ActorCritic}),
        ("dqn", "CartPole-v1", {}),
        ("td3", "Pendulum-v1", {}),
    ],
)
def test_the_default_space_leaves_out_what_is_given(tune, trials, algo, env, given):
    tune(algo, env, trials=2, gamma=0.5, **given)
    assert "gamma" not in trials()[0]["settings"]
    assert any(name.endswith("lr") for name in trials()[0]["settings"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"hidden_sizes": [64, 64]}}, r"ambiguous.*\[\[64, 64\]\].*\[\[64\], \[64\]\]"),
        ({"space": {"hidden_sizes": ("32", "64")}}, "ambiguous"),
        ({"space": {"normalize_obs": ["speed", "fuel"]}}, "ambiguous"),
        ({"space": {"lr": [0.1, 0.2]}, "lr": 0.3}, "lr=0.3 holds it fixed"),
        (
            {"space": {"hidden_sizes": [[4], [8]]}, "model": ActorCritic},
            "shapes the built-in network",
        ),
        ({"space": {"weight_decay": [0.1, 0.2]}}, "adamw"),
        ({"space": {"lstm_size": [8, 16]}}, "recurrent"),
        ({"space": {"eval_seed": [1, 2]}}, "cannot be tuned"),
        ({"space": {"minimize": ["info/a", "info/b"]}}, "cannot be tuned"),
        ({"algo": "ppo", "space": {"batch_size": [64, 10**6]}}, "batch_size must be at most"),
        ({"algo": "ppo", "batch_size": 1000, "num_envs": 2, "rollout_steps": 8}, "at most"),
        ({"eval_every": 0}, "eval_every cannot be 0"),
        ({"trials": None}, "trials=30"),
    ],
)
def test_what_no_trial_would_get_is_refused(tune, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        tune(**{"trials": 2, **options})
    assert not (tmp_path / "study").exists()


def text_under(folder):
    return "".join(path.read_text() for path in folder.rglob("*") if path.is_file())


def test_a_study_keeps_no_secret_and_goes_on_only_with_its_task(tune, trials, tmp_path):
    def env_of(**config):
        return lambda: Counter(**config)

    tuned = tune(env=env_of(nan_in="hunter2"), space=GAMMAS, trials=1)
    assert "scrypt" not in tuned["config"].read_text()
    tune(env=env_of(nan_in="hunter2"), trials=2, resume=True)
    with pytest.raises(InputError, match=r"another task.*same_task=True") as raised:
        tune(env=env_of(nan_in="hunter3"), trials=3, resume=True)
    tune(env=env_of(nan_in="hunter3"), trials=3, resume=True, same_task=True)
    tune(env=env_of(nan_in="hunter3"), trials=4, resume=True)
    assert len(trials()) == 4
    assert "hunter" not in text_under(tmp_path) + str(raised.value)


def test_a_study_of_version_1_keeps_its_task_and_its_defaults(tune, tmp_path):
    study = shutil.copytree(STORED.with_name("study-v1-code"), tmp_path / "study")
    first = json.loads((study / "trials/trial-0/config.json").read_text())
    with pytest.raises(InputError, match="another task"):
        tune(env=functools.partial(Counter, nan_in="other"), steps=200, resume=True)
    env = functools.partial(Counter, nan_in="hunter2")
    tuned = tune(env=env, steps=200, trials=2, resume=True)
    assert "hunter" not in text_under(study)

    (second,) = Formula.started
    again = train("a2c", env, tmp_path / "again", **second.settings).run_config
    assert again["eval_seed"] is None
    best = train("a2c", env, tmp_path / "best", config=tuned["config"]).run_config
    for name in ("normalize_obs", "normalize_reward", "lr", "num_envs", "rollout_steps"):
        assert again[name] == best[name] == first[name]

    content = json.loads((study / "study.json").read_text())
    content["fixed"]["steps"] = 400
    (study / "study.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="has steps=400, but trial 0 was trained with 200"):
        tune(env=env, resume=True)


def test_an_agent_to_start_from_reaches_the_trials_and_its_network_is_not_searched(tune, tmp_path):
    agent = train("a2c", "CartPole-v1", tmp_path / "first", steps=40)
    tune(init_from=agent, trials=1)
    assert "normalize_obs" not in Formula.started[0].settings
    with pytest.raises(InputError, match="Pass init_from again"):
        tune(resume=True)
    tune(init_from=agent, trials=2, resume=True)
    assert all(run.job.request.init_from is not None for run in Formula.started)


def edit_stored_study(tmp_path, path, value):
    """Copy the stored study, and set the entry at ``path``, or delete it for ``...``."""
    file = shutil.copytree(STORED, tmp_path / "study") / "study.json"
    content = holder = json.loads(file.read_text())
    *above, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in above:
        holder = holder[key]
    if value is ...:
        del holder[last]
    else:
        holder[last] = value
    file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("total", "10"),
        ("fixed.steps", 4e2),
        ("space.hidden_sizes", [[8], "16,16"]),
        ("space.hidden_sizes", ...),
        ("space.lr", {"low": "1e-3", "high": 2e-3}),
        ("space.lr", [0.1, 0.2, 0.3, 0.4, 0.5]),
        ("space.gamma", {"low": 0, "high": 1}),
        ("trials.0", ...),
        ("trials.0.state", "Running"),
        ("trials.0.state", "failed"),
        ("trials.0.score", "10.5"),
        ("trials.0.evaluations", None),
        ("trials.0.settings.lr", ...),
    ],
)
def test_an_edited_study_goes_on(tune, trials, tmp_path, path, value):
    edit_stored_study(tmp_path, path, value)
    tune(trials=10, resume=True)
    assert len({trial["number"] for trial in trials()}) == 10
    assert {trial["state"] for trial in trials()} <= {"finished", "pruned"}
    # Its first trials were scored before there was an eval_seed.
    assert {run.settings["eval_seed"] for run in Formula.started} == {None}


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("total", "many", "total must be a number"),
        ("fresh_seeds", -1, "fresh_seeds must be at least 0"),
        ("format_version", 99, "upgrade"),
        ("fixed", [], "fixed must be a dict"),
        ("fixed.stpes", 5, "Did you mean 'steps'"),
        ("fixed.env", ..., "'env' is missing"),
        ("space", ..., "'space' is missing"),
        ("space.lr", 0.1, "lr must have a list"),
        ("space.hidden_sizes", [4, 4], "ambiguous"),
        ("trials", {}, "trials must be a list"),
        ("trials.0", "bad", r"trials\[0\]: a trial must be an object"),
        ("trials.1.state", "done", r"trials\[1\]: state must be one of"),
        ("trials.1.state", ..., "'state' is missing"),
        ("trials.1.score", None, "score of a finished trial must be a number"),
        ("trials.1.number", 0, "two trials have the number 0"),
        ("trials.1.note", "good", "no 'note'"),
        ("trials.1.evaluations", [8.5], r"must be \[interval, value\]"),
        ("trials.1.settings.lr", "fast", "lr must be a number"),
    ],
)
def test_an_edit_that_cannot_stand_is_named(tune, tmp_path, path, value, message):
    edit_stored_study(tmp_path, path, value)
    before = (tmp_path / "study" / "study.json").read_text()
    with pytest.raises(InputError, match=message) as raised:
        tune(resume=True)
    assert "study.json" in str(raised.value)
    assert (tmp_path / "study" / "study.json").read_text() == before
