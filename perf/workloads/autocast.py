"""Runs a workload's layer under CUDA's autocast, or as if it were where its tensors are not on a GPU.

Autocast sends group norm and the loss to float32 whichever half dtype it is given, so none is named here.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..common import like_cuda


def under_autocast(function: Callable[..., Tensor], is_stock: bool) -> Callable[..., Tensor]:
    """Return `function`, wrapped so that each call runs under autocast."""

    def call(x: Tensor, *others: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cuda"):  # The caller has entered it once, for many calls.
            return function(x, *others)
        if is_stock and x.is_cpu:  # Stock's CPU kernels do not follow CUDA's rules, as ours do.
            return function(x.float(), *others)
        with torch.autocast("cuda") if x.is_cuda else like_cuda.autocast():
            return function(x, *others)

    return call
