"""The calls that `cases.py` lists for cross-entropy."""

CASES = []
SAMPLE = []
