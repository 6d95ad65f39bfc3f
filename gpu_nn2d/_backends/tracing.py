"""Tells when a call must be made of torch ops, because a tracer or a transform has to see them."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

ORDINARY_TYPES = (Tensor, nn.Parameter)
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_TRACING_MODES = (
    torch._C._TorchDispatchModeKey.FAKE,
    torch._C._TorchDispatchModeKey.PROXY,
    torch._C._TorchDispatchModeKey.FUNCTIONAL,
)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor's values are just what lies at its address and strides."""
    return (
        type(tensor) in ORDINARY_TYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not tensor.is_neg()
    )


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor in an ordinary call, which nothing traces or transforms."""
    return not (
        torch.compiler.is_compiling()
        or not is_ordinary(tensor)
        or is_transformed()
        or torch._C._is_tracing()
        or (
            torch._C._len_torch_dispatch_stack()
            and any(torch._C._get_dispatch_mode(mode) is not None for mode in _TRACING_MODES)
        )
    )


def is_plain_backward(grad_output: Tensor) -> bool:
    """Whether a backward pass may use kernels: it builds no graph, and is neither traced nor batched."""
    return (
        not torch.is_grad_enabled()
        and is_eager(grad_output)
        and torch._C._has_storage(grad_output)  # `is_grads_batched=True` passes tensors with none
        and not grad_output._is_zerotensor()
    )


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
