"""The instantiations and calls that `variants.py` lists for group norm."""


def instantiations(dtype):
    return set()


CASES = []
