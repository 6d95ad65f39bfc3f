"""Plans group norm's launches. The table leaves `group_` and `_kernel` off the kernels' names.

                       forward                                 backward
    single launch      normalize                               gradient, [sums]
    few partials       plane_moments, normalize                gradient, gradient
    many partials      plane_moments, statistics, normalize    gradient, sums, gradient
    one sweep          normalize                               gradient, [sums]

- In a single launch, a program owns whole groups and does both sweeps. `single_launch.py` says when it can.
- With few partials, every program of the second sweep merges those of its own groups.
- One sweep serves evaluation with running statistics, and a backward pass that needs no `grad_input`.

The launch in brackets runs only for the parameters' gradients, which are sums over the images. So are an
instance norm's running averages, for which training adds `running_averages` to forward.
"""

import math
from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, next_power_of_two
from ..._schedule import Buffer
from .. import unspecialized
from ..division import Divisor
from ..planes.arguments import TableSizes, TableTile
from ..planes.plan import TABLE_TILES, TABLE_WARPS, table_launch, table_tile
from ..planes.tiling import Loop, PlaneTiling, is_channels_last, plane_tiling
from ..planning import MAX_REGISTERS, RESIDENT_WARPS, Launch
from . import kernels
from .kernels.groups import GroupSizes
from .single_launch import whole_group_tiling

# A loop that reads one tensor takes twice the steps of one that reads two, to keep as many bytes in flight.
_ONE_INPUT_LOOP = Loop(sums=0, half_dtype_steps=4, min_steps=8, min_efficiency=0.6)
_TWO_INPUT_LOOP = Loop(sums=0, half_dtype_steps=2, min_steps=6, min_efficiency=0.6)
_SUMS_LOOP = Loop(sums=3, half_dtype_steps=2, min_steps=12, min_efficiency=0.8)

# With these, a simple variant of either sweep fits in the registers below.
_SMALL_ACTIVATIONS = (None, "relu", "relu6", "leaky_relu", "silu", "hardswish")
# The limit on a thread's registers, and the warps that an SM then holds.
_USUAL_OCCUPANCY = 128, 16
# The same for a sweep that transposes any of the inputs beside a channels_last x, by the number of those. A
# thread then has the factors of 8 planes, and tiles in two layouts.
_TRANSPOSING_OCCUPANCY = {1: (168, 12), 2: (MAX_REGISTERS, 8)}

# One large channels_last image in 32 groups leaves about 1,000 partials for each. Such a group gets a program
# of the merging launch to itself.
_GROUP_TILES = (*TABLE_TILES[1:], (1, 1024))
# A sweep that merges partials for itself loads this many in each thread at a time. With more turns of that,
# or more waves of programs to repeat it, merging would cost more than the launch that it saves.
_MERGED_PER_THREAD, _MAX_MERGE_TURNS, _MAX_MERGE_WAVES = 4, 4, 3
# For the parameters' gradients, a warp's lanes take a row each. Only a few programs do that, so it may take
# more turns.
_CHANNEL_ROWS, _MAX_CHANNEL_ROWS = 32, 256
_MIN_MERGED_GROUPS = 4  # Strips that touch fewer groups share a variant.
# From this many groups on, few of the NCHW tiles that take them as planes are left empty.
_MIN_GROUPS_AS_PLANES = 16


class Partials(NamedTuple):
    """What a first sweep leaves for each group: a partial of each of its planes, in each split."""

    members: int  # the planes of a group
    splits: int

    @property
    def per_group(self) -> int:
        return self.members * self.splits


