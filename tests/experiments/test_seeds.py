import json
import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import pytest

import parl_algos
from parl_algos.errors import InputError, UserError
from parl_algos.models import ActorCritic
from parl_algos.run.experiments import seeds
from tests.tasks import Counter, Crash, same_weights, train

pytestmark = pytest.mark.slow

SHORT = {"steps": 400, "hidden_sizes": 4, "lr": 0.01, "checkpoint_every": 100}


def test_failed_seeds_stop_no_other_and_a_resume_gives_the_weights_of_single_runs(tmp_path, caplog):
    def misfortune(run):
        if run.step >= 200 and run.settings.seed == 0:
            raise Crash
        if run.step >= 200 and run.settings.seed == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    env = "OnlyHere-v0"  # No other process has it.
    gymnasium.register(env, "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=50)
    with pytest.raises((Crash, ChildProcessError)):
        train("a2c", env, tmp_path / "all", seeds=range(3), jobs=2, callbacks=[misfortune], **SHORT)
    assert "Seed 0 failed" in caplog.text
    assert "the process of seed 1 ended with signal 9" in caplog.text
    assert (tmp_path / "all/seed-2/checkpoints/step-000000000400.safetensors").exists()

    with pytest.raises(InputError, match="cannot change lr"):
        train("a2c", env, tmp_path / "all", resume=True, lr=0.5)
    (tmp_path / "all" / "seed-7").mkdir()  # As if the run had been cut before this one's turn.
    agents = train("a2c", env, tmp_path / "all", resume=True, jobs=2)
    for seed, agent in zip((0, 1, 2, 7), agents, strict=True):
        alone = train("a2c", env, tmp_path / str(seed), seed=seed, threads=1, **SHORT)
        assert same_weights(agent.get_weights(), alone.get_weights())
    with pytest.raises(InputError, match="holds a run for each seed; name one"):
        parl_algos.load(tmp_path / "all")
    for again in ({"seeds": [0]}, {}):
        with pytest.raises(InputError, match="already holds a run"):
            train("a2c", env, tmp_path / "all", **again)


def test_what_a_resume_changed_holds_for_every_seed_after_an_interruption(tmp_path, monkeypatch):
    for seed, steps in enumerate([200, 200, 1000]):
        train("a2c", Counter, tmp_path / f"seed-{seed}", seed=seed, **{**SHORT, "steps": steps})

    def interrupt(*_):
        raise KeyboardInterrupt

    changed = {"steps": 800, "checkpoint_every": 400}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(seeds, "run_jobs", interrupt)
        train("a2c", Counter, tmp_path, seeds=[1, 2, 3], resume=True, **changed)
    configs = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*/config.json"))]
    found = [(each["seed"], each["steps"], each["checkpoint_every"]) for each in configs]
    assert found == [(0, 200, 100), (1, 800, 400), (2, 1000, 400), (3, 800, 400)]
    assert len({config["run_id"] for config in configs}) == 4

    (tmp_path / "seed-0" / "config.json").write_text("{")
    with pytest.raises(InputError, match=r"seed-0/config\.json"):
        train("a2c", Counter, tmp_path, seeds=[0, 1, 3], resume=True)
    alone = train("a2c", Counter, tmp_path / "alone", seed=3, threads=1, **{**SHORT, **changed})
    assert same_weights(parl_algos.load(tmp_path / "seed-3").get_weights(), alone.get_weights())
    assert (tmp_path / "seed-1/checkpoints/step-000000000800.safetensors").exists()


def test_no_kind_of_error_in_a_seed_ends_another(tmp_path, caplog):
    class Halt(BaseException):
        pass

    def misfortune(run):
        errors = [SystemExit(0), KeyboardInterrupt(), Halt(), Crash(threading.Lock())]
        if run.settings.seed < len(errors):
            raise errors[run.settings.seed]

    with pytest.raises(ChildProcessError, match=r"seed 0 was ended by SystemExit\(0\)"):
        train("a2c", Counter, tmp_path, seeds=range(5), jobs=1, callbacks=[misfortune], **SHORT)
    for words in ("by KeyboardInterrupt()", "by Halt()", "Crash: <unlocked"):
        assert words in caplog.text
    assert (tmp_path / "seed-4/checkpoints/step-000000000400.safetensors").exists()


def test_seeds_without_evaluations_suggest_no_comparison(tmp_path, capsys):
    parl_algos.train("a2c", "CartPole-v1", seeds=[0], steps=40, eval_every=0, run_dir=tmp_path)
    summary = capsys.readouterr().err
    assert "parl-algos plot" in summary
    assert "parl-algos compare" not in summary


def test_ctrl_c_saves_every_seed(tmp_path):
    command = [sys.executable, "-m", "parl_algos", "train", "a2c", "CartPole-v1", "--steps", "1e9"]
    command += ["--seeds", "0,1", "--jobs", "2", "--run-dir", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + 120
        while len(list(tmp_path.glob("seed-*/checkpoints/step-*"))) < 2:
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        printed = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "seed 0: Saved step" in printed
    assert "seed 1: Saved step" in printed
    assert "Traceback" not in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": "0,0"}, "different numbers"),
        ({"seeds": []}, "different numbers"),
        ({"seeds": range(10**12)}, "1 to 1000"),
        ({"seeds": "0,x"}, "each of seeds"),
        ({"seeds": "3"}, "may be a count or one seed"),
        ({"seeds": 3}, "must list the seeds"),
        ({"seeds": [0], "seed": 1}, "not both"),
        ({"jobs": 2}, "seeds"),
        ({"seeds": [0], "jobs": 0}, "jobs must be"),
        ({"seeds": [0], "device": "npu"}, "is not there"),
        ({"seeds": [0], "resume": True}, "no seed's run"),
        ({"seeds": [0], "env_kwargs": {"size": 1}}, "size"),
        (
            {
                "seeds": [0],
                "model": ActorCritic(Counter.observation_space, gymnasium.spaces.Discrete(2)),
            },
            "built already",
        ),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        train("a2c", Counter, tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()
