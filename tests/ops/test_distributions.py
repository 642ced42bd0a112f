import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

from parl_algos.errors import InputError
from parl_algos.ops import Categorical, DiagonalNormal, mean_squared_error


def test_logits_are_logits():
    found = Categorical([[-1.0, 0.0]] * 2).log_prob([0, 1])
    assert_allclose(found, [-1.3133, -0.3133], atol=1e-4)


def test_a_masked_action_adds_no_entropy_and_no_nan():
    logits = paddle.to_tensor([[0.0, 0.0, -np.inf]], stop_gradient=False)
    entropy = Categorical(logits).entropy()
    entropy.sum().backward()
    assert_allclose(entropy.numpy(), [np.log(2)], rtol=1e-6)
    assert_allclose(logits.grad, [[0, 0, 0]], atol=1e-6)


def test_an_action_out_of_range_is_refused():
    with pytest.raises(InputError, match="from 0 to 1, got 2"):
        Categorical([[0.0, 0.0]]).log_prob([2])


def test_normal_sums_over_dimensions():
    normal = DiagonalNormal([[0.0, 1.0]], [0.0, np.log(2)])
    # -0.5 - 0.9189, and -0.5 - log 2 - 0.9189
    assert_allclose(normal.log_prob([[1.0, 3.0]]), [-3.53102], rtol=1e-5)
    assert_allclose(normal.entropy(), [3.53102], rtol=1e-5)
    with pytest.raises(InputError, match=r"\[1, 2\], got \[2\]"):
        normal.log_prob([1.0, 3.0])


@pytest.mark.parametrize(
    ("mean", "noise", "action", "log_prob"),
    [
        (0.0, 0.0, 0.0, -0.918939),
        (0.5, 0.5, 0.761594, -0.176377),  # -0.125 - 0.918939 - log(1 - 0.761594^2)
        (50.0, 0.0, 1.0, 97.694767),  # Saturated: -0.918939 - (2 log 2 - 100)
        (-50.0, 0.0, -1.0, 97.694767),
    ],
)
def test_squashed_sample(mean, noise, action, log_prob):
    mean = paddle.to_tensor([[mean]], stop_gradient=False)
    found_action, found = DiagonalNormal(mean, [0.0]).squashed_sample([[noise]])
    found.sum().backward()
    assert_allclose(found_action.numpy(), [[action]], atol=1e-6)
    assert_allclose(found.numpy(), [log_prob], rtol=1e-5)
    assert_allclose(mean.grad, [[2 * action]], atol=1e-5)


def test_a_column_beside_a_row_is_no_square():
    assert mean_squared_error([[1.0], [2.0]], [1.0, 4.0]).item() == 2
    assert mean_squared_error([[1.0], [2.0]], [0.0, 4.0], weights=[4.0, 0.5]).item() == 3
    with pytest.raises(InputError, match=r"target must have shape \[2\] or \[2, 1\], got \[3\]"):
        mean_squared_error([1.0, 2.0], [1.0, 2.0, 3.0])
