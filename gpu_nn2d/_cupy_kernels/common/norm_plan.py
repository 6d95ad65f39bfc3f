"""Describes a stage, an activation and per-channel tensors to the kernels of batch norm and group norm."""

import enum
from typing import NamedTuple

import torch

from ..._norm_arguments import Epilogue, Saved
from ..._schedule import Buffer

# The values of `Activation` in activation.cuh. PReLU is a leaky ReLU whose slopes are in a tensor.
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


class Stage(enum.IntEnum):
    """The job of one launch, in the order of `Stage` in norm.cuh."""

    REDUCE = 0  # Reduces each tile, and writes partials.
    APPLY = 1  # Writes the output, from the results that a merge has left.
    MERGE_AND_APPLY = 2  # Each block merges the partials that it needs, and then writes the output.
    SINGLE_LAUNCH = 3  # Each block reduces entire channels or groups, and then writes their output.
    NO_REDUCTION = 4  # Writes the output, which needs no reduction.

    @property
    def reduces(self) -> bool:
        return self in (Stage.REDUCE, Stage.SINGLE_LAUNCH)

    @property
    def follows_reduce(self) -> bool:
        """Such a launch takes its tiles in reverse, to start with those that REDUCE has left in L2."""
        return self in (Stage.APPLY, Stage.MERGE_AND_APPLY)


class DerivativeSources(NamedTuple):
    """What a backward kernel reads, besides x, for the activation's derivative."""

    mask: Buffer | None
    extra: Buffer | None
    extra_is_output: bool  # ReLU's, and not the residual


def derivative_sources(saved: Saved[Buffer], epilogue: Epilogue[Buffer]) -> DerivativeSources:
    if saved.passed is None:
        residual = None if epilogue.activation_first else epilogue.residual
        return DerivativeSources(mask=None, extra=residual, extra_is_output=False)
    if saved.passed.dtype is torch.uint8:
        return DerivativeSources(mask=saved.passed, extra=None, extra_is_output=False)
    return DerivativeSources(mask=None, extra=saved.passed, extra_is_output=True)


def activation_code(epilogue: Epilogue[Buffer]) -> int:
    if epilogue.activation not in _ACTIVATIONS:
        raise ValueError(f"the CuPy kernels have no activation {epilogue.activation!r}")
    if (epilogue.activation == "prelu") != (epilogue.slopes is not None):
        raise ValueError(
            f'slopes go with "prelu" and only with it; the activation is {epilogue.activation!r}'
        )
    return _ACTIVATIONS[epilogue.activation]


def vector_stride(vector: Buffer | None) -> int:
    """Torch allows any stride in a vector of one value."""
    return vector.strides[0] if vector is not None and vector.numel > 1 else 0


def have_image_dtype(image: Buffer, *per_channel: Buffer | None) -> bool:
    """Whether the per-channel tensors, all of one dtype, have the image's dtype and not its accumulator's."""
    for tensor in per_channel:
        if tensor is not None:
            return tensor.dtype is image.dtype
    return False
