"""The quick paths on a CPU, each with a plain Paddle form."""

import parl_algos._backend  # noqa: F401
