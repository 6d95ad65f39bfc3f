"""Merges backward's partials, and writes the parameters' gradients. `backward.py` has the formulas."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Indices, Mask, Pointer, Tile, Tiles
from ..arguments import MergeSizes
from .partials import locate_merge_region


class Sums(NamedTuple):
    """The fields of backward's partials. Multiplying by `invstd` is left until they have been merged."""

    dz: Tile  # sum(dz)
    dz_centred: Tile  # sum(dz * (x - mean))
    slope: Tile  # the gradient of PReLU's slope. Partials have this field only if that is wanted.


class ParameterGradients(NamedTuple):
    weight: Tile  # sum(dz * xhat)
    bias: Tile  # sum(dz)


@triton.jit
def sums_of(fields: Tiles) -> Sums:
    """Name the two or three fields of a partial."""
    return Sums(fields[0], fields[1], fields[2] if len(fields) == 3 else tl.zeros_like(fields[0]))


@triton.jit
def parameter_gradients(sums: Sums, invstd: Tile) -> ParameterGradients:
    return ParameterGradients(weight=sums.dz_centred * invstd, bias=sums.dz)


@triton.jit
def store_if_wanted(gradient: Pointer, values: Tile, channel: Indices, mask: Mask) -> None:
    if gradient is not None:
        tl.store(gradient + channel, values.to(gradient.dtype.element_ty), mask)


@triton.jit
def store_parameter_gradients(
    grad_weight: Pointer, grad_bias: Pointer, gradients: ParameterGradients, channel: Indices, mask: Mask
) -> None:
    store_if_wanted(grad_weight, gradients.weight, channel, mask)
    store_if_wanted(grad_bias, gradients.bias, channel, mask)


@triton.jit
def merge_sums_kernel(
    partials: Pointer,
    merged: Pointer,
    stats: Pointer,
    means: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    grad_slopes: Pointer,
    SUM_SLOPES: tl.constexpr,
    sizes: MergeSizes,
    TILE: tl.constexpr,
) -> None:
    """A program reads a range of `partials[2, partial_count, C]` of a few channels once, and adds them up.

    With `merged[2, merged_count, C]`, it writes one partial there for each channel. Without, its range is all
    the partials, and it writes whichever are given of the parameters' gradients and `means[2, C]`. The means
    are those of `dz` and of `dz * xhat`. With SUM_SLOPES, `partials` and `merged` have a third field.
    """
    region = locate_merge_region(sizes, TILE)
    channel, channel_mask, channel_count = region.channel, region.channel_mask, region.channel_count
    dz = tiles.zeros(partials, TILE.channels, TILE.partials)
    dz_centred = dz
    slope = dz
    for first in range(region.start, region.stop, TILE.partials):
        partial = first + tl.arange(0, TILE.partials)
        mask = channel_mask[:, None] & (partial < region.stop)[None, :]
        pointers = partials + channel[:, None] + (partial * channel_count)[None, :]
        fields = ()
        for field in tl.static_range(3 if SUM_SLOPES else 2):
            fields += (tl.load(pointers + field * region.partial_count * channel_count, mask, other=0.0),)
        loaded = sums_of(fields)
        dz += loaded.dz
        dz_centred += loaded.dz_centred
        slope += loaded.slope
    sums = Sums(tl.sum(dz, 1), tl.sum(dz_centred, 1), tl.sum(slope, 1))

    if merged is not None:
        for field in tl.static_range(3 if SUM_SLOPES else 2):
            row = field * region.merged_count + region.merged_index
            tl.store(merged + row * channel_count + channel, sums[field], channel_mask)
    else:
        invstd = tl.load(stats + channel_count + channel, channel_mask, other=0.0)
        gradients = parameter_gradients(sums, invstd)
        # This count covers all processes, so that their `means` add up to the means of the joined batch.
        count = tl.load(stats + channel_count + channel_count + channel, channel_mask, other=1.0)
        store_parameter_gradients(grad_weight, grad_bias, gradients, channel=channel, mask=channel_mask)
        store_if_wanted(grad_slopes, sums.slope, channel=channel, mask=channel_mask)
        if means is not None:
            tl.store(means + channel, gradients.bias / count, channel_mask)
            tl.store(means + channel_count + channel, gradients.weight / count, channel_mask)
