"""The small kernels that merge a sweep's `partials[field, split, plane]`, in a fixed order.

They read it as a table in one of two ways. For a channel's sum, the rows are all the images of all the
splits, which lie one after another. For a group's, they are its planes in each split. With 2 images of 4
channels in 2 groups, and 2 splits:

    plane      0  1  2  3  4  5  6  7             0  1  2  3  4  5  6  7
    split 0    .  0  .  .  .  1  .  .             .  .  0  1  .  .  .  .
    split 1    .  2  .  .  .  3  .  .             .  .  2  3  .  .  .  .
               the rows of channel 1              the rows of group 1
"""

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Fields, Indices, Int, Pointer
from ...batch_norm.kernels.merge_moments import combine_any, union
from ...batch_norm.kernels.merge_sums import store_if_wanted
from ...batch_norm.kernels.statistics import Moments, RunningAverages, statistics_of, update_running_averages
from ...division import Divisor, divide
from ...planes import sums
from ...planes.arguments import TableSizes


@triton.jit
def _locate_group_rows(
    groups: sums.Columns, group_size: Divisor, first_row: Int, TILE: tl.constexpr
) -> "tuple[sums.Rows, Indices]":
    """Return a tile of the groups' rows, and which of its group's planes each row is."""
    row = first_row + tl.arange(0, TILE.rows)
    split, member = divide(row, group_size)
    offsets = (groups.number[:, None] + (split * groups.column_count)[None, :]) * group_size.size + member[
        None, :
    ]
    return sums.Rows(offsets, mask=groups.exists[:, None] & (row < groups.row_count)[None, :]), member


@triton.jit
def group_statistics_kernel(
    partials: Pointer,
    stats: Pointer,
    image_moments: Pointer,
    group_size: Fields,
    eps: tl.float64,
    sizes: TableSizes,
    TILE: tl.constexpr,
) -> None:
    """A program reads the partial moments of a few groups once, and writes their `stats`.

    An instance norm that updates its running averages also keeps the moments, in `image_moments[3, plane]`.
    """
    groups = sums.locate_columns(sizes, TILE)
    size = unspecialized.decode_divisor(group_size, TILE.int64_offsets)
    count = tiles.zeros(partials, TILE.columns, TILE.rows)
    mean, m2 = count, count
    for first_row in range(0, groups.row_count, TILE.rows):
        rows = _locate_group_rows(groups, size, first_row, TILE)[0]
        loaded = Moments(*sums.load_rows(partials, groups, rows, FIELDS=3))
        count, mean, m2 = union(Moments(count, mean, m2), loaded)
    moments = combine_any(Moments(count, mean, m2))

    tl.store(stats + groups.number, moments.mean, groups.exists)
    tl.store(stats + groups.column_count + groups.number, statistics_of(moments, eps).invstd, groups.exists)
    if image_moments is not None:
        for field in tl.static_range(3):
            tl.store(
                image_moments + field * groups.column_count + groups.number, moments[field], groups.exists
            )


@triton.jit(do_not_specialize_on_alignment=["running_mean", "running_var"])
def running_averages_kernel(
    image_moments: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    momentum: tl.float64,
    sizes: TableSizes,
    TILE: tl.constexpr,
) -> None:
    """A program reads a few channels of `image_moments[3, N, C]` once, and blends in their mean over N."""
    channels = sums.locate_columns(sizes, TILE)
    totals = sums.add_up_rows(image_moments, channels, TILE, FIELDS=3)
    average = Moments(*[total / channels.row_count.to(total.dtype) for total in totals])
    running = RunningAverages(running_mean, running_var, counter=None, momentum=momentum)
    update_running_averages(running, average, channel=channels.number, mask=channels.exists)


@triton.jit
def _write_group_means(
    partials: Pointer,
    weight: Pointer,
    group_means: Pointer,
    groups: sums.Columns,
    group_size: Divisor,
    channel_count: Int,
    inverse_count: tl.float64,
    TILE: tl.constexpr,
) -> None:
    first_channel = groups.number * group_size.size % channel_count
    dz = tiles.zeros(partials, TILE.columns, TILE.rows)
    dz_xhat = dz
    for first_row in range(0, groups.row_count, TILE.rows):
        rows, member = _locate_group_rows(groups, group_size, first_row, TILE)
        new_dz, new_dz_xhat = sums.load_rows(partials, groups, rows, FIELDS=2)
        if weight is not None:
            factor = tl.load(weight + first_channel[:, None] + member[None, :], rows.mask, other=0.0)
            new_dz, new_dz_xhat = new_dz * factor.to(dz.dtype), new_dz_xhat * factor.to(dz.dtype)
        dz += new_dz
        dz_xhat += new_dz_xhat
    pointers, share = group_means + groups.number, tl.full((), inverse_count, dz.dtype)
    tl.store(pointers, tl.sum(dz, 1) * share, groups.exists)
    tl.store(pointers + groups.column_count, tl.sum(dz_xhat, 1) * share, groups.exists)


@triton.jit(do_not_specialize_on_alignment=["weight"])
def group_sums_kernel(
    partials: Pointer,
    weight: Pointer,
    group_means: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    grad_slopes: Pointer,
    group_size: Fields,
    inverse_count: tl.float64,
    group_programs: Int,
    group_sizes: TableSizes,
    channel_sizes: TableSizes,
    GROUP_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    """Merge backward's partials in both ways. A program reads those of a few groups, or channels, once.

    The first `group_programs` write `group_means[2, group]`, and the others the parameters' gradients that
    are given. A half that has nothing to write has no tile. `inverse_count` is one over a group's elements.
    """
    first_for_channels = unspecialized.decode_int(group_programs, INT64=False)
    if tl.program_id(0) < first_for_channels:
        if GROUP_TILE is not None:
            _write_group_means(
                partials,
                weight,
                group_means,
                groups=sums.locate_columns(group_sizes, GROUP_TILE),
                group_size=unspecialized.decode_divisor(group_size, GROUP_TILE.int64_offsets),
                channel_count=unspecialized.decode_int(channel_sizes[0], GROUP_TILE.int64_offsets),
                inverse_count=inverse_count,
                TILE=GROUP_TILE,
            )
    elif CHANNEL_TILE is not None:
        channels = sums.locate_columns(channel_sizes, CHANNEL_TILE, first_program=first_for_channels)
        totals = sums.add_up_rows(partials, channels, CHANNEL_TILE, FIELDS=2 if grad_slopes is None else 3)
        store_if_wanted(grad_bias, totals[0], channel=channels.number, mask=channels.exists)
        store_if_wanted(grad_weight, totals[1], channel=channels.number, mask=channels.exists)
        store_if_wanted(grad_slopes, totals[-1], channel=channels.number, mask=channels.exists)
