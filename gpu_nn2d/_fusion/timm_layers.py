"""timm's norms, made fusable. Pickled models hold this module's name and its classes'."""

from typing import TYPE_CHECKING, Any

import torch
from timm.layers import norm, norm_act
from torch import Tensor, nn

from .._backends.tracing import is_eager
from .._keep_options import KeepsLayout, TakesKeepDtype
from .._ops.norm.group import GroupArguments
from .._ops.norm.layers import BatchNormLayer, GroupNormLayer, SyncBatchNormLayer
from .adapters import stock_forward
from .events import TRACED, report_stock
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


class _GroupNorm(KeepsLayout, TakesKeepDtype, Fusable, GroupNormLayer):
    """Under autocast, a layer built with timm's `fast_norm` option runs in half, as with `keep_dtype`."""

    if TYPE_CHECKING:

        def _stock_forward(self, x: Tensor) -> Tensor: ...

    def _group_arguments(self: Any) -> GroupArguments:
        arguments = GroupNormLayer._group_arguments(self)
        arguments.keep_dtype = self.keep_dtype or _is_fast(self)
        return arguments

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, _GroupNorm):  # called by a wrapper, after `revert`
                return type(self).forward(self, x)
            if _is_group_norm_call(self, x):
                return run_or_defer(self, x)
            if _is_fast(self):  # Its result may be narrower than x, which `keep_dtype` must not undo.
                return self._stock_forward(x)
        return self._in_kept_dtype(self._stock_forward(x), x)


class _GroupNormAct(_GroupNorm):
    if TYPE_CHECKING:  # TorchScript would take these for attributes
        drop: nn.Module
        act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, _GroupNormAct):  # called by a wrapper, after `revert`
                return type(self).forward(self, x)
            if _is_group_norm_call(self, x):
                return self.act(self.drop(_norm(self, x)))
            if _is_fast(self):  # as above
                return self._stock_forward(x)
        return self._in_kept_dtype(self._stock_forward(x), x)


def _is_fast(layer: nn.Module) -> bool:
    """Older versions of timm spell the attribute without its underscore."""
    state = layer.__dict__
    return bool(state.get("_fast_norm") or state.get("fast_norm"))


def _is_group_norm_call(layer: Any, x: Tensor) -> bool:
    """Whether our group norm gives what timm's code would."""
    if not is_eager(x):
        report_stock(layer, x, TRACED)
        return False
    device = x.device.type
    if _is_fast(layer) and torch.is_autocast_enabled(device) and x.dtype != torch.get_autocast_dtype(device):
        report_stock(layer, x, "timm's fast_norm casts this input to half")
        return False
    return True


class GroupNorm(_GroupNorm, norm.GroupNorm):
    _stock_forward = stock_forward(norm.GroupNorm)


class GroupNorm1(_GroupNorm, norm.GroupNorm1):
    _stock_forward = stock_forward(norm.GroupNorm1)


class GroupNormAct(_GroupNormAct, norm_act.GroupNormAct):
    _stock_forward = stock_forward(norm_act.GroupNormAct)


class GroupNorm1Act(_GroupNormAct, norm_act.GroupNorm1Act):
    _stock_forward = stock_forward(norm_act.GroupNorm1Act)
