"""IMPALA, OAC and CQL, where they leave PARL's. The rest is in ``compat/test_oracle.py``."""

import copy

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from parl_algos import Model
from parl_algos.agents import OffPolicyAgent
from parl_algos.algorithms import CQL, IMPALA, OAC
from parl_algos.errors import InputError
from parl_algos.models import ActorCritic, ActorQCritic
from tests.tasks import train

BOX = spaces.Box(-1, 1, (2,))


class LinearCritics(Model):
    """Mean 0, deviations 0.1 and 0.2. The critics are 1 + obs·a and its opposite."""

    def __init__(self):
        super().__init__()
        self.mean = self.create_parameter([1, 2], is_bias=True)
        self.offset = self.create_parameter([1], is_bias=True)

    def policy(self, obs):
        return self.mean + 0 * obs, paddle.log(0 * obs + paddle.to_tensor([0.1, 0.2]))

    def value(self, obs, action):
        q = 1 + self.offset + (obs * action).sum(1, keepdim=True)
        return q, -q

    def get_actor_params(self):
        return [self.mean]

    def get_critic_params(self):
        return [self.offset]


def test_oac_shifts_each_rows_mean_by_a_kl_of_delta_toward_the_upper_bound():
    obs = np.float32([[3, 2], [-30, 0]])
    noise = np.random.default_rng(0).standard_normal((2, 2), np.float32) * [0.1, 0.2]
    # The first row: std·g = (0.3, 0.4), of norm 0.5, and the shift is 2·std·(0.6, 0.8).
    expected = np.tanh(noise + np.array([[0.12, 0.32], [-0.2, 0]]))
    algorithm = OAC(LinearCritics(), beta=1.0, delta=2.0, seed=0)
    found = algorithm.get_optimistic_exploration_action(paddle.to_tensor(obs))
    assert_allclose(found, expected, atol=1e-4)
    agent = OffPolicyAgent(algorithm, BOX, BOX, warmup_steps=0, seed=0)
    assert_allclose(agent.act(obs).action, expected, atol=1e-4)
    assert_allclose(agent.predict(obs), np.zeros((2, 2)))


def test_cqls_multiplier_leaves_importance_sampling_on():
    model = ActorQCritic(BOX, BOX, hidden_sizes=(8,), stochastic=True, seed=0)
    obs, action, next_obs = np.random.default_rng(0).uniform(-1, 1, (3, 4, 2))
    plain, constrained = (
        CQL(copy.deepcopy(model), with_lagrange=flag, lagrange_thresh=1.5, seed=0).learn(
            obs, action, np.ones(4), next_obs, np.zeros(4)
        )
        for flag in (False, True)
    )
    assert constrained[0].item() == pytest.approx(plain[0].item() - 2 * 1.5, abs=1e-4)


def test_impala_takes_float_dones_and_refuses_broken_fragments():
    model = ActorCritic(BOX, spaces.Discrete(3), seed=0)
    rows = paddle.randn([4, 2]), [0, 1, 2, 0], np.zeros((4, 3)), [1, 2, 3, 4]
    as_floats, as_flags = (
        IMPALA(copy.deepcopy(model), 2).learn(*rows, np.array([1, 0, 0, 0], dtype), 1e-3, 0)[0]
        for dtype in (np.float32, bool)
    )
    assert as_floats.total_loss.item() == as_flags.total_loss.item()
    with pytest.raises(InputError, match="whole fragments of sample_batch_steps=3 rows, got 4"):
        IMPALA(model, 3).learn(*rows, np.zeros(4), 1e-3, 0)
    with pytest.raises(InputError, match=r"at least 2, got 1.*longer fragments"):
        IMPALA(model, 1)


@pytest.mark.parametrize(
    ("algo", "settings", "remedy"),
    [("cql", {}, "add dataset="), ("impala", {"rollout_steps": 1}, "Raise it, or use a2c")],
)
def test_a_run_that_cannot_work_is_refused_with_the_remedy(tmp_path, algo, settings, remedy):
    with pytest.raises(InputError, match=remedy):
        train(algo, "Pendulum-v1", tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_impala_without_lag_is_a2c(tmp_path):
    settings = {"steps": 640, "rollout_steps": 16, "lr": 1e-3, "gae_lambda": 1.0}
    settings |= {"normalize_obs": True, "normalize_reward": True}
    impala, a2c = (
        train(algo, "CartPole-v1", tmp_path / algo, **settings) for algo in ("impala", "a2c")
    )
    for name, weight in a2c.get_weights().items():
        assert_allclose(impala.get_weights()[name], weight, atol=1e-5)
