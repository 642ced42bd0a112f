"""Rules for the source that no linter here has."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.env.processes import ROOT, environment

PACKAGE = Path(__file__).parent.parent / "parl_algos"


def foreign_private_imports(source, home):
    """Return what ``source``, in the package ``home``, imports of another's private parts."""
    imported = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = f"parl_algos.{node.module}" if node.level > 1 else node.module
            imported += [f"{origin}.{alias.name}" for alias in node.names]
    paths = [name.split(".") for name in imported if name.startswith("parl_algos.")]
    return [
        ".".join(path)
        for path in paths
        if path[1] != home and any(part.startswith("_") for part in path[2:])
    ]


def test_no_package_imports_anothers_private_module_or_name():
    found = {
        str(file): foreign_private_imports(file.read_text(), file.relative_to(PACKAGE).parts[0])
        for file in PACKAGE.rglob("*.py")
    }
    assert len(found) > 100
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("line", "refused"),
    [
        ("from parl_algos.core._state import x", True),
        ("from parl_algos.core import _state", True),
        ("import parl_algos.core._state", True),
        ("from ..core._state import x", True),
        ("from parl_algos._base.nest import _helper", True),
        ("from parl_algos._base.nest import leaves", False),
        ("from parl_algos.run._loop import Run", False),
    ],
)
def test_the_rule_knows_each_way_to_import(line, refused):
    assert bool(foreign_private_imports(line, "run")) == refused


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
