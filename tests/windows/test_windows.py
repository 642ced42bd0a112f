"""What differs on Windows. ``make test-windows`` runs this under Wine, on the wheel."""

import contextlib
import ctypes
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import parl_algos
from parl_algos._base.files import write_csv
from parl_algos._base.messages import option, spelled_as_flags
from parl_algos._base.processes import ProcessWorker
from parl_algos._base.workers import CREATE, request, result
from parl_algos.core import kernel_status
from parl_algos.data import ArraySpec
from parl_algos.errors import FileInUseError
from parl_algos.memory import ReplayMemory
from parl_algos.run import Callback
from parl_algos.run.experiments import jobs
from parl_algos.run.store.folder import RunFolder
from tests import tasks
from tests.tasks import train

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="is about Windows")

ROOT = Path(__file__).parents[2]
SHORT = {"steps": 1200, "checkpoint_every": 200, "eval_every": 200, "eval_episodes": 2}
REPLAY = {"warmup_steps": 100, "hidden_sizes": 8, "batch_size": 8}


def same_weights(first, second):
    return tasks.same_weights(first.get_weights(), second.get_weights())


@pytest.mark.skipif((ROOT / "parl_algos").exists(), reason="a clone has no prebuilt kernels")
@pytest.mark.parametrize(("algo", "env"), [("ppo", "CartPole-v1"), ("sac", "Pendulum-v1")])
def test_the_wheel_trains_on_tapes(algo, env, tmp_path, descents):
    assert kernel_status().startswith("native tapes")
    train(
        algo, env, tmp_path, steps=300, threads=2, **{"warmup_steps": 250} if algo == "sac" else {}
    )
    assert descents.on_tape >= 40
    assert not descents.eager


def test_the_main_example_trains_and_resumes(tmp_path):
    command = [sys.executable, ROOT / "examples" / "a2c_atari.py", "--run-dir", tmp_path / "pong"]
    subprocess.run([*command, "--steps", "80"], check=True)
    train("a2c", "pong", tmp_path / "pong", steps=160, resume=True)
    assert max(RunFolder(tmp_path / "pong").numbered()) == 160


def test_a_killed_run_resumes_bit_for_bit_in_a_folder_of_any_name(tmp_path):
    run = tmp_path / "训练 一"
    flags = "train a2c CartPole-v1 --steps 8000 --checkpoint-every 1000 --eval-every 0"
    command = [sys.executable, "-m", "parl_algos", *flags.split(), "--run-dir", run]
    with subprocess.Popen(command) as killed:
        while max(RunFolder(run).numbered(), default=0) < 2000:
            assert killed.poll() is None
            time.sleep(0.01)
        killed.kill()
    assert max(RunFolder(run).numbered()) < 8000

    resumed = train("a2c", "CartPole-v1", run, resume=True)
    assert same_weights(resumed, train("a2c", "CartPole-v1", tmp_path / "whole", steps=8000))


class OpensEverything(Callback):
    """Keeps each file of the run open, as a viewer or a backup program may."""

    def __init__(self, stack):
        self.stack, self.seen = stack, set()

    def on_update(self, run):
        run.log(f"after_{run.step // 500}", 1.0)  # A new column has a table written again.
        for path in set(run.run_dir.rglob("*.*")) - self.seen:
            if path.name != ".lock" and "newer" not in path.parts:
                self.stack.enter_context(path.open("rb"))
                self.seen.add(path)


