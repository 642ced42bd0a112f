import functools

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import parl_algos
from parl_algos.algorithms import DDQN, DQN
from parl_algos.data import Experience
from parl_algos.errors import InputError
from parl_algos.models import QNetwork
from parl_algos.ops import best_legal, huber_loss, select_values
from tests.tasks import Counter, Jobs, same_weights, train

SMALL = {"hidden_sizes": 32, "warmup_steps": 100, "batch_size": 32}


class Table(paddle.nn.Layer):
    """The same three Q values in every state."""

    def __init__(self, values):
        super().__init__()
        self.values = self.create_parameter([3])
        self.values.set_value(np.float32(values))

    def forward(self, obs):
        return obs * 0 + self.values


def one_row(mask=None):
    obs, one = paddle.zeros([1, 1]), paddle.ones([1])
    extras = () if mask is None else {"next_action_mask": paddle.to_tensor([mask], "bool")}
    return Experience(obs, paddle.to_tensor([1]), one, one, obs, one == 0, extras)


@pytest.mark.parametrize(
    ("kind", "mask", "next_value"),
    [(DQN, None, 9), (DQN, [1, 0, 1], 2), (DDQN, None, 1), (DDQN, [0, 1, 1], 2)],
)
def test_the_target_takes_the_best_legal_action(kind, mask, next_value):
    algorithm = kind(Table([1, 9, 2]), gamma=0.5)
    algorithm.set_weights({"values": np.float32([7, 0, 5])})
    losses, td_error = algorithm.update(one_row(mask))
    target = 1 + 0.5 * next_value
    assert td_error.tolist() == [target]
    assert losses["loss"].item() == target**2


def test_hubers_loss_and_its_gradient():
    prediction = paddle.to_tensor([0.5, -3.0], stop_gradient=False)
    loss = huber_loss(prediction, [[0], [0]], weights=[1, 2])
    loss.backward()
    assert loss.item() == (0.125 + 2 * 2.5) / 2
    assert prediction.grad.tolist() == [0.25, -1]


def test_only_update_moves_the_target():
    algorithm = DQN(Table([0, 0, 0]), lr=0.25, target_every=2)
    algorithm.update(one_row())
    assert_allclose(algorithm.model.values.numpy(), [0, 0.25, 0], atol=1e-5)  # Adam's first step.
    for _ in range(3):
        algorithm.learn(np.zeros((1, 1)), [[1]], [1.0], np.zeros((1, 1)), [0])
    assert algorithm.target_model.values.tolist() == [0, 0, 0]
    algorithm.update(one_row())
    assert algorithm.target_model.values.tolist() == algorithm.model.values.tolist()


def test_a_flat_reward_is_not_broadcast():
    obs, rewards = np.zeros((2, 1)), np.float32([1, 3])
    loss = DQN(Table([0, 2, 0]), gamma=0.0).learn(obs, [0, 1], rewards, obs, [0, 0])
    assert loss.item() == 1


@pytest.mark.parametrize("action", [[0, 3], [-1, 0], [0.5, 1], [0, 1, 2], [[0, 1]]])
def test_an_action_that_is_no_index_is_refused(action):
    with pytest.raises(InputError, match="action must"):
        select_values(paddle.zeros([2, 3]), action)


def test_values_that_do_not_fit_the_mask_are_refused():
    with pytest.raises(InputError, match=r"mask's shape \[2, 3\].*got \[2, 1\]"):
        best_legal(paddle.zeros([2, 1]), paddle.ones([2, 3], "bool"))


def test_the_dueling_head_adds_centred_advantages_to_the_value():
    model = QNetwork(spaces.Box(0, 1, (1,)), spaces.Discrete(3), (), dueling=True)
    weights = {"head.layers.0.weight": np.zeros((1, 4)), "head.layers.0.bias": [10.0, 1, 2, 6]}
    model.set_weights({name: np.float32(value) for name, value in weights.items()})
    assert model(paddle.ones([1, 1])).tolist() == [[8, 9, 13]]


@pytest.mark.parametrize(
    ("space", "advice"),
    [(spaces.Box(-1, 1, (1,)), "td3, sac"), (spaces.MultiDiscrete([2, 2]), "a2c, ppo or")],
)
def test_other_actions_are_refused_with_a_remedy(tmp_path, space, advice):
    with pytest.raises(InputError, match=f"DQN needs one Discrete action.*Use {advice}"):
        train("dqn", lambda: Counter(action_space=space), tmp_path)


@pytest.mark.slow
def test_it_learns_under_masks_and_from_its_own_records(tmp_path):
    # Random legal play earns 5 on average, and the best order 6.67.
    env = functools.partial(Jobs, "obs")
    options = {**SMALL, "hidden_sizes": 64, "lr": 1e-2, "n_step": 1, "target_every": 20}
    agent = train("dqn", env, tmp_path / "online", steps=5000, epsilon_end=0.7, **options)
    assert parl_algos.evaluate(agent, env, 300)["mean_return"] > 6
    record = tmp_path / "jobs.npz"
    parl_algos.evaluate(agent, env, 600, deterministic=False, record=record)
    offline = train("dqn", env, tmp_path / "offline", dataset=record, steps=1000, **options)
    assert parl_algos.evaluate(offline, env, 300)["mean_return"] > 6


def test_more_steps_do_not_stretch_the_exploration(tmp_path):
    options = {**SMALL, "lr_decay": False, "epsilon_end": 0.0}
    train("dqn", "CartPole-v1", tmp_path / "a", steps=200, **options)
    resumed = train("dqn", "CartPole-v1", tmp_path / "a", steps=1000, resume=True)
    whole = train("dqn", "CartPole-v1", tmp_path / "b", steps=1000, epsilon_steps=40, **options)
    assert same_weights(resumed.get_weights(), whole.get_weights())
