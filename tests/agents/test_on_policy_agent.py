import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from parl_algos.agents import ReinforceAgent, RolloutAgent
from parl_algos.algorithms import A2C, PolicyGradient
from parl_algos.collect import Collector
from parl_algos.data import Experience, Trajectory
from parl_algos.env import make_env
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models import ActorCritic, RecurrentActorCritic
from parl_algos.ops import standardize
from tests.tasks import Counter, Nested

SPACES = Counter.observation_space, spaces.Discrete(2)


class Known(paddle.nn.Layer):
    """A uniform policy, and a value of ten times the step in the episode."""

    def __init__(self):
        super().__init__()
        self.logits = self.create_parameter(
            [2], default_initializer=paddle.nn.initializer.Constant(0)
        )

    def policy(self, obs):
        return obs * 0 + self.logits

    def value(self, obs):
        return 10 * obs[:, 1] + 0 * self.logits[0]

    def policy_and_value(self, obs):
        return self.policy(obs), self.value(obs)

    def forward(self, obs):
        return paddle.nn.functional.softmax(self.policy(obs))


class Counting(Known):
    """Recurrent: its state counts the steps since it was zero, and its value is ten times that."""

    state_size = 1

    def policy_and_value(self, obs, state):
        return self.policy(obs), 10 * state[:, 0] + 0 * self.logits[0], state + 1


def spy(algorithm):
    """Note each batch's policy, values, actions, advantages and returns."""
    calls, update = [], algorithm.update

    def record(batch):
        fields = *batch.outputs[:2], batch.action, batch.advantage, batch.returns
        calls.append([x.numpy() if isinstance(x, paddle.Tensor) else x for x in fields])
        return update(batch)

    algorithm.update = record
    return calls


@pytest.mark.parametrize("model", [Known, Counting])
@pytest.mark.parametrize(
    ("truncate", "returns"), [(True, [6.5, 11, 6.5, 11, 6]), (False, [1.5, 1, 1.5, 1, 6])]
)
def test_a_time_limit_bootstraps_from_the_final_observation(model, truncate, returns):
    agent = RolloutAgent(A2C(model()), *SPACES, rollout_steps=5, gamma=0.5, gae_lambda=1)
    calls = spy(agent.alg)
    collector = Collector(make_env(lambda: Counter([2], truncate)), agent)
    collector.advance(0)
    collector.advance(0)
    assert_allclose(calls[0][4], returns)
    assert_allclose(calls[0][3], np.subtract(returns, [0, 10, 0, 10, 0]))
    assert_allclose(calls[1][1], [10, 0, 10, 0, 10])  # A recurrent state outlives the rollout.


def test_each_copy_keeps_its_own_recurrent_state():
    lengths = iter([[2], [3]])
    agent = RolloutAgent(A2C(Counting()), *SPACES, rollout_steps=4)
    calls = spy(agent.alg)
    Collector(make_env(lambda: Counter(next(lengths)), 2), agent).advance(0)
    assert calls[0][1].reshape(4, 2).T.tolist() == [[0, 10, 0, 10], [0, 10, 20, 0]]


@pytest.mark.parametrize("env", ["pong", Nested])
def test_reusing_the_acting_passes_gives_the_plain_update(env):
    weights = []
    for keeps_passes in (True, False):
        with make_env(env, 3, seed=0) as vector:
            both = vector.single_observation_space, vector.single_action_space
            algorithm = A2C(ActorCritic(*both, seed=0), adam_epsilon=1e-3)
            agent = RolloutAgent(algorithm, *both, rollout_steps=4, normalize_obs=True, seed=0)
            agent.as_actor().keeps_passes = keeps_passes
            collector = Collector(vector, agent)
            for _ in range(3):
                collector.advance(0)
        weights.append(agent.get_weights())
    start = ActorCritic(*both, seed=0).get_weights()
    for name in start:
        assert np.abs(weights[1][name] - start[name]).max() > 1e-4
        assert_allclose(weights[0][name], weights[1][name], atol=2e-5, err_msg=name)


