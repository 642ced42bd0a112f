import os
from types import SimpleNamespace

import pytest

# Tests run side by side, so each takes one core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import parl_algos.ops.backend  # noqa: F401  (before any test module imports Paddle itself)

LONGEST_FILES = (
    "test_ray.py",
    "test_docs.py",
    "test_examples.py",
    "test_train.py",
    "test_processes.py",
    "test_mock_device.py",
)


def pytest_collection_modifyitems(items):
    """Start with the longest files, so that no core is left waiting for one at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture
def descents(monkeypatch):
    """Counts the calls of ``Optimizer.descend`` that ran ``on_tape``, and the ``eager`` ones."""
    from parl_algos.core import Optimizer

    counts = SimpleNamespace(on_tape=0, eager=0)
    on_tape, eagerly = Optimizer._descend_on_tape, Optimizer._descend_eagerly

    def count_on_tape(*arguments):
        report = on_tape(*arguments)
        counts.on_tape += report is not None
        return report

    def count_eager(*arguments):
        counts.eager += 1
        return eagerly(*arguments)

    monkeypatch.setattr(Optimizer, "_descend_on_tape", count_on_tape)
    monkeypatch.setattr(Optimizer, "_descend_eagerly", count_eager)
    return counts
