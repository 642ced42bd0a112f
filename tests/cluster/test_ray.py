"""Each start of Ray, in network namespaces that have no route out."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.cluster import isolation, why_not_ray
from parl_algos.run.store.folder import RunFolder
from tests.cluster.toys import survivors
from tests.env.processes import ROOT, environment, python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(why_not_ray()), reason=why_not_ray())]


def test_everything_on_a_head_that_was_started_by_hand():
    executable, *flags = isolation()[0]
    tests = "-m", "pytest", "-qp", "no:cacheprovider", "--tb=short", "tests/cluster/inside.py"
    done = python(*flags, sys.executable, *tests, cwd=ROOT, executable=executable)
    assert " passed" in done.stdout
    assert "skipped" not in done.stdout


def test_seeds_outlive_the_loss_of_a_node_and_trials_run_on_nodes():
    # Ray would take half a minute to give the node up.
    impatient = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "2000"}
    done = python("-m", "benchmarks.cluster_faults", "seeds", cwd=ROOT, **impatient)
    assert "was lost, and goes on from step" in done.stdout


def test_a_local_cluster_is_quiet_saves_on_a_signal_and_leaves_nothing(tmp_path):
    home, run = tmp_path / "home", tmp_path / "run"
    home.mkdir()
    flags = f"train a2c CartPole-v1 --cluster local --collectors 2 --steps 1e7 --run-dir {run}"
    with subprocess.Popen(
        [*isolation()[0], sys.executable, "-m", "parl_algos", *flags.split()],
        env=environment(HOME=str(home)),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as learner:
        try:
            assert any(line.startswith("Training in") for line in learner.stderr)
            while len((run / "metrics.csv").read_text().splitlines()) < 3:
                assert learner.poll() is None
                time.sleep(0.1)
            family = psutil.Process(learner.pid).children(recursive=True)
            words = [word for process in family for word in process.cmdline()]
            variables = [process.environ() for process in family if process.name() == "raylet"]
        finally:
            os.killpg(learner.pid, signal.SIGTERM)
        errors = learner.communicate(timeout=120)[1]
    assert (learner.returncode, survivors(family)) == (143, []), errors
    assert "Traceback" not in errors
    assert None not in RunFolder(run).load_latest()["feed"]["env"]["copies"]

    assert not any(word.endswith("dashboard.py") for word in words)  # It probes and reports.
    assert [each["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] for each in variables] == ["0"]
    folder = next(word for word in words if word.startswith("--temp_dir=")).partition("=")[2]
    assert not Path(folder).exists()
    assert not list(home.glob("*ray*"))
