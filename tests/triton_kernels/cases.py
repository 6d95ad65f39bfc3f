"""Calls that reach every variant of the Triton kernels. They are both executed and compiled.

Each is a case, and whether it runs on the small device that splits tiny tensors as it would large ones.
Dtypes, activations and flags are spread over them, not multiplied.
"""

import torch

from gpu_nn2d._norm_arguments import PoolWindow
from tests.support.checks import BatchNormCase as BN
from tests.support.checks import LayerCase
from tests.support.max_pool import GOOGLENET, RESNET, SMALL_CASE, VGG, MaxPoolCase
from tests.support.squeeze_excite import SqueezeExciteCase as SE
from tests.triton_kernels import cross_entropy_cases, group_norm_cases

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64

_BATCH_NORM_SPLIT = [
    # Aligned planes, with each tile.
    BN((5, 2, 40, 64), BF16, activation="relu", residual="nchw"),
    BN((3, 9, 8, 16), F32, activation="gelu", residual="nchw"),
    BN((7, 70, 2, 4), F16, training=False, activation="relu6"),
    # Odd planes, as PADDED_COLUMN_MAJOR. The last two end on an incomplete vector.
    BN((8, 3, 33, 33), BF16, activation="relu", residual="nchw"),
    BN((3, 3, 65, 65), F16, activation="silu", residual="nchw"),
    BN((3, 11, 7, 7), F64, training=False, activation="relu", residual="nchw"),
    # Small odd planes of each size, as PADDED_ROW_MAJOR. The last strips, across and down, are short.
    BN((27, 24, 7, 7), BF16, activation="relu", residual="nchw"),
    BN((9, 6, 14, 14), F32, activation="silu", grad_layout="nchw_slice"),
    BN((5, 40, 5, 5), F64, training=False, activation="relu", residual="nchw"),
    # Tiny planes as rows of images.
    BN((643, 3, 3, 3), F32, activation="hardswish"),
    BN((90, 8, 3, 3), F16, activation="leaky_relu", grad_layout="nchw_slice"),
    # channels_last: whole tiles, several pixels to a row, a short last row.
    BN((9, 64, 8, 9), BF16, "nhwc", activation="relu", residual="nhwc"),
    BN((9, 24, 9, 9), F16, "nhwc", activation="gelu_tanh"),
    BN((9, 27, 9, 9), BF16, "nhwc", activation="relu", residual="nhwc"),
    BN((11, 2, 32, 32), F64, "nhwc", activation="silu", grad_layout="expanded"),
    # Tensors with strides of their own.
    BN((3, 8, 17, 17), BF16, activation="relu", grad_layout="nchw_slice"),
    BN((4, 16, 8, 8), BF16, "nhwc", activation="relu", residual="nchw", grad_layout="nchw"),
    BN((4, 16, 8, 8), F32, activation="silu", residual="nhwc", grad_layout="nhwc_slice"),
    BN((4, 5, 9, 9), F16, activation="relu", residual="nchw", grad_layout="nhwc"),
    BN((4, 5, 9, 9), F32, "nhwc", activation="relu", residual="nchw_unaligned"),
    BN((4, 16, 8, 8), BF16, "nhwc", training=False, activation="relu", frozen="weight bias"),
    # Backward would spill at the usual register limit.
    BN((27, 24, 7, 7), F32, training=False, activation="gelu", residual="nchw"),
    BN((27, 24, 7, 7), F32, training=False, activation="gelu"),
]
_BATCH_NORM_SINGLE_LAUNCH = [
    BN((40, 8, 7, 7), BF16, activation="relu", residual="nchw"),
    BN((4, 9, 8, 8), F32, activation="relu", residual="nchw", parameters=""),
    BN((2, 70, 2, 2), F64, activation="gelu"),
    BN((45, 16, 8, 9), BF16, "nhwc", activation="relu", residual="nhwc"),
    BN((4, 13, 7, 7), F16, "nhwc", activation="hardswish", half_parameters=True),
    BN((4, 16, 4, 4), F32, "nhwc", training=False, activation="silu", residual="nchw"),
]
_EPILOGUE_SPLIT = [
    # A scale for each image, in each view. In the last four, vectors or rows span two or more images.
    BN((5, 2, 40, 64), BF16, activation="relu", residual="nchw", scale="image"),
    BN((27, 24, 7, 7), BF16, activation="prelu_shared", scale="image", activation_first=True),
    BN((5, 3, 33, 33), F16, activation="prelu", residual="nchw", scale="image"),
    BN((21, 40, 7, 7), BF16, "nhwc", residual="nhwc", scale="image"),
    BN(
        (9, 27, 9, 9), F32, "nhwc", activation="prelu", scale="image"
    ),  # so many partials that they are merged
    BN((643, 3, 3, 3), F32, activation="mish", scale="image"),
    # YOLO's slices, in a narrow tile.
    BN(
        (9, 16, 8, 8),
        BF16,
        "nhwc",
        activation="silu",
        residual="nhwc_slice",
        grad_layout="nhwc_slice",
        activation_first=True,
    ),
    # Only the slopes need a gradient.
    BN((3, 9, 8, 16), BF16, training=False, activation="prelu", frozen="input weight bias"),
    # Half in and float32 out: with the mask, with y in its place, and with the activation recomputed.
    BN((3, 9, 8, 16), BF16, training=False, activation="relu", residual="nchw", widen=True),
    BN((2, 5, 3, 3), F16, "nhwc", training=False, activation="relu", widen=True),
    BN((9, 64, 8, 9), F16, "nhwc", training=False, activation="silu", scale="batch", widen=True),
]
_EPILOGUE_SINGLE_LAUNCH = [
    BN((4, 9, 8, 8), BF16, activation="prelu", residual="nchw", scale="image", half_parameters=True),
    BN((4, 13, 3, 3), F64, "nhwc", activation="mish", residual="nhwc", scale="image", activation_first=True),
]


