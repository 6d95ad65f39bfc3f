"""The layers as modules. Each is a subclass of the `torch.nn` class of the same name.

TorchScript skips the code under `if not torch.jit.is_scripting()`, and compiles the torch ops after it.

A tool that wraps a layer's bound `forward` may keep calling ours after `revert` has changed the layer's
class. So each `forward` first checks that the layer is still ours.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._backends.torch_ops import lrn as _torch_lrn
from ._fusion.deferred import Deferred as _Deferred
from ._fx import leaf_init as _leaf_init
from ._group_norm_module import GroupNormModule as _GroupNormModule
from ._group_norm_module import InstanceNormModule as _InstanceNormModule
from ._keep_options import KeepsLayout as _KeepsLayout
from ._keep_options import TakesKeepDtype as _TakesKeepDtype
from ._norm_module import NormModule as _NormModule
from ._opacus import KnownToOpacus as _KnownToOpacus
from ._ops import cross_entropy as _cross_entropy
from ._ops import lrn as _lrn
from ._ops import pad as _pad
from ._ops import pool as _pool
from ._ops import softmax as _softmax
from ._ops.norm import layers as _norm_layers
from ._sync_conversion import convert_to_sync as _convert_to_sync

__all__ = [
    "AdaptiveAvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CrossEntropyLoss",
    "CrossMapLRN2d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LocalResponseNorm",
    "ReflectionPad2d",
    "ReplicationPad2d",
    "Softmax2d",
    "SyncBatchNorm",
]


class BatchNorm1d(_NormModule, _KnownToOpacus, nn.BatchNorm1d):
    """`nn.BatchNorm1d`, with the keyword arguments of `BatchNorm2d`."""

    if not TYPE_CHECKING:
        __init__ = _leaf_init(nn.BatchNorm1d)


class BatchNorm2d(_NormModule, _KnownToOpacus, nn.BatchNorm2d):
    """`nn.BatchNorm2d` that can also apply the ops that follow it, such as an add and an activation.

    Those are arguments of the call and not of the constructor, because tools that replace a batch norm
    (conv folding, freezing, SyncBatchNorm conversion) would drop them silently.
    """

    if not TYPE_CHECKING:
        __init__ = _leaf_init(nn.BatchNorm2d)


class BatchNorm3d(_NormModule, _KnownToOpacus, nn.BatchNorm3d):
    """`nn.BatchNorm3d`, with the keyword arguments of `BatchNorm2d`."""

    if not TYPE_CHECKING:
        __init__ = _leaf_init(nn.BatchNorm3d)


class SyncBatchNorm(_NormModule, _norm_layers.SyncBatchNormLayer, _KnownToOpacus, nn.SyncBatchNorm):
    """`nn.SyncBatchNorm`, with the keyword arguments of `BatchNorm2d`. It also takes CPU tensors.

    Its collectives differ from stock's, so all the processes of a group must use this class.
    """

    if not TYPE_CHECKING:
        __init__ = _leaf_init(nn.SyncBatchNorm)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace every batch norm with this class, as stock's does. Fused layers stay fused."""
        return _convert_to_sync(module, process_group, ours=SyncBatchNorm)


class GroupNorm(_KeepsLayout, _TakesKeepDtype, _GroupNormModule, nn.GroupNorm):
    """`nn.GroupNorm` that can also apply the add and the activation that follow it, as `BatchNorm2d` can.

    See `gpu_nn2d.functional.group_norm` for `keep_layout` and `keep_dtype`.
    """

    if not TYPE_CHECKING:
        __init__ = _leaf_init(nn.GroupNorm, "keep_layout", "keep_dtype")


class InstanceNorm1d(_KeepsLayout, _InstanceNormModule, _KnownToOpacus, nn.InstanceNorm1d):
    """`nn.InstanceNorm1d`, with `keep_layout` and the keyword arguments of `GroupNorm`'s call."""

    if not TYPE_CHECKING:
        __init__ = _leaf_init(nn.InstanceNorm1d, "keep_layout")


class InstanceNorm2d(_KeepsLayout, _InstanceNormModule, _KnownToOpacus, nn.InstanceNorm2d):
    """`nn.InstanceNorm2d`, with `keep_layout` and the keyword arguments of `GroupNorm`'s call."""

    if not TYPE_CHECKING:
        __init__ = _leaf_init(nn.InstanceNorm2d, "keep_layout")


class InstanceNorm3d(_KeepsLayout, _InstanceNormModule, _KnownToOpacus, nn.InstanceNorm3d):
    """`nn.InstanceNorm3d`, with `keep_layout` and the keyword arguments of `GroupNorm`'s call."""

    if not TYPE_CHECKING:
        __init__ = _leaf_init(nn.InstanceNorm3d, "keep_layout")


