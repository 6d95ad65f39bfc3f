"""`python -m perf bench`: times the layers, and whole training steps, against their peers on a GPU."""
