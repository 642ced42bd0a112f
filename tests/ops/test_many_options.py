"""Spaces of many options give the right numbers, in time that is linear in the options."""

import sys
import time

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from parl_algos.agents import action_head
from parl_algos.errors import InputError
from parl_algos.ops import Categorical

UNEVEN = [2, 300, 3, 2, 40, *[2] * 30, 290, 1]


@pytest.fixture(params=["kernels", "plain"])
def either_path(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setenv("PARL_ALGOS_TUNE", "0")


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("sizes", [[300], UNEVEN], ids=["one", "uneven"])
def test_each_choice_has_its_own_softmax(either_path, sizes, is_masked):
    rng = np.random.default_rng(0)
    head = action_head(spaces.MultiDiscrete(sizes) if len(sizes) > 1 else spaces.Discrete(300))
    starts = np.cumsum(sizes) - sizes
    values = rng.normal(size=(3, head.width)).astype(np.float32)
    legal = rng.random(values.shape) < (0.5 if is_masked else 1)
    legal[:, starts] = True
    logits = paddle.to_tensor(values, stop_gradient=False)
    distribution = head.distribution(logits, paddle.to_tensor(legal) if is_masked else None)
    action = distribution.sample(rng)
    log_prob = distribution.log_prob(action)
    log_prob.sum().backward()

    choices = np.split(np.where(legal, values, -1e9), starts[1:], axis=1)
    log_probs = np.concatenate([log_softmax(choice, axis=1) for choice in choices], axis=1)
    taken = np.zeros(values.shape)
    np.put_along_axis(taken, starts + action.reshape(3, -1), 1, axis=1)
    best = np.stack([choice.argmax(1) for choice in choices], axis=1)
    assert legal[taken == 1].all()
    assert_allclose(log_prob.numpy(), (taken * log_probs).sum(1), rtol=1e-5)
    assert_allclose(logits.grad, taken - np.exp(log_probs), atol=1e-6)
    entropy = -(np.exp(log_probs) * log_probs).sum(1)
    assert_allclose(distribution.entropy().numpy(), entropy, rtol=1e-5)
    assert_array_equal(distribution.mode().numpy().reshape(3, -1), best)


def test_uneven_choices_refuse_actions_of_another_shape():
    head = action_head(spaces.MultiDiscrete(UNEVEN))
    with pytest.raises(InputError, match=r"shape \[1, 37\], got \[1, 38\]"):
        head.distribution(paddle.zeros([1, head.width])).log_prob(np.zeros((1, 38), np.int64))


def test_a_wide_row_keeps_the_gradient_of_a_very_unlikely_action(either_path):
    logits = paddle.to_tensor([[500.0, 0.0, *[-np.inf] * 98]], stop_gradient=False)
    distribution = Categorical(logits)
    (distribution.log_prob([1]) + distribution.entropy()).sum().backward()
    assert_allclose(logits.grad, [[-1, 1, *[0] * 98]], atol=1e-6)


def seconds(space, rows, is_masked):
    """Return the least CPU time of all that training asks of a distribution."""
    head = action_head(space)
    logits = paddle.zeros([rows, head.width])
    logits.stop_gradient = False
    mask = paddle.ones([rows, head.mask_size], "bool") if is_masked else None
    times = []
    for _ in range(3):
        start = time.thread_time()
        distribution = head.distribution(logits, mask)
        distribution.mode()
        action = distribution.sample(np.random.default_rng(0))
        (distribution.log_prob(action) + distribution.entropy()).sum().backward()
        times.append(time.thread_time() - start)
    return min(times)


@pytest.mark.skipif(sys.platform == "win32", reason="its clock of CPU time is too coarse")
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(60_000),
        spaces.MultiDiscrete([58_000, *[2] * 1000]),
        spaces.MultiBinary(30_000),
        spaces.Dict(wide=spaces.Discrete(58_000), bits=spaces.MultiBinary(1000)),
    ],
    ids=["discrete", "uneven", "bits", "nested"],
)
def test_one_row_of_many_options_costs_as_much_as_many_rows_of_few(either_path, space, is_masked):
    """Both have 60,000 options in all. Quadratic time, or padding, would cost 100 times more."""
    assert seconds(space, 1, is_masked) < 20 * seconds(spaces.Discrete(60), 1000, is_masked)