def test_a_step_that_is_no_longer_there_cannot_be_overridden_in_silence():
    class Changed(A2C):
        def learn_from_outputs(self, *arguments):
            raise NotImplementedError

    with pytest.raises(InputTypeError, match="learn_from_outputs, which would never be called"):
        Changed(Known())


def test_one_advantage_normalises_to_zero():
    assert standardize(paddle.to_tensor([3.0])).tolist() == [0]
    assert_allclose(standardize(np.array([1.0, 3.0])), [-1, 1])


def test_actions_are_clipped_only_on_their_way_into_the_environment():
    box = spaces.Box(0, 10, (1,))
    agent = RolloutAgent(A2C(ActorCritic(SPACES[0], box)), SPACES[0], box, rollout_steps=60, seed=0)
    calls, env = spy(agent.alg), Counter(action_space=box)
    Collector(make_env(lambda: env), agent).advance(0)
    assert np.abs(calls[0][2]).max() > 1
    assert_allclose(env.actions, np.clip(5 + 5 * calls[0][2], 0, 10), atol=1e-6)


def test_samples_follow_the_policy_and_the_spaces_start():
    model = Known()
    model.logits.set_value(np.float32([-1, 0]))
    agent = RolloutAgent(A2C(model), SPACES[0], spaces.Discrete(2, start=5), seed=0)
    assert agent.predict([0, 0]) == 6
    assert np.mean(agent.sample(np.zeros((20_000, 2)))) == pytest.approx(5.731, abs=0.01)


@pytest.mark.parametrize(
    ("space", "good", "bad", "message"),
    [
        (spaces.Discrete(3), 2.0, 1.5, "obs must hold whole numbers, got 1.5"),
        (spaces.Discrete(3), 2, 3, r"obs must lie in Discrete\(3\), got 3"),
        (spaces.Discrete(3, start=5), [5, 7], [5, 4], r"start=5\), got 4"),
        (spaces.MultiDiscrete([2, 9]), [1, 8], [2, 8], r"lie in MultiDiscrete.*got 2"),
        (spaces.Dict(cell=spaces.Discrete(3)), {"cell": 0}, {"cell": -1}, "obs.cell must lie in"),
    ],
)
def test_predict_names_a_discrete_observation_that_does_not_fit(space, good, bad, message):
    actions = spaces.Discrete(2)
    agent = RolloutAgent(A2C(ActorCritic(space, actions)), space, actions)
    assert np.isin(agent.predict(good), [0, 1]).all()
    with pytest.raises(InputError, match=message):
        agent.predict(bad)


def test_an_own_model_may_act_outside_a_discrete_space():
    class Parity(Known):
        def policy(self, obs):
            return paddle.nn.functional.one_hot(obs % 2, 2)

    agent = RolloutAgent(A2C(Parity()), spaces.Discrete(3), spaces.Discrete(2))
    assert agent.predict([6, 7]).tolist() == [0, 1]


def test_predict_checks_its_input():
    agent = RolloutAgent(A2C(Known()), *SPACES)
    with pytest.raises(InputError, match=r"obs must have shape \(2,\).*got \(3,\)"):
        agent.predict([1, 2, 3])
    with pytest.raises(InputError, match="finite"):
        agent.predict([1, np.nan])
    with pytest.raises(InputTypeError, match="numbers"):
        agent.predict(["a", "b"])
    with pytest.raises(InputError, match="not recurrent"):
        agent.predict([1, 2], np.zeros(2))
    with pytest.raises(InputError, match=r"shape \[B, 3\]"):
        RolloutAgent(A2C(Known()), SPACES[0], spaces.Discrete(3)).sample([0, 0])


def test_a_recurrent_state_goes_in_and_out_of_predict():
    agent = RolloutAgent(A2C(RecurrentActorCritic(*SPACES, lstm_size=3, seed=0)), *SPACES)
    obs = np.float32([[1, 2], [3, 0]])
    _, first = agent.predict(obs[1])
    _, second = agent.predict(obs[1], first)
    actions, states = agent.predict(obs[[1, 1]], np.stack([np.zeros(6), first]))
    assert actions.shape == (2,)
    assert_allclose(states, [first, second], atol=1e-6)
    assert not np.allclose(first, second)
    with pytest.raises(InputError, match=r"shape \(2, 6\), got \(6,\)"):
        agent.predict(obs, first)


