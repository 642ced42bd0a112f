"""A checkpoint writes only the memory's new rows, and the run is as safe as if it wrote all."""

import json
import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import parl_algos
from parl_algos.data import ArraySpec, save_dataset
from parl_algos.errors import DamagedFileError
from parl_algos.memory import ReplayMemory, parts
from parl_algos.run import Callback
from parl_algos.run.store.folder import RunFolder
from parl_algos.run.store.writer import StoredMemory
from tests.memory.oracle import OBS_SPEC, Streams, counting, rewards, row_of, stack
from tests.run import killed_at_random
from tests.run.test_folder import at_step
from tests.run.test_train import curve, files
from tests.tasks import Crash, assert_same_state, crash_at, train

SETTINGS = {
    "hidden_sizes": 4,
    "batch_size": 8,
    "warmup_steps": 20,
    "updates_per_step": 0.1,
    "memory_size": 100,
    "checkpoint_every": 40,
    "priority_exponent": 0.6,
}


def run(run_dir, steps, **settings):
    return train("td3", "Pendulum-v1", run_dir, steps=steps, **{**SETTINGS, **settings})


def resume(run_dir, steps, **settings):
    return train("td3", "Pendulum-v1", run_dir, steps=steps, resume=True, **settings)


def part(run_dir, step):
    return run_dir / "checkpoints" / "memory" / f"rows-{step:012d}-0000.safetensors"


