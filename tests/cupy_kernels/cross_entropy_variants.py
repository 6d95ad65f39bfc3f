"""The instantiations and calls that `variants.py` lists for cross-entropy."""


def instantiations(dtype):
    return set()


CASES = []
