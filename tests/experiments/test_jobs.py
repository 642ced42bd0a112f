"""How many runs go side by side, and what becomes of one that runs out of memory."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from parl_algos._base.machine import is_out_of_memory
from parl_algos.cluster import errands
from parl_algos.errors import InputError
from parl_algos.run.experiments import jobs
from parl_algos.run.experiments.study import Trial

CUDA = OSError("(External) CUDA error(2), out of memory.")
GIGABYTE = 2**30


@pytest.mark.parametrize(
    ("device", "gigabytes", "asked", "expected"),
    [
        (None, 0, None, 8),
        ("gpu:0", 7, None, 3),
        ("gpu:0", 80, None, 8),
        ("npu:0", 0, None, 1),
        ("gpu:0", 1, 5, 5),
    ],
)
def test_by_default_as_many_run_as_fit(device, gigabytes, asked, expected, monkeypatch):
    monkeypatch.setattr(jobs, "default_threads", lambda: 8)
    monkeypatch.setattr(jobs, "accelerator_for", lambda _: device)
    monkeypatch.setattr(jobs, "memory_of", lambda _: gigabytes * GIGABYTE)
    with jobs.places_for(20, asked, SimpleNamespace(device="auto"), None) as places:
        assert places.count == expected


def run_on_a_device_for(room, sizes, count, monkeypatch):
    """Return each run's error, and the places. Runs that overfill the device fail, newest first."""
    under_way, errors = [], {}

    class Process:
        def __init__(self, job, places):
            self.job, self.looks = job, 0
            self.had_company = False
            self.size = sizes[int(job.name)]
            self.error = CUDA if self.size + sum(p.size for p in under_way) > room else None
            if self.error is None:
                under_way.append(self)

        def has_ended(self):
            self.looks += 1
            if self.looks == 3 and self.error is None:
                under_way.remove(self)
            return self.looks == 3 or self.error is not None

    monkeypatch.setattr(jobs, "_Process", Process)
    todo = [jobs.Job(str(i), None, Path(str(i))) for i in range(len(sizes))]
    places = jobs.Places(count, 1)
    jobs.run_jobs(todo, places, lambda job, error: errors.update({int(job.name): error}))
    return [errors[i] for i in range(len(sizes))], places.count


def test_a_run_without_room_beside_others_goes_on_beside_fewer(monkeypatch, caplog):
    assert run_on_a_device_for(2, [1] * 7, 4, monkeypatch) == ([None] * 7, 2)
    assert "ran out of memory; runs now go 2 at a time" in caplog.text


def test_a_run_that_is_too_large_alone_fails_and_slows_no_other(monkeypatch):
    assert run_on_a_device_for(4, [1, 9, 1, 1, 1], 3, monkeypatch) == ([None, CUDA, *[None] * 3], 3)


def test_a_trial_that_ran_out_of_memory_does_not_steer_the_search():
    pytest.importorskip("optuna")
    from parl_algos.run.experiments.search import suggest

    space = {"x": {"low": 0.0, "high": 1.0, "log": False}}
    finished = [Trial(i, {"x": i / 10}, "finished", i / 10) for i in range(10)]

    def next_after(error, x):
        failed = [Trial(10 + i, {"x": x + i / 1000}, "failed", error=error) for i in range(10)]
        return suggest(space, finished + failed, seed=0)

    assert next_after(f"OSError: {CUDA}", 0.05) == next_after("MemoryError: ", 0.85)
    assert next_after("KeyError: 3", 0.05) != next_after("KeyError: 3", 0.85)


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    assert not any(map(is_out_of_memory, [None, InputError("memory_size must be at least 1")]))


def test_a_node_that_does_not_see_the_folder_trains_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(errands, "_STALE_SECONDS", 0)
    with pytest.raises(InputError, match="a node of the cluster does not see"):
        errands._Watcher(b"", "seed 0", 1, tmp_path / "token", str(tmp_path))
