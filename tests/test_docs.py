"""The README and the manual: their Python runs, their commands parse, and all names are in them."""

import importlib
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import everyday, results
from parl_algos.cli import main
from parl_algos.cli.parser import build_parser
from parl_algos.core import kernel_status

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    *sorted(p for p in ROOT.glob("docs/**/*.md") if not {"_build", "zh"} & set(p.parts)),
]
TRANSLATIONS = {
    ROOT / "README.zh-CN.md": ROOT / "README.md",
    **{page: ROOT / "docs" / page.name for page in ROOT.glob("docs/zh/*.md")},
}
REFERENCE = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
MODULES = re.findall(r"automodule:: (\S+)", REFERENCE)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.stem)
def test_the_python_of_a_page_runs(page, tmp_path):
    if page.stem == "export" and sys.version_info >= (3, 13):
        pytest.skip("paddle2onnx does not exist for Python 3.13")
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(("chinese", "english"), TRANSLATIONS.items(), ids=lambda p: p.stem)
def test_a_translation_has_the_tested_code_and_says_who_made_it(chinese, english):
    assert blocks(chinese, r"\w+") == blocks(english, r"\w+") != []
    assert "由模型译自" in chinese.read_text()


def test_every_command_in_the_docs_parses():
    text = "".join(block for page in PAGES for block in blocks(page, "bash")).replace("\\\n", "")
    commands = re.findall(r"^(?:\.venv/bin/)?parl-algos (.*)$", text, re.MULTILINE)
    assert len(commands) > 10
    parser = build_parser()
    for command in commands:
        parser.parse_args(shlex.split(command, comments=True))


def test_the_results_page_gives_what_the_files_of_its_runs_hold():
    page = results.PAGE.read_text()
    assert results.with_fresh_tables(page) == page
    assert results.with_fresh_tables(page.replace("**500**", "**501**")) == page
    for run in results.RUNS.glob("*/config.json"):
        name = run.parent.name
        assert f"`{name}`" in page or f"| `{name.rpartition('-')[0]}` |" in page


def test_the_table_of_everyday_tasks_gives_the_scores_that_were_measured():
    page = everyday.PAGE.read_text()
    assert everyday.with_fresh_table(page) == page
    assert everyday.with_fresh_table(page.replace("| **", "| **1")) == page


def test_the_manuals_comparison_is_what_the_command_prints(capsys):
    (shown,) = blocks(ROOT / "docs" / "experiments.md", "console")
    command, printed = shown.split("\n", 1)
    assert main(["compare", *map(str, ROOT.glob(command.split()[-1]))]) == 0
    assert capsys.readouterr().out == printed


def test_the_reference_covers_every_package():
    packages = {
        f"parl_algos.{path.parent.name}" for path in ROOT.glob("parl_algos/[!_]*/__init__.py")
    }
    assert packages <= set(MODULES)


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_has_a_docstring(name):
    module = importlib.import_module(name)
    assert set(module.__all__) <= set(dir(module)), "autodoc would not see these"
    public = {each: getattr(module, each) for each in module.__all__}
    for owner, value in list(public.items()):
        if inspect.isclass(value) and not hasattr(value, "_fields"):
            members = vars(value).items()
            public |= {f"{owner}.{k}": v for k, v in members if not k.startswith("_")}
    documented = (inspect.isclass, inspect.isfunction, lambda value: isinstance(value, property))
    lacking = [
        k for k, v in public.items() if any(kind(v) for kind in documented) and not v.__doc__
    ]
    assert lacking == []


def test_the_manuals_own_loss_runs_on_a_tape(tmp_path, monkeypatch, descents):
    if not kernel_status().startswith("native"):
        pytest.skip("tapes need the kernels")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "awr.py").write_text(blocks(ROOT / "docs" / "new-algorithm.md", "python")[0])
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("awr")
    del sys.modules["awr"]
    assert descents.on_tape == 32
    assert not descents.eager
