import numpy as np
import pytest
from numpy.testing import assert_allclose

from parl_algos.errors import InputError
from parl_algos.memory import ReplayMemory
from tests.memory.oracle import counting


def prioritised(errors, exponent=1.0, size=None):
    memory = ReplayMemory(size or len(errors), 1, 1, seed=0, priority_exponent=exponent)
    memory.extend(counting(range(len(errors))))
    memory.update_priorities(np.arange(len(errors)), errors)
    return memory


def shares(memory):
    return np.bincount(memory.sample(40_000).reward.astype(int)) / 40_000


def test_shares_and_weights_worked_by_hand():
    memory = prioritised([[1], [-4], [49]], exponent=0.5)
    assert_allclose(shares(memory), [0.1, 0.2, 0.7], atol=0.01)
    for beta, weights in [(1, [1, 1 / 2, 1 / 7]), (0.5, [1, 2**-0.5, 7**-0.5]), (0, [1, 1, 1])]:
        batch = memory.sample(200, importance_exponent=beta)
        assert batch.extras["weight"].dtype == np.float32
        assert_allclose(batch.extras["weight"], np.take(weights, batch.extras["index"]), rtol=1e-5)


def test_a_new_row_gets_the_highest_priority_so_far():
    memory = prioritised([1, 4], size=3)
    memory.update_priorities([1], [3])
    memory.append_step(counting([2]))
    assert_allclose(shares(memory), [1 / 8, 3 / 8, 4 / 8], atol=0.01)


def test_an_update_for_a_dropped_row_is_skipped():
    memory = prioritised([1, 1])
    memory.extend(counting([2, 3, 4]))
    memory.update_priorities([0, 1], [1000, 1000])
    assert_allclose(shares(memory), [0, 0, 0, 0.5, 0.5], atol=0.01)


def test_zero_and_huge_errors_can_be_sampled():
    assert_allclose(shares(prioritised([0, 0], exponent=100)), [0.5, 0.5], atol=0.01)
    assert_allclose(shares(prioritised([1, 1e308, 1e308], exponent=2)), [0, 0.5, 0.5], atol=0.01)


def test_a_deep_tree_follows_its_rows_across_wraps_and_lanes():
    memory = ReplayMemory(90_000, 1, 1, seed=0, num_writers=3, priority_exponent=1)
    for start in range(0, 180_000, 20_000):
        memory.extend(counting(range(start, start + 20_000)), writer=start // 20_000 % 3)
        batch = memory.sample(100)
    assert set(batch.reward // 10_000) == {7, 9, 11, 12, 13, 14, 15, 16, 17}
    memory.update_priorities(batch.extras["index"][:3], [1e12, 3e12, 6e12])
    assert_allclose(shares(memory)[batch.reward[:3].astype(int)], [0.1, 0.3, 0.6], atol=0.01)


@pytest.mark.parametrize(
    ("index", "errors", "message"),
    [
        ([0, 1], [5, np.nan], "td_errors must be finite"),
        ([0, 1], [5], "td_errors must have shape"),
        ([0, 2], [5, 5], "never appended"),
        ([0, -1], [5, 5], "never appended"),
    ],
)
def test_a_bad_update_changes_nothing(index, errors, message):
    memory = prioritised([1, 1])
    with pytest.raises(InputError, match=message):
        memory.update_priorities(index, errors)
    assert_allclose(shares(memory), [0.5, 0.5], atol=0.01)


def test_updating_without_priorities_names_the_setting():
    with pytest.raises(InputError, match="priority_exponent"):
        ReplayMemory(2, 1, 1).update_priorities([0], [1])


def test_priorities_are_loaded_under_another_exponent_or_size():
    state = prioritised([100, 1, 9]).state_dict()
    memory = ReplayMemory(2, 1, 1, priority_exponent=0.5)
    memory.load_state_dict(state)
    assert_allclose(shares(memory), [0, 0.25, 0.75], atol=0.01)
    uniform = ReplayMemory(3, 1, 1)
    uniform.load_state_dict(state)
    assert_allclose(shares(uniform), 1 / 3, atol=0.01)
    memory.load_state_dict(uniform.state_dict())
    assert_allclose(shares(memory), [0, 0.5, 0.5], atol=0.01)
