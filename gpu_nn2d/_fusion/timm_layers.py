"""timm's batch norms, made fusable. Pickled models hold this module's name and its classes'."""

from typing import TYPE_CHECKING

import torch
from timm.layers import norm_act
from torch import Tensor, nn

from .._backends.tracing import is_eager
from .._ops.norm.layers import BatchNormLayer, SyncBatchNormLayer
from .adapters import stock_forward
from .events import report_stock
from .forward import Fusable, run_or_defer
from .frozen import Frozen, is_batch_norm_call


def _norm(layer: Fusable, x: Tensor) -> Tensor:
    """The look-ahead starts where this returns, which is in `forward`, just before `drop` and `act`."""
    return run_or_defer(layer, x)


class BatchNormAct2d(Fusable, BatchNormLayer, norm_act.BatchNormAct2d):
    if TYPE_CHECKING:  # TorchScript would take these for attributes
        drop: nn.Module
        act: nn.Module

    _stock_forward = stock_forward(norm_act.BatchNormAct2d)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, Fusable):  # called by a wrapper, after `revert`
                return type(self).forward(self, x)
            # Stock's forward breaks the graph of `torch.compile` when `momentum` is None.
            if (torch.compiler.is_dynamo_compiling() or is_eager(x)) and x.dim() == 4:
                return self.act(self.drop(_norm(self, x)))
            report_stock(self, x, "the call is traced, or its input is a tensor subclass or not 4D")
        return self._stock_forward(x)


class SyncBatchNormAct(Fusable, SyncBatchNormLayer, norm_act.SyncBatchNormAct):
    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(self, Fusable):  # called by a wrapper, after `revert`
            return type(self).forward(self, x)
        if isinstance(x, torch.fx.Proxy) or not (hasattr(self, "drop") and hasattr(self, "act")):
            report_stock(self, x, "the call is traced, or the layer lacks its activation")
            return super().forward(x)
        return self.act(self.drop(_norm(self, x)))


class FrozenBatchNormAct2d(Frozen, norm_act.FrozenBatchNormAct2d):
    if TYPE_CHECKING:  # TorchScript would take these for attributes
        drop: nn.Module
        act: nn.Module

    _stock_forward = stock_forward(norm_act.FrozenBatchNormAct2d)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, Frozen):  # called by a wrapper, after `revert`
                return type(self).forward(self, x)
            if is_batch_norm_call(self, x):
                return self.act(self.drop(_norm(self, x)))
        return self._in_kept_dtype(self._stock_forward(x), x)
