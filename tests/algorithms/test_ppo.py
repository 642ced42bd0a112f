import math

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import parl_algos
from parl_algos.agents import RolloutAgent
from parl_algos.algorithms import PPO
from parl_algos.collect import Collector
from parl_algos.env import make_env
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models import ActorCritic
from tests.tasks import Cue, same_weights, train


class Table(paddle.nn.Layer):
    """Two equally likely actions, and the value 1."""

    def __init__(self):
        super().__init__()
        constant = paddle.nn.initializer.Constant
        self.logits = self.create_parameter([2], default_initializer=constant(0))
        self.level = self.create_parameter([1], default_initializer=constant(1))

    def policy(self, obs):
        return obs * 0 + self.logits

    def value(self, obs):
        return obs[:, :1] * 0 + self.level


def learn(algorithm, ratios, advantages, old_values=None, returns=None, **keywords):
    rows = len(ratios)
    log_probs = np.log(0.5 / np.array(ratios))
    columns = old_values or [1] * rows, returns or [1] * rows, log_probs, advantages
    return algorithm.learn(paddle.zeros([rows, 2]), [0] * rows, *columns, **keywords)


def test_the_objective_takes_the_more_pessimistic_of_the_two_ratios():
    algorithm = PPO(Table(), clip_param=0.2, norm_adv=False)
    _, policy_loss, entropy = learn(algorithm, [2, 2, 0.5, 0.5], [1, -1, 1, -1])
    assert policy_loss == pytest.approx(-(1.2 - 2 + 0.5 - 0.8) / 4)
    assert entropy == pytest.approx(math.log(2))


def test_a_clipped_row_has_no_gradient():
    algorithm = PPO(Table(), clip_param=0.2, entropy_coef=0.0, norm_adv=False)
    learn(algorithm, [2, 0.5], [1, -1])
    assert algorithm.model.logits.tolist() == [0, 0]


@pytest.mark.parametrize(("clipped", "expected"), [(False, 0.5 * 2**2), (True, 0.5 * 2.8**2)])
def test_the_value_loss_has_a_half_and_is_clipped_by_the_policys_range(clipped, expected):
    algorithm = PPO(Table(), clip_param=0.2, use_clipped_value_loss=clipped)
    value_loss, *_ = learn(algorithm, [1], [1], old_values=[0], returns=[3])
    assert value_loss == pytest.approx(expected)


def test_advantages_are_standardised_by_the_unbiased_deviation_and_one_gives_no_nan():
    assert learn(PPO(Table(), 0.9), [1.5, 1], [3, 1])[1] == pytest.approx(-0.25 * 0.5**0.5)
    assert learn(PPO(Table()), [1], [3])[1] == 0


def test_a_rate_of_zero_is_not_ignored():
    algorithm = PPO(Table())
    before = algorithm.get_weights()
    learn(algorithm, [1, 1], [1, 2], returns=[5, 5], lr=0.0)
    assert same_weights(before, algorithm.get_weights())


def test_bad_input_is_named():
    with pytest.raises(InputError, match=r"batch_adv must have shape \[2\]"):
        learn(PPO(Table()), [1, 1], [1, 2, 3])
    with pytest.raises(InputError, match=r"\(mean, std\)"):
        learn(PPO(Table(), continuous_action=True), [1], [1])
    with pytest.raises(InputTypeError, match=r"PPO needs model.policy\(obs\)"):
        PPO(paddle.nn.Linear(2, 2))


def test_a_ready_model_gives_a_log_deviation_even_under_parls_flag():
    model = ActorCritic(spaces.Box(0, 1, (2,)), spaces.Box(-1, 1, (1,)), initial_log_std=-1)
    entropy = PPO(model, continuous_action=True).sample(paddle.zeros([3, 2]))[3]
    assert entropy.item() == pytest.approx(0.5 * math.log(2 * math.pi * math.e) - 1)


