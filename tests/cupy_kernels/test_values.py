"""The plans and branches that the shared suite's small tensors do not reach."""

import pytest
import torch

from gpu_nn2d import functional
from tests.cupy_kernels import group_norm_variants, variants
from tests.support import targets
from tests.support.checks import BatchNormCase, LayerCase
from tests.support.group_norm import GroupNormCase
from tests.support.tensors import DTYPES, name_of

HALF, BFLOAT, _, DOUBLE = DTYPES
DEVICES = pytest.mark.parametrize("small_device", [False, True], ids=["h100", "small"])


# Before sm_80 there are no asynchronous copies and no paired conversions, so intrinsics.cuh has other code.
OLDER = [(HALF, 75), (BFLOAT, 75), (BFLOAT, 80)]
WIDENING_CASES = {
    "batch_norm_extended": variants.WIDENING_CASES,
    "group_norm": group_norm_variants.WIDENING_CASES,
}


@pytest.mark.parametrize(
    ("op", "dtype", "capability"),
    [
        *((op, dtype, 90) for op in variants.CASES for dtype in DTYPES),
        *(
            pytest.param(op, *pair, marks=pytest.mark.offline)
            for op in variants.CASES
            for pair in OLDER
            if op != "batch_norm_extended"  # They use no intrinsic that the plain kernels do not.
        ),
    ],
    ids=name_of,
)
def test_every_instantiation_runs(op, dtype, capability):
    with targets.activate("cupy", small_device=True, capability=capability) as target:
        for case in variants.CASES[op]:
            case._replace(dtype=dtype).check(target)
            if op in ("lrn", "softmax") and dtype.itemsize == 2:
                case._replace(dtype=dtype, autocast=True).check(target)
        for case in WIDENING_CASES.get(op, []) if dtype.itemsize == 2 else []:
            case._replace(dtype=dtype).check(target)
    assert {launch.plan.kernel for launch in target.launches} == variants.instantiations(op, dtype)


def add_relu(shape, dtype, layout, **options):
    """Batch norm, a residual add and ReLU, as at the end of a ResNet block."""
    return BatchNormCase(shape, dtype, layout, activation="relu", residual=layout, **options)


