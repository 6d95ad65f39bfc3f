"""What the frozen batch norms of torchvision and timm share."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._backends.choice import backend_for, record_torch_fallback, setting
from .._backends.tracing import eager_signature, is_eager
from .._norm_arguments import Affine, Epilogue, Running
from .._ops.batch_norm.checks import EVAL_ALLOWS_ZERO_EPS
from .._ops.batch_norm.forward import apply_unfused, check
from .._schedule import Signature
from . import saved_tensors
from .events import TRACED, report_stock
from .forward import Fusable, PendingNorm


class Frozen(Fusable):
    """A batch norm that is always in eval mode, and whose weight and bias are buffers too."""

    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        layer: Any = self
        backend = backend_for(input, setting.name)
        if backend.kernels is None:  # Unlike `F.batch_norm`, this formula does not save the input.
            record_torch_fallback("batch_norm", backend.reason)
            scale = layer.weight * (layer.running_var + layer.eps).rsqrt()
            z = input * scale[:, None, None] + (layer.bias - layer.running_mean * scale)[:, None, None]
            return apply_unfused(z, epilogue)

        # Stock saves only `scale`, so the model may overwrite the input, and DDP's next forward pass
        # overwrites the buffers. What the kernels save must therefore be copies.
        weight, bias = layer.weight, layer.bias
        if input.requires_grad and torch.is_grad_enabled():
            weight = weight.clone()
            if epilogue.activation not in (None, "relu"):
                input, bias = input.clone(), bias.clone()
        signature, running = eager_signature(input), Running(layer.running_mean, layer.running_var)
        assert signature is not None  # See `as_batch_norm_input`.
        norm = check(input, signature, Affine(weight, bias), running, training=False, eps=layer.eps)
        return saved_tensors.run_like_stock(norm, epilogue)

    def _defer(self, input: Tensor, signature: Signature) -> PendingNorm:
        backend_for(input, setting.name)  # It may raise. `as_batch_norm_input` has checked the rest.
        return functools.partial(self._normalize, input)


def as_batch_norm_input(layer: Any, x: Tensor) -> Tensor | None:
    """Return `x` in the dtype with which our batch norm matches the frozen layer, or None if it cannot."""
    if not is_eager(x):
        report_stock(layer, x, TRACED)
        return None
    mean, var, weight, bias = layer.running_mean, layer.running_var, layer.weight, layer.bias
    if x.dim() != 4 or x.shape[1:2] != mean.shape or torch.promote_types(x.dtype, mean.dtype) != mean.dtype:
        reason = "the input's shape or dtype does not suit a batch norm"
    elif not (mean.dtype is var.dtype is weight.dtype is bias.dtype):
        reason = "its buffers differ in dtype"
    elif not (mean.shape == var.shape == weight.shape == bias.shape):
        reason = "its buffers differ in shape"
    elif not (x.device == mean.device == var.device == weight.device == bias.device):
        reason = "its buffers are not on the input's device"
    elif mean.requires_grad or var.requires_grad:
        reason = "its statistics require a gradient"
    elif layer.eps < 0 or (layer.eps == 0 and not EVAL_ALLOWS_ZERO_EPS):
        reason = f"this torch's batch norm refuses eps={layer.eps}"
    else:
        # Unlike a batch norm, these layers give float32 for half input.
        return x if x.dtype is mean.dtype else x.to(mean.dtype)
    report_stock(layer, x, reason)
    return None