class GroupSweep(NamedTuple):
    """A sweep's tiling, and how it comes by its groups' values."""

    tiling: PlaneTiling
    group_size: int
    registers: int
    whole_groups: int = 0  # the kernels' GROUPS: 0, unless it is a single launch
    partials: Partials | None = None  # those that it merges for itself

    def merging(self, partials: Partials, gpu: Gpu, *, for_channels: bool = False) -> "GroupSweep":
        """Return the sweep that merges these partials for itself, or this one if that would not pay."""
        tiling = self.tiling
        warps = tiling.strips_across * tiling.splits * tiling.warps
        pays = (
            partials.per_group <= _MAX_MERGE_TURNS * self._merge_tile(partials).rows
            and warps <= _MAX_MERGE_WAVES * RESIDENT_WARPS * gpu.sm_count
            and not (for_channels and _channel_table(tiling, partials).rows > _MAX_CHANNEL_ROWS)
        )
        return self._replace(partials=partials) if pays else self

    def _merge_tile(self, partials: Partials) -> TableTile:
        # Strips start at multiples of their width, so at most this far into a group. A padded one also needs
        # the plane that follows it.
        tile = self.tiling.tile
        planes = self.group_size - math.gcd(self.group_size, tile.planes) + tile.planes + tile.padded
        columns = max(next_power_of_two(cdiv(planes, self.group_size)), _MIN_MERGED_GROUPS)
        # A group that is a single NCHW plane has few partials.
        per_thread = 1 if partials.members == 1 and not tile.channels_last else _MERGED_PER_THREAD
        return TableTile(columns, max(per_thread * 32 * self.tiling.warps // columns, 1), tile.int64_offsets)

    def launch(self, kernel: Any, **arguments: Any) -> Launch:
        tiling, partials = self.tiling, self.partials
        sizes = GroupSizes(
            group_count=tiling.plane_count // self.group_size,
            strip_planes=tiling.strip_planes,
            partial_count=partials.per_group if partials else 0,
        )
        return tiling.launch(
            kernel,
            registers=self.registers,
            group_sizes=unspecialized.encode(sizes),
            group_size=unspecialized.encode(Divisor.of(self.group_size)),
            GROUPS=self.whole_groups,
            MERGE_TILE=partials and self._merge_tile(partials),
            **arguments,
        )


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


def plan_sweep(
    x: Buffer,
    output: Buffer,
    inputs: tuple[Buffer | None, ...],
    gpu: Gpu,
    *,
    groups: int,
    activation: str | None,
    sums: bool = False,
    try_single_launch: bool = False,
) -> GroupSweep:
    """Plan a sweep that reads x and `inputs`. `output` is y or, in backward, has x's layout and dtype."""
    others = [each for each in inputs if each is not None]
    loop = _SUMS_LOOP if sums else _TWO_INPUT_LOOP if others else _ONE_INPUT_LOOP
    transposes = is_channels_last(x) and not all(map(is_channels_last, others))
    registers, resident_warps = _TRANSPOSING_OCCUPANCY[len(others)] if transposes else _USUAL_OCCUPANCY
    tiling = plane_tiling(x, loop._replace(resident_warps=resident_warps), gpu, output, *others)

    group_size, whole_groups = x.shape[1] // groups, 0
    moved_bytes = sum(image.numel * image.itemsize for image in (x, output, *others))
    if try_single_launch and (single := whole_group_tiling(tiling, group_size, moved_bytes, gpu)):
        tiling, whole_groups = single
    # A limit pays only if it leaves room for a second program. A single launch would spill under it if it
    # holds its strip in registers, or has three inputs.
    is_large = tiling.tile.one_tile or (whole_groups > 0 and len(others) > 1)
    has_room = 2 * tiling.warps <= resident_warps and not is_large
    if not (has_room and tiling.is_simple and activation in _SMALL_ACTIVATIONS):
        registers = MAX_REGISTERS
    return GroupSweep(tiling, group_size, registers, whole_groups)


def plan_normalize(sweep: GroupSweep) -> Launch:
    members = sweep.partials and unspecialized.encode(Divisor.of(sweep.partials.members))
    return sweep.launch(kernels.group_normalize_kernel, members=members)


def plan_statistics(group_count: int, partials: Partials) -> Launch:
    kernel = kernels.group_statistics_kernel
    return table_launch(kernel, columns=group_count, rows=partials.per_group, fields=3, shapes=_GROUP_TILES)


def plan_gradient(sweep: GroupSweep, *, for_channels: bool) -> Launch:
    """With `for_channels`, a sweep that merges partials also writes the parameters' gradients."""
    tiling, sizes, tile = sweep.tiling, None, None
    if for_channels and sweep.partials:
        sizes = unspecialized.encode(_channel_table(tiling, sweep.partials))
        tile = TableTile(
            _MERGED_PER_THREAD * tiling.warps, rows=_CHANNEL_ROWS, int64_offsets=tiling.tile.int64_offsets
        )
    return sweep.launch(kernels.group_gradient_kernel, channel_sizes=sizes, CHANNEL_TILE=tile)


def plan_sums(tiling: PlaneTiling, partials: Partials, *, for_channels: bool, for_groups: bool) -> Launch:
    """Plan the launch that merges backward's partials, for the parameters' gradients or the second sweep."""
    channels = _channel_table(tiling, partials)
    groups = TableSizes(columns=tiling.plane_count // partials.members, rows=partials.per_group)
    channel_tile = table_tile(channels, fields=3) if for_channels else None
    group_tile = table_tile(groups, fields=3, shapes=_GROUP_TILES) if for_groups else None
    channel_programs = cdiv(channels.columns, channel_tile.columns) if channel_tile else 0
    return Launch.of(
        kernels.group_sums_kernel,
        programs=channel_programs + (cdiv(groups.columns, group_tile.columns) if group_tile else 0),
        warps=TABLE_WARPS,
        arguments=dict(
            channel_programs=unspecialized.encode(channel_programs),
            channel_sizes=unspecialized.encode(channels),
            CHANNEL_TILE=channel_tile,
            members=unspecialized.encode(Divisor.of(partials.members)),
            group_sizes=unspecialized.encode(groups),
            GROUP_TILE=group_tile,
        ),
    )


def _channel_table(tiling: PlaneTiling, partials: Partials) -> TableSizes:
    return TableSizes(columns=tiling.x.channels, rows=partials.splits * tiling.x.images)
