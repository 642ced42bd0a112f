"""Whatever has happened to the kernels' cache, they are built again or done without."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from parl_algos.ops.kernels import build
from parl_algos.ops.kernels.build import BuildError, whole_library


@pytest.fixture
def compiler(native, tmp_path, monkeypatch):
    """An empty cache, and a compiler that runs some shell code and then copies the real build."""
    real = shutil.copy(build.library_path(), tmp_path / "real.so")
    script = tmp_path / "compiler"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(script))

    def set_code(code):
        script.write_text(f'#!/bin/sh\n{code}\nfor output; do :; done\ncp {real} "$output"\n')
        script.chmod(0o755)

    set_code("")
    return set_code


@pytest.fixture
def builds(capsys):
    """Returns a function that counts the builds that were announced since it was last called."""
    return lambda: capsys.readouterr().err.count("Compiling the CPU kernels")


def test_a_build_is_announced_and_made_once(compiler, builds):
    assert whole_library() == whole_library() == build.library_path()
    assert builds() == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:5000] + bytes(5000) + whole[10_000:],
    ],
    ids=["empty", "cut", "zeroed"],
)
def test_a_damaged_build_is_made_again(compiler, builds, damage):
    library = whole_library()
    whole = library.read_bytes()
    library.write_bytes(damage(whole))
    assert whole_library().read_bytes() == whole
    assert builds() == 2


def test_a_cache_that_is_deleted_in_mid_build_gets_the_build(compiler, builds):
    compiler('rm -rf "$XDG_CACHE_HOME"')
    whole_library()
    whole_library()
    assert builds() == 1


@pytest.mark.parametrize("code", ["exit 1", 'rm -rf "$XDG_CACHE_HOME"; exit 1', "exit 0"])
def test_a_failed_build_is_tried_again_only_on_request_or_by_another_compiler(
    compiler, builds, code
):
    def fail_twice():
        for _ in range(2):
            with pytest.raises(BuildError, match="delete it to try again"):
                whole_library()
        return builds()

    compiler(code)
    assert fail_twice() == 1
    (log,) = build.cache_folder().glob("*.log")
    log.unlink()
    assert fail_twice() == 1
    compiler("")
    assert whole_library().exists()


def test_an_interrupted_build_is_tried_again(compiler, builds):
    compiler("kill -TERM $$")
    for _ in range(2):
        with pytest.raises(BuildError, match="interrupted"):
            whole_library()
    assert builds() == 2


@pytest.mark.parametrize(
    ("function", "result", "cause"),
    [("shutil.disk_usage", SimpleNamespace(free=0), "is full"), ("os.access", False, "read-only")],
)
def test_nothing_is_compiled_until_the_cache_can_take_it(
    compiler, builds, monkeypatch, function, result, cause
):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "which", lambda name: name)
        patch.setattr(function, lambda *_: result)
        with pytest.raises(BuildError, match=cause):
            whole_library()
    assert builds() == 0
    assert whole_library().exists()


@pytest.mark.slow
def test_a_run_on_a_cut_file_says_that_it_compiles_and_uses_the_kernels(compiler, tmp_path):
    library = whole_library()
    os.truncate(library, library.stat().st_size // 2)
    program = (
        "import sys, parl_algos, parl_algos.core\n"
        "parl_algos.train('a2c', 'CartPole-v1', steps=40, eval_every=0, run_dir=sys.argv[1])\n"
        "print(parl_algos.core.kernel_status())"
    )
    command = [sys.executable, "-c", program, tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.count("Compiling the CPU kernels") == 1
    assert done.stdout.splitlines()[-1].startswith("native")
