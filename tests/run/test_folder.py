"""No run is lost, and a folder holds one run, whatever is done to it."""

import json
import logging
import os
import shutil

import pytest

import parl_algos
from parl_algos.errors import FileInUseError, InputError
from tests.run.test_train import curve, events, files
from tests.tasks import Crash, assert_same_state, crash_at, same_weights, train

SETTINGS = {"num_envs": 2, "checkpoint_every": 100, "eval_every": 100, "eval_episodes": 2}


def run(run_dir, steps, **settings):
    return train("a2c", "CartPole-v1", run_dir, steps=steps, **{**SETTINGS, **settings})


def checkpoint(run_dir, step):
    return run_dir / "checkpoints" / f"step-{step:012d}.safetensors"


def at_step(step, action):
    return [lambda run: action() if run.step == step else None]


@pytest.fixture
def unbroken(tmp_path, caplog):
    agent = run(tmp_path / "unbroken", 400, lr_decay=False)
    assert not caplog.text
    return agent


def assert_as_unbroken(run_dir, unbroken):
    assert_same_state(parl_algos.load(run_dir).state_dict(), unbroken.state_dict())
    for name in ("metrics.csv", "evaluations.csv"):
        assert curve(run_dir, name) == curve(unbroken.run_dir, name)


@pytest.mark.slow
@pytest.mark.parametrize("step", [200, 300, 1000])
@pytest.mark.parametrize("other_seed", [0, 1])
def test_another_runs_checkpoint_is_named_and_neither_used_nor_deleted(
    tmp_path, caplog, unbroken, step, other_seed
):
    run(tmp_path / "other", step, seed=other_seed)
    foreign = checkpoint(tmp_path / "other", step).read_bytes()
    run(tmp_path / "run", 200, lr_decay=False)
    checkpoint(tmp_path / "run", step).write_bytes(foreign)
    run(tmp_path / "run", 400, resume=True)
    assert f"step-{step:012d}.safetensors is from another run" in caplog.text
    assert foreign in files(tmp_path / "run").values()
    assert_as_unbroken(tmp_path / "run", unbroken)


def test_a_checkpoint_that_comes_during_a_run_is_left_alone(tmp_path, caplog, unbroken):
    run(tmp_path / "other", 1000)
    paths = [checkpoint(tmp_path / name, 1000) for name in ("other", "run")]
    run(tmp_path / "run", 400, lr_decay=False, callbacks=at_step(50, lambda: shutil.copy(*paths)))
    assert caplog.text.count("is from another run") == 1
    assert [checkpoint(tmp_path / "run", s).exists() for s in (300, 400, 1000)] == [True] * 3
    assert_as_unbroken(tmp_path / "run", unbroken)


def test_another_runs_best_policy_or_config_is_not_taken_for_the_runs_own(tmp_path, caplog):
    for name in ("run", "other"):
        run(tmp_path / name, 100)
    best = "checkpoints/best.safetensors"
    foreign = (tmp_path / "other" / best).read_bytes()
    (tmp_path / "run" / best).write_bytes(foreign)
    with pytest.raises(InputError, match=r"best\.safetensors is from another run"):
        parl_algos.load(tmp_path / "run", checkpoint="best")
    agent = run(tmp_path / "run", 200, resume=True)
    assert "kept as best.unusable" in caplog.text
    assert foreign in files(tmp_path / "run").values()
    loaded = parl_algos.load(tmp_path / "run", checkpoint="best")
    assert same_weights(loaded.get_weights(), agent.get_weights())

    shutil.copy(tmp_path / "other" / "config.json", tmp_path / "run")
    before = files(tmp_path / "run")
    with pytest.raises(InputError, match=r"belong to another run than config\.json"):
        run(tmp_path / "run", 300, resume=True)
    assert files(tmp_path / "run") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["config.json", "metrics.csv", "evaluations.csv", "checkpoints", ".lock", "."]
)
def test_what_is_removed_during_a_run_is_named_and_written_again(tmp_path, caplog, unbroken, name):
    path = tmp_path / "run" / name
    remove = shutil.rmtree if name in ("checkpoints", ".") else os.remove
    run(tmp_path / "run", 400, lr_decay=False, callbacks=at_step(250, lambda: remove(path)))
    assert str(path) in caplog.text
    assert_as_unbroken(tmp_path / "run", unbroken)
    assert events(tmp_path / "run") == events(unbroken.run_dir)
    parl_algos.load(tmp_path / "run", checkpoint="best")


