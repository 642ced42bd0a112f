"""Sizes past a limit, or past the machine's memory, are refused before anything is written."""

import json

import numpy as np
import pytest

from parl_algos.cli import main
from parl_algos.errors import InputError
from tests.tasks import Counter, train


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("a2c CartPole-v1 --num-envs 1e9", "num_envs must be"),
        ("a2c CartPole-v1 --num-envs 1e6 --subprocesses", "num_envs=1000000 with subprocesses"),
        ('a2c pong --num-envs 1e6 --env-kwargs {"stack_num":999}', "num_envs=1000000 games"),
        ("a2c CartPole-v1 --hidden-sizes 1e7,1e7", "hidden_sizes=(10000000, 10000000)"),
        ("td3 Pendulum-v1 --hidden-sizes 1e13", "hidden_sizes="),
        (f"a2c CartPole-v1 --hidden-sizes {'1,' * 2000}", "at most 1024 layers"),
        ("ppo CartPole-v1 --recurrent --lstm-size 1e7", "lstm_size=10000000"),
        ("ppo CartPole-v1 --rollout-steps 1e12", "rollout_steps=1000000000000"),
        ("ppo CartPole-v1 --epochs 1e12", "epochs must be"),
        ("td3 Pendulum-v1 --batch-size 1e12", "batch_size=1000000000000"),
        ("td3 Pendulum-v1 --n-step 1e12", "n_step must be"),
        ("td3 Pendulum-v1 --updates-per-step 1e12", "updates_per_step must be"),
        ("reinforce CartPole-v1 --episodes-per-update 1e12", "episodes_per_update must be"),
        ("a2c CartPole-v1 --eval-episodes 1e12", "eval_episodes must be"),
        ("a2c CartPole-v1 --steps 1e300", "steps must be"),
        (f'a2c CartPole-v1 --env-kwargs {{"a":{"[" * 99}{"]" * 99}}}', "nested at most 32"),
        (f'a2c CartPole-v1 --env-kwargs {{"a":{"[" * 99999}}}', "must be a JSON object"),
    ],
    ids=lambda text: text[:48],
)
def test_an_absurd_size_is_named(tmp_path, capsys, arguments, named):
    assert main(["train", *arguments.split(), "--run-dir", str(tmp_path / "run")]) == 2
    error = capsys.readouterr().err
    assert named in error
    assert len(error) < 500
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_copies_are_held_against_the_memory_that_the_first_ones_take(tmp_path):
    class Heavy(Counter):
        def __init__(self):
            super().__init__()
            self.world = np.ones(2**18)

    with pytest.raises(InputError, match=r"num_envs=1000000 needs [\d,.]+ GB"):
        train("a2c", Heavy, tmp_path, num_envs=1e6)


def test_a_word_may_be_in_any_letter_case(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"device": "CPU", "noise": "OU"}))
    train("ddpg", "Pendulum-v1", tmp_path / "run", config=tmp_path / "c.json", steps=1)
    assert json.loads((tmp_path / "run" / "config.json").read_text())["noise"] == "ou"
