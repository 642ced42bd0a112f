import json
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(tmp_path, script, flags, code=0, typed=""):
    command = [sys.executable, EXAMPLES / script, *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, input=typed, capture_output=True, text=True)
    assert done.returncode == code, done.stderr[-3000:]
    return done


@pytest.mark.slow
def test_a2c_atari_trains_and_resumes_its_own_game(tmp_path):
    first = run(tmp_path, "a2c_atari.py", "--env Breakout --steps 80 --seed 2 --run-dir r")
    assert "80/80" in first.stderr
    assert "1,686,693 weights" in first.stdout
    assert "160/160" in run(tmp_path, "a2c_atari.py", "--steps 1.6e2 --run-dir r --resume").stderr
    config = json.loads((tmp_path / "r" / "config.json").read_text())
    assert (config["env"], config["seed"], config["steps"]) == ("Breakout", 2, 160)


@pytest.mark.slow
def test_a2c_atari_explains_a_mistake(tmp_path):
    for flags in ("--env pnog", "--stepz 5"):
        assert run(tmp_path, "a2c_atari.py", flags, code=2).stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_ddpg_pendulum(tmp_path):
    lines = run(tmp_path, "ddpg_pendulum.py", "--steps 1020").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["step"] * 5 + ["mean"]


def test_td3_mujoco(tmp_path):
    run(tmp_path, "td3_mujoco.py", "--env Hopper-v5 --stop-at 0 --run-dir r")
    assert (tmp_path / "r" / "policy.pdiparams").exists()


@pytest.mark.slow
def test_own_network_learns(tmp_path):
    assert float(run(tmp_path, "own_network.py", "").stdout.split()[-1]) > -8


@pytest.mark.slow
def test_dqn_atari(tmp_path):
    assert "mean return" in run(tmp_path, "dqn_atari.py", "--steps 16 --episodes 1").stdout


@pytest.mark.slow
def test_her_bit_flipping(tmp_path):
    assert "of 200 goals" in run(tmp_path, "her_bit_flipping.py", "--steps 1100").stdout


@pytest.mark.slow
def test_experiment(tmp_path):
    done = run(tmp_path, "experiment.py", "--trials 2 --steps 500 --fresh-seeds 0 --out w")
    assert "3 seeds meet all deadlines in" in done.stdout
    assert "w/workshop.safetensors succeeds in" in done.stdout
    assert "success_rate" in (tmp_path / "w" / "table.csv").read_text()
    assert (tmp_path / "w" / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_qmix_finds_the_payoff_of_8_from_the_last_reward_alone(tmp_path):
    assert run(tmp_path, "team_two_step.py", "").stdout.split()[-1] == "8"


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="paddle2onnx does not exist there")
def test_attention_learns_under_ppo_and_sac(tmp_path):
    done = run(tmp_path, "attention_encoder.py", "--out b")
    assert done.stderr.count("Resuming") == 2
    # To stand still earns about -15.
    assert [float(line.split()[-1]) > -7 for line in done.stdout.splitlines()] == [True, True]
    assert (tmp_path / "b" / "sac.onnx").exists()


@pytest.mark.slow
def test_live_plant_learns(tmp_path):
    assert float(run(tmp_path, "live_plant.py", "").stdout.split()[4]) < 2


@pytest.mark.slow
@pytest.mark.parametrize("game", ["tictactoe", "connect-four --second"])
def test_a_person_plays_a_whole_game(game, tmp_path):
    pytest.importorskip("pettingzoo")
    moves = "x\n" + "\n".join("012345678" * 20)
    done = run(tmp_path, "play_a_game.py", f"{game} --steps 1", typed=moves)
    assert "That is none of them." in done.stdout
    assert done.stdout.splitlines()[-1] in ("You win.", "A draw.", "You lose.")


@pytest.mark.slow
def test_from_logs(tmp_path):
    pytest.importorskip("paddle2onnx")
    lines = run(tmp_path, "from_logs.py", "--steps 3000").stdout.splitlines()
    cloned, improved, online = (float(line.split()[-1]) for line in lines[:3])
    assert cloned < 0.7 * cloned < min(improved, online)
    assert (tmp_path / "runs" / "tank" / "policy.onnx").stat().st_size


def test_examples_are_short():
    assert all(len(path.read_text().splitlines()) < 80 for path in EXAMPLES.glob("*.py"))


def test_the_index_lists_every_example():
    index = (EXAMPLES / "README.md").read_text()
    names = {path.name for path in EXAMPLES.iterdir()} - {"README.md", "__pycache__"}
    assert [name for name in names if f"`{name}`" not in index] == []


@pytest.mark.slow
def test_the_notebook_trains_and_shows_a_curve_and_a_video(tmp_path):
    notebook = nbformat.read(EXAMPLES / "quickstart.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    *_, curve, video = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert "image/png" in curve[-1].data
    assert "image/gif" in video[-1].data
    assert float(next(each.text for each in video if each.get("name") == "stdout")) > 200
