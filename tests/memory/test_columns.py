"""Further columns travel with their rows, and one that a task lacks takes no room."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

from parl_algos.algorithms import DQN
from parl_algos.data import ArraySpec, Experience
from parl_algos.errors import InputError, UserError
from parl_algos.memory import ReplayMemory
from tests.tasks import Counter, train

EXTRAS = {"cost": (), "map": {"cells": ArraySpec(2)}, "next_map": {"cells": ArraySpec(2)}}


def counting(size=6, rows=8):
    """Row t has t in every column, and t + 1 in those of its successor. Row 4 ends an episode."""
    memory = ReplayMemory(size, 1, 0, extras=EXTRAS, seed=0)
    for t in range(rows):
        extras = {"cost": t, "map": {"cells": [t, t]}, "next_map": {"cells": [t + 1, t + 1]}}
        memory.append([t], 0, 1, [t + 1], t == 4, extras=extras)
    return memory


def assert_columns_follow_rows(rows):
    assert_array_equal(rows.extras["cost"], rows.obs[..., 0])
    assert_array_equal(rows.extras["map"]["cells"][..., :1], rows.obs)
    assert_array_equal(rows.extras["next_map"]["cells"][..., :1], rows.next_obs)


def test_columns_come_back_from_every_kind_of_sample_and_file(tmp_path):
    counting().save(tmp_path / "memory")
    loaded = [counting(4, 0), counting(6, 0)]
    loaded[0].load(tmp_path / "memory")
    loaded[1].load(Path(__file__).parents[1] / "fixtures" / "memory-v2.safetensors")
    for memory in (counting(), pickle.loads(pickle.dumps(counting())), *loaded):
        assert_columns_follow_rows(memory.sample(30, 3, 0.9))
        assert_columns_follow_rows(memory.sample_sequences(5, 2))


def test_a_row_or_a_file_without_a_column_is_refused(tmp_path):
    memory = counting()
    with pytest.raises(InputError, match=r"has the columns \['map', 'next_map'\]"):
        memory.append([0], 0, 1, [1], False, extras={"cost": 1})
    memory.save(tmp_path / "memory")
    with pytest.raises(InputError, match=r"holds .*extras\.cost.*same obs_dim, act_dim and extras"):
        ReplayMemory(6, 1, 0).load(tmp_path / "memory")


def test_rows_from_before_the_first_mask_allow_everything():
    memory = ReplayMemory(8, 1, 0, num_writers=2, seed=0)
    for t in range(7):
        if t == 4:
            memory.add_action_masks(2)
        mask = np.tile([True, t < 5], (2, 1))
        obs = np.full((2, 1), t)
        extras = {"action_mask": mask, "next_action_mask": np.tile([True, t < 4], (2, 1))}
        memory.append_step(Experience(obs, [0, 0], [0, 0], [1, 1], obs + 1, [0, 0], extras))
    rows = memory.sample(100)
    assert_array_equal(rows.extras["action_mask"][:, 1], rows.obs[:, 0] < 5)
    assert_array_equal(rows.extras["next_action_mask"][:, 1], rows.next_obs[:, 0] < 5)


def test_dqn_without_masks_stores_none_and_still_gets_them(tmp_path, monkeypatch):
    batches, update = [], DQN.update
    monkeypatch.setattr(DQN, "update", lambda self, x: batches.append(x) or update(self, x))
    env_kwargs = {"action_space": spaces.Discrete(10_000)}
    settings = {"steps": 200, "warmup_steps": 190, "batch_size": 2, "hidden_sizes": 2}
    agent = train("dqn", lambda: Counter(**env_kwargs), tmp_path, **settings)
    assert not agent.memory.extras
    assert sum(file.stat().st_size for file in tmp_path.glob("checkpoints/memory/*")) < 200 * 100
    for name in ("action_mask", "next_action_mask"):
        assert batches[0].extras[name].shape == [2, 10_000] and batches[0].extras[name].all()


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        (["cost"], "must be a dict"),
        ({"weight": ()}, "which priorities use"),
        ({"x": 2, "next_x": 3}, "one shape and dtype"),
    ],
)
def test_columns_that_cannot_be_kept_are_refused(extras, message):
    with pytest.raises(UserError, match=message):
        ReplayMemory(6, 1, 0, extras=extras)
