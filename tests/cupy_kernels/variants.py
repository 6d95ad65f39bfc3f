"""Every instantiation that the launchers can ask for, and small calls that reach each of them."""

import torch

from gpu_nn2d._cupy_kernels.source import instantiate
from tests.cupy_kernels import cross_entropy_variants, group_norm_variants
from tests.support.checks import BatchNormCase, LayerCase
from tests.support.tensors import DTYPES


def instantiations(op, dtype):
    vector_size = 16 // dtype.itemsize
    if op in ("batch_norm", "batch_norm_extended"):
        extended = op == "batch_norm_extended"
        walks = [(vector_size, True), (vector_size, False), (1, True), *([] if extended else [(1, False)])]
        outputs = {dtype, torch.promote_types(dtype, torch.float32) if extended else dtype}
        files = {direction: f"batch_norm/kernels/{direction}.cu" for direction in ("forward", "backward")}
        return {
            instantiate(files["forward"], "batch_norm_statistics", dtype),
            instantiate(files["backward"], "batch_norm_sums", dtype, extended),
            *(
                instantiate(file, f"batch_norm_{direction}", dtype, output, *walk, extended)
                for direction, file in files.items()
                for output in outputs
                for walk in walks
            ),
        }
    if op == "group_norm":
        return group_norm_variants.instantiations(dtype)
    if op == "cross_entropy":
        return cross_entropy_variants.instantiations(dtype)
    if op == "pad":
        bits = torch.float16 if dtype is torch.bfloat16 else dtype
        return {
            instantiate("pad/kernels.cu", name, element, reflect)
            for name, element in [("pad_forward", bits), ("pad_backward", dtype)]
            for reflect in (False, True)
        }
    if op == "pool":
        reductions = (vector_size, True), (vector_size, False), (1, True)  # V and ACROSS_CHANNELS
        return {
            *(
                instantiate("pool/kernels.cu", f"pool_{n}", dtype)
                for n in ("forward", "backward", "merge", "broadcast")
            ),
            *(instantiate("pool/kernels.cu", "pool_reduce", dtype, *reduction) for reduction in reductions),
        }
    return {
        instantiate(f"{op}/kernels.cu", f"{op}_{direction}", dtype, output)
        for direction in ("forward", "backward")
        for output in (dtype, torch.promote_types(dtype, torch.float32))
    }


CASES = {
    "batch_norm": [
        BatchNormCase((5, 27, 9, 9), layout="nhwc", activation="relu", residual="nhwc"),
        BatchNormCase((3, 3, 37, 37), activation="relu", residual="nchw"),
        BatchNormCase((40, 3, 33, 33), layout="nhwc"),  # too many partials for the last launch to merge
        BatchNormCase((3, 5, 6, 7), layout="nhwc", activation="silu", residual="nchw"),
        BatchNormCase((3, 5, 6, 7), layout="nchw_unaligned", activation="gelu"),
    ],
    "batch_norm_extended": [
        BatchNormCase((5, 27, 9, 9), layout="nhwc", activation="prelu", residual="nhwc", scale="image"),
        BatchNormCase(
            (3, 3, 37, 37), activation="mish", residual="nchw", scale="image", activation_first=True
        ),
        BatchNormCase((40, 3, 33, 33), layout="nhwc", activation="prelu_shared"),  # as above
        BatchNormCase((3, 5, 6, 7), layout="nhwc", activation="relu", residual="nchw", scale="image"),
        BatchNormCase((3, 5, 6, 7), layout="nchw_unaligned", activation="prelu", scale="batch"),
    ],
    "group_norm": group_norm_variants.CASES,
    "cross_entropy": cross_entropy_variants.CASES,
    "lrn": [LayerCase("local_response_norm", (2, 40, 5, 7), (5, 0.9))],
    "softmax": [LayerCase("softmax2d", (2, 21, 5, 7), layout="nhwc")],
    "pad": [
        LayerCase("replication_pad2d", (2, 10, 9, 7), ((1, 2, 2, 1),), layout="nhwc"),
        LayerCase("reflection_pad2d", (2, 10, 9, 7), ((4, 3, 2, 1),), layout="nhwc"),
    ],
    "pool": [
        LayerCase("adaptive_avg_pool2d", (2, 3, 9, 7), ((4, 5),)),
        LayerCase("adaptive_avg_pool2d", (1, 2, 75, 75), (1,)),
        LayerCase("adaptive_avg_pool2d", (2, 16, 13, 15), (2,), layout="nhwc"),
        LayerCase("adaptive_avg_pool2d", (2, 3, 13, 15), (1,), layout="nhwc"),
    ],
}
# For "batch_norm_extended" in a half type: float32 output, in each walk.
WIDENING_CASES = [
    BatchNormCase(shape, layout=layout, training=False, widen=True, **options)
    for shape, layout, options in [
        ((5, 27, 9, 9), "nhwc", {"activation": "relu", "residual": "nhwc"}),
        ((3, 3, 37, 37), "nchw", {"activation": "silu", "residual": "nchw", "scale": "image"}),
        ((3, 5, 6, 7), "nchw", {"activation": "relu", "residual": "nhwc", "grad_layout": "nhwc"}),
    ]
]
ALL = sorted({kernel for op in CASES for dtype in DTYPES for kernel in instantiations(op, dtype)})
