"""Loads the values that a plane's elements share."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer, Tile
from ...batch_norm.kernels.factors import Factors, load_factors
from ...planes.strip import Planes, PlaneStrip

# These may be slices of one flat buffer. Their alignment gains nothing, so it must not select a variant.
ANY_ALIGNMENT = ["weight", "bias", "running_mean", "running_var", "image_scale"]


class NormTensors(NamedTuple):
    stats: Pointer
    weight: Pointer
    bias: Pointer


class GateTensors(NamedTuple):
    gate: Pointer
    image_scale: Pointer
    image_scale_stride: Int  # encoded


class GatedFactors(NamedTuple):
    """Batch norm's `Factors`, and the gate's."""

    mean: Tile
    scale: Tile
    shift: Tile
    image_scale: Tile
    factor: Tile  # gate * image_scale


@triton.jit
def load_per_plane(pointer: Pointer, planes: Planes) -> Tile:
    return tiles.to_accumulator(tl.load(pointer + planes.number, planes.exists, other=0.0))


@triton.jit
def load_norm_factors(norm: NormTensors, strip: PlaneStrip, planes: Planes) -> Factors:
    mean = tl.load(norm.stats + planes.channel)
    invstd = tl.load(norm.stats + strip.channel_count + planes.channel)
    return load_factors(norm.weight, norm.bias, planes.channel, mean=mean, invstd=invstd)


@triton.jit
def load_gated_factors(
    norm: NormTensors, gating: GateTensors, strip: PlaneStrip, planes: Planes, TILE: tl.constexpr
) -> GatedFactors:
    """An absent gate or image scale counts as 1."""
    mean, scale, shift = load_norm_factors(norm, strip, planes)
    image_scale = tl.full(mean.shape, 1, mean.dtype)
    if gating.image_scale is not None:
        offsets = planes.image * unspecialized.decode_int(gating.image_scale_stride, TILE.int64_offsets)
        image_scale = tl.load(gating.image_scale + offsets, planes.exists, other=0.0).to(mean.dtype)
    factor = image_scale if gating.gate is None else image_scale * load_per_plane(gating.gate, planes)
    return GatedFactors(mean, scale, shift, image_scale, factor)
