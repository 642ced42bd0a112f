"""Rules for the source that no linter here has."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.env.processes import ROOT, environment

PACKAGE = Path(__file__).parent.parent / "parl_algos"


def test_a_module_has_an_underscore_only_if_all_of_its_package_has():
    private = [path.name for path in PACKAGE.rglob("_[!_]*") if path.suffix in ("", ".py")]
    assert sorted(private) == ["_as_gym", "_as_parl", "_base"]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_says_which_python_it_needs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 14, 0)")
    done = subprocess.run(
        ["make", "install", f"PYTHON={sys.executable}", f"VENV={tmp_path / 'venv'}"],
        cwd=ROOT,
        env=environment(PYTHONPATH=str(tmp_path), MAKEFLAGS=None),
        capture_output=True,
        text=True,
    )
    assert done.returncode
    assert "Python 3.10 to 3.13 is needed" in done.stderr
    assert "is 3.14" in done.stderr
    assert not (tmp_path / "venv").exists()
