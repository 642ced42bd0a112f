"""The quantile loss, and the two algorithms that are built on it."""

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from parl_algos.algorithms import QRDQN, TQC
from parl_algos.data import Experience
from parl_algos.errors import InputError
from parl_algos.models import ActorQCritic, QNetwork
from parl_algos.ops import quantile_huber_loss

BOX = spaces.Box(-1, 1, (1,))


def give_always(mlp, outputs):
    last = mlp.layers[-1]
    last.weight.set_value(np.zeros(last.weight.shape, "float32"))
    last.bias.set_value(np.float32(outputs).ravel())


def one_row(action, reward, discount=1.0, **extras):
    obs = paddle.zeros([1, 1])
    reward, discount = paddle.to_tensor([reward]), paddle.to_tensor([discount])
    return Experience(obs, paddle.to_tensor([action]), reward, discount, obs, None, extras)


def loss_by_loops(quantiles, targets):
    losses = []
    for own, samples in zip(quantiles, targets, strict=True):
        for i, quantile in enumerate(own):
            for target in samples:
                size = abs(target - quantile)
                huber = size**2 / 2 if size <= 1 else size - 0.5
                losses.append(abs((i + 0.5) / len(own) - (target < quantile)) * huber)
    return np.mean(losses)


def test_the_quantile_loss_by_hand():
    assert quantile_huber_loss([[0, 2]], [[3]]).item() == pytest.approx(0.5)
    assert quantile_huber_loss([[0, 2]] * 2, [[3]] * 2, [3, 0]).item() == pytest.approx(0.75)


@pytest.mark.parametrize("seed", range(3))
def test_the_quantile_loss_equals_plain_loops(seed):
    rng = np.random.default_rng(seed)
    quantiles, targets = rng.normal(0, 2, (3, 5)), rng.normal(0, 2, (3, 7))
    found = quantile_huber_loss(quantiles, targets).item()
    assert found == pytest.approx(loss_by_loops(quantiles, targets), rel=1e-5)


@pytest.mark.parametrize("shapes", [((2,), (2, 1)), ((2, 3), (2,)), ((2, 3), (1, 3))])
def test_the_quantile_loss_refuses_other_shapes(shapes):
    with pytest.raises(InputError, match=r"\[B, N\] and \[B, M\], got"):
        quantile_huber_loss(*map(np.zeros, shapes))


@pytest.mark.parametrize(
    ("double_q", "extras", "next_quantiles"),
    [(False, {}, [2, 8]), (True, {}, [0, 4]), (False, {"next_action_mask": [[1, 0]]}, [0, 4])],
)
def test_qrdqn_regresses_on_the_quantiles_of_the_best_legal_action(
    double_q, extras, next_quantiles
):
    model = QNetwork(BOX, spaces.Discrete(2), (4,), quantiles=2, seed=0)
    algorithm = QRDQN(model, gamma=0.5, double_q=double_q)
    give_always(model.head, [[3, 5], [0, 2]])
    give_always(algorithm.target_model.head, [[0, 4], [2, 8]])
    assert_allclose(algorithm.predict(paddle.zeros([1, 1])), [[4, 1]])

    masks = {name: paddle.to_tensor(mask, "bool") for name, mask in extras.items()}
    losses, td_error = algorithm.update(one_row(1, 1.0, **masks))
    targets = 1 + 0.5 * np.array(next_quantiles)
    assert float(losses["loss"]) == pytest.approx(loss_by_loops([[0, 2]], [targets]))
    assert_allclose(td_error, [targets.mean() - 1])


def tqc(dropped):
    model = ActorQCritic(BOX, BOX, (4,), quantiles=2, stochastic=True, seed=0)
    return TQC(model, gamma=0.5, alpha=0.0, dropped_quantiles=dropped, seed=0)


@pytest.mark.parametrize(("discount", "targets"), [(1.0, [3.5, 4]), (0.0, [3, 3])])
def test_tqc_drops_the_highest_of_the_pooled_quantiles(discount, targets):
    algorithm = tqc(dropped=1)
    for critic, quantiles in zip(algorithm.target_model.critics, ([1, 5], [2, 9]), strict=True):
        give_always(critic, quantiles)
    for critic, quantiles in zip(algorithm.model.critics, ([0, 2], [4, 10]), strict=True):
        give_always(critic, quantiles)
    batch = one_row([0.0], 3.0, discount)
    kept = algorithm.truncated_mixture(algorithm.target_model.value(batch.obs, batch.action))
    assert_allclose(kept, [[1, 2]])
    assert_allclose(algorithm.actors_q(batch.obs, batch.action), [4])
    expected = loss_by_loops([[0, 2]], [targets]) + loss_by_loops([[4, 10]], [targets])
    assert float(algorithm.update(batch).losses["critic_loss"]) == pytest.approx(expected)


def test_tqc_cannot_drop_all_quantiles():
    with pytest.raises(InputError, match="dropped_quantiles must be below each critic's 2"):
        tqc(dropped=2).update(one_row([0.0], 3.0))
