import os

# Tests run side by side, so each takes one core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import parl_algos._backend  # noqa: F401  (before any test module imports Paddle itself)
