"""What the frozen batch norms of torchvision and timm share."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._backends.choice import covering, setting, torch_backend
from .._backends.tracing import eager_signature, is_eager
from .._norm_arguments import Affine, Epilogue, Running
from .._ops import batch_norm
from .._ops.batch_norm_checks import EVAL_ALLOWS_ZERO_EPS
from .._schedule import Signature
from . import saved_tensors
from .layer import Fusable, Pending, report_stock
from .obstacles import TRACED


class Frozen(Fusable):
    """`x * scale + shift`, from four buffers and `eps`."""

    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        layer: Any = self
        backend = covering(input, setting.name)
        if backend.kernels is None:  # torch's batch norm would keep the input for backward, and this does not
            torch_backend("batch_norm", backend.reason)
            scale = layer.weight * (layer.running_var + layer.eps).rsqrt()
            z = input * scale[:, None, None] + (layer.bias - layer.running_mean * scale)[:, None, None]
            return batch_norm.finish(z, epilogue)

        # Stock saves only `scale`, so the model may overwrite the input, and DDP's next forward pass
        # overwrites the buffers. What the kernels save must therefore be copies.
        weight, bias = layer.weight, layer.bias
        if input.requires_grad and torch.is_grad_enabled():
            weight = weight.clone()
            if epilogue.activation not in (None, "relu"):
                input, bias = input.clone(), bias.clone()
        described, running = eager_signature(input), Running(layer.running_mean, layer.running_var)
        assert described is not None  # See `admit`.
        norm = batch_norm.check(input, described, Affine(weight, bias), running, False, layer.eps)
        return saved_tensors.complete_like_stock(norm, epilogue)

    def _defer(self, input: Tensor, described: Signature) -> Pending:
        covering(input, setting.name)  # A named backend may refuse. `admit` has checked the rest.
        return functools.partial(self._normalize, input)


def admit(layer: Any, x: Tensor) -> Tensor | None:
    """Return `x` as a batch norm must get it to match the frozen layer, or None if it cannot."""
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
