import functools
import math

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from numpy.testing import assert_allclose

import parl_algos
from parl_algos.agents import EpsilonGreedy, action_head
from parl_algos.errors import InputError
from parl_algos.ops import Categorical
from tests.tasks import ACTION_SPACES, Counter, Match, assert_same_state, one_hot, train

each_space = pytest.mark.parametrize("name", ACTION_SPACES)
LOG_2 = math.log(2)


def tensor(values, dtype="float32"):
    return paddle.to_tensor(np.asarray(values, dtype))


def test_an_illegal_action_has_no_probability_entropy_or_gradient():
    logits = paddle.to_tensor([[0.0, 0.0, 0.0], [0.0, 1e4, 0.0]], stop_gradient=False)
    distribution = Categorical(logits, [[1, 0, 1]] * 2)
    assert distribution.probs().tolist() == [[0.5, 0, 0.5]] * 2
    assert_allclose(distribution.log_prob([0, 0]).numpy(), -0.6931, atol=1e-4)
    assert_allclose(distribution.entropy().numpy(), 0.6931, atol=1e-4)
    (distribution.log_prob([0, 0]) + distribution.entropy()).sum().backward()
    assert_allclose(logits.grad.numpy(), [[0.5, 0, -0.5]] * 2, atol=1e-6)
    with pytest.raises(InputError, match=r"mask must have shape \[2, 3\]"):
        Categorical(logits, [1, 0, 1])


def test_choices_of_unequal_size_add_their_log_probabilities_and_entropies():
    head = action_head(spaces.MultiDiscrete([2, 3]))
    logits = tensor(np.log([[1, 3, 1, 1, 2]]))
    free = head.distribution(logits)
    assert_allclose(free.log_prob([[1, 2]]).numpy(), [math.log(0.75 * 0.5)], rtol=1e-6)
    assert_allclose(free.entropy().numpy(), [0.562335 + 1.5 * LOG_2], rtol=1e-5)
    masked = head.distribution(logits, tensor([[1, 0, 1, 1, 0]], bool))
    assert_allclose(masked.log_prob([[0, 1]]).numpy(), [-LOG_2], rtol=1e-6)
    assert_allclose(masked.entropy().numpy(), [LOG_2], rtol=1e-6)
    assert (free.mode().tolist(), masked.mode().tolist()) == ([[1, 2]], [[0, 0]])


def test_a_bit_has_one_logit_and_two_flags():
    head, logits = action_head(spaces.MultiBinary(2)), tensor(np.log([[3, 3]]))
    assert (head.width, head.mask_size) == (2, 4)
    assert_allclose(head.distribution(logits).log_prob([[1, 0]]).exp().numpy(), [3 / 16], 1e-6)
    assert head.distribution(logits, tensor([[1, 1, 1, 0]], bool)).mode().tolist() == [[1, 0]]
    drawn = head.distribution(logits.tile([9000, 1])).sample(np.random.default_rng(0))
    assert_allclose(drawn.mean(0), 0.75, atol=0.015)


def test_a_mixed_space_holds_its_parts_side_by_side():
    head = action_head(ACTION_SPACES["tuple"])
    assert (head.width, head.continuous_size, head.mask_size) == (6, 3, 3)
    policy = tensor([[0.5, -2, 0, 9, 0, 0.5]]), tensor([0, 0, LOG_2])
    distribution = head.distribution(policy, tensor([[1, 0, 1]], bool))
    best = tuple(part.numpy() for part in distribution.mode())
    assert [part.tolist() for part in head.to_env(best)] == [[[1.5, 0]], [0], [[-0.25]]]
    expected = -1.5 * math.log(2 * math.pi) - LOG_2 - LOG_2
    assert_allclose(distribution.log_prob(best).numpy(), [expected], rtol=1e-6)
    for wrong, message in [
        (policy[0], "a mean and a log standard deviation"),
        ((policy[0][:, :5], policy[1]), r"shape \[B, 6\]"),
        ((policy[0], tensor([0] * 6)), "3 log standard deviations"),
    ]:
        with pytest.raises(InputError, match=message):
            head.distribution(wrong)


