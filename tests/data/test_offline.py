"""What training makes of a data set: its units, its masks, its endings, and a change to it."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import parl_algos
from parl_algos.data import Experience, load_dataset
from parl_algos.errors import InputError
from tests.tasks import train

SMALL = {"hidden_sizes": 4, "batch_size": 4}


class Plant(gymnasium.Env):
    observation_space = spaces.Box(-9, 9, (3,))

    def __init__(self, action_space, mask=None):
        self.action_space = action_space
        self.info = {} if mask is None else {"action_mask": np.array(mask)}

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), self.info

    def step(self, action):
        return np.zeros(3, np.float32), float(action == 2), True, False, self.info


def d4rl(actions, terminal_rows=None, **more):
    """The last number of each observation is its row, in thousandths. By default, all rows end."""
    rows = np.arange(len(actions))
    observations = np.zeros((len(rows), 3), np.float32)
    observations[:, 2] = rows / 1000
    terminals = np.isin(rows, rows if terminal_rows is None else terminal_rows)
    columns = {"observations": observations, "actions": actions, "rewards": np.zeros(len(rows))}
    return {**columns, "terminals": terminals, **more}


def offline(tmp_path, env, columns, algo="td3", steps=1, **settings):
    np.savez(tmp_path / "data.npz", **columns)
    settings = {**SMALL, "dataset": str(tmp_path / "data.npz"), **settings}
    return train(algo, env, tmp_path / "run", steps=steps, **settings)


def box(low, high):
    return lambda: Plant(spaces.Box(low, high, (1,)))


def stored(agent):
    return agent.memory.sample_batch_by_index(range(len(agent.memory)))


@pytest.mark.parametrize(
    ("bounds", "actions", "message"),
    [
        ((-1, 1), [-100, 0, 100, 1], r"50% of the data set's actions \(2 of 4\) lie outside"),
        ((-1, 1), [0.3, -1.4], "If the environment clipped them.*strict_rows=False"),
        ((0, 10), [-0.5, 0.5], "may be in a policy's units"),
        ((-100, 100), [-1, 0.2, 0.99], "run from -1 to 1, as a policy's do"),
        ((-1, 1), [0, np.nan], "finite"),
    ],
)
def test_actions_in_other_units_are_refused(tmp_path, bounds, actions, message):
    with pytest.raises(InputError, match=message):
        offline(tmp_path, box(*bounds), d4rl(np.array(actions)))


@pytest.mark.parametrize(
    ("bounds", "actions", "right"),
    [
        ((-0.785, 0.785), [-0.79, 0, 0.79], [-1, 0, 1]),
        ((-2, 2), [-1, 1], [-0.5, 0.5]),
        ((0, 100), [0, 1, 75], [-1, -0.98, 0.5]),
    ],
)
def test_actions_in_the_environments_units_are_converted(tmp_path, caplog, bounds, actions, right):
    agent = offline(tmp_path, box(*bounds), d4rl(np.array(actions, float)))
    assert stored(agent)[1][:, 0] == pytest.approx(right)
    assert "actions" not in caplog.text


def test_a_stored_run_that_clipped_its_actions_still_resumes(tmp_path):
    columns = d4rl(np.array([0.5, -1.4]))
    offline(tmp_path, box(-1, 1), columns, strict_rows=False)
    path = tmp_path / "run" / "config.json"
    config = json.loads(path.read_text())
    del config["strict_rows"]
    path.write_text(json.dumps(config))
    agent = offline(tmp_path, box(-1, 1), columns, steps=2, resume=True)
    assert stored(agent)[1][:, 0].tolist() == [0.5, -1] and agent.alg.updates == 2


def test_discrete_actions_outside_their_space_are_refused_on_every_path(tmp_path):
    columns = d4rl(np.array([5, 7]))
    agent = offline(tmp_path, lambda: Plant(spaces.Discrete(3, start=5)), columns, "dqn")
    assert stored(agent)[1].tolist() == [0, 2]
    obs, one = np.zeros((1, 3), np.float32), np.ones(1, np.float32)
    refusing = {
        agent.observe: [5, -1, 0.5, np.nan],
        agent.learn: [300, -1, 0.5, np.nan],
        agent.observe_dataset: [0, 8, 5.5, np.nan],
    }
    for take, actions in refusing.items():
        for action in actions:
            with pytest.raises(InputError, match="action"):
                take(Experience(obs, np.array([action]), one, one, obs, one == 0))
    assert stored(agent)[1].tolist() == [0, 2]


def masked():
    return Plant(spaces.Discrete(3), mask=[1, 1, 0])


@pytest.mark.parametrize("has_successors", [False, True])
def test_a_column_of_masks_reaches_the_memory(tmp_path, has_successors):
    masks = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
    columns = d4rl(np.array([0, 1, 1]), [2], action_masks=masks, timeouts=np.zeros(3))
    if has_successors:
        columns["next_observations"] = np.roll(columns["observations"], -1, axis=0)
    agent = offline(tmp_path, masked, columns, "dqn")
    extras = agent.memory.sample_sequences(1, 2).extras
    first = masks.tolist().index(extras["action_mask"][0, 0].tolist())
    assert agent.trained_with_masks and (extras["action_mask"][0] == masks[first : first + 2]).all()
    assert (extras["next_action_mask"][0, 0] == masks[first + 1]).all()


def test_recorded_masks_are_obeyed_by_the_policy_that_learns_from_them(tmp_path):
    teacher = train("dqn", masked, tmp_path / "teacher", steps=1, **SMALL)
    parl_algos.evaluate(teacher, masked, episodes=4, record=tmp_path / "data.npz")
    train("dqn", masked, tmp_path / "run", steps=2, dataset=tmp_path / "data.npz", **SMALL)
    student = parl_algos.load(tmp_path / "run")
    assert student.trained_with_masks
    assert [student.predict(np.zeros(3), action_mask=mask) for mask in np.eye(3)] == [0, 1, 2]
    assert parl_algos.evaluate(student, masked, episodes=2)["mean_return"] == 0


def test_a_data_set_that_lacks_the_environments_masks_is_refused(tmp_path):
    with pytest.raises(InputError, match="Add the column 'action_mask'"):
        offline(tmp_path, masked, d4rl(np.array([0, 1])), "dqn")


def test_a_resume_on_a_changed_data_set_is_refused_and_loses_nothing(tmp_path):
    first, changed = d4rl(np.array([0.5, 0.25])), d4rl(np.array([0.5, 0.75]))
    offline(tmp_path, box(-1, 1), first)
    with pytest.raises(InputError, match=r"data set has changed.*init_from"):
        offline(tmp_path, box(-1, 1), changed, steps=3, resume=True)
    assert offline(tmp_path, box(-1, 1), first, steps=3, resume=True).alg.updates == 3


def test_d4rl_without_timeouts_is_cut_at_the_environments_limit(tmp_path, caplog):
    agent = offline(tmp_path, "Pendulum-v1", d4rl(np.zeros(500), terminal_rows=[49]))
    seen = np.rint(stored(agent)[0][:, 2] * 1000)
    assert set(range(500)) - set(seen.tolist()) == {249, 449, 499}
    assert "2 of its episodes were taken to end at the limit of 200 steps" in caplog.text


def test_a_time_limit_that_nothing_marks_is_found_and_asked_for(caplog):
    rng = np.random.default_rng(0)
    lengths = [20, 7, 20, 20, 13, 20, 20]
    walks = [rng.normal(0, 30, 3) + rng.normal(size=(n, 3)).cumsum(0) for n in lengths]
    columns = {**d4rl(np.zeros(120), [26, 79]), "observations": np.concatenate(walks)}
    with pytest.raises(InputError, match=r"jump after every 20 rows.*max_episode_steps"):
        load_dataset(columns)
    assert load_dataset(columns, max_episode_steps=20).last.sum() == 7

    columns["observations"] = rng.normal(size=(120, 3)).cumsum(0)
    assert np.flatnonzero(load_dataset(columns).last).tolist() == [26, 79, 118]
    assert "neither 'timeouts' nor 'next_observations', and shows no time limit" in caplog.text


def test_readings_that_float32_would_blur_stay_float64():
    readings = 1e9 + np.arange(4.0)[:, None]
    columns = {**d4rl(np.zeros(4), [3]), "observations": {"far": readings, "near": readings - 1e9}}
    rows = load_dataset(columns)
    assert (rows.next_obs["far"] - rows.obs["far"])[:, 0].tolist() == [1, 1, 1, 0]
    assert rows.obs["near"].dtype == np.float32
