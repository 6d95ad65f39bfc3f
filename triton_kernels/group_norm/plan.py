"""Plans group norm's launches. The table leaves `_kernel` off the kernels' names.

    forward
      single launch    group_normalize, [running_averages]
      otherwise        plane_moments, group_statistics, group_normalize, [running_averages]
      evaluation       group_normalize
    backward
      single launch    group_gradient, [group_sums]
      otherwise        group_gradient, group_sums, group_gradient
      one sweep        group_gradient, [group_sums]          in evaluation, or without grad_input

A launch in brackets sums over the images. It runs only for running statistics or for parameters' gradients.
`single_launch.py` says when one program can take whole groups, and so do both sweeps.
"""

from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv
from ..._schedule import Buffer
from .. import unspecialized
from ..division import Divisor
from ..planes.arguments import TableSizes
from ..planes.plan import TABLE_TILES, TABLE_WARPS, table_launch, table_tile
from ..planes.tiling import Loop, PlaneTiling, is_channels_last, plane_tiling
from ..planning import MAX_REGISTERS, Launch
from . import kernels
from .kernels.groups import GroupSizes
from .single_launch import whole_group_tiling

# A loop that reads one tensor takes twice the steps of one that reads two, to keep as many bytes in flight.
_ONE_INPUT_LOOP = Loop(sums=0, half_dtype_steps=4, min_steps=8, min_efficiency=0.6)
_TWO_INPUT_LOOP = Loop(sums=0, half_dtype_steps=2, min_steps=6, min_efficiency=0.6)
_SUMS_LOOP = Loop(sums=3, half_dtype_steps=2, min_steps=12, min_efficiency=0.8)

# A group's table has a row for each of its planes in each split. That is about 1,000 rows for one large
# channels_last image in 32 groups, so such a group gets a program to itself.
_GROUP_TILES = (*TABLE_TILES[1:], (1, 1024))
# From this many groups on, few of the NCHW tiles that take them as planes are left empty.
_MIN_GROUPS_AS_PLANES = 16
# With these, a simple variant of either sweep is known to fit in 128 registers.
_CROWDED_WARPS = 12
_SMALL_ACTIVATIONS = (None, "relu", "relu6", "leaky_relu", "silu", "hardswish")


class GroupSweep(NamedTuple):
    launch: Launch
    tiling: PlaneTiling
    arguments: dict[str, Any]  # those that describe the groups
    single_launch: bool


def groups_as_planes(x: Buffer, groups: int) -> Buffer:
    """Return the view of x whose planes' moments forward takes.

    In NCHW a group is one range of memory. Taken as a single plane, it has fewer partials, and it fills tiles
    and vectors that small or odd planes would not.
    """
    images, channels, height, width = x.shape
    if (is_channels_last(x) and height * width > 1) or images * groups < _MIN_GROUPS_AS_PLANES:
        return x
    size = channels // groups * height * width
    return x.view((images, groups, 1, size), (groups * size, size, size, 1))


def plan_normalize(
    x: Buffer,
    y: Buffer,
    residual: Buffer | None,
    gpu: Gpu,
    *,
    groups: int,
    activation: str | None,
    training: bool,
) -> GroupSweep:
    tiling = plane_tiling(x, _ONE_INPUT_LOOP if residual is None else _TWO_INPUT_LOOP, gpu, y, residual)
    images = x, y, residual
    return _sweep(
        kernels.group_normalize_kernel, tiling, images, gpu, groups, activation, try_single=training
    )


def plan_gradient(
    x: Buffer,
    grad_output: Buffer,
    residual: Buffer | None,
    gpu: Gpu,
    *,
    groups: int,
    activation: str | None,
    sums: bool,
    try_single: bool = False,
) -> GroupSweep:
    loop = _SUMS_LOOP if sums else _TWO_INPUT_LOOP
    tiling = plane_tiling(x, loop, gpu, grad_output, residual)
    if _is_crowded(tiling):
        tiling = plane_tiling(x, loop._replace(resident_warps=_CROWDED_WARPS), gpu, grad_output, residual)
    images = x, x, grad_output, residual  # grad_input is like x.
    return _sweep(
        kernels.group_gradient_kernel, tiling, images, gpu, groups, activation, try_single=try_single
    )


def _sweep(
    kernel: Any,
    tiling: PlaneTiling,
    images: tuple[Buffer | None, ...],
    gpu: Gpu,
    groups: int,
    activation: str | None,
    *,
    try_single: bool,
) -> GroupSweep:
    group_size = tiling.x.channels // groups
    moved_bytes = sum(image.numel * image.itemsize for image in images if image)
    single = whole_group_tiling(tiling, group_size, moved_bytes, gpu) if try_single else None
    tiling, rows = (single.tiling, single.rows) if single else (tiling, 0)
    arguments = dict(
        group_sizes=unspecialized.encode(GroupSizes(tiling.x.images * groups, tiling.strip_planes)),
        group_size=unspecialized.encode(Divisor.of(group_size)),
        GROUPS=rows,
    )
    registers = MAX_REGISTERS
    if tiling.is_simple and activation in _SMALL_ACTIVATIONS and not tiling.tile.one_tile:
        registers = 168 if _is_crowded(tiling) else 128
    launch = tiling.launch(kernel, registers=registers)
    return GroupSweep(launch, tiling, arguments, single_launch=single is not None)


def _is_crowded(tiling: PlaneTiling) -> bool:
    return tiling.tile.channels_last and tiling.has_strided_input


def plan_statistics(group_count: int, partials_per_group: int) -> Launch:
    return table_launch(
        kernels.group_statistics_kernel,
        columns=group_count,
        rows=partials_per_group,
        fields=3,
        shapes=_GROUP_TILES,
    )


def plan_sums(tiling: PlaneTiling, *, groups: int, for_groups: bool, for_channels: bool) -> Launch:
    """Plan the launch that merges the partials of a sweep with this tiling."""
    x, splits = tiling.x, tiling.splits
    group_sizes = TableSizes(columns=x.images * groups, rows=splits * (x.channels // groups))
    channel_sizes = TableSizes(columns=x.channels, rows=splits * x.images)
    group_tile = table_tile(group_sizes, fields=3, shapes=_GROUP_TILES) if for_groups else None
    channel_tile = table_tile(channel_sizes, fields=3) if for_channels else None
    group_programs = cdiv(group_sizes.columns, group_tile.columns) if group_tile else 0
    channel_programs = cdiv(channel_sizes.columns, channel_tile.columns) if channel_tile else 0
    return Launch.of(
        kernels.group_sums_kernel,
        programs=group_programs + channel_programs,
        warps=TABLE_WARPS,
        arguments=dict(
            group_size=unspecialized.encode(Divisor.of(x.channels // groups)),
            inverse_count=groups / (x.channels * x.plane_size),
            group_programs=unspecialized.encode(group_programs),
            group_sizes=unspecialized.encode(group_sizes),
            channel_sizes=unspecialized.encode(channel_sizes),
            GROUP_TILE=group_tile,
            CHANNEL_TILE=channel_tile,
        ),
    )
