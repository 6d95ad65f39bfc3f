"""Argument handling that several ops share."""

import numbers

import torch
from torch import Tensor

from .._backends.choice import Backend

HALF_DTYPES = (torch.float16, torch.bfloat16)


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"{name} must be a Tensor, not {type(value).__name__}")


def is_integer(value: object) -> bool:
    """Whether this is an int, a NumPy integer or a traced size, and not a bool."""
    return type(value) is int or (
        isinstance(value, (numbers.Integral, torch.SymInt)) and not isinstance(value, bool)
    )


def needs_grad(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def autocast_dtype(x: Tensor, backend: Backend | None = None) -> torch.dtype:
    """Return the output dtype of an op that CUDA's autocast runs in float32.

    Kernels that run on CPU tensors stand in for a GPU, so they also follow CUDA's switch.
    """
    if x.dtype not in HALF_DTYPES:
        return x.dtype
    device_type = "cuda" if x.is_cuda else x.device.type
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    if not enabled and backend is not None and backend.kernels is not None:
        enabled = torch.is_autocast_enabled("cuda")
    return torch.float32 if enabled else x.dtype
