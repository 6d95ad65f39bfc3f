"""The calls that `cases.py` lists for group norm."""

CASES = []
SAMPLE = []
