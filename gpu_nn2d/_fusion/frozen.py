"""What the frozen batch norms of torchvision and timm share."""

from typing import Any

import torch
from torch import Tensor

from .._backends.choice import covering, setting, torch_backend
from .._backends.tracing import is_eager
from .._norm_arguments import Affine, Epilogue, Running
from .._ops import batch_norm
from .._ops.batch_norm_checks import EVAL_ALLOWS_ZERO_EPS
from .layer import Fusable, report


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
        affine, running = Affine(layer.weight, layer.bias), Running(layer.running_mean, layer.running_var)
        return batch_norm.run(input, affine, running, epilogue, training=False, eps=layer.eps)


def admit(layer: Any, x: Tensor) -> Tensor | None:
    """Return `x` as a batch norm must get it to match the frozen layer, or None if it cannot."""
    if not is_eager(x):
        return None
    mean, var = layer.running_mean, layer.running_var
    if x.dim() != 4 or x.shape[1:2] != mean.shape or torch.promote_types(x.dtype, mean.dtype) != mean.dtype:
        reason = "the input's shape or dtype does not suit a batch norm"
    elif not (mean.dtype is var.dtype is layer.weight.dtype is layer.bias.dtype):
        reason = "its buffers differ in dtype"
    elif mean.requires_grad or var.requires_grad:
        reason = "its statistics require a gradient"
    elif layer.eps < 0 or (layer.eps == 0 and not EVAL_ALLOWS_ZERO_EPS):
        reason = f"this torch's batch norm refuses eps={layer.eps}"
    else:
        # Unlike a batch norm, these layers give float32 for half input.
        return x if x.dtype is mean.dtype else x.to(mean.dtype)
    report(layer, x, None, None, reason)
    return None
