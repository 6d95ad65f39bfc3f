"""The calls that `cases.py` lists for cross-entropy, each with whether it runs on the small device."""

from tests.support.cross_entropy import CrossEntropyCase as Case
from tests.support.tensors import DTYPES

F16, BF16, F32, F64 = DTYPES

CASES = [
    (Case((2, 21, 16, 16), BF16, weighted=True, smoothing=0.1, autocast=True), True),
    (Case((3, 19, 9, 9), F16, "nhwc", reduction="none", map_layout="slice"), False),
    (Case((2, 1000, 6, 6), F32, reduction="sum", weighted=True, smoothing=0.2, mean=1000), True),
    (Case((2, 150, 8, 8), F64, "nhwc", map_layout="strided"), False),
]
SAMPLE = CASES[:1]
