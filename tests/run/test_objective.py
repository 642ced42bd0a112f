"""A user's own metric decides the best policy."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import parl_algos
from parl_algos.errors import InputError
from parl_algos.run import Callback
from tests.algorithms_in_small import small_run
from tests.experiments.test_watching import scalars
from tests.tasks import Counter, same_weights, train

SHORT = {"num_envs": 1, "rollout_steps": 3, "hidden_sizes": 4, "eval_episodes": 1, "eval_every": 3}
FIXTURES = Path(__file__).parent.parent / "fixtures"
PRICES = [(1.0, 5.0), (2.0, 1.0), (9.0, 8.0), (3.0, 4.0)]


class Shop(Counter):
    """Takes one step, which pays and costs what ``PRICES`` has for the action."""

    def __init__(self):
        super().__init__(lengths=(1,), action_space=Discrete(len(PRICES)))

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        pay, cost = PRICES[action]
        info = {"cost": cost, "shop": "corner", "broken": np.nan}
        return obs, pay, terminated, truncated, {**info, "is_success": True} if pay > 5 else info


class Choose(Callback):
    """Makes the policy take the action that ``by_step`` has for each evaluation."""

    def __init__(self, by_step):
        self.by_step = by_step

    def on_update(self, run):
        last = run.agent.alg.model.actor.layers[-1]
        last.weight.set_value(np.zeros(last.weight.shape, np.float32))
        last.bias.set_value(5 * np.eye(4, dtype=np.float32)[self.by_step[run.step]])


IN_TURN = Choose({3: 0, 6: 1, 9: 2, 12: 3})


def shop(run_dir, steps, callbacks=IN_TURN, **settings):
    return train("a2c", Shop, run_dir, steps=steps, callbacks=callbacks, **{**SHORT, **settings})


def best_action(run_dir):
    return parl_algos.load(run_dir, checkpoint="best").predict([0, 0])


def column(run_dir, name):
    with (run_dir / "evaluations.csv").open(newline="") as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def edit(run_dir, **settings):
    config = json.loads((run_dir / "config.json").read_text())
    (run_dir / "config.json").write_text(json.dumps({**config, **settings}))


@pytest.mark.parametrize(
    ("objective", "action"),
    [
        ({}, 2),
        ({"minimize": "info/cost"}, 1),
        ({"maximize": "info/cost"}, 2),
        ({"minimize": "mean_return"}, 0),
    ],
)
def test_the_objective_decides_the_best_through_a_resume(tmp_path, objective, action):
    shop(tmp_path, 6, **objective)
    shop(tmp_path, 12, resume=True)
    assert best_action(tmp_path) == action


def test_infos_reach_the_table_tensorboard_and_the_lines(tmp_path, capsys):
    shop(tmp_path, 12, minimize="info/cost", log_info=["shop"], progress=True)
    assert column(tmp_path, "info/cost") == [5, 1, 8, 4]
    assert scalars(tmp_path)[9, "eval/info/cost"] == 8
    printed = capsys.readouterr().err
    assert "step 6: return 2.00 +/- 0.00, info/cost 1; the best so far" in printed
    assert "info/cost 4; the best is info/cost 1" in printed


def test_the_target_is_a_return_whatever_the_objective(tmp_path):
    shop(tmp_path, 12, minimize="info/cost", stop_at_return=6)
    assert column(tmp_path, "step") == [3, 6, 9]
    assert best_action(tmp_path) == 1


def test_a_success_that_is_only_reported_when_it_comes_can_decide(tmp_path):
    shop(tmp_path, 9, Choose({3: 2, 6: 0, 9: 3}), maximize="success_rate")
    assert column(tmp_path, "success_rate") == [1, 0, 0]
    assert best_action(tmp_path) == 2


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("cost", "minimize must be a column.*Did you mean 'info/cost'"),
        ("is_success", "Did you mean 'success_rate'"),
        ("eval/mean_return", "Did you mean 'mean_return'"),
        ("info/", "must be a column"),
        ("return/agent_0", "for an environment of several agents"),
    ],
)
def test_a_key_that_can_be_no_column_is_refused_at_once(tmp_path, key, message):
    with pytest.raises(InputError, match=message):
        shop(tmp_path / "run", 3, minimize=key)
    assert not (tmp_path / "run").exists()


def test_one_agents_return_can_decide(tmp_path):
    env, settings = small_run("mappo", tmp_path)
    settings |= {"steps": 8, "eval_every": 8}
    with pytest.raises(InputError, match="names no agent; the agents are") as caught:
        train("mappo", env, tmp_path / "run", maximize="return/nobody", **settings)
    name = str(caught.value).rpartition(", ")[2]
    train("mappo", env, tmp_path / "run", maximize=f"return/{name}", **settings)
    assert parl_algos.load(tmp_path / "run", checkpoint="best")
    assert len(column(tmp_path / "run", f"return/{name}")) == 1


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("info/cots", "no episode's last info had a number under 'cots'"),
        ("info/shop", "no episode's last info had a number under 'shop'"),
        ("info/broken", "its mean is NaN"),
    ],
)
def test_a_key_without_a_number_stops_the_run_and_can_be_corrected(tmp_path, key, cause):
    with pytest.raises(InputError, match=f"minimize='{key}' cannot rank .* step 6: {cause}"):
        shop(tmp_path, 12, minimize=key, eval_every=6)
    shop(tmp_path, 12, minimize="info/cost", eval_every=6, resume=True)
    assert column(tmp_path, "info/cost") == [1, 4]
    assert best_action(tmp_path) == 1


def test_a_best_that_was_scored_by_another_objective_is_scored_again(tmp_path):
    shop(tmp_path, 6)
    edit(tmp_path, minimize="info/cost")
    agent = shop(tmp_path, 12, resume=True)
    assert (best_action(tmp_path), agent.predict([0, 0])) == (1, 3)


def test_easier_episodes_do_not_let_a_worse_policy_win(tmp_path):
    class Windfall(Shop):
        luck = 0

        def reset(self, *, seed=None, options=None):
            self.luck = self.luck if seed is None else 100 * (seed % 2)
            return super().reset(seed=seed)

        def step(self, action):
            obs, pay, *rest = super().step(action)
            return obs, pay + self.luck, *rest

    def run(run_dir, steps, **settings):
        train("a2c", Windfall, run_dir, steps=steps, callbacks=IN_TURN, **SHORT, **settings)

    run(tmp_path, 9, eval_seed=0)
    edit(tmp_path, eval_seed=2)
    run(tmp_path, 12, resume=True)
    assert column(tmp_path, "mean_return") == [1, 2, 9, 103]
    assert best_action(tmp_path) == 2


def test_a_best_that_is_removed_during_a_run_comes_back(tmp_path):
    def remove(run):
        if run.step == 12:
            (tmp_path / "checkpoints" / "best.safetensors").unlink()

    shop(tmp_path, 12, [IN_TURN, remove])
    assert best_action(tmp_path) == 2


def test_the_best_of_an_older_run_outlasts_a_worse_policy(tmp_path):
    def spin(run):
        weights = run.agent.get_weights()
        run.agent.set_weights({name: np.full_like(weights[name], -9) for name in weights})

    run_dir = shutil.copytree(FIXTURES / "runs-v1" / "td3", tmp_path / "run")
    before = parl_algos.load(run_dir, checkpoint="best").get_weights()
    options = {"resume": True, "steps": 65, "progress": False, "callbacks": spin}
    parl_algos.train("td3", "Pendulum-v1", run_dir=run_dir, **options)
    *earlier, last = column(run_dir, "mean_return")
    assert last < max(earlier)
    assert same_weights(parl_algos.load(run_dir, checkpoint="best").get_weights(), before)
