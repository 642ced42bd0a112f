"""What a run shows: infos, logged values, evaluations, and its lines."""

import csv
import shlex

import gymnasium
import numpy as np
import pytest

import parl_algos
from parl_algos.cli import main
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run import Callback
from parl_algos.run.store.metrics import read_events
from tests.tasks import Counter, Crash, crash_at, train

SHORT = {"steps": 24, "num_envs": 2, "rollout_steps": 3, "hidden_sizes": 4}


class Reporting(gymnasium.Wrapper):
    """Episodes of three steps, of which each copy's odd ones succeed."""

    def __init__(self):
        super().__init__(Counter())

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        episode = self.env.episode
        info = {
            "is_success": np.bool_(episode % 2),
            "cost": np.float32(10 * episode + self.env.steps),
            "parts": {"fuel": 2},
            "=note": "=1+1\nsecond line",
        }
        return obs, reward, terminated, truncated, info


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def scalars(folder):
    events = read_events(next(folder.glob("events.*")).read_bytes())
    return {(e.step, v.tag): v.simple_value for e, _ in events for v in e.summary.value}


@pytest.mark.slow
@pytest.mark.parametrize("where", [{}, {"subprocesses": True}, {"collectors": 2}])
def test_last_infos_reach_the_table_tensorboard_and_callbacks(tmp_path, where):
    seen = []
    keys = "cost, parts.fuel,=note"
    callbacks = [lambda run: seen.extend(run.episodes)]
    train("a2c", Reporting, tmp_path, log_info=keys, callbacks=callbacks, **SHORT, **where)
    table = rows(tmp_path / "metrics.csv")
    assert [float(row["info/cost"]) for row in table] == [3, 3, 13, 13, 23, 23, 33, 33]
    assert [row["is_success"] for row in table] == list("00110011")
    assert (table[0]["info/parts.fuel"], table[0]["info/=note"]) == ("2", "'=1+1 second line")
    assert [episode.info["cost"] for episode in seen] == [3, 3, 13, 13, 23, 23, 33, 33]
    found = scalars(tmp_path)
    assert (found[24, "info/cost"], found[24, "episode/success_rate"]) == (18, 0.5)


@pytest.mark.slow
def test_collectors_that_run_ahead_keep_infos_through_a_resume(tmp_path):
    settings = {"steps": 24, "num_envs": 1, "collectors": 1, "checkpoint_every": 7}
    with pytest.raises(Crash):
        train("dqn", Reporting, tmp_path, log_info="cost", callbacks=[crash_at(9)], **settings)
    train("dqn", Reporting, tmp_path, resume=True)
    assert all(float(row["info/cost"]) % 10 == 3 for row in rows(tmp_path / "metrics.csv"))
    assert len(rows(tmp_path / "metrics.csv")) >= 7


def test_an_unknown_key_warns_once_with_those_that_came(tmp_path, caplog):
    train("a2c", Reporting, tmp_path, log_info=["cots"], **{**SHORT, "steps": 200})
    assert caplog.text.count("has had 'cots'") == 1
    assert "'cost'" in caplog.text


def test_the_success_rate_is_in_evaluations(tmp_path):
    agent = train("a2c", Reporting, tmp_path, **SHORT, eval_every=12, eval_episodes=32)
    assert [row["success_rate"] for row in rows(tmp_path / "evaluations.csv")] == ["0.5", "0.5"]
    assert parl_algos.evaluate(agent, Reporting, 3, num_envs=1)["success_rate"] == 1 / 3
    assert "success_rate" not in parl_algos.evaluate(agent, Counter)


class Logs(Callback):
    def __init__(self):
        self.heard = []

    def on_update(self, run):
        run.log("twice", 2 * run.step)
        if run.step == 18:
            run.log("@late", np.float32(0.5))

    def on_evaluation(self, run):
        self.heard.append((run.step, run.evaluation["mean_return"]))


def test_logged_values_and_evaluations_survive_a_resume(tmp_path):
    logs, settings = Logs(), {**SHORT, "eval_every": 12, "checkpoint_every": 12}
    with pytest.raises(Crash):
        train("a2c", Counter, tmp_path, callbacks=[logs, crash_at(24)], **settings)
    train("a2c", Counter, tmp_path, callbacks=[logs], resume=True, **settings)
    table = [(row["step"], row["twice"], row["'@late"]) for row in rows(tmp_path / "logged.csv")]
    assert table == [
        ("6", "12.0", ""),
        ("12", "24.0", ""),
        ("18", "36.0", "0.5"),
        ("24", "48.0", ""),
    ]
    assert logs.heard == [(12, 3), (24, 3)]
    assert scalars(tmp_path)[18, "@late"] == 0.5
    assert not list(tmp_path.glob("*changed*"))


@pytest.mark.parametrize(
    ("name", "value", "error"), [("step", 1, InputError), ("x", [1, 2], InputTypeError)]
)
def test_log_refuses_what_is_no_named_number(tmp_path, name, value, error):
    with pytest.raises(error, match="must be"):
        train("a2c", Counter, tmp_path, callbacks=[lambda run: run.log(name, value)], **SHORT)


def test_a_run_prints_plain_lines_and_commands_that_work(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("a2c", "CartPole-v1", "my run", steps=400, eval_every=200, progress=True)
    printed = capsys.readouterr().err
    assert "\r" not in printed
    assert "Evaluation at step 200: return" in printed
    assert "the best so far" in printed
    commands = [shlex.split(line) for line in printed.partition("Next:\n")[2].splitlines()]
    assert [words[1] for words in commands] == ["eval", "plot", "export"]
    assert [main(words[1:]) for words in commands] == [0, 0, 0]


def succeeding(value):
    class Partly(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": value}

    return Partly


def test_a_success_may_be_a_share(tmp_path):
    train("a2c", succeeding(0.25), tmp_path, eval_every=24, **SHORT)
    assert {row["is_success"] for row in rows(tmp_path / "metrics.csv")} == {"0.25"}
    assert rows(tmp_path / "evaluations.csv")[0]["success_rate"] == "0.25"


@pytest.mark.parametrize("value", ["True", 3, -1, float("nan"), np.array([True, False])])
def test_any_other_success_is_refused_after_a_checkpoint(tmp_path, value):
    with pytest.raises(InputError, match="must be true, false or a share from 0 to 1, got"):
        train("a2c", succeeding(value), tmp_path, **SHORT)
    assert (tmp_path / "checkpoints" / "step-000000000006.safetensors").exists()
