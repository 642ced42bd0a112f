"""What can only be seen from outside: signals, a full disk, imports and process-wide settings."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest

import parl_algos
from parl_algos._base.machine import mkl_cpu_type
from parl_algos.run.store.folder import RunFolder
from tests.run.test_train import curve
from tests.tasks import assert_same_state

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "parl_algos", "train"]


def python(code, **variables):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("MKL_", "KMP_", "OMP_"))}
    run = subprocess.run(
        [sys.executable, "-c", code], env=kept | variables, capture_output=True, text=True
    )
    return run.stdout.strip(), run.stderr


@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_signals_a_kill_and_a_full_disk_lose_nothing(tmp_path, algo):
    folder = RunFolder(tmp_path / "broken")
    command = [*COMMAND, algo, "CartPole-v1", "--run-dir", folder.path, "--eval-every", "0"]
    command += ["--checkpoint-every", "400", "--no-lr-decay"]

    def newest():
        return next(iter(folder.numbered()), 0)

    for number, code, flags in [
        (signal.SIGINT, 130, ["--steps", "1e9"]),
        (signal.SIGKILL, -9, ["--resume"]),
        (signal.SIGTERM, 143, ["--resume"]),
    ]:
        start, deadline = newest(), time.monotonic() + 120
        process = subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True)
        try:
            while newest() <= start and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            process.send_signal(number)
        err = process.communicate(timeout=120)[1]
        assert process.returncode == code, err
        assert "Traceback" not in err
        assert (f"Saved step {newest():,}" in err) == (number != signal.SIGKILL)

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    before = folder.numbered()
    full = subprocess.run(
        [*command, "--resume"], preexec_fn=small_disk, capture_output=True, text=True
    )
    assert full.returncode == 1
    assert "make room, then --resume" in full.stderr
    assert "Traceback" not in full.stderr
    assert folder.numbered() == before

    settings = {"steps": newest() + 800, "eval_every": 0, "lr_decay": False, "progress": False}
    resumed = parl_algos.train(algo, "CartPole-v1", run_dir=folder.path, resume=True, **settings)
    whole = parl_algos.train(algo, "CartPole-v1", run_dir=tmp_path / "whole", **settings)
    assert_same_state(resumed.state_dict(), whole.state_dict())
    assert curve(folder.path) == curve(tmp_path / "whole")
    assert len(list(folder.checkpoints.iterdir())) == 2


def test_help_environments_and_the_memory_need_no_paddle():
    code = (
        "import sys, parl_algos.env, parl_algos.memory, parl_algos.data, parl_algos.cli as c;"
        "c.main(['train', 'td3', '--help']); print('paddle' in sys.modules)"
    )
    out, _ = python(code)
    assert "--policy-freq" in out
    assert out.endswith("False")


def test_importing_is_quiet_and_keeps_the_users_handler_and_settings():
    code = (
        "import os, signal; signal.signal(signal.SIGTERM, lambda *_: print('handled'));"
        "import parl_algos.core; os.kill(os.getpid(), signal.SIGTERM);"
        "print(os.environ['MKL_DEBUG_CPU_TYPE'], os.environ['OMP_NUM_THREADS'],"
        "*parl_algos.tune_process())"
    )
    out, err = python(code, MKL_DEBUG_CPU_TYPE="4", OMP_NUM_THREADS="2", MALLOC_TRIM_THRESHOLD_="9")
    assert (out, err) == ("handled\n4 2 KMP_BLOCKTIME M_MMAP_THRESHOLD M_ARENA_MAX", "")


def test_tuning_can_be_turned_off():
    assert (
        python("import parl_algos; print(parl_algos.tune_process())", PARL_ALGOS_TUNE="0")[0]
        == "{}"
    )


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("AuthenticAMD avx2 fma avx512f avx512cd avx512bw avx512dq avx512vl", "7"),
        ("AuthenticAMD avx2 fma", "5"),
        ("AuthenticAMD avx", ""),
        ("GenuineIntel avx2 fma", ""),
    ],
)
def test_mkl_is_steered_only_on_an_amd_that_has_the_instructions(cpu, expected):
    assert mkl_cpu_type(cpu) == expected


@pytest.mark.parametrize(
    ("patch", "remedy"),
    [
        (
            "importlib.metadata.distribution = lambda name: name",
            "pip uninstall -y paddlepaddle paddlepaddle-gpu",
        ),
        ("sys.modules['paddle'] = None", "Run: pip install paddlepaddle"),
    ],
)
def test_both_wheels_or_neither_get_the_command_that_mends_it(patch, remedy):
    code = f"import sys, importlib.metadata, parl_algos.cli as c; {patch}; print(c.main(['info']))"
    out, err = python(code)
    assert (out, err.count("\n")) == ("2", 1)
    assert remedy in err


def test_warnings_reach_standard_error_and_logging_stays_the_users(tmp_path):
    parl_algos.train("a2c", "CartPole-v1", run_dir=tmp_path, steps=40, progress=False)
    RunFolder(tmp_path).numbered()[40].write_bytes(b"torn")
    code = (
        f"import logging, parl_algos.cli as c; c.main(['eval', {str(tmp_path)!r}]);"
        "print(logging.root.handlers, logging.root.level)"
    )
    out, err = python(code)
    assert out.endswith("[] 30")
    assert err.startswith("Checkpoint step-000000000040.safetensors is damaged; falling back to")
