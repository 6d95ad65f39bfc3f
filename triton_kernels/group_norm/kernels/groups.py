"""Finds each plane's group and, where a strip holds whole groups, merges their planes.

With 3 channels in a group, a tile of 8 planes holds 2 groups. The sums of its planes are spread over a
`[groups, planes]` table, whose rows are then added up:

    plane      0  1  2  3  4  5  6  7
    group 0    a  b  c  .  .  .  .  .
    group 1    .  .  .  d  e  f  .  .

GROUPS is the number of rows, which may be more than the strip needs. An instance norm has nothing to merge.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import unspecialized
from ...annotations import Fields, Float, Indices, Int, Mask, Pointer, Tile, Tiles
from ...batch_norm.kernels.merge_moments import combine
from ...batch_norm.kernels.statistics import Moments, inverse_std, statistics_of
from ...division import Divisor, divide
from ...planes.strip import PlaneStrip


class GroupSizes(NamedTuple):
    group_count: Int  # in the whole batch
    strip_planes: Int  # only for a single launch
    partial_count: Int  # of each group, only for a sweep that merges them


class Grouping(NamedTuple):
    """The decoded `GroupSizes`, and the planes in a group."""

    count: Int
    strip_planes: Int
    partial_count: Int
    size: Divisor


@triton.jit
def decode_grouping(sizes: GroupSizes, group_size: Fields, TILE: tl.constexpr) -> Grouping:
    count, strip_planes, partial_count = unspecialized.decode_ints(sizes, TILE.int64_offsets)
    size = unspecialized.decode_divisor(group_size, TILE.int64_offsets)
    return Grouping(count, strip_planes, partial_count, size)


@triton.jit
def store_stats(stats: Pointer, mean: Tile, invstd: Tile, strip: PlaneStrip, grouping: Grouping) -> None:
    """Write the statistics of the groups that begin in this strip, given those of its planes."""
    group, member = divide(strip.planes.number, grouping.size)
    is_first = strip.planes.exists & (member == 0) & (strip.split == 0)
    tl.store(stats + group, mean, is_first)
    tl.store(stats + grouping.count + group, invstd, is_first)


@triton.jit
def _rows(grouping: Grouping, TILE: tl.constexpr, GROUPS: tl.constexpr) -> "tuple[Indices, Mask]":
    """Return each plane's row of the table, and the table's entries that are in use."""
    row = divide(tl.arange(0, TILE.planes), grouping.size).quotient.to(tl.int32)
    return tl.minimum(row, GROUPS - 1), row[None, :] == tl.arange(0, GROUPS)[:, None]


@triton.jit
def sum_of_group(values: Tile, grouping: Grouping, TILE: tl.constexpr, GROUPS: tl.constexpr) -> Tile:
    """Give each plane the sum of its group's values."""
    if TILE.planes > GROUPS:
        row, in_use = _rows(grouping, TILE, GROUPS)
        values = tl.gather(tl.sum(tl.where(in_use, values[None, :], 0.0), 1), row, 0)
    return values


@triton.jit
def statistics_of_group(
    moments: Moments,
    eps: Float,
    strip: PlaneStrip,
    grouping: Grouping,
    TILE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> Tiles:
    """Give each plane its group's mean and inverse standard deviation, from the moments of whole planes."""
    plane_size = strip.plane_size.to(moments.mean.dtype)
    if TILE.planes > GROUPS:
        row, in_use = _rows(grouping, TILE, GROUPS)
        table = Moments(
            *[
                tl.where(in_use, field, 0.0)
                for field in (plane_size, moments.mean[None, :], moments.m2[None, :])
            ]
        )
        group_size = grouping.size.size.to(plane_size.dtype)
        merged = combine(table, count=plane_size * group_size, centre=tl.sum(table.mean, 1) / group_size)
        result = tl.gather(merged.mean, row, 0), tl.gather(statistics_of(merged, eps).invstd, row, 0)
    else:
        result = moments.mean, inverse_std(moments.m2 * (1 / plane_size), eps)
    return result
