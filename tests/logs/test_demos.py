"""``demos``: a run starts as good as its logs, and replay goes on drawing from them."""

import gymnasium
import numpy as np
import pytest

import parl_algos
from parl_algos.algorithms import TD3
from parl_algos.data import read_table, save_dataset
from parl_algos.errors import InputError
from tests.logs.toys import SMALL, Dial, dial_log
from tests.tasks import same_weights, train

ALGORITHMS = [("ppo", False), ("a2c", True), ("dqn", True), ("sac", False), ("td3", False)]
RATES = {"dqn": {"lr": 0.01}, "sac": {"actor_lr": 0.01}, "td3": {"actor_lr": 0.01}}


def small(algo, discrete):
    settings = {"hidden_sizes": 16} if algo in ("ppo", "a2c") else {**SMALL, **RATES[algo]}
    return {"env_kwargs": {"discrete": discrete}, **settings}


@pytest.mark.slow
@pytest.mark.parametrize("reward", ["reward", None])
@pytest.mark.parametrize(("algo", "discrete"), ALGORITHMS)
def test_the_first_episodes_are_about_as_good_as_the_logs(tmp_path, algo, discrete, reward):
    returns = []
    train(
        algo,
        Dial,
        tmp_path,
        demos=dial_log(discrete, reward=reward),
        demo_updates=1000 if algo in ("ppo", "td3") and reward else 400,
        steps=100,
        callbacks=lambda run: returns.extend(each.episode_return for each in run.episodes),
        **small(algo, discrete),
    )
    # Random play earns -167, or -208 in whole settings; the logs earn 0, or -62.
    assert np.mean(returns) > (-100 if discrete else -75)


def test_the_value_is_fitted_to_the_demos_before_the_first_step(tmp_path):
    table = {"x": [100, 200] * 20, "u": [1, 2] * 20, "r": [1, 2] * 20, "e": np.arange(40) // 2}
    values = []

    class Reader(parl_algos.run.Callback):
        def on_start(self, run):
            values.extend(run.agent.as_actor().values(np.float32([[100], [200]])))
            run.stop()

    demos = read_table(table, "x", "u", "r", "e", terminated=True)
    settings = {"gamma": 0.25, "normalize_reward": False, "demo_updates": 300, **small("ppo", True)}
    train("ppo", Dial, tmp_path, demos=demos, callbacks=Reader(), **settings)
    assert values == pytest.approx([1.5, 2], abs=0.05)


@pytest.mark.parametrize("priority_exponent", [0, 0.6])
@pytest.mark.parametrize(("reward", "from_demos"), [("r", 16), (None, 0)])
def test_half_of_each_batch_is_from_demos_that_have_rewards(
    tmp_path, monkeypatch, reward, from_demos, priority_exponent
):
    counts, weights = [], []
    update = TD3.update

    def watched(self, batch, *arguments):
        counts.append((int((batch.reward == 7).sum()), len(batch.reward)))
        weights.append(self.cloning_weight)
        return update(self, batch, *arguments)

    monkeypatch.setattr(TD3, "update", watched)
    table = {"x": np.arange(50), "u": np.full(50, 120.5), "r": np.full(50, 7)}
    settings = {"demo_updates": 0, "demo_half_life": 2, "normalize_reward": False, **SMALL}
    settings |= {"steps": 9, "warmup_steps": 4, "priority_exponent": priority_exponent}
    train("td3", Dial, tmp_path, demos=read_table(table, "x", "u", reward), **settings)
    assert counts == [(from_demos, 32)] * 5
    assert weights[::2] == [weights[0], weights[0] / 2, weights[0] / 4]


@pytest.mark.parametrize(("algo", "discrete"), [("a2c", False), ("dqn", True), ("sac", False)])
def test_a_resumed_run_is_the_same_and_does_not_clone_again(tmp_path, algo, discrete):
    path = tmp_path / "log.npz"
    save_dataset(path, dial_log(discrete, rows=100, slips=0.3))
    settings = {"demos": path, "demo_updates": 10, "lr_schedule": "constant"}
    settings |= small(algo, discrete) | ({} if algo == "a2c" else {"warmup_steps": 8})
    settings |= {"epsilon_steps": 10} if algo == "dqn" else {}
    half = 64 if algo == "a2c" else 16
    whole = train(algo, Dial, tmp_path / "whole", steps=2 * half, **settings)
    train(algo, Dial, tmp_path / "parts", steps=half, **settings)
    resumed = train(algo, Dial, tmp_path / "parts", steps=2 * half, resume=True)
    assert same_weights(resumed.get_weights(), whole.get_weights())
    assert same_weights(parl_algos.load(tmp_path / "parts").get_weights(), whole.get_weights())
    if algo != "a2c":
        save_dataset(path, dial_log(discrete, rows=100, seed=1))
        with pytest.raises(InputError, match="the demos have changed"):
            train(algo, Dial, tmp_path / "parts", steps=100, resume=True)


def test_a_run_on_demos_goes_on_from_them_under_masks(tmp_path):
    class Masked(Dial):
        def action_masks(self):
            return np.array([True, True, False])

    rng = np.random.default_rng(0)
    table = {"x": rng.uniform(100, 200, 50), "u": np.full(50, 2), "r": np.ones(50)}
    table["legal"] = np.tile([1, 1, 0], (50, 1))
    settings = {"steps": 40, "demo_updates": 50, **small("dqn", True)}
    demos = read_table(table, "x", "u", "r", action_mask="legal")
    for algo in ("dqn", "ppo"):
        given = settings if algo == "dqn" else {**settings, "lr": 1e-9}
        agent = train(algo, Masked, tmp_path / algo, demos=demos, **given)
        assert agent.predict([150.0], action_mask=[1, 1, 0]) == 2
    with pytest.raises(InputError, match="the environment offers action masks"):
        train("dqn", Masked, tmp_path / "x", demos=read_table(table, "x", "u", "r"), **settings)


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("td3", {"dataset": dial_log()}, "Leave one of the two out"),
        ("ppo", {"recurrent": True}, "no states of a recurrent network"),
        ("reinforce", {}, "no setting 'demos'. It is for ppo, a2c, dqn, qrdqn, td3, sac"),
        ("ppo", {"env_kwargs": {"discrete": True}}, "does not fit the environment"),
        ("sac", {"demos": dial_log(discrete=True)}, "actions .* lie outside"),
    ],
)
def test_demos_that_cannot_be_used_are_refused(tmp_path, algo, settings, message):
    with pytest.raises(InputError, match=message):
        train(algo, Dial, tmp_path / "run", steps=1, **{"demos": dial_log(), **settings})
    assert not (tmp_path / "run").exists()