def _lrn(shape, size, dtype, layout="nchw", beta=0.75, cross=False, **options):
    function = "cross_map_lrn2d" if cross else "local_response_norm"
    return LayerCase(function, shape, (size, 0.8, beta, 1.2), dtype, layout, **options)


_LRN = [
    _lrn((2, 60, 3, 3), 5, BF16),
    _lrn((2, 70, 8, 16), 5, BF16, cross=True),
    _lrn((1, 20, 12, 11), 7, F64, beta=0.6, cross=True),
    _lrn((1, 9, 4, 4), 1, F32),
    _lrn((2, 96, 3, 3), 5, BF16, "nhwc"),
    _lrn((2, 128, 4, 4), 5, F16, "nhwc", cross=True),
    _lrn((2, 37, 3, 3), 12, F32, "nhwc", beta=0.6),
    _lrn((2, 70, 2, 2), 19, F32, cross=True),
    _lrn((2, 24, 2, 2), 20, BF16, "nhwc"),
    # These would spill with the tile, register limit or kernel of an ordinary call.
    _lrn((2, 37, 8, 8), 5, BF16, beta=0.5, cross=True),
    _lrn((2, 37, 2, 2), 7, BF16, "nhwc", beta=0.5),
    _lrn((2, 37, 8, 8), 3, F16, "nhwc"),
    _lrn((2, 37, 2, 2), 17, F64, beta=0.5, cross=True, grad_layout="nhwc"),
    # Half in and float32 out, in each kernel.
    _lrn((2, 60, 4, 4), 5, BF16, autocast=True),
    _lrn((2, 96, 3, 3), 5, F16, "nhwc", autocast=True),
    _lrn((2, 24, 2, 2), 20, F16, autocast=True),
]


def _softmax(shape, dtype, layout="nchw", **options):
    return LayerCase("softmax2d", shape, (), dtype, layout, **options)


_SOFTMAX = [
    _softmax((2, 21, 16, 16), BF16),
    _softmax((2, 150, 9, 9), F16),  # A program takes several tiles of pixels.
    _softmax((1, 2, 16, 16), F32),
    _softmax((3, 19, 9, 9), BF16, "nhwc"),
    _softmax((2, 150, 8, 8), F32, "nhwc", keep_layout=True),
    _softmax((2, 64, 8, 8), F64, "nhwc", keep_layout=True),
    _softmax((2, 1000, 6, 6), BF16),
    _softmax((2, 1000, 6, 6), F64, "nhwc"),
    # Half in and float32 out.
    _softmax((2, 21, 16, 16), F16, autocast=True),
    _softmax((3, 19, 9, 9), BF16, "nhwc", autocast=True),
    _softmax((2, 64, 8, 8), BF16, "nhwc", keep_layout=True, autocast=True),
    _softmax((2, 1000, 6, 6), BF16, autocast=True),
]


def _pad(shape, padding, dtype, layout="nchw", reflect=False, **options):
    function = "reflection_pad2d" if reflect else "replication_pad2d"
    return LayerCase(function, shape, (padding,), dtype, layout, **options)


_PAD = [
    _pad((4, 16, 5, 16), 1, BF16),
    _pad((1, 3, 4, 130), (20, 3, 0, 1), F32),
    _pad((2, 3, 6, 64), (0, 0, 2, 2), F16),
    _pad((2, 8, 4, 4), 0, BF16),
    _pad((4, 3, 5, 6), (0, 0, 1, 2), F16, "nhwc", keep_layout=True),
    _pad((2, 16, 6, 6), 1, BF16, "nhwc"),
    _pad((3, 40, 4, 4), 2, BF16),  # A tile holds many planes.
    _pad((1, 3, 9, 37), (3, 3, 0, 1), F16, "nhwc"),
    _pad((2, 16, 5, 5), (2, -1, 1, 3), F64, "nhwc", keep_layout=True),
    # Reflection with whole rows, with one mirror image across, and with two. The first two have tiles that
    # hold no mirrored row.
    _pad((2, 3, 40, 64), (0, 0, 9, 2), F16, reflect=True),
    _pad((1, 16, 40, 18), (3, 3, 1, 9), BF16, "nhwc", reflect=True),
    _pad((2, 16, 5, 5), (4, 3, -1, 3), F64, "nhwc", reflect=True, keep_layout=True),
]


