import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from parl_algos._base.nest import map_nest
from parl_algos.data import (
    ArraySpec,
    DataContext,
    Experience,
    PolicyStep,
    StepType,
    TimeStep,
    Trajectory,
    Transition,
    as_experience,
    sample_spec,
    time_step_spec,
)

FIRST, MID, LAST = StepType
STEP_SPEC = time_step_spec({"x": ArraySpec(1)})
CONTEXT = DataContext(STEP_SPEC, ArraySpec((), np.int32), ())


def trajectory(types, rewards, discounts):
    """Return one batch row; ``types`` has one more entry, and row t observes t."""
    times = np.arange(len(rewards))[None]
    return Trajectory(
        np.int32([types[:-1]]),
        {"x": np.float32(times[..., None])},
        np.int32(times),
        (),
        np.int32([types[1:]]),
        np.float32([rewards]),
        np.float32([discounts]),
    )


TWO = trajectory([FIRST, MID, MID], [5, 6], [1, 1])


def test_the_records_fields():
    assert [int(kind) for kind in (StepType.FIRST, StepType.MID, StepType.LAST)] == [0, 1, 2]
    assert TimeStep._fields == ("step_type", "reward", "discount", "observation")
    assert PolicyStep(3) == (3, (), ())
    assert CONTEXT.transition_spec == (STEP_SPEC, (CONTEXT.action_spec, (), ()), STEP_SPEC)
    assert CONTEXT.trajectory_spec.next_step_type == STEP_SPEC.step_type


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("wrong", [3, np.zeros(2), {"a": None}, STEP_SPEC._replace(reward=1.0)])
def test_what_is_not_a_spec_names_its_argument(position, wrong):
    arguments = [STEP_SPEC, ArraySpec(()), ()]
    arguments[position] = wrong
    with pytest.raises(TypeError, match=["time_step_spec", "action_spec", "info_spec"][position]):
        DataContext(*arguments)


@pytest.mark.parametrize("form", [TWO, tuple(TWO), TWO._replace(reward=[[5, 6]])])
def test_two_rows_make_a_transition(form):
    found = CONTEXT.as_transition(form)
    assert isinstance(found, Transition)
    assert_equal(
        found, (([0], [0], [1], {"x": [[0]]}), ([0], (), ()), ([1], [5], [1], {"x": [[1]]}))
    )
    assert found.next_time_step.reward.dtype == np.float32


def test_a_transition_of_plain_tuples_is_typed_and_loses_unknown_keys():
    right = sample_spec(CONTEXT.transition_spec, [4], seed=0)
    before, step, after = right
    extra = before._replace(observation={**before.observation, "debug": "anything"})
    found = CONTEXT.as_transition((tuple(extra), (step.action, (), {"logp": 0}), tuple(after)))
    assert [type(part) for part in found] == [TimeStep, PolicyStep, TimeStep]
    assert_equal(found, right)


def test_the_time_axis_can_be_kept():
    steps = sample_spec(CONTEXT.trajectory_spec, (3, 5), seed=0)
    found = CONTEXT.as_transition(steps, squeeze_time_dim=False)
    assert_array_equal(found.next_time_step.reward, steps.reward[:, :4])
    assert_array_equal(found.next_time_step.observation["x"], steps.observation["x"][:, 1:])
    assert_equal(CONTEXT.as_transition(found, squeeze_time_dim=False), found)


@pytest.mark.parametrize(
    ("types", "discounts", "right"),
    [
        ([FIRST, MID, MID, MID, MID], [1, 1, 1, 1], (MID, 3, 0.25, 3)),
        ([FIRST, MID, LAST, FIRST, MID], [1, 0, 1, 1], (LAST, 2, 0, 2)),
        ([FIRST, MID, LAST, FIRST, MID], [1, 1, 1, 1], (LAST, 2, 0.5, 2)),
        ([MID, MID, MID, MID, MID], [0.5, 1, 1, 1], (MID, 2, 0.125, 3)),
    ],
)
def test_three_steps_stop_at_the_episodes_end(types, discounts, right):
    steps = trajectory(types, [1, 2, 4, 100], discounts)
    after = CONTEXT.as_transition(steps, n=3, gamma=0.5).next_time_step
    assert (after.step_type, after.reward, after.discount, after.observation["x"]) == right


