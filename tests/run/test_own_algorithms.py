import functools
import json
from dataclasses import dataclass

import numpy as np
import pytest
from gymnasium import spaces

import parl_algos
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models import ActorCritic
from parl_algos.run import RolloutRecipe, export, setting
from tests.env.processes import python
from tests.own_algorithms import Q, TwoOptimisers, Weighted
from tests.tasks import Counter, Crash, Jobs, assert_same_state, crash_at, train

REPLAY = {"warmup_steps": 30, "batch_size": 16, "num_envs": 2}
ROLLOUT = {"rollout_steps": 8, "num_envs": 2}
IN_OBS = functools.partial(Jobs, "obs", limit=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        (Weighted, ROLLOUT),
        ("tests.own_algorithms:Weighted", {**ROLLOUT, "recurrent": True}),
        (Q, {**REPLAY, "priority_exponent": 0.5, "n_step": 2}),
        (Q, {**REPLAY, "collectors": 1, "max_policy_lag": 16}),
    ],
)
def test_it_gets_masks_dicts_normalisation_resuming_and_export(tmp_path, caplog, algo, settings):
    settings = {"steps": 128, "checkpoint_every": 50, "normalize_obs": True, **settings}
    whole = train(algo, IN_OBS, tmp_path / "whole", eval_every=128, **settings)
    with pytest.raises(Crash):
        train(algo, IN_OBS, tmp_path / "run", callbacks=[crash_at(90)], **settings)
    train(algo, IN_OBS, tmp_path / "run", resume=True)
    agent = parl_algos.load(tmp_path / "run")
    assert_same_state(agent.state_dict(), whole.state_dict())
    assert not caplog.records
    assert agent.state_dict()["observations"]["obs.weights"]["count"] == 128
    assert parl_algos.evaluate(agent, IN_OBS, 8, deterministic=False)["lengths"] == [3] * 8
    assert '"action_mask"' in export(agent, tmp_path / "policy")[0].read_text()


@pytest.mark.parametrize("offer", ["info", "obs", "method"])
@pytest.mark.parametrize("n_step", [1, 2])
def test_a_replay_batch_has_the_masks_of_both_its_states(tmp_path, offer, n_step):
    settings = {**REPLAY, "steps": 60, "batch_size": 200, "n_step": n_step}
    batch = train(Q, functools.partial(Jobs, offer, 3), tmp_path, **settings).alg.latest()
    now, then = (batch.extras[name].numpy() for name in ("action_mask", "next_action_mask"))
    rows, action = np.arange(200), batch.action.numpy()
    assert now[rows, action].all() and not then[rows, action].any()
    # The time limit leaves two jobs, and the next episode's first mask would show five.
    assert then.sum(1).tolist() == np.maximum(now.sum(1) - n_step, 2).tolist()


def test_without_masks_a_replay_batch_says_that_all_is_legal(tmp_path):
    agent = train(Q, "CartPole-v1", tmp_path / "run", steps=40, **REPLAY)
    assert agent.alg.latest().extras["next_action_mask"].all() and not agent.trained_with_masks
    parl_algos.evaluate(agent, "CartPole-v1", 2, record=tmp_path / "played.npz")
    offline = train(Q, "CartPole-v1", tmp_path / "off", steps=2, dataset=tmp_path / "played.npz")
    assert offline.learn(np.zeros((2, 4)), [0, 1], [1, 1], np.zeros((2, 4)), [0, 1])["loss"] > 0
    mixed = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,))])
    with pytest.raises(InputError, match=r"Q needs discrete actions, or one Box .* Use a2c, ppo"):
        train(Q, lambda: Counter(action_space=mixed), tmp_path / "mixed")


def test_a_recorded_masked_run_is_a_data_set_with_masks(tmp_path):
    agent = train("ppo", IN_OBS, tmp_path / "run", steps=16, **ROLLOUT)
    parl_algos.evaluate(agent, IN_OBS, 4, record=tmp_path / "played.npz")
    offline = train(Q, IN_OBS, tmp_path / "off", steps=1, dataset=tmp_path / "played.npz")
    assert set(offline.alg.latest().extras["next_action_mask"].numpy().sum(1)) == {2, 3, 4}


@pytest.mark.slow
def test_the_command_line_runs_it_and_imports_it_only_when_told(tmp_path):
    def command(*words, status=0):
        return python("-m", "parl_algos", *words, cwd=tmp_path, status=status)

    name = "tests.own_algorithms:Weighted"
    flags = ["--steps=16", "--rollout-steps=2", "--lr=0.5", "--run-dir=run", "--eval-episodes=1"]
    command("train", name, "CartPole-v1", *flags)
    config = json.loads((tmp_path / "run" / "config.json").read_text())
    assert (config["algo"], config["lr"]) == (name, 0.5)
    assert f"Name it again: --algo {name}" in command("eval", "run", status=2).stderr
    assert "return" in command("eval", "run", "--algo", name, "--episodes=1").stdout
    assert "100% on policy" in command("train", name, "--help").stdout


def test_a_recipe_that_cannot_work_is_named(tmp_path):
    class Undecorated(RolloutRecipe):
        lr: float = setting(0.1, "The rate.")

    @dataclass(frozen=True, kw_only=True)
    class Bare(RolloutRecipe):
        lr: float = 0.1

    for algo, error, message in [
        ("tests.own_algorithms:Nope", InputError, "has no 'Nope'"),
        ("nowhere:Recipe", InputError, "cannot be imported"),
        ("tests.own_algorithms:QLearning", InputTypeError, "must be a subclass of RolloutRecipe"),
        (Undecorated, InputTypeError, "needs @dataclass"),
        (Bare, InputTypeError, r"Bare\.lr must be declared as setting"),
    ]:
        with pytest.raises(error, match=message):
            train(algo, "CartPole-v1", tmp_path)
    assert not list(tmp_path.iterdir())
    train(Weighted, "CartPole-v1", tmp_path, steps=16, **ROLLOUT)
    with pytest.raises(InputError, match="cannot change algo"):
        train(Q, "CartPole-v1", tmp_path, resume=True)


def test_containers_are_saved_and_a_state_that_lacks_them_still_loads(caplog):
    algorithm = TwoOptimisers(ActorCritic(Counter.observation_space, spaces.Discrete(2)), 0.1)
    algorithm.weights = algorithm.model.parameters()
    state = algorithm.state_dict()
    assert set(state) == {"model", "temperatures.0", "optimizers.model", "optimizers.rest.0"}
    algorithm.load_state_dict({"model": state["model"]})
    assert "optimizers.model, optimizers.rest.0, temperatures.0" in caplog.text
