"""Loads the values that a plane's elements share: its group's statistics, and its channel's parameters."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer, Tile, Tiles
from ...batch_norm.kernels.factors import load_factors
from ...division import divide
from ...planes.strip import Planes
from .groups import Grouping

# These may be slices of one flat buffer. Their alignment gains nothing, so it must not select a variant.
ANY_ALIGNMENT = ["weight", "bias", "slopes", "running_mean", "running_var"]


class Parameters(NamedTuple):
    weight: Pointer
    bias: Pointer
    slopes: Pointer  # PReLU's
    slope_stride: Int  # encoded. It is 0 if one slope serves all channels.


class PlaneFactors(NamedTuple):
    """The norm is `(x - mean) * scale + shift`."""

    mean: Tile
    scale: Tile
    shift: Tile
    slope: Tile  # only for PReLU


@triton.jit
def load_per_group(table: Pointer, planes: Planes, grouping: Grouping) -> Tiles:
    """Load both fields of `table[2, group]`, for each plane."""
    pointers = table + divide(planes.number, grouping.size).quotient
    first = tl.load(pointers, planes.exists, other=0.0)
    return first, tl.load(pointers + grouping.count, planes.exists, other=0.0)


@triton.jit
def plane_factors(parameters: Parameters, planes: Planes, mean: Tile, invstd: Tile) -> PlaneFactors:
    factors = load_factors(parameters.weight, parameters.bias, planes.channel, mean=mean, invstd=invstd)
    if parameters.slopes is None:
        slope = tl.zeros_like(mean)
    else:
        offsets = planes.channel * unspecialized.decode_int(parameters.slope_stride, INT64=False)
        slope = tiles.to_accumulator(tl.load(parameters.slopes + offsets))
    return PlaneFactors(factors.mean, factors.scale, factors.shift, slope)
