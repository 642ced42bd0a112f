"""``estimate``, against values that are worked by hand or solved exactly."""

from types import SimpleNamespace

import numpy as np
import pytest

import parl_algos
from parl_algos.data import read_table
from parl_algos.errors import InputError, InputTypeError
from tests.logs.toys import SMALL, Dial, dial_log
from tests.tasks import same_weights, train


def always(action):
    return SimpleNamespace(predict=lambda obs: action)


def test_rewards_of_1_and_then_2_have_the_value_2_at_gamma_one_half(tmp_path):
    table = {"x": [0, 1], "u": [0, 0], "r": [1, 2], "done": [0, 1]}
    rows = read_table(table, "x", "u", "r", terminated="done")
    agent = train("bc", None, tmp_path, dataset=rows, steps=1, gamma=0.5)
    before = agent.get_weights()
    found = parl_algos.estimate(agent, rows, steps=300)
    assert found == pytest.approx({"value": 2, "logged_value": 2, "unsupported": 0}, abs=0.02)
    assert parl_algos.estimate(agent, rows, 1, steps=300)["value"] == pytest.approx(3, abs=0.03)
    assert same_weights(agent.get_weights(), before)


def switch_log(scale=1.0):
    """Random play. An action is the next state, and state 1 pays 1. Episodes start in state 0."""
    action = np.random.default_rng(0).integers(2, size=(400, 4))
    state = np.pad(action[:, :-1], [(0, 0), (1, 0)])
    table = {"s": state.ravel(), "u": action.ravel(), "r": scale * state.ravel()}
    return read_table({**table, "e": np.arange(1600) // 4}, "s", "u", "r", "e")


@pytest.mark.parametrize(("action", "value", "scale"), [(0, 0, 1), (1, 4, 1), (1, 4, 1e-6)])
def test_other_policies_than_the_logs_are_valued_beyond_the_time_limit(action, value, scale):
    # At gamma 0.8, a payment of 1 at each step but the first is worth 4; random play gets half.
    found = parl_algos.estimate(always(action), switch_log(scale), 0.8, steps=600)
    assert found["value"] / scale == pytest.approx(value, abs=0.1)
    assert found["logged_value"] / scale == pytest.approx(2, abs=0.2)
    assert found["unsupported"] == 0


def test_unsupported_is_the_share_of_rows_where_nothing_like_the_action_was_logged():
    rows = dial_log()  # The setting follows the demand, from 100 to 200.
    follows = SimpleNamespace(predict=lambda obs: obs.clip(101, 199))
    assert parl_algos.estimate(follows, rows, 0.5, steps=1)["unsupported"] == 0
    # Only demands within about 10 of it, a tenth of the range, had a setting like 150.
    share = parl_algos.estimate(always([150.0]), rows, 0.5, steps=1)["unsupported"]
    assert share == pytest.approx(0.8, abs=0.04)


def test_another_log_may_have_actions_beyond_the_range_that_a_clone_knows(tmp_path):
    def log(actions):
        table = {"x": [0, 1] * 2, "u": actions, "r": [1, 2] * 2, "e": [0, 0, 1, 1]}
        return read_table(table, "x", "u", "r", "e", terminated=True)

    clone = train("bc", None, tmp_path, dataset=log([0.5, 0.75] * 2), steps=1)
    found = parl_algos.estimate(clone, log([5.5, 7.5] * 2), 0.5, steps=1)
    assert (found["logged_value"], found["unsupported"]) == (2, 1)


def test_what_cannot_be_estimated_is_refused(tmp_path):
    recurrent = train("a2c", Dial, tmp_path / "a", steps=1, recurrent=True)
    clone = train("bc", None, tmp_path / "b", dataset=switch_log(), steps=1, **SMALL)
    for agent, rows, gamma, message in [
        (always([150.0]), dial_log(reward=None), 0.5, "estimate needs rewards"),
        (always(0), switch_log(), 1, "gamma must be below 1"),
        (always(0), switch_log(), 1.5, "gamma must be"),
        (always(2), switch_log(), 0.5, r"do not all lie in Discrete\(2\).*action_space"),
        (recurrent, dial_log(), 0.5, "this is recurrent"),
        (clone, dial_log(), 0.5, "does not fit the policy"),
    ]:
        with pytest.raises(InputError, match=message):
            parl_algos.estimate(agent, rows, gamma)
    with pytest.raises(InputTypeError, match="predict"):
        parl_algos.estimate("runs/a", switch_log())
