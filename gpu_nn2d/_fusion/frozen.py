"""What our subclasses of other libraries' frozen batch norms share."""

from typing import Any

import torch
from torch import Tensor

from .._backends.tracing import is_eager
from .._keep_options import KeepsDtype
from .._norm_arguments import Affine, Epilogue, Running
from .._ops.norm.checked import CheckedNorm
from .._ops.norm.checks import EVAL_ALLOWS_ZERO_EPS
from .._ops.norm.frozen import check_frozen
from .._schedule import Signature, signature_of
from . import saved_tensors
from .events import TRACED, report_stock
from .forward import Fusable, run_or_defer


class Frozen(Fusable, KeepsDtype):
    """A batch norm that is always in eval mode, and whose weight and bias are buffers too."""

    def _epsilon(self: Any) -> float:
        return self.eps

    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        return saved_tensors.run_like_stock(self._check_arguments(input, signature_of(input)), epilogue)

    def _check_arguments(self: Any, input: Tensor, signature: Signature) -> CheckedNorm:
        affine, running = Affine(self.weight, self.bias), Running(self.running_mean, self.running_var)
        return check_frozen(input, signature, affine, running, self._epsilon(), self.keep_dtype)


class PlainFrozen(Frozen):
    """For the layers whose `forward` is the batch norm and nothing more. A subclass sets `_stock_forward`."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, Frozen):  # called by a wrapper, after `revert`
                return type(self).forward(self, x)
            if is_batch_norm_call(self, x):
                return run_or_defer(self, x)
        return self._in_kept_dtype(self._stock_forward(x), x)


def is_batch_norm_call(layer: Any, x: Tensor) -> bool:
    """Whether our batch norm gives what the frozen layer would. Stock's formula broadcasts, so takes more."""
    if not is_eager(x):
        report_stock(layer, x, TRACED)
        return False
    mean, var, weight, bias = layer.running_mean, layer.running_var, layer.weight, layer.bias
    eps = layer._epsilon()
    if x.dim() != 4 or x.shape[1:2] != mean.shape or not x.is_floating_point():
        reason = "the input's shape or dtype does not suit a batch norm"
    elif not (mean.dtype is var.dtype is weight.dtype is bias.dtype):
        reason = "its buffers differ in dtype"
    elif not (mean.shape == var.shape == weight.shape == bias.shape):
        reason = "its buffers differ in shape"
    elif not (x.device == mean.device == var.device == weight.device == bias.device):
        reason = "its buffers are not on the input's device"
    elif mean.requires_grad or var.requires_grad:
        reason = "its statistics require a gradient"
    elif eps < 0 or (eps == 0 and not EVAL_ALLOWS_ZERO_EPS):
        reason = f"this torch's batch norm refuses eps={eps}"
    else:
        return True
    report_stock(layer, x, reason)
    return False