def one_update(progress=0.0, **settings):
    """Return the report of an update on 64 rows, and the rate of each of its steps."""
    env = make_env("CartPole-v1", 4, seed=0)
    both = env.single_observation_space, env.single_action_space
    algorithm = PPO(ActorCritic(*both, seed=0), **{"batch_size": 16, **settings})
    rates, minimize = [], algorithm.optimizer.minimize
    algorithm.optimizer.minimize = lambda loss: (
        rates.append(algorithm.optimizer.lr) or minimize(loss)
    )
    agent = RolloutAgent(algorithm, *both, rollout_steps=16, seed=0)
    return Collector(env, agent).advance(progress)[1], rates


def test_an_update_steps_on_each_minibatch_of_each_epoch():
    _, rates = one_update(0.75, epochs=3, initial_lr=0.125)
    assert rates == [0.125] * 12


def test_the_diagnostics_are_zero_while_the_policy_stands_still_and_grow_when_it_moves():
    still, _ = one_update(initial_lr=0.0)
    assert_allclose([still["approx_kl"], still["clip_fraction"]], 0, atol=1e-7)
    moved, _ = one_update(initial_lr=0.05)
    assert moved["approx_kl"] > 0.01 and 0.3 < moved["clip_fraction"] < 1
    assert moved["explained_variance"] == still["explained_variance"]


def test_the_diagnostics_match_their_definitions():
    class Shifted(PPO):
        def update(self, batch):
            self.values, self.returns = batch.value.numpy(), batch.returns.numpy()
            self.share = np.mean(batch.action.numpy())
            self.model.logits.set_value(np.log(np.float32([0.45, 0.55])))
            return super().update(batch)

    class Sloped(Table):
        def value(self, obs):
            return obs[:, 1] * self.level

    algorithm = Shifted(Sloped(), clip_param=0.05, initial_lr=0.0, epochs=1, batch_size=60)
    agent = RolloutAgent(algorithm, Cue.observation_space, Cue.action_space, rollout_steps=60)
    report = Collector(make_env(Cue, seed=0), agent).advance(0)[1]
    terms = np.array([0.9, 1.1]) - 1 - np.log([0.9, 1.1])
    assert_allclose(report["approx_kl"], terms @ [1 - algorithm.share, algorithm.share], 1e-4)
    assert report["clip_fraction"] == 1
    unexplained = np.var(algorithm.returns - algorithm.values) / np.var(algorithm.returns)
    assert report["explained_variance"] == pytest.approx(1 - unexplained)


def test_an_update_stops_before_the_first_step_whose_kl_is_too_large():
    assert len(one_update(initial_lr=0.05, target_kl=1e-6)[1]) == 1
    assert len(one_update(initial_lr=0.05, target_kl=1e6)[1]) == 16


def test_a_minibatch_larger_than_the_rollout_is_refused_unless_it_is_the_default(tmp_path):
    with pytest.raises(InputError, match="minibatch of 65 rows is larger than the rollout"):
        one_update(batch_size=65)
    small = {"num_envs": 2, "rollout_steps": 8, "steps": 16}
    with pytest.raises(InputError, match=r"batch_size must be at most the rollout's 16 .* got 17"):
        train("ppo", "CartPole-v1", tmp_path, batch_size=17, **small)
    assert not list(tmp_path.iterdir())
    assert train("ppo", "CartPole-v1", tmp_path, **small).alg.batch_size == 16


def test_the_default_recipe_learns_cartpole_and_logs_its_diagnostics(tmp_path):
    agent = train("ppo", "CartPole-v1", tmp_path, steps=20_000)
    assert parl_algos.evaluate(agent, "CartPole-v1")["mean_return"] > 200
    logged = next(tmp_path.glob("events.*")).read_bytes()
    for name in ("approx_kl", "clip_fraction", "explained_variance"):
        assert f"loss/{name}".encode() in logged


@pytest.mark.slow
@pytest.mark.parametrize(("recurrent", "low", "high"), [(True, 0.9, 1), (False, 0.4, 0.6)])
def test_only_the_lstm_remembers_the_cue(tmp_path, recurrent, low, high):
    agent = train("ppo", Cue, tmp_path, steps=6000, recurrent=recurrent)
    assert low < parl_algos.evaluate(agent, Cue, 300)["mean_return"] <= high
