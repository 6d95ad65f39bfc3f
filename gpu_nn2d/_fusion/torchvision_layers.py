"""torchvision's batch norm, made fusable. Pickled models hold this module's name and its class's."""

import torch
from torch import Tensor
from torchvision import ops

from .frozen import Frozen, admit
from .layer import call, stock_forward


class FrozenBatchNorm2d(Frozen, ops.FrozenBatchNorm2d):
    _stock_forward = stock_forward(ops.FrozenBatchNorm2d)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, Frozen):  # called by a wrapper, after `revert`
                return type(self).forward(self, x)
            admitted = admit(self, x)
            if admitted is not None:
                return call(self, admitted)
        return self._stock_forward(x)