class CrossMapLRN2d(_KeepsLayout, nn.CrossMapLRN2d):
    """`nn.CrossMapLRN2d` with its true gradient; see `gpu_nn2d.functional.cross_map_lrn2d`."""

    def __init__(
        self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1, *, keep_layout: bool = False
    ) -> None:
        super().__init__(size, alpha, beta, k, keep_layout=keep_layout)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, CrossMapLRN2d):  # called by a wrapper, after `revert`
                return type(self).forward(self, input)
            return _lrn.cross_map_lrn2d(
                input, self.size, self.alpha, self.beta, self.k, keep_layout=self.keep_layout
            )
        return _torch_lrn.cross_map(input, self.size, float(self.alpha), float(self.beta), float(self.k))


class LocalResponseNorm(_TakesKeepDtype, nn.LocalResponseNorm):
    """`nn.LocalResponseNorm` in one pass each way. With `keep_dtype=True`, autocast does not widen half."""

    def __init__(
        self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *, keep_dtype: bool = False
    ) -> None:
        super().__init__(size, alpha, beta, k, keep_dtype=keep_dtype)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, LocalResponseNorm):  # called by a wrapper, after `revert`
                return type(self).forward(self, input)
            return _lrn.local_response_norm(
                input, self.size, self.alpha, self.beta, self.k, keep_dtype=self.keep_dtype
            )
        y = F.local_response_norm(input, self.size, float(self.alpha), float(self.beta), float(self.k))
        return self._in_kept_dtype(y, input)


class Softmax2d(_KeepsLayout, _TakesKeepDtype, nn.Softmax2d):
    """`nn.Softmax2d`; see `gpu_nn2d.functional.softmax2d` for `keep_layout` and `keep_dtype`."""

    def __init__(self, *, keep_layout: bool = False, keep_dtype: bool = False) -> None:
        super().__init__(keep_layout=keep_layout, keep_dtype=keep_dtype)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, Softmax2d):  # called by a wrapper, after `revert`
                return type(self).forward(self, input)
            return _softmax.softmax2d(input, keep_layout=self.keep_layout, keep_dtype=self.keep_dtype)
        if input.dim() not in (3, 4):
            raise ValueError(f"Softmax2d: expected input to be 3D or 4D, got {input.dim()}D instead")
        return self._in_kept_dtype(F.softmax(input, -3), input)


class ReplicationPad2d(_KeepsLayout, nn.ReplicationPad2d):
    """`nn.ReplicationPad2d`. With `keep_layout=True`, channels_last input gives channels_last output."""

    def __init__(self, padding: int | tuple[int, int, int, int], *, keep_layout: bool = False) -> None:
        super().__init__(padding, keep_layout=keep_layout)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, ReplicationPad2d):  # called by a wrapper, after `revert`
                return type(self).forward(self, input)
            return _pad.replication_pad2d(input, self.padding, keep_layout=self.keep_layout)
        return F.pad(input, self.padding, "replicate")


class ReflectionPad2d(_KeepsLayout, nn.ReflectionPad2d):
    """`nn.ReflectionPad2d`. With `keep_layout=True`, channels_last input gives channels_last output."""

    def __init__(self, padding: int | tuple[int, int, int, int], *, keep_layout: bool = False) -> None:
        super().__init__(padding, keep_layout=keep_layout)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, ReflectionPad2d):  # called by a wrapper, after `revert`
                return type(self).forward(self, input)
            return _pad.reflection_pad2d(input, self.padding, keep_layout=self.keep_layout)
        return F.pad(input, self.padding, "reflect")


class AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    """`nn.AdaptiveAvgPool2d` with a deterministic gradient."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, AdaptiveAvgPool2d):  # called by a wrapper, after `revert`
                return type(self).forward(self, input)
            if not isinstance(input, _Deferred):  # A fused squeeze-excite module passes a stand-in.
                return _pool.adaptive_avg_pool2d(input, self.output_size)
        return F.adaptive_avg_pool2d(input, self.output_size)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`nn.CrossEntropyLoss`, with kernels for a label at each pixel; see `functional.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, CrossEntropyLoss):  # called by a wrapper, after `revert`
                return type(self).forward(self, input, target)
            return _cross_entropy.cross_entropy(
                input,
                target,
                weight=self.weight,
                ignore_index=self.ignore_index,
                reduction=self.reduction,
                label_smoothing=self.label_smoothing,
            )
        return F.cross_entropy(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
