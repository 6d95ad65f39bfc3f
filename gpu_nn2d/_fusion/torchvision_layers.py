"""torchvision's batch norm, made fusable. Pickled models hold this module's name and its class's."""

from torchvision import ops

from .adapters import stock_forward
from .frozen import PlainFrozen


class FrozenBatchNorm2d(PlainFrozen, ops.FrozenBatchNorm2d):
    _stock_forward = stock_forward(ops.FrozenBatchNorm2d)
