"""Argument handling that several ops share."""

import numbers
from typing import Any

import torch
from torch import Tensor

from .._backends.choice import backend_for, setting

HALF_DTYPES = (torch.float16, torch.bfloat16)


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"{name} must be a Tensor, not {type(value).__name__}")


def is_integer(value: object) -> bool:
    """Whether this is an int, a NumPy integer or a traced size, and not a bool."""
    return type(value) is int or (
        isinstance(value, (numbers.Integral, torch.SymInt)) and not isinstance(value, bool)
    )


def plain_integer(value: Any) -> Any:
    """Turn a value that `is_integer` accepts into an int. A traced size stays as it is."""
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def autocast_dtype(x: Tensor, eager: bool = True) -> torch.dtype:
    """Return the output dtype of an op that CUDA's autocast runs in float32."""
    dtype = x.dtype
    if dtype not in HALF_DTYPES:
        return dtype
    if x.is_cuda:
        enabled = torch.is_autocast_enabled("cuda")
    else:
        enabled = not x.is_meta and torch.is_autocast_enabled(x.device.type)
        if not enabled and eager and torch.is_autocast_enabled("cuda"):
            enabled = (
                backend_for(x, setting.name).kernels is not None
            )  # Kernels on the CPU stand in for a GPU.
    return torch.float32 if enabled else dtype
