import os

import numpy as np
import pytest

from parl_algos._base.nest import map_nest
from parl_algos.errors import InputError
from parl_algos.memory import ReplayMemory
from tests.memory.oracle import OBS_SPEC, ListMemory, Streams, row_of, same, stack

DRAWS = 700  # Enough to meet each of some forty rows.


def feed(rng, streams, memory, lists):
    writer, way = int(rng.integers(memory.num_writers)), rng.integers(3)
    if way == 0:
        added = [(streams.step(writer), writer)]
        row = added[0][0]
        memory.append(*row[:3], row.next_obs, row.discount == 0, row.last, writer)
    elif way == 1:
        added = [(streams.step(w, (1, 0.5)), w) for w in range(writer, memory.num_writers)]
        memory.append_step(stack([row for row, _ in added]), writer)
    else:
        added = [(streams.step(writer, (1, 0.5)), writer) for _ in range(rng.choice([1, 3, 45]))]
        memory.extend(stack([row for row, _ in added]), writer)
    for row, writer in added:
        lists.append(row, writer)


def distinct(serials):
    return dict(zip(*np.unique(serials, return_index=True), strict=True))


def compare(memory, lists, n, length):
    assert len(memory) == sum(map(len, lists.lanes()))
    held = stack([row for rows in lists.lanes() for row in rows])
    batch = memory.sample_batch_by_index(np.arange(len(memory)))
    order, due = np.argsort(batch[1]), row_of(held, np.argsort(held.action))
    assert same(
        map_nest(lambda leaf: leaf[order], batch), (*due[:3], due.next_obs, due.discount == 0)
    )

    for steps in (1, n):
        batch, right = memory.sample(DRAWS, steps, 0.9), lists.n_step(steps, 0.9)
        assert set(batch.action) == set(right)
        for serial, index in distinct(batch.action).items():
            row, due = row_of(batch, index), right[serial]
            assert same((row.obs, row.next_obs, row.last), (due.obs, due.next_obs, due.last))
            assert abs(row.reward - due.reward) < 1e-5
            assert abs(row.discount - due.discount) < 1e-6

    if right := lists.windows(length):
        batch = memory.sample_sequences(DRAWS, length)
        assert set(batch.action[:, 0]) == set(right)
        for serial, index in distinct(batch.action[:, 0]).items():
            assert same(row_of(batch, index), stack(right[serial]))
    else:
        with pytest.raises(InputError, match="longest run"):
            memory.sample_sequences(1, length)

    if right := lists.episodes():
        found = {int(episode.action[0]): episode for episode in memory.sample_episodes(200)}
        assert set(found) == set(right)
        assert all(same(found[serial], stack(right[serial])) for serial in right)
    else:
        with pytest.raises(InputError, match="no whole episode"):
            memory.sample_episodes(1)


@pytest.mark.parametrize("seed", range(24))
def test_every_kind_of_sample_matches_plain_lists(seed, tmp_path):
    rng = np.random.default_rng(seed)
    writers = 1 + seed % 4
    size = writers if seed < 4 else int(rng.integers(writers, 40))
    settings = {
        "num_writers": writers,
        "shared": seed % 3 == 0 and os.name == "posix",
        "priority_exponent": 0.6 if seed % 5 < 2 else 0,
    }
    memory = ReplayMemory(size, OBS_SPEC, 0, seed=seed, **settings)
    streams, lists = Streams(rng, writers), ListMemory(size, writers)
    for turn in range(24):
        feed(rng, streams, memory, lists)
        if turn % 7 == 3:
            memory.save(tmp_path / "memory")
            loaded = ReplayMemory(size, OBS_SPEC, 0, **settings)
            loaded.load(tmp_path / "memory")
            assert same(loaded.sample(32, 3, 0.5), memory.sample(32, 3, 0.5))
            memory = loaded
        if turn % 3 == 0:
            compare(memory, lists, n=int(rng.integers(2, 7)), length=int(rng.integers(1, 6)))
