"""The second half of a norm's call (see `checked.py`): it runs the norm with an epilogue.

A new field of `Epilogue` must also go into the key in `run_checked`.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..._backends.log import record
from ..._backends.torch_ops import batch_norm as torch_ops
from ..._norm_arguments import Epilogue
from ..._schedule import accumulator
from .autograd import apply_norm, running_fields
from .checked import CheckedNorm, tensor_key
from .checks import check_epilogue, is_image_scale, is_like

_MAX_EPILOGUES = 32  # for one `PreparedNorm`. A LeakyReLU's slope may change at every training step.


def run_checked(
    norm: CheckedNorm, epilogue: Epilogue[Tensor], apply: Callable[..., Tensor] = apply_norm
) -> Tensor:
    """Run the norm. `apply` is the `autograd.Function` to use if a gradient is needed."""
    prepared, x, affine = norm.prepared, norm.x, norm.affine
    residual, slopes, scale = epilogue.residual, epilogue.slopes, epilogue.image_scale
    key = (
        tensor_key(residual),
        epilogue.activation,
        epilogue.slope,
        None if slopes is None and scale is None else (tensor_key(slopes), tensor_key(scale)),
        epilogue.activation_first,
        torch.is_grad_enabled(),
    )
    call = prepared.calls.get(key)
    if call is None:
        check_epilogue(x, epilogue)
        if prepared.prepare is None:
            assert prepared.run_on_torch is not None
            record(prepared.op, prepared.backend)
            return apply_unfused(prepared.run_on_torch(norm), epilogue)
        if not kernels_take(norm, epilogue):
            return apply_unfused(run_checked(norm, Epilogue(), apply), epilogue)
        call = remember(prepared.calls, key, prepared.prepare(norm, epilogue))
    record(prepared.op, prepared.backend)
    weight, bias = affine.weight, affine.bias
    if call.differentiable:  # Autograd looks for tensors only among the direct arguments, not in groups.
        return apply(x, residual, weight, bias, slopes, scale, norm.running, norm.peers, call)
    return call.forward(x, residual, weight, bias, slopes, scale, *running_fields(norm.running), norm.peers)


def remember(calls: dict[Hashable, Any], key: Hashable, call: Any) -> Any:
    """Store a prepared call, and return it."""
    if len(calls) >= _MAX_EPILOGUES:
        calls.clear()
    calls[key] = call
    return call


def kernels_take(norm: CheckedNorm, epilogue: Epilogue[Tensor]) -> bool:
    """Whether the epilogue's tensors are as the `Kernels` protocol wants them."""
    x, dtype = norm.x, norm.dtype
    return (
        (epilogue.residual is None or is_like(epilogue.residual, (x.shape,), dtype, x))
        and (epilogue.image_scale is None or is_image_scale(epilogue.image_scale, dtype, x))
        and (epilogue.slopes is None or kernels_take_slopes(norm, epilogue.slopes))
    )


def kernels_take_slopes(norm: CheckedNorm, slopes: Tensor) -> bool:
    x = norm.x
    others = norm.running.mean, norm.affine.weight, norm.affine.bias
    # Per-channel tensors share one dtype. An instance norm often has none but the slopes.
    alone = slopes.dtype if slopes.dtype is accumulator(x.dtype) else x.dtype
    dtype = next((tensor.dtype for tensor in others if tensor is not None), alone)
    needs_gradient = slopes.requires_grad and torch.is_grad_enabled()
    return (
        is_like(slopes, (x.shape[1:2], (1,)), dtype, x)
        and slopes.is_contiguous()
        and not (needs_gradient and norm.prepared.is_frozen and norm.dtype is not x.dtype)
    )


def apply_unfused(z: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
    """Apply the epilogue to a norm's result, as torch ops."""
    return torch_ops.apply_epilogue(
        z,
        residual=epilogue.residual,
        activation=epilogue.activation,
        slope=epilogue.slope,
        slopes=epilogue.slopes,
        image_scale=epilogue.image_scale,
        activation_first=epilogue.activation_first,
    )