def test_rewards_with_an_axis_of_their_own_keep_it():
    context = DataContext(STEP_SPEC._replace(reward=ArraySpec(1)), CONTEXT.action_spec, ())
    steps = trajectory([MID] * 4, [1, 2, 9], [1, 1, 1])
    steps = map_nest(lambda leaf: leaf.repeat(2, 0), steps._replace(reward=steps.reward[..., None]))
    assert context.as_transition(steps, 2, 0.5).next_time_step.reward.tolist() == [[2], [2]]


@pytest.mark.parametrize(
    ("value", "n", "error", "message"),
    [
        (list(TWO), 1, TypeError, "got list"),
        (Experience(*TWO), 1, TypeError, "got Experience"),
        (TWO._replace(observation={}), 1, TypeError, r"observation\.x is missing"),
        (TWO._replace(observation=TWO.reward), 1, TypeError, "observation must be a dict"),
        (TWO._replace(action=(TWO.action,)), 1, TypeError, "action must be an array"),
        (TWO._replace(observation={"x": TWO.reward}), 1, ValueError, r"\.x must have shape"),
        (TWO._replace(reward=np.zeros((1, 2))), 1, ValueError, "reward must have dtype float32"),
        (TWO._replace(reward=np.zeros((2, 2), "f")), 1, ValueError, "reward must have shape"),
        (map_nest(lambda leaf: leaf[0], TWO), 1, ValueError, r"\[B, T\]"),
        (TWO, 2, ValueError, "3 steps long for n=2, got 2"),
    ],
)
def test_mistakes_give_the_fields_path(value, n, error, message):
    with pytest.raises(error, match=message):
        CONTEXT.as_transition(value, n, gamma=0.9)


def test_experience_drops_the_rows_between_episodes():
    types = [FIRST, MID, LAST, FIRST, LAST, FIRST, MID, MID]
    steps = trajectory(types, [1, 2, 0, 3, 0, 4, 5], [1, 1, 1, 0, 1, 1, 1])
    for form in (steps, CONTEXT.as_transition(steps, squeeze_time_dim=False)):
        rows = as_experience(form)
        assert rows.reward.tolist() == [1, 2, 3, 4]
        assert rows.next_obs["x"].tolist() == [[1], [2], [4], [6]]
        assert rows.discount.tolist() == [1, 1, 0, 1]
        assert rows.last.tolist() == [False, True, True, False]


def test_a_recording_without_last_rows_joins_no_episodes():
    steps = trajectory([FIRST, MID, FIRST, MID, FIRST, MID], [1, 2, 3, 4, 5], [1, 1, 1, 0, 1])
    rows = as_experience(steps._replace(next_step_type=np.int32([[MID, LAST, MID, LAST, MID]])))
    assert rows.reward.tolist() == [1, 3, 4]
    assert rows.next_obs["x"].tolist() == [[1], [3], [3]]
    assert rows.last.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("outer", "flags"), [((6,), (6,)), ((2, 3),) * 2, ((6, 1),) * 2, ((6,), (6, 1))]
)
def test_experience_comes_out_with_one_leading_axis(outer, flags):
    obs, column = np.arange(12.0).reshape(*outer, 2), np.ones(flags, np.float32)
    rows = as_experience(Experience(obs, np.ones((*outer, 1)), column, column, obs, column == 0))
    assert [part.shape for part in rows[:6]] == [(6, 2), (6, 1), (6,), (6,), (6, 2), (6,)]


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ({"obs": 1}, TypeError, "got dict"),
        (trajectory([LAST, FIRST, MID], [0, 1], [1, 1]), ValueError, "no step"),
        (trajectory([MID, 3, MID], [0, 1], [1, 1]), ValueError, "step_type must hold"),
        (TWO._replace(action=np.zeros(3)), ValueError, "trajectory.action"),
    ],
)
def test_what_is_not_experience_is_refused(value, error, message):
    with pytest.raises(error, match=message):
        as_experience(value)


def test_several_steps_ask_for_gamma():
    steps = sample_spec(CONTEXT.trajectory_spec, outer_dims=(2, 3), seed=0)
    with pytest.raises(ValueError, match=r"n=2 .* needs gamma"):
        CONTEXT.as_transition(steps, n=2)
