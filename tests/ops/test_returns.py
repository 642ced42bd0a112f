import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

from parl_algos.errors import InputError, InputTypeError
from parl_algos.ops import (
    discounted_return,
    gae,
    generalized_advantage_estimation,
    one_step_discounted_return,
    vtrace,
)

WORKED = {"rewards": [0, 1, 2, 3], "values": [1, 2, 4, 8], "step_types": [0, 2, 0, 1]}


@pytest.mark.parametrize(
    ("terminated", "truncated", "advantage", "total"),
    [(False, True, 8, 10), (True, False, -1, 1), (True, True, -1, 1), (False, False, 8, 10)],
)
def test_only_a_termination_stops_the_bootstrap(terminated, truncated, advantage, total):
    advantages, returns = gae([1.0], [2.0], [10.0], [terminated], [truncated], 0.9, 1.0)
    assert_allclose(advantages, [advantage])
    assert_allclose(returns, [total])


def test_no_reward_crosses_an_ending():
    zeros = [0, 0, 0]
    assert_allclose(gae([1, 1, 1], zeros, zeros, [0, 1, 0], zeros, 0.5, 1)[1], [1.5, 1, 1])
    assert_allclose(gae([1, 1, 1], zeros, [0, 4, 0], zeros, [0, 1, 0], 0.5, 1)[1], [2.5, 3, 1])


def test_the_value_after_a_termination_is_never_read():
    assert_allclose(gae([1, 1], [0, 0], [0, np.nan], [0, 1], [0, 0], 0.5, 1)[1], [1.5, 1])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (discounted_return, [2, 2, 7]),
        (one_step_discounted_return, [2, 1, 7]),
        (generalized_advantage_estimation, [1, 0, 3]),
    ],
)
def test_worked_values(function, expected):
    assert_allclose(function(**WORKED, discounts=[0.5] * 4), expected)


@pytest.mark.parametrize("seed", range(25))
def test_gae_equals_its_definition_as_a_sum(seed):
    rng = np.random.default_rng(seed)
    steps, gamma, lam = int(rng.integers(1, 30)), rng.random(), rng.random()
    rewards, values, next_values = rng.normal(size=(3, steps, 3))
    terminated, truncated = rng.random((2, steps, 3)) < 0.15
    errors = rewards + gamma * next_values * ~terminated - values
    expected = np.zeros((steps, 3))
    for t, b in np.ndindex(steps, 3):
        for k in range(t, steps):
            expected[t, b] += (gamma * lam) ** (k - t) * errors[k, b]
            if terminated[k, b] or truncated[k, b]:
                break
    advantages, returns = gae(rewards, values, next_values, terminated, truncated, gamma, lam)
    assert_allclose(advantages, expected, atol=1e-5)
    assert_allclose(returns, expected + values, atol=1e-5)


