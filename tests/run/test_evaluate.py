import itertools

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

import parl_algos
from parl_algos.agents import RolloutAgent
from parl_algos.algorithms import A2C
from parl_algos.data import load_dataset
from parl_algos.env import make_env
from parl_algos.errors import InputError, UserError
from parl_algos.models import ActorCritic
from parl_algos.run import evaluation
from tests.tasks import Counter, assert_same_state, train


class Plain:
    """An agent in PARL's style: one observation in, one action out."""

    def __init__(self):
        self.used = set()

    def predict(self, obs):
        self.used.add(("predict", obs.shape))
        return 0

    def sample(self, obs):
        self.used.add(("sample", obs.shape))
        return np.array([0])


def ready(env):
    with make_env(env) as vector:
        both = vector.single_observation_space, vector.single_action_space
    return RolloutAgent(A2C(ActorCritic(*both, seed=0)), *both, seed=0)


def test_short_episodes_do_not_bias_the_mean():
    lengths = itertools.cycle([1, 9])
    scores = parl_algos.evaluate(Plain(), make_env(lambda: Counter([next(lengths)]), 2), episodes=4)
    assert scores == {
        "mean_return": 5,
        "std_return": 4,
        "returns": [1, 1, 9, 9],
        "lengths": [1, 1, 9, 9],
    }


@pytest.mark.parametrize("episodes", [1, 17, 33])
def test_exactly_so_many_episodes_count(episodes):
    assert parl_algos.evaluate(Plain(), Counter, episodes)["returns"] == [3] * episodes


def test_atari_samples_by_default_and_others_do_not():
    agent = Plain()
    parl_algos.evaluate(agent, "CartPole-v1", 1)
    scores = parl_algos.evaluate(agent, "pong", 1, env_kwargs={"max_episode_steps": 30})
    assert agent.used == {("predict", (4,)), ("sample", (4, 84, 84))}
    assert scores["lengths"][0] <= 30


def test_the_seed_decides_and_the_agent_is_not_disturbed():
    agent = ready("CartPole-v1")
    before = agent.state_dict()
    first, again, other = (
        parl_algos.evaluate(agent, "CartPole-v1", 5, s, False) for s in (0, 0, 1)
    )
    assert first == again != other
    assert_same_state(agent.state_dict(), before)


def test_an_endless_episode_is_cut(monkeypatch, caplog, tmp_path):
    record = tmp_path / "rows.npz"
    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 50)
    scores = parl_algos.evaluate(Plain(), lambda: Counter([10**9]), 3, num_envs=2, record=record)
    assert (scores["returns"], scores["cut_episodes"]) == ([50, 50, 50], 3)
    assert np.flatnonzero(load_dataset(record).last).tolist() == [49, 99, 149]
    assert "time limit" in caplog.text
    limited = parl_algos.evaluate(Plain(), lambda: TimeLimit(Counter([10**9]), 70), 1)
    assert limited["returns"] == [70]
    assert "cut_episodes" not in limited


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_kwargs": {"lengths": [5]}}, "env must be an id or a factory"),
        ({"num_envs": 1}, "env has 2 copies"),
        ({"deterministic": "no"}, "true or false"),
        ({"video": ""}, "video"),
    ],
)
def test_an_argument_that_would_have_no_effect_is_refused(options, message):
    with make_env(Counter, 2) as vector, pytest.raises(UserError, match=message):
        parl_algos.evaluate(Plain(), vector, **options)


class Arcade(Counter):
    """Passes for an Atari game, and pays for each use of action 1."""

    ale = None

    def __init__(self):
        super().__init__([400], action_space=spaces.Discrete(2))

    def step(self, action):
        _, _, *rest = super().step(action)
        return np.zeros(2, np.float32), float(action), *rest


def test_dqn_on_atari_is_evaluated_at_a_small_fixed_epsilon(tmp_path):
    settings = {"steps": 1, "num_envs": 1, "memory_size": 10, "eval_episodes": 16}
    agent = train("dqn", Arcade, tmp_path, eval_every=1, **settings)
    greedy = parl_algos.evaluate(agent, Arcade, 1, deterministic=True)["mean_return"]
    in_run = float((tmp_path / "evaluations.csv").read_text().splitlines()[-1].split(",")[2])
    # Of 400 steps four are random, and half of those take the other action.
    for mean in (in_run, parl_algos.evaluate(agent, Arcade, 16)["mean_return"]):
        assert abs(mean - greedy) == pytest.approx(2, abs=1.2)


def test_an_environment_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="built for the observations"):
        parl_algos.evaluate(ready("CartPole-v1"), "Pendulum-v1")


class Lottery(Counter):
    """Pays by luck alone, and says in its last info what the ticket cost."""

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        prize = float(self.np_random.integers(1000))
        info = {"costs": {"ticket": 2 * prize}, "shop": "corner"}
        return obs, prize if terminated or truncated else 0.0, terminated, truncated, info


def last_evaluation(run_dir, **settings):
    seen = []

    class Listener(parl_algos.run.Callback):
        def on_evaluation(self, run):
            seen.append(run.evaluation)

    tiny = {"steps": 8, "num_envs": 1, "hidden_sizes": [4], "eval_episodes": 3, "progress": False}
    agent = parl_algos.train(
        "a2c", Lottery, run_dir=run_dir, callbacks=[Listener()], **tiny, **settings
    )
    return agent, seen[-1]


def test_all_seeds_meet_the_episodes_of_eval_seed(tmp_path):
    agent, first = last_evaluation(tmp_path / "a", seed=1, eval_seed=7)
    _, second = last_evaluation(tmp_path / "b", seed=2, eval_seed=7)
    _, own = last_evaluation(tmp_path / "c", seed=2, eval_seed=None)
    assert first["returns"] == second["returns"] != own["returns"]
    assert first["returns"] == parl_algos.evaluate(agent, Lottery, 3, seed=7)["returns"]


def test_numbers_of_the_last_info_are_averaged(tmp_path):
    agent, in_run = last_evaluation(tmp_path, log_info=["costs.ticket", "shop"])
    for scores in (in_run, parl_algos.evaluate(agent, Lottery, 3)):
        assert scores["info/costs.ticket"] == pytest.approx(2 * scores["mean_return"])
        assert "info/shop" not in scores
    assert "info/costs.ticket" not in parl_algos.evaluate(agent, Lottery, 3, log_info=[])
