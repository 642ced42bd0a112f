import os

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