def _pool(shape, size, dtype, layout="nchw", **options):
    return LayerCase("adaptive_avg_pool2d", shape, (size,), dtype, layout, **options)


_POOL = [
    _pool((9, 15, 7, 7), 1, BF16),
    _pool((1, 1, 181, 181), 1, F16),
    _pool((2, 64, 7, 7), 1, BF16, "nhwc"),
    _pool((1, 16, 48, 48), 1, F32, "nhwc"),
    _pool((1, 8, 65, 65), 6, BF16),
    _pool((1, 2, 30, 90), 2, F16),
    _pool((1, 1, 40, 600), (1, 2), F64),
    _pool((1, 16, 25, 25), 3, BF16, "nhwc"),
    _pool((1, 3, 8, 64), (2, 16), BF16),
    _pool((2, 3, 16, 16), 4, F32, "nhwc"),
    _pool((2, 8, 5, 5), 7, F16),
    _pool((1, 2, 2, 3), (41, 70), F32),  # Backward reduces, in parts.
    _pool((2, 16, 9, 9), 4, BF16, "nhwc"),
    _pool((2, 4, 33, 33), 6, F64),  # the larger table of gradients
    _pool((2, 3, 16, 24), 1, BF16),  # long planes of whole vectors
    _pool((2, 8, 9, 9), 4, F32),  # windows too small for a table
    _pool((4, 16, 8, 8), 1, BF16),  # planes of whole vectors
]

_MAX_POOL = [
    # A window that lies almost wholly in the padding. Evaluation sums and writes grad_input in one sweep.
    MaxPoolCase((3, 12, 6, 7), PoolWindow(2, 1, True), F16, "nhwc", training=False, grad_layout="nhwc_slice"),
    # Several programs of several tiles each, with short last patches and a part-filled tile of channels.
    MaxPoolCase((5, 40, 17, 13), RESNET, BF16, "nhwc"),
    MaxPoolCase((7, 5, 21, 16), GOOGLENET, F16),
    SMALL_CASE,
    # A frozen layer: half in and float32 out. The last row and column are in no window.
    MaxPoolCase((2, 8, 5, 7), VGG, BF16, "nhwc", False, grad_layout="nchw", frozen="weight bias", widen=True),
    # With no gradient there are no winners.
    MaxPoolCase((2, 3, 4, 7), VGG, F32, "cropped", parameters="", frozen="input"),
]

_SQUEEZE_EXCITE = [
    # These two split their planes: in channels_last, and padded.
    SE((1, 16, 30, 30), F16, "nhwc", training=False, first="hardswish", scale="batch", parameters="bias"),
    SE((2, 4, 37, 37), BF16, last="relu", residual="nchw", scale="image"),
    # Small planes. In channels_last a strip spans several images, and the last one is short.
    SE((27, 40, 7, 7), BF16, "nhwc", last="relu", residual="nhwc"),
    SE((7, 40, 7, 7), BF16, first="silu", residual="nchw"),
    # Aligned planes, and padded ones that recompute a last activation.
    SE((2, 5, 8, 33), F32, first="relu"),
    SE((5, 8, 14, 14), F32, training=False, last="leaky_relu", residual="nchw", frozen="weight bias"),
    # Without vectors. Forward's bit mask is then read element by element.
    SE((2, 8, 5, 5), F16, last="relu", residual="nchw", grad_layout="nhwc_slice"),
    SE((3, 6, 4, 5), F64, "nhwc", last="mish", residual="nchw", grad_layout="expanded"),
]

CASES = {
    "batch_norm": [(case, True) for case in _BATCH_NORM_SPLIT]
    + [(case, False) for case in _BATCH_NORM_SINGLE_LAUNCH],
    "epilogue": [(case, True) for case in _EPILOGUE_SPLIT]
    + [(case, False) for case in _EPILOGUE_SINGLE_LAUNCH],
    "lrn": [(case, True) for case in _LRN],
    "softmax": [(case, True) for case in _SOFTMAX],
    "pad": [(case, True) for case in _PAD],
    "pool": [(case, True) for case in _POOL],
    "max_pool": [(case, True) for case in _MAX_POOL],
    "squeeze_excite": [(case, True) for case in _SQUEEZE_EXCITE],
    "group_norm": group_norm_cases.CASES,
    "cross_entropy": cross_entropy_cases.CASES,
}
# Between them these reach every kernel. They also run with 64-bit offsets, and as code for other GPUs.
SAMPLE = {
    "batch_norm": [CASES["batch_norm"][i] for i in (4, 6, 10, 14, 27)],
    "epilogue": [CASES["epilogue"][i] for i in (2, 4)],
    "lrn": [CASES["lrn"][i] for i in (1, 5, 7)],
    "softmax": [CASES["softmax"][i] for i in (3, 6)],
    "pad": [CASES["pad"][0]],
    "pool": [CASES["pool"][i] for i in (1, 6, 10)],
    "max_pool": [CASES["max_pool"][0]],
    "squeeze_excite": CASES["squeeze_excite"][:2],
    "group_norm": group_norm_cases.SAMPLE,
    "cross_entropy": cross_entropy_cases.SAMPLE,
}
