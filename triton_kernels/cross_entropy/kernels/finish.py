"""Adds up the partials of the forward kernel, in a fixed order."""

import triton
import triton.language as tl

from ... import unspecialized
from ...annotations import Int, Pointer


@triton.jit
def finish_kernel(
    partials_pointer: Pointer,
    loss_pointer: Pointer,
    total_weight_pointer: Pointer,
    partial_count: Int,
    PARTIALS: tl.constexpr,
) -> None:
    """The only program reads each partial once. It stores the sum or, given a `total_weight`, the mean.

    The additions form a tree, so the rounding error grows only with the logarithm of the number of pixels.
    """
    partial_count = unspecialized.decode_int(partial_count, False)
    sums = tl.zeros((PARTIALS, 2), partials_pointer.dtype.element_ty)
    for start in range(0, partial_count, PARTIALS):
        partial = (start + tl.arange(0, PARTIALS))[:, None]
        sums += tl.load(partials_pointer + 2 * partial + tl.arange(0, 2), partial < partial_count, other=0.0)
    loss, weight = tl.split(tl.sum(sums, 0))
    if total_weight_pointer is not None:
        tl.store(total_weight_pointer, weight)
        loss = tl.where(weight == 0, float("nan"), loss / weight)
    tl.store(loss_pointer, loss.to(loss_pointer.dtype.element_ty))
