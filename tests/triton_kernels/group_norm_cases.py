"""The calls that `cases.py` lists for group norm and instance norm."""

import torch

from tests.support.group_norm import GroupNormCase as GN

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

CASES = [
    # Split planes, with running statistics. y and its gradient are NCHW, beside a channels_last x.
    (GN((2, 16, 40, 40), None, F16, "nhwc", "prelu", grad_layout="nchw", running="train"), False),
    # A single launch, in which 12 groups of 10 leave a tile's last planes empty. Half in and float32 out.
    (GN((3, 80, 4, 6), 8, BF16, "nhwc", "silu", grad_layout="nchw", widen=True), False),
    # Padded planes, whose vectors span two groups, and ReLU's bit mask. The statistics take groups as planes.
    (GN((4, 12, 7, 7), 4, BF16, activation="relu", residual="nchw"), True),
    # A single launch in NCHW, with a channels_last residual and gradient.
    (
        GN((2, 24, 8, 8), 4, F32, "nchw", "gelu", residual="nhwc", grad_layout="nhwc", parameters="bias"),
        False,
    ),
    # Without vectors, in evaluation.
    (
        GN(
            (2, 3, 5, 7), None, F64, "nhwc", "mish", "nchw", "expanded", activation_first=True, running="eval"
        ),
        True,
    ),
]
SAMPLE = CASES[:1]
