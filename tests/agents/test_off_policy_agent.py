import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from parl_algos.agents import GatedNoise, GaussianNoise, OffPolicyAgent, OrnsteinUhlenbeckNoise
from parl_algos.agents.normalize import RewardScaler, RunningMoments
from parl_algos.algorithms import DDPG, SAC, TD3
from parl_algos.collect import Collector
from parl_algos.data import Experience, PolicyStep, TimeStep, Trajectory, Transition
from parl_algos.env import make_env
from parl_algos.errors import InputError
from parl_algos.models import ActorQCritic
from tests.tasks import Counter, Nested

SPACES = Counter.observation_space, Nested.action_space


def build(algorithm=TD3, **options):
    model = ActorQCritic(
        *SPACES, (8,), critics=1 + (algorithm is not DDPG), stochastic=algorithm is SAC, seed=0
    )
    paddle.seed(1)
    noise = None if algorithm is SAC else GaussianNoise()
    return OffPolicyAgent(
        algorithm(model), *SPACES, **{"noise": noise, "seed": 0, "batch_size": 4, **options}
    )


def collect(agent, steps, copies=1, **memory):
    agent.create_memory(1000, num_writers=copies, seed=0, **memory)
    env = make_env(lambda: Counter([3], action_space=SPACES[1]), copies)
    collector = Collector(env, agent)
    for _ in range(steps):
        collector.advance(0)
    return env


def test_each_dimension_is_mapped_by_its_own_bounds():
    found = build().to_env(np.float32([[0, 0], [-1, 0.5], [1.0000001, -7]]))
    assert found.tolist() == [[5, -3], [0, -2.5], [10, -4]]


@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(0, np.inf, (2,))])
def test_unfit_actions_name_the_space_and_an_algorithm(space):
    with pytest.raises(
        InputError, match=r"TD3 needs .* is (Discrete\(2\)|Box\(0.0, inf).* Use a2c"
    ):
        OffPolicyAgent(build().alg, SPACES[0], space)


@pytest.mark.parametrize(
    ("copies", "ratio", "updates"), [(1, 1, 4), (2, 1, 14), (2, 0.25, 3), (1, 3, 12)]
)
def test_updates_keep_their_ratio_to_steps_after_the_warm_up(copies, ratio, updates):
    agent = build(warmup_steps=6, updates_per_step=ratio)
    collect(agent, 10, copies)
    assert agent.alg.updates == updates


def test_the_warm_up_is_uniform_and_the_memory_is_in_the_policys_units():
    agent = build(warmup_steps=10_000)
    env = collect(agent, 500)
    stored = agent.memory.sample_batch_by_index(np.arange(500))[1]
    assert_allclose(stored.std(0), 3**-0.5, atol=0.04)
    assert_allclose(env.envs[0].unwrapped.actions, stored * [5, 1] + [5, -3], atol=1e-6)


def test_the_memory_stays_raw_while_the_model_sees_normalised_observations():
    agent, seen = build(warmup_steps=29, normalize_obs=True, batch_size=200), []
    update = agent.alg.update
    agent.alg.update = lambda batch, weights=None: (
        seen.append(batch.obs.numpy()) or update(batch, weights)
    )
    collect(agent, 30)
    assert set(agent.memory.sample(200).obs[:, 1]) == {0, 1, 2}
    assert_allclose(np.unique(seen[0][:, 1]), [-1.224745, 0, 1.224745], atol=1e-5)


@pytest.mark.parametrize("algorithm", [DDPG, TD3, SAC])
def test_n_step_and_priorities_reach_the_algorithm(algorithm):
    agent, seen = build(algorithm, warmup_steps=20, n_step=3, batch_size=64), []
    update = agent.alg.update
    agent.alg.update = lambda batch, weights=None: (
        seen.append((batch, weights)) or update(batch, weights)
    )
    collect(agent, 30, priority_exponent=0.6)
    batch, weights = seen[-1]
    assert_allclose(np.unique(batch.reward.numpy()), [1, 1.99, 2.9701], rtol=1e-6)
    assert weights.numpy().std() > 0.01
    assert seen[0][1].numpy().std() == 0


