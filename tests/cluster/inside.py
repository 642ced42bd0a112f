"""Tests that share one head. ``test_ray.py`` runs them in a network namespace of their own."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from parl_algos import connect, remote_class, train
from parl_algos.cluster import RemoteError, ReplayClient, ReplayServer, disconnect
from parl_algos.cluster import session as _session
from parl_algos.data import Experience
from parl_algos.errors import InputError
from parl_algos.memory import ReplayMemory
from parl_algos.run.store.folder import RunFolder
from tests.cluster.toys import Marked, survivors
from tests.collect.test_processes import QUIET, TD3, assert_same_run, episodes
from tests.env.processes import environment, python

pytestmark = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"], reason="Ray runs only in a namespace"
)
ADDRESS = "localhost:8010"


@pytest.fixture(scope="module")
def head():
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        flags = f"--node-ip-address 127.0.0.1 --head --port 8010 --block --temp-dir {folder}"
        command = [sys.executable, "-m", "parl_algos.cluster", *flags.split(), "--no-monitor"]
        with psutil.Popen(command, env=environment(RAY_enable_worker_prestart="0")) as node:
            while not Path(folder, "ray_current_cluster").exists():
                assert node.poll() is None
                time.sleep(0.1)
            yield node
            disconnect()
            for process in [*node.children(recursive=True), node]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.fixture
def connected(head, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    connect(ADDRESS)


def actors_of(node):
    found = []
    for process in node.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * "".join(process.cmdline()).startswith("ray::Server")
    return found


@pytest.mark.parametrize(("listens", "reason"), [(False, "refused"), (True, "timed out")])
def test_an_address_that_does_not_answer_is_an_error(tmp_path, monkeypatch, listens, reason):
    assert 3 * _session._ANSWER_SECONDS < 30  # Two addresses of one name, and then the greeting.
    monkeypatch.setattr(_session, "_ANSWER_SECONDS", 0.2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(InputError, match=f"no Ray head answers at {address} .*{reason}"):
            train("a2c", "CartPole-v1", run_dir=tmp_path / "run", collectors=1, cluster=address)
    assert not (tmp_path / "run").exists()


def test_a_distributed_a2c_written_for_parl_learns(head, tmp_path):
    script = Path(__file__).with_name("program") / "learner.py"
    done = python("-m", "parl_algos", "run", script, cwd=tmp_path)
    result = json.loads(done.stdout.splitlines()[-1])
    assert np.mean(result["lengths"][-10:]) >= 80  # Random play lasts about 22 steps.
    assert (result["name"], result["remote"]) == ("Model", True)
    assert survivors(actors_of(head)) == []


def test_seeds_on_the_cluster_save_on_a_signal_and_resume_here(connected):
    folder = RunFolder("seeds/seed-0")

    def interrupt_once_it_trains():
        while not (folder.numbered() and folder.metrics.read_text().count("\n") > 3):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_once_it_trains, daemon=True).start()
    settings = {**QUIET, "run_dir": "seeds", "checkpoint_every": 0}
    with pytest.raises(KeyboardInterrupt):
        train("a2c", "CartPole-v1", seeds=[0], cluster=ADDRESS, steps=10**6, **settings)
    saved = max(folder.numbered())
    assert saved > 0
    train("a2c", "CartPole-v1", resume=True, steps=saved + 1, **settings)
    assert max(folder.numbered()) > saved


def test_a_killed_learner_leaves_no_actor_and_resumes_exactly(head, connected, tmp_path):
    settings = {**QUIET, "collectors": 2, "checkpoint_every": 200, "lr_decay": False}
    call = f"train('a2c', 'CartPole-v1', run_dir='a', cluster={ADDRESS!r}, **{settings})"
    with subprocess.Popen([sys.executable, "-c", f"from parl_algos import train; {call}"]) as child:
        while not list(tmp_path.glob("a/checkpoints/step-*[1-9]*.safetensors")):
            assert child.poll() is None
            time.sleep(0.05)
        actors = actors_of(head)
        child.kill()
    assert (len(actors), survivors(actors)) == (2, [])
    settings["steps"] = episodes(tmp_path / "a")[-1][0] + 400
    resumed = train("a2c", "CartPole-v1", run_dir="a", resume=True, cluster=ADDRESS, **settings)
    alone = train("a2c", "CartPole-v1", run_dir="b", **{**settings, "collectors": 0})
    assert_same_run(resumed, alone)


def test_a_dead_collector_is_replaced(connected, tmp_path, caplog):
    fault = {"fault": "die", "after": 13, "once": str(tmp_path / "died")}
    settings = {**TD3, "collectors": 1, "max_policy_lag": 8, "steps": 50, "env_kwargs": fault}
    agent = train("td3", Marked, cluster=ADDRESS, **settings)
    assert "collector 0 (copies 0 to 0) died" in caplog.text
    assert [step for step, _, _ in episodes(agent.run_dir)] == [10, 22, 32, 42]
    assert all(len(set(each.reward)) == 1 for each in agent.memory.sample_episodes(200))


def test_an_actor_can_step_its_copies_in_subprocesses(connected):
    settings = {**QUIET, "steps": 200, "num_envs": 2}
    hosted = {"collectors": 1, "cluster": ADDRESS, "subprocesses": True}
    alone = train("a2c", "CartPole-v1", run_dir="a", **settings)
    assert_same_run(train("a2c", "CartPole-v1", run_dir="b", **hosted, **settings), alone)


def test_an_exception_comes_with_its_traceback(connected):
    with pytest.raises(KeyError, match="gear") as caught:
        train("a2c", Marked, env_kwargs={"fault": "raise"}, collectors=1, cluster=ADDRESS, **QUIET)
    assert 'raise KeyError("gear")' in str(caught.value.__cause__)


def test_a_second_cluster_is_refused(connected):
    with pytest.raises(InputError, match=r"connected to 'localhost:8010'.*disconnect"):
        connect("local")


def account():
    """Return a class that travels by value, so that no actor imports this module."""

    class Account:
        def __init__(self, balance):
            self.balance = float(balance)

        def add(self, amount):
            self.balance += amount
            return self.balance

        def wait_for(self, path):
            while not os.path.exists(path):
                time.sleep(0.01)

        def write(self, memory, rows, writer):
            memory.extend(rows, writer)

    return Account


def test_a_remote_object_has_methods_attributes_and_errors(connected):
    remote = remote_class(account())(balance=1)
    assert (remote.add(2), remote.balance) == (3, 3)
    remote.balance = 10
    with pytest.raises(TypeError, match="unsupported operand") as caught:
        remote.add("one")
    assert "self.balance += amount" in str(caught.value.__cause__)
    assert (remote.add(amount=1), hasattr(remote, "debt")) == (11, False)
    remote.destroy()
    with pytest.raises(RemoteError, match="the remote Account has ended"):
        for _ in range(1000):  # Ray kills in the background.
            remote.add(1)


def test_without_waiting_calls_return_futures(connected, tmp_path):
    kind = remote_class(wait=False)(account())
    remote, broken, greedy = kind(1), kind("much"), remote_class(max_memory=1)(account())(1)
    held, later = remote.wait_for(tmp_path / "go"), remote.add(2)
    assert later.empty()
    for attempt in (later.get_nowait, lambda: later.get(timeout=0.05)):
        with pytest.raises(TimeoutError):
            attempt()
    (tmp_path / "go").touch()
    assert (later.get(), held.get_nowait(), later.empty()) == (3, None, False)
    with pytest.raises(ValueError, match="could not convert string to float: 'much'"):
        broken.add(1).get()
    with pytest.raises(MemoryError, match="max_memory is 1"):
        greedy.add(1)
    with pytest.raises(InputError, match="n_gpu must be at most"):
        remote_class(n_gpu=1000)(account())(1)


def steps(count, start):
    obs = np.arange(start, start + count + 1, dtype=np.float32)[:, None]
    ones = np.ones(count, np.float32)
    return Experience(obs[:-1], obs[:-1], obs[:-1, 0], ones, obs[1:], np.arange(count) % 5 == 4)


def test_the_replay_service_gives_what_a_memory_does(connected):
    options = {"seed": 3, "num_writers": 2, "priority_exponent": 0.5}
    plain, samples = ReplayMemory(30, 1, 1, **options), []
    with ReplayServer("rows", 30, 1, 1, min_size=20, timeout=120, **options) as server:
        client = ReplayClient("rows")
        reader = threading.Thread(target=lambda: samples.append(client.sample(8, 3, 0.5)))
        reader.start()
        client.extend(steps(19, 0))
        remote_class(account())(0).write(client, steps(10, 100), 1)
        reader.join()
        plain.extend(steps(19, 0))
        plain.extend(steps(10, 100), 1)
        np.testing.assert_equal(samples, [plain.sample(8, 3, 0.5)])
        for memory in (client, plain):
            memory.update_priorities(samples[0].extras["index"], np.arange(8.0))
            memory.append([7], [7], 7, [8], False, writer=1)
        server.save("saved")
        with pytest.raises(InputError, match="obs"):
            client.append([1, 2], [0], 0, [1], False)
        with pytest.raises(InputError, match="the name 'rows' is taken"):
            ReplayServer("rows", 30, 1, 1)

    with ReplayServer("rows", 30, 1, 1, timeout=0.1, **options) as server:
        with pytest.raises(TimeoutError, match="holds 0 rows, and min_size is 1"):
            server.sample(1)
        server.load("saved")
        assert len(server) == len(plain) == 26
        for name, args in {"sample": [8], "sample_sequences": [2, 3], "sample_batch": [4]}.items():
            np.testing.assert_equal(getattr(server, name)(*args), getattr(plain, name)(*args))
        assert_array_equal(server.sample_episodes(1)[0].obs, plain.sample_episodes(1)[0].obs)
    with pytest.raises(InputError, match="no replay server named 'other'"):
        ReplayClient("other")
