"""torchvision's batch norm, made fusable. Pickled models hold this module's name and its class's."""

import torch
from torch import Tensor
from torchvision import ops

from .adapters import stock_forward
from .forward import run_or_defer
from .frozen import Frozen, as_batch_norm_input


class FrozenBatchNorm2d(Frozen, ops.FrozenBatchNorm2d):
    _stock_forward = stock_forward(ops.FrozenBatchNorm2d)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, Frozen):  # called by a wrapper, after `revert`
                return type(self).forward(self, x)
            norm_input = as_batch_norm_input(self, x)
            if norm_input is not None:
                return run_or_defer(self, norm_input)
        return self._stock_forward(x)
