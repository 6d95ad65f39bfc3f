"""`python -m perf gpu-check`: runs everything that needs a real GPU, in under six minutes."""
