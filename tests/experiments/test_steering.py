"""Wrappers, targets, optimisers, schedules and activations."""

import json
import math
from dataclasses import dataclass

import gymnasium
import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

import parl_algos
from parl_algos.cli import main
from parl_algos.core import SGD, AdamW, RMSProp
from parl_algos.errors import InputError, UserError
from parl_algos.models import MLP
from parl_algos.run import setting
from parl_algos.run.recipes.registry import recipes
from tests.algorithms_in_small import ALGORITHMS, small_run
from tests.tasks import Counter, Crash, crash_at, same_weights, train

SHORT = {"steps": 24, "num_envs": 2, "rollout_steps": 3, "hidden_sizes": 4}


class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def plus_one(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward + 1)


def column(path, index):
    return [float(line.split(",")[index]) for line in path.read_text().splitlines()[1:]]


@pytest.mark.slow
@pytest.mark.parametrize("where", [{}, {"subprocesses": True}, {"collectors": 1}])
def test_wrappers_apply_in_order_and_in_evaluation(tmp_path, where):
    wrappers = [Doubled, plus_one]
    agent = train("a2c", Counter, tmp_path, wrappers=wrappers, eval_every=24, **SHORT, **where)
    assert set(column(tmp_path / "metrics.csv", 2)) == {3 * (2 + 1)}
    assert column(tmp_path / "evaluations.csv", 2) == [9]
    assert parl_algos.evaluate(agent, Counter, wrappers=wrappers[::-1])["mean_return"] == 3 * 4


@pytest.mark.slow
def test_a_runs_wrappers_are_named_again_and_never_imported_by_its_file(tmp_path, capsys):
    flag = ["--wrapper", "gymnasium.wrappers:TimeAwareObservation"]
    command = ["train", "a2c", "CartPole-v1", "--run-dir", str(tmp_path), "--no-progress"]
    assert main([*command, "--steps", "40", *flag]) == 0
    assert parl_algos.load(tmp_path).observation_space.shape == (5,)
    for again in ([*command, "--resume", "--steps", "80"], ["eval", str(tmp_path)]):
        assert main(again) == 2
        assert " ".join(flag) in capsys.readouterr().err
        assert main([*again, *flag]) == 0
    assert main(["check", "CartPole-v1", *flag]) == 0


def test_an_atari_game_takes_wrappers(tmp_path):
    def short(env):
        return gymnasium.wrappers.TimeLimit(plus_one(env), 4)

    train("a2c", "pong", tmp_path, wrappers=[short], steps=10, num_envs=1)
    assert column(tmp_path / "metrics.csv", 2) == [4, 4]


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (gymnasium.wrappers.TimeLimit, "must take an environment alone"),
        (lambda env: None, "must return an environment"),
        (3, "each of wrappers"),
    ],
)
def test_a_bad_wrapper_is_named_before_anything_is_written(tmp_path, wrapper, message):
    with pytest.raises(UserError, match=message):
        train("a2c", Counter, tmp_path / "run", wrappers=[wrapper], **SHORT)
    assert not (tmp_path / "run").exists()


def test_evaluation_may_have_an_environment_of_its_own(tmp_path):
    train("a2c", Counter, tmp_path / "a", eval_env=lambda: Counter((7,)), eval_every=24, **SHORT)
    assert column(tmp_path / "a" / "evaluations.csv", 2) == [7]
    with pytest.raises(InputError, match="other spaces"):
        train("a2c", Counter, tmp_path / "b", eval_env="CartPole-v1", eval_every=24, **SHORT)


def test_a_run_stops_at_its_target_and_stays_there(tmp_path):
    settings = {**SHORT, "eval_every": 6, "resume": "auto"}
    for target, steps in [(3, [6]), (3, [6]), (3.5, [6, 12, 18, 24])]:
        train("a2c", Counter, tmp_path, stop_at_return=target, **settings)
        assert column(tmp_path / "evaluations.csv", 0) == steps
    with pytest.raises(InputError, match="eval_every cannot be 0"):
        train("a2c", Counter, tmp_path / "other", stop_at_return=1)


def steps_on_a_plane(kind, **options):
    """Take two steps of rate 0.1, from 1, down a gradient of 2; return a matrix and a vector."""
    tensors = [paddle.ones(shape) for shape in ([1, 1], [1])]
    for tensor in tensors:
        tensor.stop_gradient = False
    optimizer = kind(tensors, 0.1, **options)
    for _ in range(2):
        optimizer.minimize(2 * (tensors[0].sum() + tensors[1].sum()))
    return [tensor.item() for tensor in tensors]