def reinforce(model, **options):
    algorithm = PolicyGradient(model, normalize_returns=False, **options)
    agent = ReinforceAgent(algorithm, *SPACES, gamma=0.5)
    return agent, spy(agent.alg)


def test_reinforce_learns_from_whole_episodes_only():
    agent, calls = reinforce(Known(), episodes_per_update=2, baseline=True)
    collector = Collector(make_env(lambda: Counter([3, 1])), agent)
    assert [bool(collector.advance(0)[1]) for _ in range(5)] == [False, False, False, True, False]
    assert_allclose(calls[0][4], [1.75, 1.5, 1, 1])
    assert_allclose(calls[0][1], [0, 10, 20, 0])


def test_reinforce_windows_reset_the_state_and_skip_unfinished_episodes():
    types = np.array([[1, 1, 2, 0, 1, 2, 0, 1, 1]])
    reward, obs = np.float32([[1, 2, 99, 4, 8, 99, 5, 5]]), np.zeros((1, 8, 2), "float32")
    window = Trajectory(
        types[:, :-1], obs, np.zeros((1, 8), int), (), types[:, 1:], reward, reward * 0 + 1
    )
    agent, calls = reinforce(Counting(), baseline=True)
    loss = agent.learn(window)["loss"]
    assert calls[0][1].tolist() == [0, 10, 0, 10]
    assert calls[0][4].tolist() == [2, 2, 8, 8]
    assert_allclose(loss, 0.5 * (4 + 64 + 64 + 4) / 4, rtol=1e-6)  # The advantages cancel.

    never = np.zeros((1, 8), bool)
    assert agent.learn(Experience(obs, window.action, reward, reward, obs, never)) == {}
    with pytest.raises(InputError, match=r"\[B, T\]"):
        agent.learn(Experience(obs[0], window.action[0], reward[0], reward[0], obs[0], never[0]))


def test_observe_refuses_actions_in_the_environments_units():
    obs, zeros = np.zeros((2, 2), np.float32), np.zeros(2, np.float32)

    def observe(agent, action):
        agent.observe(Experience(obs, action, zeros, zeros, obs, zeros > 0))

    for space, wild in [(spaces.Box(0, 0.5, (1,)), [[0], [300.0]]), (SPACES[1], [0, 2])]:
        agent = RolloutAgent(A2C(ActorCritic(SPACES[0], space, seed=0)), SPACES[0], space, seed=0)
        observe(agent, agent.act(obs).action.copy())
        with pytest.raises(InputError, match="in the policy's units"):
            observe(agent, np.array(wild))
        if isinstance(space, spaces.Box):
            with pytest.raises(InputError, match="not what to_env made"):
                observe(agent, agent.to_env(agent.act(obs).action))


def test_the_optimizers_rate_is_the_one_that_is_used():
    agent = RolloutAgent(A2C(Known(), lr=0.5), *SPACES, rollout_steps=5)
    assert agent.alg.optimizer.lr == 0.5
    agent.alg.optimizer.lr = 0.25
    Collector(make_env(Counter, seed=0), agent).advance(0.0)
    assert_allclose(abs(agent.alg.model.logits.numpy()), 0.25, rtol=1e-4)  # Adam's first step.


def test_reinforce_refuses_a_run_in_which_no_episode_ends():
    agent = ReinforceAgent(PolicyGradient(Known(), lr=0.1), *SPACES)
    obs = np.zeros((1, 2), np.float32)
    for _ in range(5000):
        agent.observe(
            Experience(obs, np.zeros(1, int), np.zeros(1), np.ones(1), obs, np.zeros(1, bool))
        )
    assert agent.update(0.4) == {}
    with pytest.raises(InputError, match=r"no episode has ended in 5,000 steps.*time limit"):
        agent.update(0.5)
