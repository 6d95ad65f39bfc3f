"""The instantiations and calls that `variants.py` lists for group norm."""

import torch

from gpu_nn2d._cupy_kernels.source import instantiate
from tests.support.group_norm import GroupNormCase

_FORWARD, _BACKWARD = "group_norm/kernels/forward.cu", "group_norm/kernels/backward.cu"


def instantiations(dtype):
    outputs = {dtype, torch.promote_types(dtype, torch.float32)}
    return {
        instantiate(_FORWARD, "group_norm_statistics", dtype),
        instantiate(_BACKWARD, "group_norm_sums", dtype),
        *(instantiate(_FORWARD, "group_norm_forward", dtype, output) for output in outputs),
        *(instantiate(_BACKWARD, "group_norm_backward", dtype, output) for output in outputs),
    }


CASES = [
    GroupNormCase((2, 16, 8, 9), 2, layout="nhwc", activation="relu", residual="nchw", keep_layout=True),
    GroupNormCase(
        (3, 5, 17, 19), None, activation="prelu", grad_layout="nhwc", frozen="input", running="train"
    ),
]
# For a half type: float32 output.
WIDENING_CASES = [
    GroupNormCase((2, 40, 8, 9), 4, layout="nhwc", activation="silu", grad_layout="nchw", widen=True)
]
