"""Whatever we have under one of PARL's names takes PARL's arguments, by position and by name."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

# PARL's source is read and not imported, since some of it needs an old gym.
MODULES = {
    "": ["core/paddle/model.py", "core/paddle/algorithm.py", "core/paddle/agent.py"],
    ".algorithms": ["algorithms/paddle/*.py", "algorithms/paddle/impala/impala.py"],
    ".env": ["env/compat_wrappers.py", "env/continuous_wrappers.py", "env/vector_env.py"],
    ".env.atari_wrappers": ["env/atari_wrappers.py"],
    ".env.mujoco_wrappers": ["env/mujoco_wrappers.py"],
    ".utils": ["utils/*.py"],
    ".utils.logger": ["utils/logger.py"],
}


def definitions(source, ours):
    """Yield each public function or method that we have too, and PARL's definition of it."""
    for node in ast.parse(source).body:
        if getattr(node, "name", None) not in ours.__all__:
            continue
        found = getattr(ours, node.name)
        if isinstance(node, ast.FunctionDef):
            yield node.name, found, node
            continue
        for method in node.body:
            name = getattr(method, "name", "_")
            is_public = name == "__init__" or not name.startswith("_")
            if is_public and not method.decorator_list:
                yield f"{node.name}.{name}", getattr(found, name), method


@pytest.mark.parametrize("module", MODULES)
def test_the_same_arguments(parl, module):
    ours, root = importlib.import_module(f"parl_algos{module}"), Path(parl.__file__).parent
    files = [file for pattern in MODULES[module] for file in root.glob(pattern)]
    found = [each for file in files for each in definitions(file.read_text(), ours)]
    assert found
    for name, function, definition in found:
        theirs = [each.arg for each in definition.args.args]
        signature = inspect.signature(function)
        assert list(signature.parameters)[: len(theirs)] == theirs, name
        optional = 0 if name == "MonitorEnv.__init__" else len(definition.args.defaults)  # env=None
        signature.bind(*theirs[: len(theirs) - optional])
