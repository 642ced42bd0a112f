"""Paddle loads a plug-in only as it starts, so the tests on one have a process of their own."""

import shutil
import subprocess
from pathlib import Path

import paddle
import pytest

from tests.env.processes import ROOT, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("g++") or not paddle.__version__.startswith("3.3"),
        reason="the mock device needs g++, and Paddle 3.3",
    ),
]


def test_everything_on_the_mock_device(tmp_path):
    source = Path(__file__).with_name("mock.cc")
    flags = "-std=c++17", "-O1", "-shared", "-fPIC", f"-I{paddle.sysconfig.get_include()}"
    subprocess.run(["g++", *flags, source, "-o", tmp_path / "libmock.so"], check=True)
    tests = "-m", "pytest", "-qp", "no:cacheprovider", "--tb=short", "tests/devices/inside.py"
    # Strided views need kernels of the device's own.
    done = python(*tests, cwd=ROOT, CUSTOM_DEVICE_ROOT=str(tmp_path), FLAGS_use_stride_kernel="0")
    assert " passed" in done.stdout
    assert "skipped" not in done.stdout