def part_names(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints" / "memory").iterdir())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:50])


def contents(memory):
    """Return all that sampling can tell of a memory. Its generator moves on."""
    by_index = memory.sample_batch_by_index(np.arange(len(memory)))
    flags = [
        [np.concatenate([half[name] for half in lane["parts"]]) for name in ("first", "last")]
        for lane in memory.state_dict()["lanes"]
    ]
    return [by_index, flags, memory.sample(50, n_step=3, gamma=0.9)]


def save(stored, folder, memory, step):
    folder.save({"step": step, **stored.save(memory, step)}, {})


def loaded(folder, memory):
    stored = StoredMemory(folder)
    folder.load_latest(use=lambda state: stored.load(memory, state))
    return stored


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run of 160 steps. Its checkpoints share the parts of steps 80 and 120."""
    return run(tmp_path_factory.mktemp("finished"), 160)


@pytest.fixture
def run_dir(tmp_path, finished):
    return shutil.copytree(finished.run_dir, tmp_path / "run")


def assert_resumes_as(run_dir, finished):
    agent = resume(run_dir, 160)
    assert_same_state(agent.state_dict(), finished.state_dict())
    assert rewards(agent.memory) == rewards(finished.memory)


@pytest.mark.parametrize(
    ("max_size", "writers", "interval", "exponent"),
    [(60, 1, 7, 0), (100, 3, 7, 0.6), (50, 4, 25, 0.6), (10, 2, 40, 0.6), (1, 1, 3, 0)],
)
def test_every_checkpoint_gives_the_memory_back(
    tmp_path, monkeypatch, max_size, writers, interval, exponent
):
    monkeypatch.setattr(parts, "_PART_BYTES", 4000)
    rng, folder = np.random.default_rng(0), RunFolder(tmp_path)
    streams, stored = Streams(rng, writers), StoredMemory(folder)
    shares = rng.dirichlet(np.ones(writers))  # Some writers are much slower than others.

    def new_memory(seed):
        options = {"num_writers": writers, "priority_exponent": exponent, "seed": seed}
        return ReplayMemory(max_size, OBS_SPEC, 0, **options)

    unbroken, memory = new_memory(0), new_memory(0)
    for step in range(30):
        for writer in rng.choice(writers, rng.integers(step == 0, interval + 1), p=shares):
            row = stack([streams.step(writer)])
            for each in (unbroken, memory):
                each.append_step(row, writer)
        errors = rng.normal(size=5)
        for each in (unbroken, memory) if exponent else ():
            each.update_priorities(each.sample(5).extras["index"], errors)
        save(stored, folder, memory, step)
        if rng.random() < 0.5:
            memory = new_memory(1)
            stored = loaded(folder, memory)
        assert_same_state(contents(memory), contents(unbroken))


@pytest.mark.parametrize(("max_size", "writers"), [(30, 2), (500, 2), (90, 3), (40, 1)])
def test_a_memory_of_another_size_gets_the_rows_that_load_state_dict_gives(
    tmp_path, monkeypatch, max_size, writers
):
    monkeypatch.setattr(parts, "_PART_BYTES", 300)
    folder, memory = RunFolder(tmp_path), ReplayMemory(80, 1, 1, num_writers=2, priority_exponent=1)
    for writer in range(2):
        memory.extend(counting(np.arange(55) + 100 * writer), writer)
    memory.update_priorities(memory.sample(50).extras["index"], np.arange(50))
    save(StoredMemory(folder), folder, memory, 1)
    wanted, found, again = (
        ReplayMemory(max_size, 1, 1, num_writers=writers, priority_exponent=0.5) for _ in range(3)
    )
    wanted.load_state_dict(memory.state_dict())
    save(loaded(folder, found), folder, found, 2)
    loaded(folder, again)
    expected = contents(wanted)
    assert_same_state(contents(found), expected)
    assert_same_state(contents(again), expected)


def test_frames_are_written_once_in_parts_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_PART_BYTES", 200_000)
    frames = np.random.default_rng(0).integers(256, size=(3004, 40, 50), dtype=np.uint8)
    memory = ReplayMemory(1500, ArraySpec((4, 40, 50), np.uint8), 0)
    folder, sizes = RunFolder(tmp_path), {}
    stored = StoredMemory(folder)
    for step in range(1, 3001):
        memory.append(frames[step - 1 : step + 3], 0, 0, frames[step : step + 4], False)
        if step % 250 == 0:
            save(stored, folder, memory, step)
            now = {path.name: path.stat().st_size for path in folder.memory.iterdir()}
            sizes |= now
            assert sum(now.values()) < 1.35 * frames[:1500].nbytes
    assert sum(sizes.values()) < 1.1 * frames.nbytes
    assert max(sizes.values()) < 220_000


def test_a_short_interval_does_not_pile_up_files(tmp_path):
    folder, memory = RunFolder(tmp_path), ReplayMemory(96, 1, 1)
    stored = StoredMemory(folder)
    for step in range(110):
        memory.extend(counting([step]))
        save(stored, folder, memory, step)
        assert len(part_names(tmp_path)) <= 35


def test_a_run_keeps_the_parts_that_its_two_checkpoints_need(run_dir, caplog):
    assert part_names(run_dir) == [part(run_dir, step).name for step in (40, 80, 120, 160)]
    before = [part(run_dir, step).stat().st_mtime_ns for step in (80, 120, 160)]
    resume(run_dir, 200)
    assert part_names(run_dir) == [part(run_dir, step).name for step in (80, 120, 160, 200)]
    assert [part(run_dir, step).stat().st_mtime_ns for step in (80, 120, 160)] == before
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_data_set_is_written_once(tmp_path, finished):
    sequence = finished.memory.sample_sequences(1, 50)
    save_dataset(tmp_path / "data.npz", row_of(sequence, 0))
    settings = {"dataset": str(tmp_path / "data.npz"), "checkpoint_every": 4, "updates_per_step": 1}
    unbroken = run(tmp_path / "unbroken", 16, **settings)
    with pytest.raises(Crash):
        run(tmp_path / "run", 16, callbacks=[crash_at(10)], **settings)
    assert_same_state(resume(tmp_path / "run", 16).state_dict(), unbroken.state_dict())
    assert part_names(tmp_path / "run") == [part(tmp_path, 0).name]


@pytest.mark.parametrize(
    ("harm", "problem"), [(flip_a_bit, "damaged"), (cut_off, "damaged"), (os.remove, "missing")]
)
def test_a_harmed_part_is_named_and_the_checkpoint_before_is_used(
    run_dir, finished, caplog, harm, problem
):
    harm(part(run_dir, 160))
    before = files(run_dir / "checkpoints")
    assert_resumes_as(run_dir, finished)
    assert f"memory/{part(run_dir, 160).name} is {problem}" in caplog.text
    assert "falling back to" in caplog.text
    assert set(before.values()) <= set(files(run_dir / "checkpoints").values())
    caplog.clear()
    assert_resumes_as(run_dir, finished)
    assert not caplog.text


def test_the_parts_of_a_damaged_checkpoint_are_kept_with_it(run_dir, finished):
    cut_off(RunFolder(run_dir).numbered()[160])
    assert_resumes_as(run_dir, finished)
    assert part(run_dir, 160).with_suffix(".damaged").exists()


@pytest.mark.parametrize("harm", [flip_a_bit, os.remove])
def test_without_a_part_that_both_checkpoints_need_only_the_policy_loads(run_dir, finished, harm):
    harm(part(run_dir, 120))
    before = files(run_dir)
    with pytest.raises(DamagedFileError, match=f"every checkpoint.*{part(run_dir, 120).name} is"):
        resume(run_dir, 200)
    assert files(run_dir) == before
    agent = parl_algos.load(run_dir)
    assert_same_state(agent.state_dict(), finished.state_dict())
    agent.restore(RunFolder(run_dir).numbered()[120])
    assert agent.steps == 120


def test_a_part_of_the_same_name_with_other_rows_is_not_used(tmp_path):
    folder = RunFolder(tmp_path / "run")
    for name, first in [("run", 0), ("copy", 5)]:
        memory, each = ReplayMemory(10, 1, 1), RunFolder(tmp_path / name)
        memory.extend(counting([first, first + 1]))
        save(StoredMemory(each), each, memory, 2)
    shutil.copy(part(tmp_path / "copy", 2), folder.memory)
    with pytest.raises(DamagedFileError, match=r"0000\.safetensors is damaged"):
        loaded(folder, memory)


def test_another_runs_parts_are_named_and_neither_used_nor_deleted(
    tmp_path, run_dir, finished, caplog
):
    run(tmp_path / "other", 200, seed=1)
    foreign = {step: part(tmp_path / "other", step).read_bytes() for step in (160, 200)}
    for step, data in foreign.items():
        part(run_dir, step).write_bytes(data)
    (run_dir / "checkpoints" / "memory" / "rows-notes.txt").write_text("mine")
    assert_resumes_as(run_dir, finished)
    resume(run_dir, 400)
    for step, data in foreign.items():
        assert f"{part(run_dir, step)} is from another run" in caplog.text
        assert part(run_dir, step).read_bytes() == data
    assert "rows-notes.txt" in part_names(run_dir)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        (".", shutil.rmtree),
        ("checkpoints", shutil.rmtree),
        ("checkpoints/memory", shutil.rmtree),
        ("checkpoints/memory/rows-000000000080-0000.safetensors", os.remove),
        ("checkpoints/memory/rows-000000000080-0000.safetensors", flip_a_bit),
    ],
)
def test_after_parts_are_lost_during_a_run_the_next_checkpoint_is_whole(
    tmp_path, finished, caplog, name, harm
):
    run(tmp_path / "run", 160, callbacks=at_step(150, lambda: harm(tmp_path / "run" / name)))
    assert "was removed or changed during the run; the next checkpoint is whole" in caplog.text
    caplog.clear()
    assert_resumes_as(tmp_path / "run", finished)
    assert not caplog.text


def test_the_last_checkpoint_is_written_again_if_its_parts_go_before_the_end(tmp_path, finished):
    class Remove(Callback):
        def on_end(self, run):
            shutil.rmtree(tmp_path / "checkpoints" / "memory")

    run(tmp_path, 160, callbacks=[Remove()])
    assert_resumes_as(tmp_path, finished)


def test_a_run_that_moves_next_door_takes_its_memory_along(tmp_path, finished):
    taken = {}

    def take():
        shutil.rmtree(tmp_path / "run")
        run(tmp_path / "run", 120, seed=9)
        taken.update(files(tmp_path / "run"))

    run(tmp_path / "run", 160, callbacks=at_step(130, take))
    assert files(tmp_path / "run") == taken
    assert_resumes_as(tmp_path / "run-rescued", finished)


def test_rows_that_a_callback_loads_reach_the_next_checkpoint(tmp_path):
    other = run(tmp_path / "other", 100, seed=1).memory

    def load(run):
        if run.step == 100:
            run.agent.memory.load_state_dict(other.state_dict())

    agent = run(tmp_path / "run", 120, callbacks=[load])
    assert rewards(resume(tmp_path / "run", 120).memory) == rewards(agent.memory)


def test_a_subclass_with_a_state_of_its_own_is_saved_whole(tmp_path):
    class Labelled(ReplayMemory):
        def state_dict(self):
            return {**super().state_dict(), "label": self.label}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.label = state["label"]

    folder, memory, again = RunFolder(tmp_path), Labelled(5, 1, 1), Labelled(5, 1, 1)
    memory.extend(counting([1, 2]))
    memory.label = "mine"
    save(StoredMemory(folder), folder, memory, 2)
    loaded(folder, again)
    assert (again.label, rewards(again)) == ("mine", [1, 2])


def test_a_memory_size_that_was_edited_before_a_resume_keeps_the_newest_rows(run_dir, finished):
    config = json.loads((run_dir / "config.json").read_text())
    (run_dir / "config.json").write_text(json.dumps({**config, "memory_size": 30}))
    agent = resume(run_dir, 170)
    assert len(set(rewards(agent.memory)) & set(rewards(finished.memory))) == 20
    assert rewards(resume(run_dir, 170).memory) == rewards(agent.memory)


@pytest.mark.slow
def test_kills_at_random_moments_across_the_wrap_lose_no_run(tmp_path):
    command = [sys.executable, killed_at_random.__file__, tmp_path, "0"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    unbroken, *kills, last = done.stdout.split()
    assert (unbroken, set(kills), last) == ("0", {"-9"}, "0"), done.stderr
    assert len(kills) >= 10
    assert "damaged" not in done.stderr
    runs = tmp_path / "killed", tmp_path / "unbroken"
    agents = [resume(each, 400) for each in runs]
    assert_same_state(*(agent.state_dict() for agent in agents))
    assert_same_state(*(contents(agent.memory) for agent in agents))
    assert curve(runs[0]) == curve(runs[1])
    assert part_names(runs[0]) == part_names(runs[1])
