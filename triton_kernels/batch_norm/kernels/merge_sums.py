"""Merges backward's partials, and writes the parameters' gradients. `backward.py` has the formulas."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Indices, Mask, Pointer, Tile
from ..arguments import MergeSizes
from .partials import locate_merge_region


class Sums(NamedTuple):
    """The fields of backward's partials. Multiplying by `invstd` is left until they have been merged."""

    dz: Tile  # sum(dz)
    dz_centred: Tile  # sum(dz * (x - mean))


class ParameterGradients(NamedTuple):
    weight: Tile  # sum(dz * xhat)
    bias: Tile  # sum(dz)


@triton.jit
def store_parameter_gradients(
    grad_weight: Pointer, grad_bias: Pointer, gradients: ParameterGradients, channel: Indices, mask: Mask
) -> None:
    if grad_weight is not None:
        tl.store(grad_weight + channel, gradients.weight.to(grad_weight.dtype.element_ty), mask)
    if grad_bias is not None:
        tl.store(grad_bias + channel, gradients.bias.to(grad_bias.dtype.element_ty), mask)


@triton.jit
def merge_sums_kernel(
    partials: Pointer,
    merged: Pointer,
    stats: Pointer,
    means: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    sizes: MergeSizes,
    TILE: tl.constexpr,
) -> None:
    """A program reads a range of `partials[2, partial_count, C]` of a few channels once, and adds them up.

    With `merged[2, merged_count, C]`, it writes one partial there for each channel. Without, its range is all
    the partials, and it writes whichever are given of the parameters' gradients and `means[2, C]`. The means
    are those of `dz` and of `dz * xhat`.
    """
    region = locate_merge_region(sizes, TILE)
    channel, channel_mask, channel_count = region.channel, region.channel_mask, region.channel_count
    dz = tiles.zeros(partials, TILE.channels, TILE.partials)
    dz_centred = dz
    for first in range(region.start, region.stop, TILE.partials):
        partial = first + tl.arange(0, TILE.partials)
        mask = channel_mask[:, None] & (partial < region.stop)[None, :]
        pointers = partials + channel[:, None] + (partial * channel_count)[None, :]
        loaded = Sums(
            dz=tl.load(pointers, mask, other=0.0),
            dz_centred=tl.load(pointers + region.partial_count * channel_count, mask, other=0.0),
        )
        dz += loaded.dz
        dz_centred += loaded.dz_centred
    sums = Sums(tl.sum(dz, 1), tl.sum(dz_centred, 1))

    if merged is not None:
        index = region.merged_index
        tl.store(merged + index * channel_count + channel, sums.dz, channel_mask)
        tl.store(
            merged + (region.merged_count + index) * channel_count + channel, sums.dz_centred, channel_mask
        )
    else:
        invstd = tl.load(stats + channel_count + channel, channel_mask, other=0.0)
        gradients = ParameterGradients(weight=sums.dz_centred * invstd, bias=sums.dz)
        # This count covers all processes, so that their `means` add up to the means of the joined batch.
        count = tl.load(stats + channel_count + channel_count + channel, channel_mask, other=1.0)
        store_parameter_gradients(grad_weight, grad_bias, gradients, channel=channel, mask=channel_mask)
        if means is not None:
            tl.store(means + channel, gradients.bias / count, channel_mask)
            tl.store(means + channel_count + channel, gradients.weight / count, channel_mask)
