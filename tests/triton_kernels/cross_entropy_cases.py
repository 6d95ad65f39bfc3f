"""The calls that `cases.py` lists for cross-entropy, each with whether it runs on the small device."""

from tests.support.cross_entropy import CrossEntropyCase as Case
from tests.support.tensors import DTYPES

F16, BF16, F32, F64 = DTYPES

CASES = [
    (Case((3, 19, 9, 17), BF16, "nhwc", autocast=True), True),  # the flat path
    (Case((2, 150, 8, 8), F64, "nhwc", "none", map_layout="slice"), False),
    (Case((2, 847, 8, 8), F32, "nhwc"), False),  # two sweeps, in which lanes hold copies of a sum
    # Forward streams these: in a loop of steps, and in one step.
    (Case((3, 23, 24, 24), F16, weighted=True, smoothing=0.1), True),
    (Case((2, 4, 23, 25), F32, reduction="sum", weighted=True, map_layout="strided"), True),
]
SAMPLE = CASES[:1]
