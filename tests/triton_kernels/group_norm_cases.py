"""The calls that `cases.py` lists for group norm and instance norm."""

import torch

from tests.support.group_norm import GroupNormCase as GN

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

_ON_AN_H100 = [
    # Three launches, and running statistics. y and its gradient are NCHW, beside a channels_last x.
    GN((1, 64, 37, 40), None, F16, "nhwc", "leaky_relu", grad_layout="nchw", running="train"),
    # Two launches, with groups of 10 that lie across the strips. Half in and float32 out.
    GN((2, 80, 20, 24), 8, BF16, "nhwc", "silu", keep_layout=True, widen=True),
    # A single launch of one tile, whose last planes stay empty. The tile has a single step.
    GN((3, 80, 2, 4), 8, BF16, "nhwc", "silu", "nchw", "nchw", activation_first=True),
]
_ON_A_SMALL_DEVICE = [
    # A single launch that loops, in NCHW, with a channels_last residual and gradient.
    GN((2, 32, 12, 16), 4, F32, "nchw", "prelu", "nhwc", "nhwc", parameters="bias"),
    # Padded planes, whose vectors span two groups, and ReLU's bit mask. The statistics take groups as planes.
    GN((4, 12, 7, 7), 4, BF16, activation="relu", residual="nchw"),
    # Evaluation, without vectors.
    GN((2, 3, 5, 7), None, F64, "nhwc", "mish", "cropped", "expanded", running="eval"),
]

CASES = [(case, False) for case in _ON_AN_H100] + [(case, True) for case in _ON_A_SMALL_DEVICE]
SAMPLE = CASES[:1]
