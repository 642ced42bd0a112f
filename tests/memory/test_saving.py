import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

from parl_algos.data import ArraySpec
from parl_algos.errors import DamagedFileError, InputError
from parl_algos.memory import ReplayMemory
from parl_algos.run.store.folder import RunFolder
from parl_algos.run.store.writer import StoredMemory
from tests.memory.oracle import OBS_SPEC, Streams, counting, rewards, same, stack

FIXTURES = Path(__file__).parents[1] / "fixtures"


def filled(values, size, **settings):
    memory = ReplayMemory(size, 1, 1, **settings)
    memory.extend(counting(values))
    return memory


@pytest.mark.parametrize(
    ("size", "right"), [(8, [1, 2, 3, 4, 5]), (4, [2, 3, 4, 5]), (3, [3, 4, 5])]
)
def test_a_full_memory_loads_into_any_size(size, right, tmp_path):
    filled([-1, 0, 1, 2, 3, 4], 4).save(tmp_path / "memory")
    memory = filled([77], size)
    memory.load(tmp_path / "memory")
    memory.append([5], [-5], 5, [6], False)
    assert sorted(rewards(memory)) == right
    assert memory.sample_sequences(1, len(right)).reward.tolist() == [right]


def test_one_writers_rows_are_spread_over_several_and_back():
    several, one = ReplayMemory(6, 1, 1, num_writers=3), ReplayMemory(6, 1, 1)
    several.load_state_dict(filled(range(8), 8).state_dict())
    assert rewards(several) == [2, 3, 4, 5, 6, 7]
    one.load_state_dict(several.state_dict())
    assert one.sample_sequences(1, 6).reward.tolist() == [[2, 3, 4, 5, 6, 7]]


def test_merged_writers_keep_their_newest_rows_and_their_episodes_apart():
    two, one = ReplayMemory(8, 1, 1, num_writers=2), ReplayMemory(4, 1, 1, seed=0)
    two.extend(counting([0, 1, 2, 3]), 0)
    two.extend(counting([10, 11, 12, 13]), 1)
    one.load_state_dict(two.state_dict())
    assert set(map(tuple, one.sample_sequences(50, 2).reward)) == {(2, 3), (12, 13)}
    with pytest.raises(InputError, match="no whole episode"):
        one.sample_episodes(1)


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937])
@pytest.mark.parametrize("exponent", [0, 0.6])
def test_a_loaded_memory_goes_on_like_the_original(bits, exponent, tmp_path):
    def train(memory, start):
        batches = []
        for step in range(start, start + 30):
            memory.append_step(counting([step, step + 0.5], last=step % 7 == 0))
            batches.append(memory.sample(16, 3, 0.9))
            if exponent:
                memory.update_priorities(batches[-1].extras["index"], batches[-1].reward)
        return tuple(batches)

    settings = {"num_writers": 2, "priority_exponent": exponent}
    original = ReplayMemory(5001, 1, 1, seed=bits(1), **settings)
    original.extend(counting(range(-4000, 0)))
    train(original, 0)
    original.append_step(counting([30]))
    original.save(tmp_path / "memory")
    loaded = filled([1, 2], 5001, **settings)
    loaded.sample(1)
    loaded.load(tmp_path / "memory")
    assert same(train(loaded, 31), train(original, 31))


def test_the_state_holds_views_of_the_filled_rows_only(tmp_path):
    memory = filled(range(10), 1_000_000)
    first, second = (memory.state_dict()["lanes"][0]["pools"][0]["frames"] for _ in range(2))
    assert len(first) == 11
    assert np.shares_memory(first, second)
    memory.save(tmp_path / "memory")
    assert (tmp_path / "memory").stat().st_size < 5000


