"""Fast, deterministic drop-ins for PyTorch's memory-bound 2D layers."""

from . import functional, reference
from ._backends.choice import use_backend
from ._convert import convert, fuse, revert
from ._explain import explain
from ._fusion.declared_layers import declare_frozen_batch_norm
from .modules import (
    AdaptiveAvgPool2d,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    CrossEntropyLoss,
    CrossMapLRN2d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LocalResponseNorm,
    ReflectionPad2d,
    ReplicationPad2d,
    Softmax2d,
    SyncBatchNorm,
)

__version__ = "0.1.0"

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
    "convert",
    "declare_frozen_batch_norm",
    "explain",
    "functional",
    "fuse",
    "reference",
    "revert",
    "use_backend",
]
