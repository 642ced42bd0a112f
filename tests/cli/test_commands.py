import json

import pytest

from parl_algos.cli import main
from parl_algos.data import load_dataset

SMALL = "--hidden-sizes 16 --batch-size 8 --eval-every 0 --no-progress"


@pytest.fixture(autouse=True)
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def call(line):
        return main(line.split()), *capsys.readouterr()

    return call


def test_train_resume_and_eval(cli, tmp_path):
    code, out, err = cli(
        "train a2c CartPole-v1 --steps 2e2 --run-dir r --entropy-coeff -1e-2 --no-lr-decay"
    )
    assert (code, out) == (0, "")
    assert "200/200" in err
    assert (
        "Resuming at step 200" in cli("train a2c CartPole-v1 --steps 1_000 --run-dir r --resume")[2]
    )
    config = json.loads((tmp_path / "r/config.json").read_text())
    assert (config["steps"], config["entropy_coeff"], config["lr_decay"]) == (1000, -0.01, False)
    code, out, _ = cli("eval r --episodes 3 --json --checkpoint best")
    scores = json.loads(out)
    assert scores["mean_return"] == pytest.approx(sum(scores["returns"]) / 3)
    assert cli("eval r --episodes 3 --checkpoint best")[1].startswith(
        f"return {scores['mean_return']:.2f}"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("train a3c pong", "invalid choice"),
        ("train --resume --run-dir old", "ALGO and ENV must come before the flags"),
        ("train a2c pnog", "Did you mean 'Pong'"),
        ("train a2c pong --step 5", "Did you mean '--steps'"),
        ("train a2c pong --batch-size 5", "unknown argument '--batch-size'"),
        ("train a2c pong --steps many", "steps must be a number, got 'many'"),
        ("train a2c pong --gamma 1.5", "at most 1, got 1.5"),
        ("train a2c pong --lr nan", "lr must be finite"),
        ("train a2c pong --seed -1", "seed must be at least 0"),
        ("train a2c pong --resume", "--resume needs --run-dir"),
        ("train a2c pong --config c.json", "cannot read the config file"),
        ("train a2c pong --env-kwargs g=1", "must be a JSON object"),
        ("train tqc CartPole-v1", "TQC needs continuous actions"),
        ("eval nowhere", "holds no run"),
        ("export nowhere out", "holds no run"),
        ("run nothing.py", "no script"),
    ],
)
def test_a_mistake_is_one_line_and_exit_2(cli, tmp_path, line, message):
    code, out, err = cli(line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_an_own_environment_is_not_imported_because_a_file_says_so(cli):
    assert cli("train a2c tests.tasks:Counter --steps 40 --run-dir r")[0] == 0
    code, _, err = cli("eval r")
    assert code == 2
    assert "--env tests.tasks:Counter" in err
    assert cli("eval r --env tests.tasks:Counter")[1] == "return 3.00 +/- 0.00 over 10 episodes\n"


def test_a_nan_exits_with_1(cli):
    kwargs = '{"nan_at":2,"nan_in":"reward"}'
    code, _, err = cli(f"train a2c tests.tasks:Counter --no-progress --env-kwargs {kwargs}")
    assert (code, err.count("\n")) == (1, 1)


def test_offline_training_never_steps_the_environment(cli, monkeypatch):
    import gymnasium.envs.classic_control as classic

    from parl_algos.run.store.folder import RunFolder

    assert cli(f"train td3 Pendulum-v1 --steps 1 --run-dir r {SMALL}")[0] == 0
    assert cli("eval r --episodes 2 --record d.npz")[0] == 0
    monkeypatch.setattr(classic.PendulumEnv, "step", None)
    for flags in ("--steps 20", "--steps 30 --resume"):
        assert cli(f"train td3 Pendulum-v1 --dataset d.npz --run-dir o {SMALL} {flags}")[0] == 0
    state = RunFolder("o").load_latest()
    assert state["agent"]["algorithm"]["updates"] == 30
    mean = state["agent"]["observations"]["obs"]["mean"]
    assert mean == pytest.approx(load_dataset("d.npz").obs.mean(0), abs=1e-5)
    code, _, err = cli("train td3 MountainCarContinuous-v0 --dataset d.npz")
    assert code == 2
    assert "d.npz" in err


def test_info_and_check(cli):
    assert {"parl-algos", "device", "threads"} <= {
        line.split()[0] for line in cli("info")[1].splitlines()
    }
    assert (
        cli("check Pendulum-v1 --episodes 2")[1]
        == "Pendulum-v1 kept to its spaces for 400 random steps\n"
    )
