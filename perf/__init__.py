"""Benchmarks, the static audit and the report. Run `python -m perf --help` in a checkout."""
