"""The small kernels that run between or after the sweeps. `partials.py` draws the tables that they read."""

import triton
import triton.language as tl

from ... import unspecialized
from ...annotations import Fields, Int, Pointer
from ...batch_norm.kernels.statistics import Moments, RunningAverages, statistics_of, update_running_averages
from ...planes import sums
from ...planes.arguments import TableSizes
from .partials import ParameterPointers, merge_moments, merge_sums, write_parameter_gradients


@triton.jit
def group_statistics_kernel(
    partials: Pointer,
    stats: Pointer,
    image_moments: Pointer,
    members: Fields,
    eps: tl.float64,
    sizes: TableSizes,
    TILE: tl.constexpr,
) -> None:
    """A program reads the partial moments of a few groups once, and writes their `stats`.

    An instance norm that updates its running averages also keeps the moments, in `image_moments[3, plane]`.
    """
    groups = sums.locate_columns(sizes, TILE)
    moments = merge_moments(partials, groups, unspecialized.decode_divisor(members, TILE.int64_offsets), TILE)
    sums.store_columns(stats, groups, (moments.mean, statistics_of(moments, eps).invstd))
    if image_moments is not None:
        sums.store_columns(image_moments, groups, moments)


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


@triton.jit(do_not_specialize_on_alignment=["weight"])
def group_sums_kernel(
    partials: Pointer,
    weight: Pointer,
    group_sums: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    grad_slopes: Pointer,
    channel_programs: Int,
    channel_sizes: TableSizes,
    CHANNEL_TILE: tl.constexpr,
    members: Fields,
    group_sizes: TableSizes,
    GROUP_TILE: tl.constexpr,
) -> None:
    """A program reads backward's partials of a few channels, or of a few groups, once.

    The first `channel_programs` write the parameters' gradients that are given, and the others write
    `group_sums[2, group]`. A half that has nothing to write has no tile.
    """
    first_for_groups = unspecialized.decode_int(channel_programs, INT64=False)
    if tl.program_id(0) < first_for_groups:
        if CHANNEL_TILE is not None:
            grads = ParameterPointers(grad_weight, grad_bias, grad_slopes)
            channels = sums.locate_columns(channel_sizes, CHANNEL_TILE)
            write_parameter_gradients(partials, grads, channels, CHANNEL_TILE)
    elif GROUP_TILE is not None:
        INT64: tl.constexpr = GROUP_TILE.int64_offsets
        groups = sums.locate_columns(group_sizes, GROUP_TILE, index=tl.program_id(0) - first_for_groups)
        channel_count = TableSizes(*unspecialized.decode_ints(channel_sizes, INT64)).columns
        totals = merge_sums(
            partials, weight, groups, unspecialized.decode_divisor(members, INT64), channel_count, GROUP_TILE
        )
        sums.store_columns(group_sums, groups, totals)
