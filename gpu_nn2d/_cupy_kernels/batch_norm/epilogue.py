"""Describes an `Epilogue` to the kernels. `kernels/epilogue.cuh` explains how they run it."""

from ..._norm_arguments import Epilogue
from ..._schedule import Buffer, accumulator
from ..common.norm_plan import activation_code, vector_stride
from ..planning import Divisor, ImageBatch
from .structs import EpiloguePlan
from .tiling import Tiling

_IMAGE_SIZE_CAP = 2**30  # More than a tile spans, and small enough that the two add up to less than 2^31.


def needs_extended_kernel(epilogue: Epilogue[Buffer]) -> bool:
    """Whether the plain kernels lack a part of this epilogue."""
    return (
        epilogue.activation in ("mish", "prelu")
        or epilogue.image_scale is not None
        or (epilogue.activation_first and epilogue.residual is not None)
    )


def epilogue_plan(epilogue: Epilogue[Buffer], dense: ImageBatch, *, slopes_offset: int) -> EpiloguePlan:
    """`slopes_offset` is the bytes of a block's shared memory that come before its slopes."""
    image_size = dense.channels * dense.plane_size
    return EpiloguePlan(
        activation=activation_code(epilogue),
        activation_first=epilogue.activation_first,
        slope_stride=vector_stride(epilogue.slopes),
        scale_stride=vector_stride(epilogue.image_scale),
        slopes_offset=slopes_offset,
        image_size=Divisor.of(image_size),
        capped_image_size=Divisor.of(min(image_size, _IMAGE_SIZE_CAP)),
    )


def slopes_bytes(plan: EpiloguePlan, dense: ImageBatch, tiling: Tiling) -> int:
    """Return the shared memory that `Slopes` takes in a block of an extended kernel."""
    if plan.activation != activation_code(Epilogue(activation="leaky_relu")):
        return 0
    return tiling.block * tiling.traversal.thread_channels * accumulator(dense.dtype).itemsize
