"""Programs in the style of PARL's examples run unedited, and learn."""

import re
from pathlib import Path

import pytest

from tests.env.processes import gym_python, python

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")


def run(name, *args, cwd, flags=(), **options):
    out = python(
        "-m", "parl_algos", "run", *flags, PROGRAMS / name, *args, cwd=cwd, **options
    ).stdout
    return dict(re.findall(r"(before|after): (\S+)", out))


@pytest.mark.parametrize("command", ["ddpg.py", "td3.py --policy_freq 2", "sac.py"])
def test_off_policy(tmp_path, command):
    scores = run(*command.split(), cwd=tmp_path)
    assert float(scores["before"]) < -4 and float(scores["after"]) > -2
    assert len(list(tmp_path.glob("train_log/*/events.*"))) == 1


@pytest.mark.parametrize("command", ["a2c.py CartPole-v0 8 12000", "policy_gradient.py"])
def test_on_policy(tmp_path, command):
    scores = run(*command.split(), cwd=tmp_path)
    assert float(scores["before"]) < 50 and float(scores["after"]) > 80


def test_a2c_plays_whole_games_of_atari(tmp_path):
    scores = run("a2c.py", "BreakoutNoFrameskip-v4", 1, 400, cwd=tmp_path)
    assert 0 <= float(scores["after"]) < 20


def test_policy_gradient_on_the_real_gym(tmp_path):
    options = {"flags": ["--legacy-gym"], "executable": gym_python("0.25.2")}
    assert float(run("policy_gradient.py", cwd=tmp_path, **options)["after"]) > 80