@pytest.mark.parametrize("algorithm", [DDPG, TD3, SAC])
def test_every_form_of_a_batch_gives_the_same_loss(algorithm):
    rng = np.random.default_rng(0)
    obs, action = rng.random((3, 2, 2), "float32"), rng.uniform(-1, 1, (3, 2, 2)).astype("float32")
    reward, discount = rng.random((3, 2), "float32"), np.float32([[1, 1], [0, 1], [1, 1]])
    types, next_types = np.int32([[0, 1], [1, 2], [1, 1]]), np.int32([[1, 1], [2, 0], [1, 1]])
    o, a, r, d, o2 = obs[:, 0], action[:, 0], reward[:, 0], discount[:, 0], obs[:, 1]
    forms = [
        (o, a, r[:, None], o2, d == 0),
        (Experience(o, a, r, d, o2, d == 0),),
        (
            Transition(
                TimeStep(types[:, 0], r * 0, d * 0, o),
                PolicyStep(a),
                TimeStep(types[:, 1], r, d, o2),
            ),
        ),
        (Trajectory(types, obs, action, (), next_types, reward, discount),),
    ]
    assert len({build(algorithm).learn(*form)["critic_loss"] for form in forms}) == 1


def test_acting_runs_in_eval_mode_and_leaves_training_mode_on():
    model = ActorQCritic(*SPACES, (8,), critics=1)
    model.actor = paddle.nn.Sequential(
        paddle.nn.BatchNorm1D(2), paddle.nn.Dropout(0.5), model.actor
    )
    agent = OffPolicyAgent(DDPG(model), *SPACES, noise=GaussianNoise())
    assert len({tuple(agent.predict([1, 2])) for _ in range(8)}) == 1
    assert not agent.get_weights()["actor.0._mean"].any()
    assert model.actor[1].training


class Ones:
    def standard_normal(self, shape, dtype):
        return np.ones(shape, dtype)


def test_ou_noise_drifts_and_restarts_in_each_copy():
    noise = OrnsteinUhlenbeckNoise(sigma=2, theta=0.25)
    assert [noise.draw((2, 1), Ones())[0, 0] for _ in range(2)] == [2, 3.5]
    noise.reset(np.array([1]))
    assert noise.draw((2, 1), Ones()).tolist() == [[4.625], [2]]


def test_ou_noise_restarts_with_the_episode():
    agent = build(noise=OrnsteinUhlenbeckNoise(), warmup_steps=0)
    collect(agent, 3)
    assert agent.state_dict()["noise"]["x"].tolist() == [[0, 0]]


@pytest.mark.parametrize(("epsilon", "share"), [(0, 0), (0.3, 0.3), (1, 1), (2, 1)])
def test_a_gate_opens_for_a_whole_row(epsilon, share):
    noise = GatedNoise(GaussianNoise(0.5), epsilon).draw((5000, 3), np.random.default_rng(0))
    assert ((noise != 0).all(1) == (noise != 0).any(1)).all()
    assert (noise != 0).mean() == pytest.approx(share, abs=0.02 * (0 < share < 1))
    assert (noise**2).mean() == pytest.approx(0.25 * share, abs=0.01)


def test_running_moments_equal_numpys():
    rows, moments = np.random.default_rng(0).normal(1e3, [1, 9], (100, 2)), RunningMoments((2,))
    for part in np.split(rows, [1, 2, 50]):
        moments.update(part)
    assert_allclose([moments.mean, moments.deviation], [rows.mean(0), rows.std(0)])


def test_rewards_are_scaled_by_returns_that_stop_at_an_ending():
    scaler = RewardScaler(0.5)
    for reward, last in [(2, False), (2, True), (7, False)]:
        scaler.update(np.float32([reward]), np.array([last]))
    assert_allclose(scaler(np.float32([1])), 1 / np.std([2, 3, 7]), rtol=1e-6)
    at_once = RewardScaler(0.5)
    at_once.update_along(np.float32([2, 2, 7]), np.array([False, True, False]))
    assert_allclose(at_once(np.float32([1])), 1 / np.std([2, 3, 7]), rtol=1e-6)


@pytest.mark.parametrize("wrong", [300, -1.5, np.nan])
def test_an_action_in_other_units_is_neither_stored_nor_learnt_from(wrong):
    agent = build()
    agent.create_memory(9)
    obs, one = np.zeros((1, 2), np.float32), np.ones(1, np.float32)
    step = Experience(obs, np.float32([[0, wrong]]), one, one, obs, one == 0)
    for take in (agent.observe, agent.learn):
        with pytest.raises(InputError, match=r"action must be (finite|in the policy's units)"):
            take(step)
    assert (len(agent.memory), agent.steps, agent.alg.updates) == (0, 0, 0)
    agent.observe(step._replace(action=np.float32([[-1, 1.000001]])))
    assert len(agent.memory) == 1
