"""The collectives between the processes that share a batch."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Peers(NamedTuple):
    group: Any
    size: int
    has_data: bool = True  # False: this process runs a dummy pixel, and sends zeros for it

    def all_gather(self, gathered: Tensor, moments: Tensor) -> None:
        """Fill the contiguous `[processes, *moments.shape]`."""
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name
        gather(gathered.flatten(0, 1), moments if self.has_data else moments.zero_(), self.group)

    def all_reduce(self, sums: Tensor) -> None:
        dist.all_reduce(sums if self.has_data else sums.zero_(), group=self.group)

    def total(self, sums: Tensor) -> Tensor:
        """Return the sum over all processes, differentiably."""
        return _Total.apply(sums * self.has_data, self.group)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = sums.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(grad, ctx.group), None


def peers_of(group: Any) -> Peers | None:
    """Return the processes of `group` (None: all of them), or None if this one is alone."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    size = dist.get_world_size(group)
    return Peers(group, size) if size > 1 else None