def test_exact_demos_do_not_drive_up_sacs_temperature(tmp_path):
    settings = {"demo_updates": 500, "steps": 1, **small("sac", False)}
    agent = train("sac", Dial, tmp_path, demos=dial_log(), **settings)
    assert agent.alg.cloning_weight > 1
    assert agent.alg.alpha == pytest.approx(0.1)


def test_a_learner_starts_from_demos(tmp_path):
    env = Dial(discrete=True)
    settings = {"demo_updates": 400, "lr": 0.01, "run_dir": tmp_path, "progress": False, **SMALL}
    spaces = env.observation_space, env.action_space
    with parl_algos.Learner("dqn", *spaces, demos=dial_log(True), **settings) as learner:
        assert learner.agent.predict(np.float32([[110], [150], [190]])).tolist() == [1, 2, 3]


class Oven(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(0, 5000, (1,))

    def __init__(self, degrees=180):
        self.obs = np.float32([degrees, 1200])

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, True, False, {}


def oven_log(obs="degrees,feed", action="watts"):
    share = np.linspace(0, 1, 40)
    table = {"degrees": 150 + 60 * share, "feed": 800 + 800 * share, "reward": np.ones(40)}
    return read_table({**table, "watts": 4500.5 * share, "kw": 4.5 * share}, obs, action, "reward")


@pytest.mark.parametrize(("algo", "keyword"), [("a2c", "demos"), ("iql", "dataset")])
def test_a_log_in_another_order_or_other_units_is_refused(tmp_path, algo, keyword):
    options = {"steps": 1, "hidden_sizes": 4, **({"demo_updates": 1} if algo == "a2c" else {})}
    swapped = {keyword: oven_log("feed,degrees"), **options}
    with pytest.raises(InputError, match=r"obs\[0\] runs from 800 to 1600, .* about 180 and 1200"):
        train(algo, Oven, tmp_path / "a", **swapped)
    with pytest.raises(InputError, match=r"actions run from 0 to 4\..*strict_rows=False"):
        train(algo, Oven, tmp_path / "b", **{keyword: oven_log(action="kw")}, **options)
    train(algo, Oven, tmp_path / "c", strict_rows=False, **swapped)
    cold = {keyword: oven_log(), "env_kwargs": {"degrees": 20}, **options}
    train(algo, Oven, tmp_path / "d", **cold)


def test_estimate_refuses_a_log_in_another_order(tmp_path):
    agent = train("bc", None, tmp_path, dataset=oven_log(), steps=1)
    with pytest.raises(InputError, match="List the columns of obs in its order"):
        parl_algos.estimate(agent, oven_log("feed,degrees"))