def test_a_memory_loads_its_own_state_and_an_empty_one():
    memory, streams = ReplayMemory(20, OBS_SPEC, 0), Streams(np.random.default_rng(0), 1)
    memory.extend(stack([streams.step(0) for _ in range(90)]))
    memory._storage.block_rows = 3  # So that later blocks are read after earlier ones are written.
    before = memory.sample_batch_by_index(range(20))
    memory.load_state_dict(memory.state_dict())
    assert same(memory.sample_batch_by_index(range(20)), before)
    memory.load_state_dict(ReplayMemory(5, OBS_SPEC, 0, num_writers=2).state_dict())
    assert len(memory) == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_private_memory_is_independent(duplicate):
    memory = filled([1, 2, 3], 4)
    twin = duplicate(memory)
    assert same(twin.sample(9), memory.sample(9))
    twin.extend(counting([4]))
    assert (len(twin), len(memory)) == (4, 3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("lanes"), "not what a ReplayMemory saves"),
        (lambda state: state.update(version=3), "upgrade"),
        (lambda state: state["generator"].update(bit_generator="seed"), "generator"),
        (lambda state: state["lanes"][0]["pools"][0].update(offset=2), "do not match"),
        (lambda state: state["lanes"][0]["parts"][0]["reward"].fill(np.nan), "reward"),
        (lambda state: state["observation"][0].update(shape=[2]), r"shape \(2,\)"),
    ],
)
def test_a_bad_state_changes_nothing(damage, message):
    state, memory = copy.deepcopy(filled([1, 2], 4).state_dict()), filled([7], 4)
    damage(state)
    with pytest.raises(InputError, match=message):
        memory.load_state_dict(state)
    assert rewards(memory) == [7]


@pytest.mark.parametrize("name", ["memory-v1.safetensors", "memory-parl.npz"])
@pytest.mark.parametrize("keep", [0, 0.5, 0.99])
def test_a_cut_off_file_is_named_and_changes_nothing(name, keep, tmp_path):
    data, memory = (FIXTURES / name).read_bytes(), filled([7], 4)
    (tmp_path / name).write_bytes(data[: int(len(data) * keep)])
    with pytest.raises(DamagedFileError, match=name):
        memory.load(tmp_path / name)
    assert rewards(memory) == [7]


def test_an_absent_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no memory file at .*absent"):
        filled([7], 4).load(tmp_path / "absent")


def test_version_1_still_opens():
    """Two writers, five steps each; frame i of writer w's stack at step t holds 100 w + t + i."""
    spec = {"stack": ArraySpec((2, 32), np.uint8), "step": ArraySpec((), np.int64)}
    memory = ReplayMemory(6, spec, 0, num_writers=2, priority_exponent=0.5)
    memory.load(FIXTURES / "memory-v1.safetensors")
    obs, action, reward, next_obs, terminal = memory.sample_batch_by_index(range(6))
    assert reward.tolist() == [3, 4, 2, 103, 104, 102]
    assert obs["step"].tolist() == action.tolist() == [3, 4, 2, 3, 4, 2]
    assert (next_obs["stack"] == reward[:, None, None] + [[1], [2]]).all()
    assert terminal.tolist() == [False, False, True] * 2
    batch = memory.sample(200)
    np.testing.assert_allclose(batch.extras["weight"], np.where(batch.reward == 4, 1 / 3, 1), 1e-5)


@pytest.mark.parametrize(("size", "right"), [(4, [5, 6, 3, 4]), (9, [3, 4, 5, 6]), (3, [4, 5, 6])])
def test_parls_wrapped_ring_is_put_in_order(size, right):
    """PARL 2.2.1 saved it, from a memory of four rows, after steps 1 to 6; step 4 terminated."""
    memory = ReplayMemory(size, 1, 1, seed=0)
    memory.load(FIXTURES / "memory-parl.npz")
    obs, action, reward, next_obs, terminal = memory.sample_batch_by_index(range(len(right)))
    assert reward.tolist() == obs[:, 0].tolist() == (-action[:, 0]).tolist() == right
    assert (next_obs == obs + 1).all()
    assert (terminal == (reward == 4)).all()
    memory.append([7], [-7], 7, [8], True)
    assert {tuple(episode.reward) for episode in memory.sample_episodes(20)} == {(5, 6, 7)}