def test_a_table_that_an_editor_saves_during_a_run_loses_no_row(tmp_path, caplog, unbroken):
    def save_as_an_editor_does():
        (tmp_path / "saved").write_text("my notes\n")
        os.replace(tmp_path / "saved", tmp_path / "run" / "metrics.csv")

    run(tmp_path / "run", 400, lr_decay=False, callbacks=at_step(150, save_as_an_editor_does))
    assert "kept as metrics.csv-changed" in caplog.text
    assert (tmp_path / "run" / "metrics.csv-changed").read_text() == "my notes\n"
    assert_as_unbroken(tmp_path / "run", unbroken)


def test_a_run_whose_folder_another_has_taken_moves_next_door(tmp_path, caplog, unbroken):
    taken = {}

    def take():
        shutil.rmtree(tmp_path / "run")
        run(tmp_path / "run", 100, seed=9)
        taken.update(files(tmp_path / "run"))

    agent = run(tmp_path / "run", 400, lr_decay=False, callbacks=at_step(150, take))
    assert files(tmp_path / "run") == taken
    assert agent.run_dir == tmp_path / "run-rescued"
    assert "goes on in" in caplog.text
    assert_as_unbroken(agent.run_dir, unbroken)


def test_a_run_stays_in_its_folder_when_the_working_folder_changes(tmp_path, monkeypatch, unbroken):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "away").mkdir()
    run("run", 400, lr_decay=False, callbacks=at_step(150, lambda: os.chdir("away")))
    assert not list((tmp_path / "away").iterdir())
    assert_as_unbroken(tmp_path / "run", unbroken)


def test_edits_before_a_resume_are_named_and_kept(tmp_path, caplog):
    run(tmp_path, 200)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "gamma": 0.5}))
    other_curve = "step,seconds,episode_return,episode_length\n7,0.1,7.0,7\n900,0.1,9.0,9\n"
    (tmp_path / "metrics.csv").write_text(other_curve)
    (tmp_path / "checkpoints" / "best.safetensors").unlink()
    run(tmp_path, 300, resume=True)
    assert "has gamma=0.5, but the run was trained with 0.99" in caplog.text
    assert "metrics.csv was removed or changed since the checkpoint" in caplog.text
    assert "best.safetensors is gone" in caplog.text
    assert (tmp_path / "metrics.csv-changed").read_text() == other_curve


def test_an_untouched_folder_resumes_without_a_word(tmp_path, caplog, unbroken):
    with pytest.raises(Crash):
        run(tmp_path / "run", 400, lr_decay=False, callbacks=[crash_at(250)])
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    run(tmp_path / "copy", 400, resume=True)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert_as_unbroken(tmp_path / "copy", unbroken)


@pytest.mark.parametrize("name", ["best", "step-000000000400"])
def test_an_agent_restores_a_checkpoint(tmp_path, unbroken, name):
    agent = run(tmp_path / "run", 10, seed=1)
    agent.restore(unbroken.run_dir / "checkpoints" / f"{name}.safetensors")
    wanted = parl_algos.load(unbroken.run_dir, checkpoint="best" if name == "best" else "latest")
    assert_same_state(agent.state_dict(), wanted.state_dict())


class Killed(BaseException):
    pass


def test_a_kill_loses_no_row_of_a_table_that_has_to_be_rewritten_in_place(
    tmp_path, monkeypatch, caplog
):
    """As on Windows, while a viewer holds the table and it gains a column."""
    table = tmp_path / "logged.csv"
    replace = os.replace

    def refuse_the_table_and_die_while_writing_it(source, target):
        if target == table and table.exists():
            raise FileInUseError("it is open in another program")
        replace(source, target)
        if target == table.with_suffix(".csv-spare") and table.stat().st_size > 100:
            table.write_bytes(target.read_bytes()[:30])
            raise Killed

    def log(run):
        run.log("early", run.step)
        if run.step >= 150:
            run.log("late", run.step)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse_the_table_and_die_while_writing_it)
        with pytest.raises(Killed):
            run(tmp_path, 200, callbacks=[log])
    run(tmp_path, 200, callbacks=[log], resume=True)

    whole = run(tmp_path / "whole", 200, callbacks=[log])
    assert curve(tmp_path, "logged.csv") == curve(whole.run_dir, "logged.csv")
    assert "was removed or changed" not in caplog.text
    assert not list(tmp_path.glob("*-spare"))
