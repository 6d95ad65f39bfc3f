"""Every instantiation that the launchers can ask for, and small calls that reach each of them."""

import torch

from gpu_nn2d._cupy_kernels.source import instantiate
from tests.support.checks import BatchNormCase, LayerCase
from tests.support.tensors import DTYPES


def instantiations(op, dtype):
    vector_size = 16 // dtype.itemsize
    if op == "batch_norm":
        forward, backward = "batch_norm/kernels/forward.cu", "batch_norm/kernels/backward.cu"
        walks = [(size, columns) for size in (vector_size, 1) for columns in (True, False)]
        return {
            instantiate(forward, "batch_norm_statistics", dtype),
            instantiate(backward, "batch_norm_sums", dtype),
            *(instantiate(forward, "batch_norm_forward", dtype, *walk) for walk in walks),
            *(instantiate(backward, "batch_norm_backward", dtype, *walk) for walk in walks),
        }
    if op == "pad":
        bits = torch.float16 if dtype is torch.bfloat16 else dtype
        return {
            instantiate("pad/kernels.cu", "pad_forward", bits),
            instantiate("pad/kernels.cu", "pad_backward", dtype),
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
    "lrn": [LayerCase("local_response_norm", (2, 40, 5, 7), (5, 0.9))],
    "softmax": [LayerCase("softmax2d", (2, 21, 5, 7), layout="nhwc")],
    "pad": [LayerCase("replication_pad2d", (2, 10, 9, 7), ((1, 2, 2, 1),), layout="nhwc")],
    "pool": [
        LayerCase("adaptive_avg_pool2d", (2, 3, 9, 7), ((4, 5),)),
        LayerCase("adaptive_avg_pool2d", (1, 2, 75, 75), (1,)),
        LayerCase("adaptive_avg_pool2d", (2, 16, 13, 15), (2,), layout="nhwc"),
        LayerCase("adaptive_avg_pool2d", (2, 3, 13, 15), (1,), layout="nhwc"),
    ],
}
ALL = sorted({kernel for op in CASES for dtype in DTYPES for kernel in instantiations(op, dtype)})
