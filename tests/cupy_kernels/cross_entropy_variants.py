"""The instantiations and calls that `variants.py` lists for cross-entropy."""

from gpu_nn2d._cupy_kernels.source import instantiate
from tests.support.cross_entropy import CrossEntropyCase


def instantiations(dtype):
    kernels = "forward", "finish", "backward"
    return {instantiate("cross_entropy/kernels.cu", f"cross_entropy_{name}", dtype) for name in kernels}


CASES = [
    CrossEntropyCase((2, 21, 8, 8), weighted=True, smoothing=0.1, autocast=True),
    CrossEntropyCase((2, 19, 5, 7), layout="nhwc", reduction="none", weighted=True, map_layout="slice"),
    # Too many channels for a tile.
    CrossEntropyCase((2, 1300, 3, 3), reduction="sum", weighted=True, smoothing=0.2, map_layout="strided"),
]