def test_a_run_loses_nothing_while_its_files_are_open_elsewhere(tmp_path, caplog):
    settings = {**SHORT, **REPLAY, "maximize": "step"}  # So each evaluation is the best.
    run = tmp_path / "run"
    with contextlib.ExitStack() as stack:
        agent = train("dqn", "CartPole-v1", run, callbacks=OpensEverything(stack), **settings)
        assert same_weights(parl_algos.load(run, checkpoint="best"), agent)
        assert len(RunFolder(run).numbered()) > 2
    assert "best.safetensors is open in another program" in caplog.text
    assert same_weights(agent, train("dqn", "CartPole-v1", tmp_path / "alone", **settings))
    assert (run / "logged.csv").read_text().startswith("step,seconds,after_0,after_1,after_2\n")

    train("dqn", "CartPole-v1", run, resume=True)
    assert len(RunFolder(run).numbered()) == 2
    assert same_weights(parl_algos.load(run, checkpoint="best"), agent)
    assert RunFolder(run).best == run / "checkpoints" / "best.safetensors"


def test_a_file_that_is_open_elsewhere_is_named_and_left_whole(tmp_path):
    table = tmp_path / "table.csv"
    write_csv(table, [["old"]])
    with table.open(), pytest.raises(FileInUseError, match=r"table\.csv is open in another"):
        write_csv(table, [["new"]])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old\n"]


def test_seeds_save_on_ctrl_c_and_end_as_single_runs(tmp_path, monkeypatch):
    settings = {"steps": 10**7, "checkpoint_every": 0, "lr_schedule": "constant"}
    seeds = [RunFolder(tmp_path / "seeds" / f"seed-{seed}") for seed in (0, 1)]
    has_ended = jobs._Process.has_ended
    signals = [signal.SIGINT]

    def interrupt_once_both_train(process):
        if signals and all(each.numbered() and each.metrics.stat().st_size > 200 for each in seeds):
            signal.raise_signal(signals.pop())
        return has_ended(process)

    monkeypatch.setattr(jobs._Process, "has_ended", interrupt_once_both_train)
    with pytest.raises(KeyboardInterrupt):
        train("a2c", "CartPole-v1", tmp_path / "seeds", seeds=[0, 1], jobs=2, **settings)
    saved = [max(each.numbered()) for each in seeds]
    assert min(saved) > 0

    steps = max(saved) + 100
    _, second = train("a2c", "CartPole-v1", tmp_path / "seeds", resume=True, steps=steps)
    alone = train("a2c", "CartPole-v1", tmp_path / "one", seed=1, **{**settings, "steps": steps})
    assert same_weights(second, alone)


def test_a_wait_for_a_worker_ends_in_time_and_a_kill_reaches_its_children():
    worker = ProcessWorker()
    worker.send(request(CREATE, subprocess.Popen, [sys.executable, "-c", "while True: pass"]))
    assert worker.has_reply(60)
    result(worker.receive(), "the worker")
    (child,) = psutil.Process(worker.pid).children()
    worker.send(request("wait"))
    assert not worker.has_reply(0.2)
    worker.kill()
    child.wait(10)
    assert not child.is_running()


def committed_bytes(array):
    total, address = 0, array.ctypes.data
    region = (ctypes.c_uint64 * 6)()  # A MEMORY_BASIC_INFORMATION.
    while address < array.ctypes.data + array.nbytes:
        ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, ctypes.sizeof(region))
        size, state = region[3], region[4] & 0xFFFF_FFFF
        total += size if state == 0x1000 else 0
        address = region[0] + size
    return total


def test_a_memory_of_frames_commits_only_what_it_uses():
    memory = ReplayMemory(20_000, ArraySpec((4, 84, 84), np.uint8), 0)
    frames = np.random.default_rng(0).integers(256, size=(1004, 84, 84), dtype=np.uint8)
    for i in range(1000):
        memory.append(frames[i : i + 4], 0, 0.0, frames[i + 1 : i + 5], False)
    pool = memory._storage.frames[0].pool
    assert pool.nbytes > 100 * frames.nbytes
    assert frames.nbytes <= committed_bytes(pool) < 1.5 * frames.nbytes


def test_a_printed_command_can_be_typed():
    with spelled_as_flags():
        assert option("run_dir", r"C:\my runs\a") == r'--run-dir "C:\my runs\a"'
