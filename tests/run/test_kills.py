"""A run that is killed at any kind of moment ends with the files of an unbroken one."""

import os
import signal
import subprocess
import sys
import time

import pytest
from tensorboardX.proto.event_pb2 import Event

import parl_algos
from tests.run import killed
from tests.run.test_train import curve, files
from tests.tasks import assert_same_state

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    output = subprocess.check_output([sys.executable, killed.__file__, folder], text=True)
    codes = dict(line.split() for line in output.splitlines())
    assert codes == {moment: "0" if moment == "unbroken" else "-9" for moment in killed.MOMENTS}
    return folder


def scalars(run_dir):
    data, found = next(run_dir.glob("events.*")).read_bytes(), []
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [(event.step, v.tag, v.simple_value) for v in event.summary.value]
    return [scalar for scalar in found if not scalar[1].startswith("speed/")]


@pytest.mark.parametrize("moment", list(killed.MOMENTS)[1:])
def test_a_killed_run_resumes_to_the_same_files(runs, moment, caplog):
    broken, whole = runs / moment, runs / "unbroken"
    parl_algos.train("a2c", "CartPole-v1", run_dir=broken, resume=True, progress=False)
    names = [sorted(path.relative_to(run) for path in files(run)) for run in (broken, whole)]
    assert names[0] == names[1]
    for name in ("metrics.csv", "evaluations.csv"):
        assert curve(broken, name) == curve(whole, name)
    assert scalars(broken) == scalars(whole)
    for checkpoint in ("latest", "best"):
        agents = [parl_algos.load(run, checkpoint=checkpoint) for run in (broken, whole)]
        assert_same_state(*(agent.state_dict() for agent in agents))
    assert not caplog.text


CHATTY = """
import gymnasium, os, pathlib, time

class Chatty(gymnasium.Wrapper):
    def step(self, action):
        print("step", flush=True)
        if "HANG" in os.environ:
            pathlib.Path("hanging").touch()
            time.sleep(600)
        return super().step(action)

def make():
    return Chatty(gymnasium.make("CartPole-v1"))
"""
COMMAND = f"'{sys.executable}' -m parl_algos train a2c chatty:make --run-dir run --num-envs 2"


@pytest.mark.parametrize(
    "rest", ["2>&1 | head -1", ">/dev/full 2>/dev/full", ">&- 2>&-", "--subprocesses 2>&1 | true"]
)
def test_a_run_outlives_its_standard_streams(tmp_path, rest):
    (tmp_path / "chatty.py").write_text(CHATTY)
    line = f"set -o pipefail; {COMMAND} --steps 600 --eval-episodes 1 {rest}"
    assert subprocess.run(["bash", "-c", line], cwd=tmp_path, capture_output=True).returncode == 0
    assert [row["step"] for row in curve(tmp_path / "run", "evaluations.csv")] == ["600"]
    assert all(row["step"].isdigit() for row in curve(tmp_path / "run"))


def test_a_second_sigterm_ends_a_run_whose_environment_hangs(tmp_path):
    (tmp_path / "chatty.py").write_text(CHATTY)
    options = {"cwd": tmp_path, "env": {**os.environ, "HANG": "1"}, "stderr": subprocess.PIPE}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Undoes a nohup.
    with subprocess.Popen(["bash", "-c", f"exec {COMMAND}"], **options) as process:
        try:
            while not (tmp_path / "hanging").exists() and process.poll() is None:
                time.sleep(0.05)
            process.send_signal(signal.SIGHUP)  # As a closed terminal does; it too asks to stop.
            time.sleep(1.5)
            assert process.poll() is None
            process.send_signal(signal.SIGTERM)
            assert b"Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 143