@each_space
def test_uniform_draws_are_even_legal_and_in_the_space(name):
    space, rng = ACTION_SPACES[name], np.random.default_rng(0)
    head = action_head(space)
    sizes = [len(flags) for flags in one_hot(space, space.sample())]
    legal = np.concatenate([np.arange(size) > 0 for size in sizes])
    drawn = head.uniform(1500, rng, np.tile(legal, (1500, 1)))
    actions = list(iterate(batch_space(space, 1500), head.to_env(drawn)))
    assert all(space.contains(action) for action in actions)
    shares = np.mean([np.concatenate(one_hot(space, action)) for action in actions], axis=0)
    assert not shares[~legal].any()
    assert_allclose(shares, legal / (np.repeat(sizes, sizes) - 1), atol=0.04)
    if not head.continuous_size:
        assert_same_state(head.from_env(head.to_env(drawn)), drawn)


def test_epsilon_falls_over_its_steps_and_explores_only_legal_actions():
    head, rng = action_head(spaces.Discrete(3)), np.random.default_rng(0)
    best, mask = np.zeros(8000, np.int64), np.tile([True, False, True], (8000, 1))
    for steps, epsilon in [(0, 1), (50, 0.6), (900, 0.2)]:
        action = EpsilonGreedy(1, 0.2, 100).explore(best, head, mask, rng, steps)
        assert set(action) == {0, 2}
        assert np.mean(action == 2) == pytest.approx(epsilon / 2, abs=0.02)


@pytest.mark.slow
@each_space
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"rollout_steps": 16, "steps": 4000, "epochs": 4, "lr": 0.02}),
        ("a2c", {"rollout_steps": 4, "steps": 2000, "lr": 0.01}),
        ("reinforce", {"episodes_per_update": 32, "num_envs": 8, "steps": 2000, "lr": 0.01}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_on_policy_algorithm_learns_each_space(tmp_path, name, algo, settings):
    env = functools.partial(Match, ACTION_SPACES[name])
    train(algo, env, tmp_path, hidden_sizes=8, **settings)
    agent = parl_algos.load(tmp_path)
    assert agent.action_space.contains(agent.sample([1]))
    assert parl_algos.evaluate(agent, env, 1)["mean_return"] > -0.7  # A wrong choice costs 1 or 2.


@pytest.mark.parametrize(
    ("algo", "space", "message"),
    [
        ("td3", ACTION_SPACES["tuple"], r"TD3 needs .* Use a2c, ppo or sac"),
        ("tqc", spaces.MultiBinary(2), r"TQC needs .* Use a2c, ppo or sac"),
        ("sac", spaces.Box(0, np.inf, (1,)), r"SAC needs .* Use a2c, ppo or reinforce"),
        ("td3", spaces.Text(3), "wrap the environment so that it takes one of those$"),
        ("ppo", spaces.Tuple([spaces.Discrete(2), spaces.Text(3)]), r"got Text\(1, 3"),
        ("ppo", spaces.Sequence(spaces.Discrete(2)), "got Sequence"),
    ],
)
def test_advice_names_only_algorithms_that_take_the_space(tmp_path, algo, space, message):
    with pytest.raises(InputError, match=message):
        train(algo, lambda: Counter(action_space=space), tmp_path)
    assert not list(tmp_path.iterdir())


def test_evaluation_refuses_another_nest_and_takes_any_agent(tmp_path):
    env = functools.partial(Match, ACTION_SPACES["dict"])
    agent = train("a2c", env, tmp_path, steps=8)
    with pytest.raises(InputError, match="built for the actions"):
        parl_algos.evaluate(agent, functools.partial(Match, ACTION_SPACES["tuple"]))

    class Foreign:
        predict = staticmethod(agent.predict)

    found, expected = (parl_algos.evaluate(each, env, 2)["returns"] for each in (Foreign(), agent))
    assert_allclose(found, expected, rtol=1e-6)
