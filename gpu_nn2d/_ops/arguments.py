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


def is_autocast(x: Tensor, eager: bool = True) -> bool:
    """Whether autocast is on for x's device. Kernels on the CPU stand in for a GPU, and obey CUDA's too."""
    if x.is_cuda:
        return torch.is_autocast_enabled("cuda")
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return True
    return eager and torch.is_autocast_enabled("cuda") and backend_for(x, setting.name).kernels is not None


def autocast_dtype(x: Tensor, eager: bool = True) -> torch.dtype:
    """Return the output dtype of an op that CUDA's autocast runs in float32."""
    return torch.float32 if x.dtype in HALF_DTYPES and is_autocast(x, eager) else x.dtype
