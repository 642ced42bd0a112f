"""The kernels come by themselves, and where they cannot, one line says what would help."""

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

from parl_algos.core import kernel_status, use_kernels
from parl_algos.models import MLP
from parl_algos.ops.kernels import build
from parl_algos.ops.kernels import native as loading

ROOT = Path(__file__).parent.parent.parent


def parl_algos(*arguments, **environment):
    command = [sys.executable, "-m", "parl_algos", *map(str, arguments)]
    options = {"cwd": ROOT, "env": os.environ | environment, "timeout": 300}
    return subprocess.run(command, capture_output=True, text=True, check=True, **options)


@pytest.fixture
def first_use(tmp_path, monkeypatch, caplog):
    """Returns a function that runs a network twice with an empty cache, and gives the warnings."""
    monkeypatch.setattr(loading, "_loader", loading._Loader())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run():
        mlp = MLP((3, 2), seed=0)
        for _ in range(2):
            with use_kernels(mlp):
                assert mlp(paddle.zeros([1, 3])).tolist() == [mlp.layers[0].bias.tolist()]
        return [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]

    return run


def test_info_names_the_path(native):
    lines = parl_algos("info").stdout.splitlines()
    assert ["kernels", "native,", native.instruction_set()] in [line.split() for line in lines]


def test_without_a_compiler_a_run_trains_and_says_so_in_one_line(tmp_path, native):
    bare = {"PATH": str(tmp_path), "CXX": "", "XDG_CACHE_HOME": str(tmp_path)}
    flags = "--steps", 200, "--eval-every", 0, "--run-dir", tmp_path / "run"
    done = parl_algos("train", "a2c", "CartPole-v1", *flags, **bare)
    (line,) = [line for line in done.stderr.splitlines() if "Paddle" in line]
    assert "plain Paddle" in line
    assert "apt install g++" in line
    assert list((tmp_path / "run" / "checkpoints").iterdir())


def test_turned_off_nothing_is_built_and_nothing_is_said(first_use, tmp_path, monkeypatch):
    monkeypatch.setenv("PARL_ALGOS_TUNE", "0")
    assert first_use() == []
    assert kernel_status() == "plain Paddle: PARL_ALGOS_TUNE is 0"
    assert not (tmp_path / "cache").exists()


def test_another_paddle_is_named(first_use, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(paddle, "__version__", "2.6.2")
    (line,) = first_use()
    assert "need Paddle 3.3.x, not 2.6.2" in line
    assert kernel_status().startswith("plain Paddle: the kernels need Paddle 3.3.x")


@pytest.mark.parametrize(
    ("compiler", "advice"), [("no-such-compiler", "CXX names"), ("false", "could not build")]
)
def test_a_compiler_that_fails_is_named(compiler, advice, native, first_use, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    (line,) = first_use()
    assert advice in line
    assert compiler in line
    assert not build.library_path().exists()


def test_a_cache_that_cannot_be_written_is_named(native, first_use, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    (line,) = first_use()
    assert "XDG_CACHE_HOME" in line


def test_other_sources_flags_or_another_paddle_get_another_build(tmp_path, monkeypatch):
    paths = [build.library_path()]
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    assert build.library_path() == paths[0]
    (build.SOURCES / "simd" / "vector.h").write_text("")
    paths.append(build.library_path())
    monkeypatch.setenv("CXXFLAGS", "-DOTHER")
    paths.append(build.library_path())
    monkeypatch.setattr(paddle, "__version__", "3.3.99")
    assert len({*paths, build.library_path()}) == 4


@pytest.mark.skipif(not (ROOT / "parl_algos").exists(), reason="needs the source tree")
def test_every_source_is_package_data():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["package-data"]["parl_algos"]
    shipped = {path for pattern in patterns for path in (ROOT / "parl_algos").glob(pattern)}
    sources = {path for path in (ROOT / "parl_algos/ops/kernels/csrc").rglob("*") if path.is_file()}
    assert sources
    assert sources <= shipped
