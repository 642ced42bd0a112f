"""Benchmarks and long checks. `make bench` runs `python -m benchmarks`."""
