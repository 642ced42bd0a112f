import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from parl_algos.algorithms import TD7
from parl_algos.data import Experience
from parl_algos.models import EmbeddingActorQCritic

BOX = spaces.Box(-1, 1, (2,))


def make(**options):
    return TD7(EmbeddingActorQCritic(BOX, BOX, (8, 8), seed=0), 0.5, 0.01, 0.01, 0.01, **options)


def batch_of(rewards):
    obs, action, next_obs = paddle.to_tensor(np.random.default_rng(0).random((3, 2, 2), "float32"))
    return Experience(obs, action, paddle.to_tensor(rewards), paddle.ones([2]), next_obs, None)


def set_values(model, *values):
    for critic, value in zip(model.critics, values, strict=True):
        critic.layers[-1].weight.set_value(np.zeros((8, 1), "float32"))
        critic.layers[-1].bias.set_value(np.float32([value]))


def test_targets_losses_and_priorities_by_hand():
    algorithm = make(target_every=1)
    set_values(algorithm.model, 0, 0.5)
    set_values(algorithm.target_model, 100, 90)
    # No range has been seen, so the next value counts as 0, and the errors are 0.5, 4; 0, 3.5.
    losses, priorities = algorithm.update(batch_of([0.5, 4.0]))
    assert losses["critic_loss"].item() == pytest.approx((0.125 + 3.5 + 0 + 3) / 2)
    assert_allclose(priorities, [1, 4])

    for next_values, clipped in [((100, 90), 4), ((2, 3), 2), ((-7, 3), 0.5)]:
        set_values(algorithm.model, 0, 0)
        set_values(algorithm.target_model, *next_values)
        algorithm.target_range = [0.5, 4.0]
        assert_allclose(
            algorithm.update(batch_of([2.0, -9.0])).td_error, [2 + clipped / 2, 9 - clipped / 2]
        )
    assert algorithm.target_range == [-8.75, 4]


def test_embeddings_are_fixed_between_renewals_and_the_targets_lag_by_one():
    algorithm, history = make(target_every=3), []
    model, target = algorithm.model, algorithm.target_model
    for _ in range(7):
        layers = model.embeddings, model.fixed_embeddings, target.fixed_embeddings
        history.append([layer.pair_network.layers[0].weight.numpy() for layer in layers])
        algorithm.update(batch_of([1.0, 2.0]))
    trained, fixed, targets = zip(*history, strict=True)
    assert (trained[0] != trained[3]).any()
    assert_array_equal(fixed, [trained[i] for i in (0, 0, 0, 3, 3, 3, 6)])
    assert_array_equal(targets, [trained[i] for i in (0, 0, 0, 0, 0, 0, 3)])
    assert_allclose(model.embeddings.of_state(batch_of([0.0]).obs).abs().mean(1), [1, 1], 1e-6)


class Player:
    """Plays episodes of one step, each after a change of the actor to a new constant action."""

    def __init__(self, updates):
        model = EmbeddingActorQCritic(BOX, BOX, (8, 8), policy_checkpoints=True, seed=0)
        self.algorithm = TD7(model)
        self.algorithm.updates = updates

    def set_actor(self, action):
        last = self.algorithm.model.actor.layers[-1]
        last.weight.set_value(np.zeros((8, 2), "float32"))
        last.bias.set_value(np.full(2, np.arctanh(action), "float32"))

    def step(self, rewards, last=None):
        last = np.ones(len(rewards), bool) if last is None else np.array(last, bool)
        self.algorithm.observe(Experience(None, None, np.array(rewards), None, None, last), 0)

    def actions(self):
        """Return that of the candidate, and that of the checkpoint."""
        obs = paddle.zeros([1, 2])
        both = self.algorithm.training_predict(obs), self.algorithm.predict(obs)
        return [round(action[0, 0].item(), 3) for action in both]


def test_a_policy_becomes_the_checkpoint_only_by_beating_the_last_one():
    player = Player(updates=1)
    history = []
    for action, earned_by_the_one_before in [(0.1, 0), (0.2, 5), (0.3, 4), (0.4, 6)]:
        player.set_actor(action)
        player.step([earned_by_the_one_before])
        history.append(player.actions())
    assert history[1:] == [[0.2, 0.1], [0.3, 0.1], [0.4, 0.3]]


def test_late_in_a_run_the_lowest_of_twenty_episodes_counts():
    player = Player(updates=1)
    player.set_actor(0.1)
    player.step([0])
    player.set_actor(0.2)
    player.step([100])
    player.algorithm.updates = 750_000
    player.set_actor(0.3)
    for _ in range(19):
        player.step([91])
    assert player.actions() == [0.2, 0.1]
    player.step([91])
    assert player.actions() == [0.3, 0.2]

    player.set_actor(0.4)
    player.step([500])
    assert player.actions() == [0.3, 0.2]
    player.step([90])
    assert player.actions() == [0.4, 0.2]


def test_an_episode_that_two_policies_played_judges_neither():
    player = Player(updates=1)
    player.set_actor(0.1)
    player.step([0, 50], last=[True, False])
    player.set_actor(0.2)
    player.step([1, 50], last=[False, True])
    assert player.actions()[0] == 0.1
    player.step([1, 0], last=[True, False])
    assert player.actions() == [0.2, 0.1]
