import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.error import ClosedEnvironmentError
from numpy.testing import assert_array_equal, assert_equal

from parl_algos import train
from parl_algos.env import make_env
from parl_algos.errors import InputError, InputTypeError
from tests.cluster.toys import survivors
from tests.env.processes import environment, python
from tests.env.toys import Counter, Faulty, Walk

pytestmark = pytest.mark.slow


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
    before = set(psutil.Process().children())
    with pytest.raises(ZeroDivisionError):
        make_env(lambda: Counter(1 / (os.getpid() == parent)), subprocesses=True)
    assert set(psutil.Process().children()) <= before


def test_a_factory_that_cannot_be_sent():
    lock = threading.Lock()
    with pytest.raises(InputTypeError, match="cannot be sent to a subprocess"):
        make_env(lambda: Counter(lock), subprocesses=True)


def test_a_script_needs_no_main_guard_and_its_classes_and_ids_reach_the_workers(tmp_path):
    (tmp_path / "plugin.py").write_text("""
import gymnasium
from tests.env.toys import Counter
class Plugged(Counter): ...
gymnasium.register("Plugged-v0", "plugin:Plugged")
""")
    (tmp_path / "bare.py").write_text("""
import gymnasium, plugin, pytest
from parl_algos.env import make_env
from tests.env.toys import Counter

class Jammed(Exception): ...

class Mine(Counter):
    def step(self, action):
        raise Jammed

gymnasium.register("Mine-v0", "__main__:Mine")
for source in (Mine, "Mine-v0", lambda: gymnasium.make("Mine-v0")):
    env = make_env(source, subprocesses=True)
    env.reset()
    with pytest.raises(Jammed):
        env.step([0])
print(make_env(lambda: gymnasium.make("Plugged-v0"), subprocesses=True).get_attr("limit"))
""")
    done = python("bare.py", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("(3,)\n", "")


class Chatty(Walk):
    """Reuses one info dict, and has a key at some steps only."""

    def reset(self, *, seed=None, options=None):
        self.info = getattr(self, "info", {})
        self.info.clear()
        self.info["fresh"] = True
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        *result, _ = super().step(action)
        self.info.clear()
        if self.at[0] > 0:
            self.info["height"] = self.at[0]
        return *result, self.info


def with_text():
    """Its observations do not fit in shared memory."""
    env = Chatty()
    space = gymnasium.spaces.Dict(walk=env.observation_space, word=gymnasium.spaces.Text(9))
    return gymnasium.wrappers.TransformObservation(
        env, lambda obs: {"walk": obs, "word": "a" * (1 + obs["rest"][0])}, space
    )


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list) or getattr(value, "dtype", None) == np.dtype(object):
        return [plain(item) for item in value]
    return value


@pytest.mark.parametrize("factory", [Chatty, with_text])
def test_steps_infos_masked_resets_and_states_are_those_of_this_process(factory):
    games = []
    for subprocesses in (False, True):
        with make_env(factory, 3, seed=0, subprocesses=subprocesses) as env:
            game = [env.reset()]
            game += [env.step(env.action_space.sample()) for _ in range(3)]
            game += [env.reset(options={"reset_mask": np.array([False, True, False])})]
            game += [env.step(env.action_space.sample()) for _ in range(8)]
            games.append(plain([game, env.state_dict(), env.metadata]))
    assert_equal(*games)


def test_calls_reach_wrappers_and_a_mistaken_one_leaves_the_copies_running():
    class Doubling(gymnasium.Wrapper):
        def double(self, number, plus=0):
            return 2 * number + plus

    with make_env(lambda: Doubling(Counter()), 2, subprocesses=True) as env:
        env.set_attr("limit", [1, 5])
        env.reset()
        with pytest.raises(InputError, match="actions must have one item for each of 2"):
            env.step([0])
        with pytest.raises(InputError, match="reset_mask"):
            env.reset(options={"reset_mask": np.zeros(2, bool)})
        with pytest.raises(InputError, match="own step"):
            env.call("step", 0)
        assert env.call("double", 3, plus=1) == (7, 7)
        assert env.step([0, 0])[3].tolist() == [True, False]
    with pytest.raises(ClosedEnvironmentError):
        env.reset()


def test_an_interrupted_step_ends_a_stuck_worker():
    with make_env(Faulty, env_kwargs={"fault": "hang"}, subprocesses=True) as env:
        env.reset()
        threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            env.step([1])
    assert not env.processes[0].is_alive()


def test_workers_keep_the_users_threads_flush_their_files_and_leave_no_child(tmp_path, monkeypatch):
    def factory():
        env = Counter()
        env.threads = os.environ["OMP_NUM_THREADS"]
        env.log = open(tmp_path / "log", "w")  # noqa: SIM115
        env.log.write("never closed")
        env.simulator = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid
        return env

    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with make_env(factory, subprocesses=True) as env:
        assert env.get_attr("threads") == ("3",)
        simulator = psutil.Process(*env.get_attr("simulator"))
    assert (tmp_path / "log").read_text() == "never closed"
    assert survivors([simulator]) == []


def test_a_collector_can_step_its_copies_in_subprocesses(tmp_path):
    settings = {"steps": 200, "num_envs": 2, "eval_every": 0, "progress": False, "threads": 1}
    alone = train("a2c", "CartPole-v1", run_dir=tmp_path / "a", **settings)
    hosted = {"collectors": 1, "subprocesses": True}
    other = train("a2c", "CartPole-v1", run_dir=tmp_path / "b", **hosted, **settings)
    assert_equal(other.get_weights(), alone.get_weights())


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
