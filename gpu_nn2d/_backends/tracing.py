"""Tells when a call must be made of torch ops, because a tracer or a transform has to see them."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .._schedule import ALIGNMENT, Signature
from .._torch_private import (
    TRACING_MODE_KEYS,
    are_functorch_transforms_active,
    dispatch_mode_count,
    get_tracing_mode,
    has_storage,
    is_jit_tracing,
    saved_tensor_hooks,
)
from .checkpointing import needs_torch_ops

ORDINARY_TYPES = (Tensor, nn.Parameter)
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor's values are just what lies at its address and strides."""
    return (
        type(tensor) in ORDINARY_TYPES
        and has_storage(tensor)  # Sparse tensors have none, nor do those of `vmap` and `torch.func`.
        and not tensor.is_nested
        and not tensor.is_neg()
    )


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is active."""
    return are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether the torch ops of a call are recorded or rewritten, and not just run."""
    return is_compiling() or is_transformed() or is_jit_tracing() or _has_tracing_mode()


def eager_signature(tensor: Tensor) -> Signature | None:
    """Return the signature of an ordinary tensor in a call that nothing traces or transforms, or else None.

    Every pass of every op starts here, so `is_ordinary`, `is_traced` and `signature_of` are inlined.
    """
    if (
        is_compiling()
        or type(tensor) not in ORDINARY_TYPES
        or tensor.is_nested
        or tensor.is_neg()
        or are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_jit_tracing()
        or (dispatch_mode_count() and (_has_tracing_mode() or needs_torch_ops()))
        or (saved_tensor_hooks() and needs_torch_ops())
    ):
        return None
    try:
        aligned = not tensor.data_ptr() % ALIGNMENT
    except RuntimeError:  # It has no storage.
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned


def is_eager(tensor: Tensor) -> bool:
    return eager_signature(tensor) is not None


def _has_tracing_mode() -> bool:
    return any(get_tracing_mode(key) is not None for key in TRACING_MODE_KEYS)


def _is_exporting() -> bool:
    # Under torch 2.11, `torch.compile` takes `is_exporting()` for True. The flag is right, but 2.16 lacks it.
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def is_compiled(tensor: Tensor) -> bool:
    """Whether `torch.compile` is tracing a call that may become one of our registered ops."""
    return (
        torch.compiler.is_dynamo_compiling()
        and not _is_exporting()
        and not is_transformed()
        and type(tensor) in ORDINARY_TYPES
    )