BATCH_NORM = [
    add_relu((40, 24, 7, 7), BFLOAT, "nhwc"),
    add_relu((9, 27, 14, 15), HALF, "nhwc"),  # the last row of 8 pixels is partial
    add_relu((100, 13, 7, 7), BFLOAT, "nhwc"),
    add_relu((3, 300, 5, 5), torch.float32, "nhwc"),  # the last tile is partial
    add_relu((70, 16, 7, 7), BFLOAT, "nchw"),
    add_relu((67, 13, 7, 7), BFLOAT, "nchw"),  # 8 images to a row
    add_relu((40, 6, 14, 14), HALF, "nchw"),
    add_relu((2, 3, 65, 65), BFLOAT, "nchw"),  # planes share mask bytes
    add_relu((1, 2, 151, 153), BFLOAT, "nchw"),  # pieces of a plane
    add_relu((30, 2, 24, 24), DOUBLE, "nchw"),
    add_relu((2, 3, 65, 65), HALF, "nchw", training=False),
    add_relu((9, 27, 14, 15), HALF, "nhwc", training=False, frozen="weight bias"),
    add_relu((9, 8, 20, 20), BFLOAT, "nhwc", grad_layout="nhwc_slice"),
    add_relu((9, 8, 21, 21), BFLOAT, "nchw", grad_layout="nchw_slice"),
    add_relu((9, 8, 7, 7), BFLOAT, "nchw", grad_layout="nchw_slice"),
    add_relu((2, 5, 50, 50), torch.float32, "nchw", grad_layout="nhwc"),
    add_relu((2, 5, 50, 50), torch.float32, "nhwc", grad_layout="nchw"),
    BatchNormCase((9, 16, 20, 20), BFLOAT, "nhwc", activation="gelu_tanh", residual="nhwc"),
    BatchNormCase((9, 16, 20, 20), HALF, activation="hardswish", half_parameters=True, frozen="input"),
    BatchNormCase((2100, 3, 1, 1), activation="leaky_relu"),
]
GROUP_NORM = [
    # Transposing, at 10 channels a group.
    GroupNormCase((2, 80, 24, 24), 8, BFLOAT, "nhwc", "silu", grad_layout="nchw", widen=True),
    # On the small device, each pass has so many partials that they take a launch to merge.
    GroupNormCase((1, 32, 80, 80), 32, BFLOAT, "nhwc", "silu", keep_layout=True),
    GroupNormCase((2, 64, 7, 9), 8, BFLOAT, "nhwc", "relu", "nhwc", keep_layout=True),  # a transposed mask
    GroupNormCase(
        (2, 6, 40, 41), 2, BFLOAT, "nchw_unaligned", "relu", "nhwc", "nhwc"
    ),  # a mask, but no vectors
    GroupNormCase((2, 27, 9, 9), 3, BFLOAT, "nhwc", "relu", "nchw", keep_layout=True),  # no mask
    GroupNormCase((1, 3, 151, 153), 1, BFLOAT, "nchw", "mish", "nchw_slice", "expanded"),
    GroupNormCase((2, 600, 3, 5), 2, BFLOAT, "nhwc", "prelu", "nhwc_slice", half_parameters=True),  # pieces
    GroupNormCase(
        (1, 24, 8, 8), 3, BFLOAT, "nchw", "prelu_shared", "nchw", activation_first=True, widen=True
    ),
    GroupNormCase((70, 520), 130, torch.float32, activation="gelu"),  # planes of one pixel
    GroupNormCase((3, 12, 30, 30), None, BFLOAT, "nhwc", "leaky_relu", "nhwc", running="eval"),
    GroupNormCase((3, 12, 30, 30), None, BFLOAT, "nchw", "relu", frozen="weight bias", running="eval"),
]
PER_PIXEL = [
    LayerCase(function, shape, args, dtype, layout, grad_layout)
    for function, args in [
        ("softmax2d", ()),
        ("local_response_norm", (4, 0.9)),
        ("cross_map_lrn2d", (5, 0.9)),
        ("cross_map_lrn2d", (7, 0.9, -0.5)),
    ]
    for shape, dtype, layout, grad_layout in [
        ((2, 96, 9, 11), BFLOAT, "nchw", None),
        ((2, 96, 9, 11), BFLOAT, "nhwc", "nhwc_slice"),
        ((1, 3, 41, 43), HALF, "nhwc_unaligned", "nchw_unaligned"),
        ((1, 1300, 3, 11), torch.float32, "nchw", "nhwc"),  # too many channels for a tile
    ]
]
WINDOWS = [
    LayerCase("replication_pad2d", (2, 70, 6, 100), (1,), BFLOAT, "nhwc"),
    LayerCase("replication_pad2d", (2, 70, 6, 100), (1,), BFLOAT, "nhwc", keep_layout=True),
    LayerCase("replication_pad2d", (3, 7, 40, 33), ((3, 2, -4, 3),), HALF),
    LayerCase("replication_pad2d", (1, 2, 3, 3000), ((70, -5, 9, 0),)),
    LayerCase("replication_pad2d", (1, 1, 3000, 1), ((0, 1, 5, 5),)),
    LayerCase("adaptive_avg_pool2d", (2, 9, 65, 65), (6,), BFLOAT),
    LayerCase("adaptive_avg_pool2d", (1, 72, 33, 33), (3,), BFLOAT, "nhwc"),
    LayerCase("adaptive_avg_pool2d", (1, 3, 64, 256), ((16, 64),), HALF, "nhwc"),
    LayerCase("adaptive_avg_pool2d", (1, 1, 200, 301), (2,)),  # bands of rows
    LayerCase("adaptive_avg_pool2d", (1, 1, 3, 30_001), ((2, 2),), HALF, "nchw_unaligned"),  # pieces of rows
    LayerCase("adaptive_avg_pool2d", (1, 16, 60, 60), (1,), BFLOAT, "nhwc"),
    LayerCase("adaptive_avg_pool2d", (5, 67, 7, 7), (1,), BFLOAT),
    LayerCase("adaptive_avg_pool2d", (2, 3, 90, 50), ((1, None),)),
    LayerCase("adaptive_avg_pool2d", (1, 2, 5, 7), ((60, 90),), DOUBLE),
]


@DEVICES
@pytest.mark.parametrize("case", BATCH_NORM + GROUP_NORM + PER_PIXEL + WINDOWS, ids=str)
def test_matches_the_reference(case, small_device):
    with targets.activate("cupy", small_device) as target:
        case.check(target)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=name_of)
@pytest.mark.parametrize("capability", [90, pytest.param(75, marks=pytest.mark.offline)])
def test_half_types_round_as_torch_does(dtype, capability):
    """Every bit pattern, scaled so that ties, overflow and NaN all occur."""
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 1, 256, 256)
    x = x.masked_fill(x.float().abs() < 1e-30, 0)  # CuPy compiles with float32 subnormals flushed to zero.
    with targets.activate("cupy", capability=capability) as target:
        zero, variance, weight = torch.tensor([[0.0], [0.75], [1.5]], device=target.device)
        y = functional.batch_norm(x.to(target.device), zero, variance, weight, eps=0.25)
    torch.testing.assert_close(y.cpu(), (x.float() * 1.5).to(dtype), rtol=0, atol=0, equal_nan=True)
