"""What a rollout algorithm is given, seen from inside one."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from parl_algos.agents import PolicyAgent, RolloutAgent
from parl_algos.algorithms import A2C, DQN, RolloutAlgorithm, Update
from parl_algos.collect import Collector
from parl_algos.env import make_env
from parl_algos.errors import InputTypeError
from parl_algos.models import ActorCritic, RecurrentActorCritic
from tests.tasks import ACTION_SPACES, Counter, Jobs, Match, Nested, same_weights


class Inspector(RolloutAlgorithm):
    def __init__(self, model, inspect):
        super().__init__(model)
        self.inspect = inspect

    def update(self, batch):
        self.inspect(self, batch)
        return Update({"rows": len(batch)})


def inspect_batches(env, inspect, recurrent=False, updates=2, copies=3, **options):
    vector = make_env(env, copies, seed=0)
    both = vector.single_observation_space, vector.single_action_space
    model = (RecurrentActorCritic if recurrent else ActorCritic)(*both, seed=0)
    # A new policy is nearly uniform, and would hide a wrong state or observation.
    rng = np.random.default_rng(0)
    model.set_weights({k: v + rng.normal(0, 0.2, v.shape) for k, v in model.get_weights().items()})
    options = {"rollout_steps": 11, "seed": 0, **options}
    collector = Collector(vector, RolloutAgent(Inspector(model, inspect), *both, **options))
    for _ in range(updates):
        assert collector.advance(0.25)[1] == {"rows": copies * options["rollout_steps"]}


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(
    "env", [Nested, Jobs, functools.partial(Match, ACTION_SPACES["dict"], masked=True)]
)
@pytest.mark.parametrize(("size", "length"), [(33, 16), (8, 4), (5, 16), (1, 1)])
def test_minibatches_hold_each_row_once_and_unchanged_weights_give_what_acted(
    env, recurrent, size, length
):
    def inspect(algorithm, batch):
        seen = []
        for part in batch.minibatches(size, length):
            distribution, value = part.evaluate(algorithm.model)
            log_prob = distribution.log_prob(part.action)
            assert not log_prob.stop_gradient and part.log_prob.stop_gradient
            assert_allclose(log_prob.numpy(), part.log_prob.numpy(), atol=2e-5)
            assert_allclose(value.numpy(), part.value.numpy(), atol=2e-5)
            assert_allclose((part.advantage + part.value).numpy(), part.returns.numpy(), atol=1e-5)
            assert part.progress == 0.25
            seen += part.advantage.tolist()
        assert sorted(seen) == sorted(batch.advantage.tolist())

    inspect_batches(env, inspect, recurrent, normalize_obs=True)


def test_rows_left_over_are_spread_and_each_pass_has_another_order():
    def inspect(algorithm, batch):
        first, second = ([part.obs.tolist() for part in batch.minibatches(10)] for _ in range(2))
        assert [len(part) for part in first] == [11, 11, 11]
        assert first != second

    inspect_batches(Counter, inspect)


def test_observations_are_normalised_by_the_statistics_of_earlier_rollouts():
    seen = []
    inspect = lambda _, batch: seen.append(np.unique(batch.obs.numpy()[:, 1]))  # noqa: E731
    inspect_batches(Counter, inspect, normalize_obs=True, rollout_steps=6)
    assert_allclose(seen[0], [0, 1e-6, 2e-6], rtol=1e-6)  # By the bounds, at first.
    assert_allclose(seen[1], [-1.224745, 0, 1.224745], atol=1e-5)


@pytest.mark.parametrize("recurrent", [False, True])
def test_advantages_can_be_estimated_anew(recurrent):
    def inspect(algorithm, batch):
        before = batch.advantage.numpy(), batch.value.numpy()
        critic = getattr(algorithm.model, "heads", algorithm.model).critic
        critic.layers[-1].bias.set_value(critic.layers[-1].bias + 10)
        batch.recompute_advantages()
        assert_allclose(batch.value.numpy(), before[1] + 10, atol=1e-4)
        # Nested never terminates, so each one-step error moves by (gamma - 1) * 10.
        assert_allclose(batch.advantage.numpy(), before[0] - 5, atol=1e-4)

    inspect_batches(Nested, inspect, recurrent, gamma=0.5, gae_lambda=0)


def test_extras_travel_with_the_step():
    env = make_env(Jobs, 2, seed=0)
    both = env.single_observation_space, env.single_action_space
    agent = RolloutAgent(Inspector(RecurrentActorCritic(*both, lstm_size=2), None), *both)
    step, _ = Collector(env, agent).step()
    assert {name: value.shape for name, value in step.extras.items()} == {
        "action_mask": (2, 5),
        "state": (2, 4),
        "next_state": (2, 4),
    }


def test_a2c_runs_under_the_general_agent():
    env = make_env(Jobs, 2, seed=0)
    both = env.single_observation_space, env.single_action_space
    agent = RolloutAgent(A2C(ActorCritic(*both)), *both, rollout_steps=4)
    before = agent.get_weights()
    assert "pi_loss" in Collector(env, agent).advance(0)[1]
    assert not same_weights(before, agent.get_weights())


def test_an_algorithm_of_another_kind_or_a_bare_loss_is_refused():
    both = Counter.observation_space, spaces.Discrete(2)
    with pytest.raises(InputTypeError, match="must be a RolloutAlgorithm, got DQN"):
        RolloutAgent(DQN(ActorCritic(*both)), *both)
    algorithm = Inspector(ActorCritic(*both), None)
    algorithm.update = lambda batch: {"loss": 1}
    with pytest.raises(InputTypeError, match=r"Inspector\.update must return an Update"):
        Collector(make_env(Counter), RolloutAgent(algorithm, *both, rollout_steps=2)).advance(0)


def test_an_agent_of_ones_own_has_an_actor_that_normalises_and_samples():
    class Scores(RolloutAlgorithm):
        def predict(self, obs):
            return obs

    both = Counter.observation_space, spaces.Discrete(2)
    agent = PolicyAgent(Scores(ActorCritic(*both)), *both, normalize_obs=True, seed=0)
    agent.as_actor().observations.measure(np.float32([[99, 0], [101, 2]]))
    assert agent.as_actor().tensors(np.float32([[100, 2]])).tolist() == [[0, 1]]
    assert (agent.predict([100, 2]), agent.predict([100, 2], action_mask=[1, 0])) == (1, 0)
    assert agent.sample([[100, 2]] * 5000).mean() == pytest.approx(0.731, abs=0.02)
