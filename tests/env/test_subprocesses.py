import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import psutil
import pytest
from numpy.testing import assert_array_equal

from parl_algos.env import make_env
from parl_algos.errors import InputTypeError
from tests.env.processes import environment, python
from tests.env.toys import Counter, Faulty


def test_an_id_registered_at_run_time_plays_as_it_does_in_this_process():
    gymnasium.register("Late-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=4)
    games = []
    for subprocesses in (False, True):
        with make_env("Late-v0", 2, seed=0, subprocesses=subprocesses) as env:
            env.reset()
            games.append([env.step(env.action_space.sample())[0] for _ in range(10)])
    del gymnasium.registry["Late-v0"]
    assert_array_equal(*games)


@pytest.mark.parametrize(
    ("fault", "error", "words", "trace"),
    [
        ("raise", KeyError, "gear", "toys.py"),
        ("odd", RuntimeError, "TwoPartError: this and that", "toys.py"),
        ("exit", RuntimeError, r"died; exit codes: \[0, 7\]", ""),
    ],
)
def test_a_failure_arrives_with_its_traceback_and_ends_every_worker(fault, error, words, trace):
    env = make_env(Faulty, 2, env_kwargs={"fault": fault}, subprocesses=True)
    env.reset()
    with pytest.raises(error, match=words) as caught:
        env.step([0, 1])
    assert trace in str(caught.value.__cause__)
    assert not any(process.is_alive() for process in env.processes)
    env.close()


def test_a_factory_that_fails_only_in_the_worker():
    parent = os.getpid()
    before = set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError):
        make_env(lambda: Counter(1 / (os.getpid() == parent)), subprocesses=True)
    assert set(multiprocessing.active_children()) <= before


def test_a_factory_that_cannot_be_sent():
    lock = threading.Lock()
    with pytest.raises(InputTypeError, match="cannot be sent to a subprocess"):
        make_env(lambda: Counter(lock), subprocesses=True)


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    (tmp_path / "bare.py").write_text(
        "from parl_algos.env import make_env\nmake_env('CartPole-v1', subprocesses=True)\n"
    )
    assert "__main__" in python("bare.py", cwd=tmp_path, status=1).stderr.splitlines()[-1]


@contextlib.contextmanager
def program(code):
    """Start a program in a process group of its own, and leave nothing of it behind."""
    process = subprocess.Popen(
        [sys.executable, "-c", code],
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_workers_outlive_signals_to_the_group_from_their_start_and_exit_needs_no_close():
    code = """
import signal
from parl_algos.env import make_env
seen = set()
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: seen.add(number))
print("starting", flush=True)
env = make_env("CartPole-v1", 2, subprocesses=True)
env.reset()
seen.clear()
while len(seen) < 2:
    env.step([0, 1])
print(len(env.state_dict()["copies"]), flush=True)
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
"""
    with program(code) as process:
        assert process.stdout.readline() == "starting\n"
        deadline = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            os.killpg(process.pid, signal.SIGINT)
            os.killpg(process.pid, signal.SIGTERM)
            time.sleep(0.02)
        assert (*process.communicate(timeout=30), process.returncode) == ("2\n", "", 0)


def test_idle_and_stuck_workers_exit_quietly_when_the_parent_is_killed():
    code = """
from parl_algos.env import make_env
env = make_env("tests.env.toys:Faulty", 2, env_kwargs={"fault": "hang"}, subprocesses=True)
env.reset()
env.step([0, 1])
"""
    with program(code) as process:
        assert process.stdout.readline() == "hanging\n"
        assert len(psutil.Process(process.pid).children()) >= 2
        process.kill()
        # The pipes close only when the last process that inherited them has gone.
        assert process.communicate(timeout=60) == ("", "")
