import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from benchmarks import replay_writers
from parl_algos.memory import ReplayMemory
from tests.memory.oracle import OBS_SPEC, Streams, counting, rewards, same, stack

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="sharing needs POSIX"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@contextlib.contextmanager
def child(target, *args, method="fork"):
    process = multiprocessing.get_context(method).Process(target=target, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "lane_size"), [("fork", 50), ("spawn", None)])
def test_no_row_is_torn_or_lost_when_a_writer_is_killed(method, lane_size):
    result = replay_writers.run(18_000, method, lane_size)
    assert (result["torn"], result["lost"]) == (0, 0)
    assert result["acknowledged"][1:] == [6000] * 3
    assert result["exit_codes"][1:] == [0] * 3
    assert result["sampled"]


def test_a_torn_row_would_be_noticed():
    batch = replay_writers.expected(1, np.arange(5))
    batch[3][2, -1] += 1
    assert replay_writers.count_torn(batch) == 1


def stop_at_line(count, call):
    """Run ``call``, breaking off before the memory's ``count``-th line. Say if it finished."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("storage.py", "priorities.py")):
            return None
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return False
    finally:
        sys.settrace(previous)
    return True


@pytest.mark.parametrize("block", [1, 3])
def test_stopping_at_any_line_leaves_whole_rows(block):
    streams = Streams(np.random.default_rng(1), 1)
    memory = ReplayMemory(4, OBS_SPEC, 0, seed=0, shared=True, priority_exponent=1)
    known = {}

    def write(rows):
        (memory.append_step if block == 1 else memory.extend)(stack(rows))
        memory.update_priorities(memory.sample(2).extras["index"], [1, 1])

    finished = 0
    for line in itertools.count():
        rows = [streams.step(0) for _ in range(4 + block)]
        known.update({int(row.action): row for row in rows})
        memory.extend(stack(rows[:4]))
        finished += stop_at_line(line, lambda rows=rows: write(rows[4:]))
        batch = memory.sample(100)
        serials = sorted(set(batch.action.tolist()))
        assert len(serials) == len(memory) >= 5 - block
        assert serials == list(range(serials[0], serials[-1] + 1))
        assert serials[-1] in (rows[3].action, rows[-1].action)
        right = stack([known[serial] for serial in batch.action])
        assert same(batch[:5], right[:5])
        if finished == 3:
            break
    assert line > 50


def test_a_holder_that_is_killed_releases_the_lock_though_its_child_lives():
    memory, (ours, theirs) = ReplayMemory(4, 1, 1, shared=True), multiprocessing.Pipe()

    def hold():
        with memory._lock:
            if not (grandchild := os.fork()):
                time.sleep(60)
                os._exit(0)
            theirs.send(grandchild)
            time.sleep(60)

    writer = threading.Thread(target=memory.extend, args=(counting([1]),), daemon=True)
    with child(hold) as holder:
        grandchild = ours.recv()
        try:
            writer.start()
            writer.join(0.1)
            assert writer.is_alive()
            holder.kill()
            writer.join(30)
            assert not writer.is_alive()
        finally:
            os.kill(grandchild, signal.SIGKILL)
    assert rewards(memory) == [1]


def test_a_reader_waits_for_the_minimum_size():
    memory = ReplayMemory(8, 1, 1, seed=0, shared=True, min_size=3, timeout=0.02)
    memory.extend(counting([1]))
    with pytest.raises(TimeoutError, match="holds 1 rows, and min_size is 3"):
        memory.sample(1)
    memory.timeout = 60
    with child(memory.extend, counting([2, 3]), method="spawn"):
        assert set(memory.sample(100).reward) == {1, 2, 3}


def test_pool_workers_share_rows_and_priorities_but_draw_their_own_samples():
    memory = ReplayMemory(1000, 1, 1, seed=0, shared=True, priority_exponent=1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(memory.extend, (counting(range(1000)),))
        assert not same(pool.apply(memory.make_index, (20,)), memory.make_index(20))
        draws = [pool.apply(memory.make_index, (20,)) for _ in range(2)]
        assert not same(*draws)
        pool.apply(memory.update_priorities, ([7], [1e12]))
    assert set(memory.sample(20).reward) == {7}


def test_two_processes_on_one_writer_do_not_tear_rows():
    memory = ReplayMemory(4000, 17, 6, shared=True)

    def write(source):
        for step in range(2000):
            memory.append(*replay_writers.expected(source, step))

    with child(write, 0) as first, child(write, 1) as second:
        first.join(60)
        second.join(60)
    assert len(memory) == 4000
    assert replay_writers.count_torn(memory.sample_batch_by_index(range(4000))) == 0


def test_a_shared_memorys_state_is_a_snapshot():
    memory, other = ReplayMemory(2, 1, 1, shared=True), ReplayMemory(2, 1, 1)
    memory.extend(counting([1, 2]))
    state = memory.state_dict()
    memory.extend(counting(range(10, 20)))
    other.load_state_dict(state)
    assert rewards(other) == [1, 2]


@on_linux
def test_the_pages_have_no_name_that_could_outlive_a_killed_owner():
    code = (
        "from parl_algos.memory import ReplayMemory\n"
        "memory = ReplayMemory(1000, 4, 1, shared=True); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as owner:
        owner.stdout.readline()
        with open(f"/proc/{owner.pid}/maps") as maps:
            shared = [line for line in maps if line.split()[1] == "rw-s"]
        helpers = psutil.Process(owner.pid).children()
        owner.kill()
    assert shared
    assert all(line.endswith("(deleted)\n") for line in shared)
    assert not helpers


@on_linux
def test_a_dropped_memory_closes_its_descriptors():
    gc.collect()
    before = psutil.Process().num_fds()
    memory = ReplayMemory(4, 1, 1, shared=True)
    assert psutil.Process().num_fds() > before
    del memory
    assert psutil.Process().num_fds() <= before
