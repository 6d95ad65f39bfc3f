"""Plans padding. Each pass is one launch, whose tiles `common/gather_plan.py` chooses."""

import torch

from ..._gpu import Gpu
from ..._schedule import Buffer
from ..common.gather_plan import AxisSizes, plan_gather
from ..planning import ImageBatch, Launch
from ..source import instantiate

_FILE = "pad/kernels.cu"


def forward(x: Buffer, y: Buffer, *, top: int, left: int, reflect: bool, gpu: Gpu) -> Launch:
    # The kernel only copies bits, so one instantiation serves both 16-bit types.
    bits = torch.float16 if x.dtype is torch.bfloat16 else x.dtype
    kernel = instantiate(_FILE, "pad_forward", bits, reflect)
    source, result = ImageBatch.of(x), ImageBatch.of(y)
    return plan_gather(kernel, source, result, gpu, source_extent=_forward_extent, top=top, left=left)


def backward(
    grad_output: Buffer, grad_input: Buffer, *, top: int, left: int, reflect: bool, gpu: Gpu
) -> Launch:
    kernel = instantiate(_FILE, "pad_backward", grad_output.dtype, reflect)
    source, result = ImageBatch.of(grad_output), ImageBatch.of(grad_input)
    return plan_gather(kernel, source, result, gpu, source_extent=_backward_extent, top=top, left=left)


def _forward_extent(axis: AxisSizes, results: int) -> int:
    """Each result copies one position of the source."""
    return results


def _backward_extent(axis: AxisSizes, results: int) -> int:
    """A tile at the border also reads the gradient of the padding beside it.

    Every block gets the same shared memory, so the room for that is limited to half of a tile. Where the
    padding is larger, the blocks at the border read straight from the tensor.
    """
    padding_after = axis.source - axis.result - axis.padding  # The source, `grad_output`, is the padded one.
    return results + min(max(axis.padding, padding_after, 0), results // 2)
