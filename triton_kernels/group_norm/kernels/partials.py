"""Merges a sweep's `partials[field, split, plane]` into the values of whole groups, in a fixed order.

The partials are read as a table with a column for each group, whose rows are its planes in each split. For
the parameters' gradients the columns are channels, and the rows are each split's images. With 2 images of 4
channels in 2 groups, and 2 splits:

    plane      0  1  2  3  4  5  6  7             0  1  2  3  4  5  6  7
    split 0    .  .  0  1  .  .  .  .             .  0  .  .  .  1  .  .
    split 1    .  .  2  3  .  .  .  .             .  2  .  .  .  3  .  .
               the rows of group 1                the rows of channel 1
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Indices, Int, Pointer, Tiles
from ...batch_norm.kernels.merge_moments import combine_any, union
from ...batch_norm.kernels.merge_sums import store_if_wanted
from ...batch_norm.kernels.statistics import Moments
from ...division import Divisor, divide
from ...planes import sums
from ...planes.strip import Planes, PlaneStrip
from .groups import Grouping


class ParameterPointers(NamedTuple):
    """The parameters' gradients. Any may be None."""

    weight: Pointer
    bias: Pointer
    slopes: Pointer


@triton.jit
def _locate_rows(
    groups: sums.Columns, members: Divisor, first_row: Int, TILE: tl.constexpr
) -> "tuple[sums.Rows, Indices]":
    """Return a tile of the groups' rows, and which of its group's `members` planes each row is."""
    row = first_row + tl.arange(0, TILE.rows)
    split, member = divide(row, members)
    first_plane = (groups.number[:, None] + (split * groups.column_count)[None, :]) * members.size
    mask = groups.exists[:, None] & (row < groups.row_count)[None, :]
    return sums.Rows(first_plane + member[None, :], mask), member


@triton.jit
def merge_moments(partials: Pointer, groups: sums.Columns, members: Divisor, TILE: tl.constexpr) -> Moments:
    """Read forward's partials of these groups once, and return each group's moments."""
    count = tiles.zeros(partials, TILE.columns, TILE.rows)
    mean, m2 = count, count
    for first_row in range(0, groups.row_count, TILE.rows):
        rows = _locate_rows(groups, members, first_row, TILE)[0]
        loaded = Moments(*sums.load_rows(partials, groups, rows, FIELDS=3))
        count, mean, m2 = union(Moments(count, mean, m2), loaded)
    return combine_any(Moments(count, mean, m2))


@triton.jit
def merge_sums(
    partials: Pointer,
    weight: Pointer,
    groups: sums.Columns,
    members: Divisor,
    channel_count: Int,
    TILE: tl.constexpr,
) -> Tiles:
    """Read backward's partials of these groups once, and return `sum(weight * dz)` and that with `xhat`."""
    first_channel = groups.number * members.size % channel_count
    dz = tiles.zeros(partials, TILE.columns, TILE.rows)
    dz_xhat = dz
    for first_row in range(0, groups.row_count, TILE.rows):
        rows, member = _locate_rows(groups, members, first_row, TILE)
        new_dz, new_dz_xhat = sums.load_rows(partials, groups, rows, FIELDS=2)
        if weight is not None:
            factor = tl.load(weight + first_channel[:, None] + member[None, :], rows.mask, other=0.0)
            new_dz, new_dz_xhat = new_dz * factor.to(dz.dtype), new_dz_xhat * factor.to(dz.dtype)
        dz += new_dz
        dz_xhat += new_dz_xhat
    return tl.sum(dz, 1), tl.sum(dz_xhat, 1)


@triton.jit
def write_parameter_gradients(
    partials: Pointer, grads: ParameterPointers, channels: sums.Columns, TILE: tl.constexpr
) -> None:
    """Read backward's partials of these channels once, and write their sums."""
    totals = sums.add_up_rows(partials, channels, TILE, FIELDS=2 if grads.slopes is None else 3)
    store_if_wanted(grads.bias, totals[0], channel=channels.number, mask=channels.exists)
    store_if_wanted(grads.weight, totals[1], channel=channels.number, mask=channels.exists)
    store_if_wanted(grads.slopes, totals[-1], channel=channels.number, mask=channels.exists)


@triton.jit
def groups_of_strip(strip: PlaneStrip, grouping: Grouping, TILE: tl.constexpr) -> sums.Columns:
    """Return the columns that a sweep merges for itself. The plan has made sure that they cover the strip."""
    number = divide(strip.first_plane, grouping.size).quotient + tl.arange(0, TILE.columns)
    return sums.Columns(grouping.count, grouping.partial_count, number, exists=number < grouping.count)


@triton.jit
def per_plane(values: Tiles, strip: PlaneStrip, planes: Planes, grouping: Grouping) -> Tiles:
    """Give each plane its group's entry in each of `values`, which are those of `groups_of_strip`."""
    first_group = divide(strip.first_plane, grouping.size).quotient
    column = (divide(planes.number, grouping.size).quotient - first_group).to(tl.int32)
    column = tl.minimum(column, values[0].shape[0] - 1)  # `next_planes` may go beyond them, unless padded.
    return [tl.gather(each, column, 0) for each in values]
