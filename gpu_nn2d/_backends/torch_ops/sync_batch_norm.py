"""The forward pass of synchronised batch norm as torch ops.

Stock's SyncBatchNorm refuses CPU tensors, and its collectives differ from the kernels'. With this, a
process on the torch backend can share a group with processes that run kernels.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._norm_arguments import Affine, Running
from ..._torch_private import without_version_bumps
from .batch_norm import along_channels, other_axes
from .precision import to_accumulator


def forward(
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    eps: float,
    all_gather: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """Return the normalised input and the statistics, both in the accumulator dtype."""
    x = to_accumulator(x)
    sample = x[0].reshape(x.shape[1], -1)[:, 0]  # Shifted by its own value, a constant channel stays exact.
    var, offset = torch.var_mean(x - along_channels(sample, x), other_axes(x), correction=0)
    size = x.numel() // x.shape[1]
    count, mean, m2 = _join(
        all_gather(torch.stack([torch.full_like(var, size), sample + offset, var * size]))
    )
    stats = torch.stack([mean, torch.rsqrt(m2 / count + eps), count]).to(x.dtype)

    rate: Tensor | float = float(running.momentum or 0.0)
    with without_version_bumps():
        if running.counter is not None:
            running.counter.add_(1)
            rate = 1 / running.counter.double() if running.momentum is None else rate
        for average, batch in ((running.mean, mean), (running.var, m2 / (count - 1))):
            if average is not None:
                blended = ((1 - rate) * average.double() + rate * batch).to(to_accumulator(average).dtype)
                average.copy_(torch.where(count > 1, blended, average))

    scale = stats[1] if affine.weight is None else stats[1] * affine.weight
    z = (x - along_channels(stats[0], x)) * along_channels(scale, x)
    return z if affine.bias is None else z + along_channels(affine.bias, x), stats


def _join(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Merge `[processes, 3, C]` counts, means and sums of squared deviations."""
    counts, means, m2s = moments.double().unbind(1)
    count = counts.sum(0)
    centre = torch.where(counts > 0, means, -torch.inf).amax(0)
    mean = centre + (counts * (means - centre)).sum(0) / count
    return count, mean, (m2s + counts * (means - mean).square()).sum(0)