@pytest.mark.parametrize("seed", range(25))
def test_step_typed_functions_equal_plain_loops(seed):
    rng = np.random.default_rng(seed)
    steps, lam = int(rng.integers(2, 12)), rng.random()
    r, v = rng.normal(size=(2, steps, 3, 2))
    types, d = rng.integers(0, 3, (steps, 3)), rng.random((steps, 3))
    total, one_step, advantage = v.copy(), np.zeros_like(v), np.zeros_like(v)
    for t in reversed(range(steps - 1)):
        for b in range(3):
            if types[t, b] == 2:
                one_step[t, b] = d[t, b] * v[t, b]
                continue
            total[t, b] = r[t + 1, b] + d[t + 1, b] * total[t + 1, b]
            one_step[t, b] = r[t + 1, b] + d[t + 1, b] * v[t + 1, b]
            advantage[t, b] = one_step[t, b] - v[t, b] + lam * d[t + 1, b] * advantage[t + 1, b]
    assert_allclose(discounted_return(r, v, types, d), total[:-1], atol=1e-5)
    assert_allclose(one_step_discounted_return(r, v, types, d), one_step[:-1], atol=1e-5)
    assert_allclose(
        generalized_advantage_estimation(r, v, types, d, lam), advantage[:-1], atol=1e-5
    )
    swapped = [x.swapaxes(0, 1) for x in (r, v, types, d)]
    assert_allclose(discounted_return(*swapped, False), total[:-1].swapaxes(0, 1), atol=1e-5)
    found = generalized_advantage_estimation(*swapped, lam, False)
    assert_allclose(found, advantage[:-1].swapaxes(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "expected"), [("float32", paddle.float32), ("float64", paddle.float64)]
)
def test_results_are_tensors_without_gradient(dtype, expected):
    values = paddle.to_tensor([1.0, 2.0], dtype, stop_gradient=False)
    results = [
        *gae([1, 1], values, values, [0, 0], [0, 0], 0.9, 0.9),
        *(
            function([1, 1], values, [0, 1], [1, 1])
            for function in (
                discounted_return,
                one_step_discounted_return,
                generalized_advantage_estimation,
            )
        ),
    ]
    assert [(r.stop_gradient, r.dtype) for r in results] == [(True, expected)] * 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: gae([1, 1], [[1], [1]], [1, 1], [0, 0], [0, 0], 0.9, 1),
            r"values .*\[2\], got \[2, 1\]",
        ),
        (lambda: gae([1], [1], [1], [0], [0], 1.5, 1), "gamma must be .* at most 1, got 1.5"),
        (lambda: gae([], [], [], [], [], 0.9, 1), "T >= 1"),
        (
            lambda: gae([[1], [1, 2]], [1], [1], [0], [0], 0.9, 1),
            "rewards must have rows of one length",
        ),
        (lambda: discounted_return([1], [1], [0], [1]), "T >= 2"),
        (lambda: discounted_return([1, 1], [1, 1], [0, 3], [1, 1]), "step_types must be .* got 3"),
        (
            lambda: discounted_return([1, 1], [1, 1], [0, 1], [1]),
            "discounts must have the leading axes",
        ),
        (lambda: discounted_return([1, 1], [1, 1], [0, 1], [1, 1], False), r"\[B, T, \.\.\.\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_text_is_not_a_reward():
    with pytest.raises(InputTypeError, match="rewards"):
        gae(["1"], [1], [1], [0], [0], 0.9, 1)


def test_gae_in_paddle_as_on_a_gpu_equals_gae_in_numpy(monkeypatch):
    rng = np.random.default_rng(0)
    inputs = *rng.normal(size=(3, 7, 4)), *(rng.random((2, 7, 4)) < 0.3)
    expected = gae(*inputs, 0.9, 0.8)
    monkeypatch.setattr("parl_algos.ops.returns._is_on_host", lambda place: False)
    for ours, theirs in zip(gae(*inputs, 0.9, 0.8), expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("next_values", "truncated", "targets", "advantages"),
    [
        ([2, 4, 8], [0, 0, 0], [2.5, 6, 8], [1.5, 4, 4]),
        ([2, 10, 8], [0, 1, 0], [2.75, 7, 8], [1.75, 5, 4]),
    ],
)
def test_vtrace_by_hand(next_values, truncated, targets, advantages):
    found = vtrace(np.log([0.5, 2, 1]), [1, 2, 4], [1, 2, 4], next_values, [0] * 3, truncated, 0.5)
    assert_allclose(found, [targets, advantages], rtol=1e-6)


def vtrace_by_its_definition(ratios, r, v, next_v, terminated, truncated, gamma, rho_max, c_max):
    """Equation 1 of the paper, as a sum for each step."""
    rho, c, ended = np.minimum(ratios, rho_max), np.minimum(ratios, c_max), terminated | truncated
    discount = gamma * ~terminated
    targets = v.copy()
    for s in range(len(r)):
        for t in range(s, len(r)):
            delta = rho[t] * (r[t] + discount[t] * next_v[t] - v[t])
            targets[s] += gamma ** (t - s) * c[s:t].prod() * delta
            if ended[t]:
                break
    successors = np.where(ended, next_v, [*targets[1:], next_v[-1]])
    return targets, rho * (r + discount * successors - v)


@pytest.mark.parametrize("seed", range(20))
def test_vtrace_is_the_papers_sum_and_on_policy_it_is_gae(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 12), 3
    log_ratios, rewards, values, final_values = rng.normal(size=(4, *shape))
    terminated, truncated = rng.random((2, *shape)) < 0.15
    following = np.concatenate([values[1:], final_values[-1:]])
    next_values = np.where(terminated | truncated, final_values, following)
    rollout = rewards, values, next_values, terminated, truncated
    bounds = rng.uniform(0.5, 2, 2)

    found = np.array(vtrace(log_ratios, *rollout, 0.9, *bounds))
    for copy in range(3):
        columns = [column[:, copy] for column in (np.exp(log_ratios), *rollout)]
        assert_allclose(
            found[..., copy], vtrace_by_its_definition(*columns, 0.9, *bounds), atol=1e-4
        )
    assert_allclose(vtrace(0 * log_ratios, *rollout, 0.9)[::-1], gae(*rollout, 0.9, 1), atol=1e-5)


def test_vtrace_bounds_any_ratio_and_refuses_another_shape():
    rollout = [1, 1], [0, 0], [0, np.nan], [0, 1], [0, 0]
    assert_allclose(vtrace([1e4, -np.inf], *rollout, 0.5), [[1, 0], [1, 0]])
    with pytest.raises(InputError, match=r"log_ratios must have the shape of rewards, \[2\]"):
        vtrace([0], *rollout, 0.5)
    with pytest.raises(InputError, match="rho_max"):
        vtrace([0, 0], *rollout, 0.5, rho_max=-1)
