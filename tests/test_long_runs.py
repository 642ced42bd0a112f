"""The command that works through the runs of the results page."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from benchmarks import long_runs, results
from tests.env.processes import ROOT, environment

TINY = long_runs.Row("a2c-tiny", "CartPole-v1", 1, 20_000)
SCRIPT = """
import pathlib, sys
from benchmarks import long_runs, results
from tests.test_long_runs import TINY
folder = pathlib.Path(sys.argv[1])
long_runs.ROWS, long_runs.UNFINISHED, results.RUNS = [TINY], folder / "long", folder
long_runs.main([])
"""


def test_finished_runs_with_todays_defaults_are_left_alone():
    rows = {row.name: row for row in long_runs.ROWS}
    for name in ("ppo-hopper", "dqn-cartpole", "iql-mixed"):
        job = long_runs.Job(rows[name], 0)
        assert long_runs.why_not_done(job, results.RUNS / job.name) is None


def test_the_command_can_train_every_run_of_the_results_page():
    planned = {long_runs.Job(row, seed).name for row in long_runs.ROWS for seed in range(row.seeds)}
    kept = {config.parent.name for config in results.RUNS.glob("*/config.json")}
    assert kept <= planned


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs process groups")
def test_a_run_goes_on_after_ctrl_c_and_is_kept_only_once_it_has_ended(tmp_path):
    options = {"cwd": ROOT, "env": environment(), "text": True, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    job = long_runs.Job(TINY, 0)
    kept, unfinished = tmp_path / job.name, tmp_path / "long" / job.name

    first = subprocess.Popen(command, start_new_session=True, **options)
    curve = unfinished / "metrics.csv"
    while not (curve.is_file() and curve.read_text().count("\n") > 5):
        assert first.poll() is None
        time.sleep(0.01)
    os.killpg(first.pid, signal.SIGINT)
    first.communicate()
    assert not kept.exists()
    assert "stopped at" in long_runs.why_not_done(job, unfinished)
    run_id = json.loads((unfinished / "config.json").read_text())["run_id"]

    assert "a2c-tiny-0 scored" in subprocess.run(command, check=True, **options).stdout
    assert long_runs.why_not_done(job, kept) is None
    config = json.loads((kept / "config.json").read_text())
    assert config["run_id"] == run_id
    (kept / "config.json").write_text(json.dumps({**config, "gamma": 0.5}))
    assert long_runs.why_not_done(job, kept) == "was run with another gamma"
