"""Benchmarks: `pytest --benchmark-only`. docs/benchmarks.md gives the method and the figures."""
