import copy

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

from parl_algos.core import Adam, TargetNetwork
from parl_algos.errors import NonFiniteError
from parl_algos.ops import private_api


@pytest.fixture(params=[True, False], ids=["private", "public"], autouse=True)
def either_api(request, monkeypatch):
    monkeypatch.setattr(private_api, "FUSES_ADAM", request.param and private_api.FUSES_ADAM)


@pytest.mark.parametrize(
    ("epsilon", "limit", "each"), [(1e-8, None, False), (1e-3, 0.5, False), (1e-1, 0.5, True)]
)
def test_steps_equal_paddles_adam_when_some_losses_skip_a_layer(epsilon, limit, each):
    paddle.seed(1)
    ours = paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.Linear(4, 2))
    plain = copy.deepcopy(ours)
    adam = Adam(ours.parameters(), 0.01, epsilon=epsilon, max_grad_norm=limit, clip_each=each)
    clip = limit and (paddle.nn.ClipGradByNorm if each else paddle.nn.ClipGradByGlobalNorm)(limit)
    reference = paddle.optimizer.Adam(
        0.01, epsilon=epsilon, parameters=plain.parameters(), grad_clip=clip
    )
    for step in range(140):
        x = paddle.randn([5, 3])
        adam.minimize(((ours[0] if step % 3 else ours)(x) - 1).square().sum())
        ((plain[0] if step % 3 else plain)(x) - 1).square().sum().backward()
        reference.step()
        reference.clear_grad(set_to_zero=False)
    for a, b in zip(ours.parameters(), plain.parameters(), strict=True):
        assert_allclose(a.numpy(), b.numpy(), atol=1e-4)


def test_the_first_step_is_the_learning_rate():
    x = paddle.to_tensor([1.0, 1.0], stop_gradient=False)
    Adam([x], 0.1).minimize(3 * x[0] - 0.001 * x[1], lr=0.25)
    assert_allclose(x.numpy(), [0.75, 1.25], rtol=1e-4)


def test_a_nan_loss_or_gradient_changes_nothing():
    x = paddle.to_tensor([0.0], stop_gradient=False)
    adam = Adam([x], max_grad_norm=1, name="critic loss")
    with pytest.raises(NonFiniteError, match="the critic loss is nan"):
        adam.minimize((x * float("nan")).sum())
    with pytest.raises(NonFiniteError, match="gradient of the critic loss"):
        adam.minimize(x.sqrt().sum())
    assert x.item() == 0
    assert adam.state_dict()["counts"] == [0]


def test_moments_never_become_denormal():
    x = paddle.to_tensor([1.0], stop_gradient=False)
    adam = Adam([x])
    for step in range(1000):
        adam.minimize((x * float(step == 0)).sum())
        mean = abs(adam.state_dict()["moments"]["mean.0"].item())
        assert mean == 0 or mean > np.finfo(np.float32).tiny
    assert mean == 0


def test_frozen_spares_what_another_optimiser_trains():
    shared, own = (paddle.to_tensor([1.0], stop_gradient=False) for _ in range(2))
    with Adam([shared, own]).frozen(but=Adam([shared])):
        assert (shared.stop_gradient, own.stop_gradient) == (False, True)
    assert not own.stop_gradient


def test_a_target_moves_by_its_share_and_a_tied_weight_moves_once():
    layer = paddle.nn.Linear(1, 1, bias_attr=False)
    layer.weight.set_value(np.float32([[1]]))
    target = TargetNetwork(paddle.nn.Sequential(layer, layer))
    layer.weight.set_value(np.float32([[5]]))
    target.update(0.75)
    assert target.model[0].weight.item() == 2
    assert layer.weight.item() == 5