def test_each_rule_takes_the_steps_worked_by_hand():
    assert_allclose(steps_on_a_plane(SGD), [0.6, 0.6], rtol=1e-5)
    assert_allclose(steps_on_a_plane(SGD, max_grad_norm=2**0.5), [0.8, 0.8], rtol=1e-5)
    # The mean squares are 0.04, and then 0.0796.
    after = 1 - 0.2 / 0.04**0.5 - 0.2 / 0.0796**0.5
    assert_allclose(steps_on_a_plane(RMSProp), [after, after], rtol=1e-5)
    matrix = (1 * 0.95 - 0.1) * 0.95 - 0.1
    assert_allclose(steps_on_a_plane(AdamW, weight_decay=0.5), [matrix, 0.8], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_each_choice_changes_a_run_and_resumes_exactly(tmp_path, algo):
    env, settings = small_run(algo, tmp_path)
    settings = {**settings, "steps": 96, "hidden_sizes": 4, "checkpoint_every": 16}
    choices = {"optimizer": "rmsprop", "lr_schedule": "cosine", "activation": "elu"}
    whole = train(algo, env, tmp_path / "whole", **settings, **choices).get_weights()
    for name in choices:
        others = {key: value for key, value in choices.items() if key != name}
        without = train(algo, env, tmp_path / name, **settings, **others)
        assert not same_weights(whole, without.get_weights()), name
    with pytest.raises(Crash):
        train(algo, env, tmp_path / "broken", callbacks=[crash_at(60)], **settings, **choices)
    assert same_weights(whole, train(algo, env, tmp_path / "broken", resume=True).get_weights())


def test_a_schedule_replaces_the_decay(tmp_path):
    def weights(name, **settings):
        return train("a2c", Counter, tmp_path / name, **SHORT, **settings).get_weights()

    constant = weights("constant", lr_schedule="constant", lr=0.01)
    assert same_weights(constant, weights("plain", lr_decay=False, lr=0.01))
    assert same_weights(constant, weights("half", lr_schedule=lambda _: 0.5, lr=0.02))
    decayed, linear = weights("decayed"), weights("linear", lr_schedule="linear")
    for name in decayed:
        assert_allclose(linear[name], decayed[name], atol=1e-7)


def test_a_function_is_a_schedule_that_must_be_passed_again(tmp_path):
    def warm_up(progress):
        return min(1, 0.1 + 2 * progress)

    settings = {**SHORT, "checkpoint_every": 6, "lr_schedule": warm_up}
    whole = train("a2c", "CartPole-v1", tmp_path / "whole", **settings)
    with pytest.raises(Crash):
        train("a2c", "CartPole-v1", tmp_path / "b", callbacks=[crash_at(18)], **settings)
    assert "warm_up" in json.loads((tmp_path / "b" / "config.json").read_text())["lr_schedule"]
    with pytest.raises(InputError, match="Pass it again"):
        train("a2c", "CartPole-v1", tmp_path / "b", resume=True)
    resumed = train("a2c", "CartPole-v1", tmp_path / "b", resume=True, lr_schedule=warm_up)
    assert same_weights(whole.get_weights(), resumed.get_weights())
    assert same_weights(whole.get_weights(), parl_algos.load(tmp_path / "b").get_weights())
    with pytest.raises(InputError, match=r"lr_schedule\(0\) must be"):
        train("a2c", Counter, tmp_path / "c", lr_schedule=lambda _: -1)


@pytest.mark.parametrize(
    ("name", "at_minus_one"),
    [
        ("relu", 0),
        ("tanh", math.tanh(-1)),
        ("elu", 1 / math.e - 1),
        ("gelu", -0.158655),
        ("silu", -1 / (1 + math.e)),
        ("leaky_relu", -0.01),
    ],
)
def test_each_activation(name, at_minus_one):
    network = MLP([1, 1, 1], name)
    for layer in network.layers:
        layer.weight.set_value(np.ones((1, 1), np.float32))
        layer.bias.set_value(np.zeros(1, np.float32))
    assert_allclose(network(paddle.full([1, 1], -1.0)).item(), at_minus_one, atol=1e-5)
    assert recipes()["ppo"](activation=name).activation == name


def test_an_activation_that_would_change_nothing_is_refused(tmp_path):
    with pytest.raises(InputError, match="this network has none"):
        train("a2c", Counter, tmp_path, hidden_sizes=(), activation="elu")


def test_a_recipe_is_told_of_a_name_that_every_run_has_or_that_none_calls(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Mine(recipes()["a2c"]):
        optimizer: str = setting("lion", "Mine.")

    class Noisy(recipes()["td3"]):
        def build_noise(self):
            return None

    with pytest.raises(InputError, match="give Mine's own another name"):
        train(Mine, Counter, tmp_path, **SHORT)
    with pytest.raises(TypeError, match="name it build_exploration"):
        train(Noisy, "Pendulum-v1", tmp_path)
