"""Describes an `Epilogue` to the kernels. `kernels/epilogue.cuh` explains how they run it."""

from ..._norm_arguments import Epilogue
from ..._schedule import Buffer, accumulator
from ..planning import Divisor, ImageBatch
from .structs import EpiloguePlan
from .tiling import Tiling

# The values of `Activation` in kernels/activation.cuh. PReLU is a leaky ReLU whose slopes are in a tensor.
_ACTIVATIONS = {
    None: 0,
    "relu": 1,
    "relu6": 2,
    "leaky_relu": 3,
    "prelu": 3,
    "hardswish": 4,
    "silu": 5,
    "gelu_tanh": 6,
    "gelu": 7,
    "mish": 8,
}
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
    if epilogue.activation not in _ACTIVATIONS:
        raise ValueError(f"the CuPy kernels have no activation {epilogue.activation!r}")
    if (epilogue.activation == "prelu") != (epilogue.slopes is not None):
        raise ValueError(
            f'slopes go with "prelu" and only with it; the activation is {epilogue.activation!r}'
        )
    image_size = dense.channels * dense.plane_size
    return EpiloguePlan(
        activation=_ACTIVATIONS[epilogue.activation],
        activation_first=epilogue.activation_first,
        slope_stride=_stride(epilogue.slopes),
        scale_stride=_stride(epilogue.image_scale),
        slopes_offset=slopes_offset,
        image_size=Divisor.of(image_size),
        capped_image_size=Divisor.of(min(image_size, _IMAGE_SIZE_CAP)),
    )


def slopes_bytes(plan: EpiloguePlan, dense: ImageBatch, tiling: Tiling) -> int:
    """Return the shared memory that `Slopes` takes in a block of an extended kernel."""
    if plan.activation != _ACTIVATIONS["leaky_relu"]:
        return 0
    return tiling.block * tiling.traversal.thread_channels * accumulator(dense.dtype).itemsize


def _stride(vector: Buffer | None) -> int:
    """Torch allows any stride in a vector of one value."""
    return vector.strides[0] if vector is not None and vector.numel > 1 else 0