def parl_columns(**changes):
    obs = np.array([[1], [2], [9], [0], [0]], np.float32)
    columns = {"obs": obs, "action": np.arange(5, dtype=np.int32), "reward": obs[:, 0]}
    columns |= {"terminal": np.zeros(5, bool), "next_obs": obs + 1, "other": np.array([3, 3])}
    return {name: value for name, value in (columns | changes).items() if value is not None}


def test_parls_unused_rows_are_left_out(tmp_path):
    np.savez(tmp_path / "rpm", **parl_columns())
    memory = ReplayMemory(5, 1, 0)
    memory.load(tmp_path / "rpm")
    assert rewards(memory) == [1, 2, 9]
    assert memory.sample_episodes(1)[0].reward.tolist() == [1, 2]


def test_a_name_that_parl_would_have_extended_is_found(tmp_path):
    filled([1, 2], 4).save(tmp_path / "rpm")
    memory = ReplayMemory(4, 1, 1)
    memory.load(tmp_path / "rpm.npz")
    assert rewards(memory) == [1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"other": None}, "'other' is missing"),
        ({"other": np.array([6, 0])}, "obs has 5 rows, expected 6"),
        ({"obs": np.zeros((5, 2))}, "obs must have shape"),
        ({"reward": np.full(5, np.nan)}, "reward must be finite"),
        ({"action": np.array([print] * 5)}, "action holds pickled"),
    ],
)
def test_a_bad_parl_file_is_named(change, message, tmp_path):
    np.savez(tmp_path / "rpm.npz", **parl_columns(**change))
    with pytest.raises(InputError, match=f"rpm.npz: .*{message}"):
        ReplayMemory(5, 1, 0).load(tmp_path / "rpm.npz")


def test_d4rls_dict_is_loaded_whole_or_not_at_all():
    rows = counting([1, 2, 3])
    columns = {"observations": rows.obs, "next_observations": rows.next_obs}
    columns |= {"actions": rows.action, "rewards": rows.reward, "terminals": rows.last}
    memory = ReplayMemory(3, 1, 1)
    memory.load_from_d4rl(columns)
    assert rewards(memory) == [1, 2, 3]
    with pytest.raises(InputError, match="3 rows and a writer holds 2"):
        ReplayMemory(2, 1, 1).load_from_d4rl(columns)


@pytest.mark.parametrize("shape", [(1,), (4, 5)])  # The second is a stack only as float64.
def test_float32_rows_load_into_a_float64_memory_and_both_kinds_of_part_are_read(shape, tmp_path):
    def new_memory(dtype):
        return ReplayMemory(64, ArraySpec(shape, dtype), 0)

    def append(memory, values):
        for value in values:
            memory.append(np.full(shape, value), 0, 0, np.full(shape, value + 0.25), False)

    def readings(memory):
        obs, _, _, next_obs, _ = memory.sample_batch_by_index(range(len(memory)))
        assert obs.dtype == np.float64 and (next_obs - obs == 0.25).all()
        return obs.reshape(len(obs), -1)[:, -1].tolist()

    small, large = [i / 4 for i in range(8)], [1e9 + i / 4 for i in range(8)]
    narrow, wide = new_memory(np.float32), new_memory(np.float64)
    append(narrow, small)
    narrow.save(tmp_path / "memory")
    wide.load(tmp_path / "memory")
    assert readings(wide) == small

    stored = StoredMemory(RunFolder(tmp_path))
    first = stored.save(narrow, 8)
    stored.load(wide, first)
    append(wide, large)
    second = stored.save(wide, 16)
    assert second["parts"][0] == first["parts"][0]
    resumed = new_memory(np.float64)
    stored.load(resumed, second)
    assert readings(resumed) == small + large
