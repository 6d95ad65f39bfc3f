"""Checks a norm's arguments before anything is launched or updated."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from ..._backends.tracing import is_ordinary
from ..._norm_arguments import Affine, Epilogue, Running
from ..arguments import HALF_DTYPES, check_tensor

EVAL_ALLOWS_ZERO_EPS = torch.__version__ >= "2.12.0.dev0"  # compared as versions
_PER_CHANNEL_NAMES = ("running_mean", "running_var", "weight", "bias")


def check_arguments(
    x: Tensor, affine: Affine[Tensor], running: Running[Tensor], training: bool, eps: float
) -> str:
    """Raise on a bad argument. Return why no kernel takes these valid ones, or "" if one does."""
    if x.dim() < 2:
        if not x.numel():
            return "the input is empty"
        raise RuntimeError(f"input must have a channel dimension, but has shape {tuple(x.shape)}")
    check_scalars(training, running.momentum, eps)
    if training:
        _check_batch_size(x.shape)
    return check_per_channel(x, affine, running, training)


def check_types(momentum: float | None, eps: float) -> None:
    if not isinstance(eps, (float, numbers.Real, Tensor)):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if momentum is not None and not isinstance(momentum, (float, numbers.Real, Tensor)):
        raise TypeError(f"momentum must be a number, not {type(momentum).__name__}")


def check_scalars(training: bool, momentum: float | None, eps: float) -> None:
    check_types(momentum, eps)
    if eps <= 0:
        if training or not EVAL_ALLOWS_ZERO_EPS:
            raise ValueError(f"batch_norm eps must be positive, but got {eps}")
        if eps < 0:
            raise ValueError(f"batch_norm eps must be non-negative, but got {eps}")


def _check_batch_size(shape: torch.Size) -> None:
    if shape[0] == 1 and math.prod(shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")


def check_per_channel(x: Tensor, affine: Affine[Tensor], running: Running[Tensor], training: bool) -> str:
    """Check the parameters and the running statistics. Return why no kernel takes them, or ""."""
    running_mean, running_var = running.mean, running.var
    tensors = running_mean, running_var, affine.weight, affine.bias
    if running_mean is None or running_var is None:
        if not training:
            missing = "running_mean" if running_mean is None else "running_var"
            raise RuntimeError(f"{missing} must be defined in evaluation mode")
        if running_mean is not running_var:
            raise ValueError("running_mean and running_var must either both be None or neither be None")

    shape, device = x.shape[1:2], x.device
    dtype = None
    reason = ""
    for name, tensor in zip(_PER_CHANNEL_NAMES, tensors, strict=True):
        if tensor is None:
            continue
        if not (is_ordinary(tensor) and tensor.shape == shape and tensor.is_contiguous()):
            check_tensor(tensor, name)
            if tensor.numel() != shape[0]:
                raise RuntimeError(f"{name} should contain {shape[0]} elements not {tensor.numel()}")
            reason = f"{name} is not an ordinary contiguous vector"
        if tensor.device != device:
            raise RuntimeError(f"{name} is on {tensor.device}, but input is on {device}")
        if dtype is None:
            dtype = tensor.dtype
        elif tensor.dtype != dtype:
            reason = "the parameters and buffers differ in dtype"

    if dtype not in (None, x.dtype) and not (dtype == torch.float32 and x.dtype in HALF_DTYPES):
        return f"no kernel for {dtype} parameters with {x.dtype} input"
    if running_mean is not None and running_var is not None:  # noqa: SIM102
        if running_mean.requires_grad or running_var.requires_grad:
            return "the running statistics require a gradient"
    return reason or _check_counter(x, running.counter)


def _check_counter(x: Tensor, counter: Tensor | None) -> str:
    """Return why no kernel takes this `num_batches_tracked`, or ""."""
    if counter is None or (
        is_ordinary(counter)
        and counter.dtype is torch.int64
        and counter.numel() == 1
        and counter.device == x.device
    ):
        return ""
    return "num_batches_tracked is not one int64 on the input's device"


def check_epilogue(x: Tensor, epilogue: Epilogue[Tensor]) -> None:
    """Raise unless the epilogue can be applied to a tensor like `x`, if only by torch ops."""
    for name, operand in (("residual", epilogue.residual), ("scale", epilogue.image_scale)):
        if operand is not None:
            _check_operand(x, operand, name)
    slopes = epilogue.slopes
    if slopes is not None:
        if slopes.dim() > 1 or slopes.numel() not in (1, *x.shape[1:2]):
            raise RuntimeError(
                f"PReLU's weight must hold one slope, or one for each channel of the {tuple(x.shape)} input, "
                f"but has shape {tuple(slopes.shape)}"
            )
        if slopes.device != x.device:
            raise RuntimeError(f"PReLU's weight is on {slopes.device}, but input is on {x.device}")


def _check_operand(x: Tensor, operand: Tensor, name: str) -> None:
    check_tensor(operand, name)
    if operand.device != x.device and not (operand.is_cpu and operand.dim() == 0):
        raise RuntimeError(f"{name} is on {operand.device}, but input is on {x.device}")
    if not _broadcasts(x.shape, operand.shape):
        raise RuntimeError(
            f"{name} of shape {tuple(operand.shape)} does not broadcast with input of shape {tuple(x.shape)}"
        )


def _broadcasts(shape: torch.Size, other: torch.Size) -> bool:
    if shape == other:
        return True
    return all(size == its or 1 in (size, its) for size, its in zip(shape[::-1], other[::-1], strict=False))


def is_like(tensor: object, shapes: tuple[tuple[int, ...], ...], dtype: torch.dtype, x: Tensor) -> bool:
    """Whether this is an ordinary tensor on x's device, with that dtype and one of those shapes."""
    candidate: Any = tensor
    return (
        is_ordinary(candidate)
        and candidate.shape in shapes
        and candidate.dtype is dtype
        and candidate.device == x.device
    )


def is_image_scale(scale: Any, dtype: torch.dtype, x: Tensor) -> bool:
    """Whether kernels can multiply by this: a constant for each image, or one for all, of this dtype."""
    ones = (1,) * (x.dim() - 1)
    shapes = (x.shape[0], *ones), (1, *ones), ()
    return is_like(scale, shapes, dtype, x) and not (scale.requires_grad and torch.is_grad_enabled())
