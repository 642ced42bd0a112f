"""Plumbing around Paddle: tensors, devices, tracing and its private API."""

import parl_algos._backend  # noqa: F401
