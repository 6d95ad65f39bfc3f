"""Decides whether a program can own whole groups, so that one launch does both sweeps of a pass.

That saves a launch and the partials, and the second sweep finds its data in cache, or in registers. But the
planes cannot be split then, so it suits layers with short planes, or with groups enough to fill the GPU.

A strip holds as many whole groups as fit in its tile. With 40 channels in a group, a tile of 128 planes holds
three, and its last 8 planes stay empty.
"""

import math
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, next_power_of_two
from ..matrix import VECTOR
from ..planes.tiling import PlaneTiling
from ..planning import MAX_MOMENT_TILES, RESIDENT_WARPS

# The planes of a tile. There are few choices, so that a model compiles few variants. Where a tensor's
# channels are adjacent, a tile needs enough of them to fill its sectors.
_NCHW_WIDTHS, _ADJACENT_CHANNEL_WIDTHS = (4, 32, 128), (32, 128)
_MIN_GROUP_ROWS = 8  # of the table in `kernels/groups.py`. Strips with fewer groups share a variant.
# A program has twice the warps if the grid is too small to give each SM two programs.
_WARPS, _WARPS_IF_FEW = 4, 8
# A strip of a single tile stays in registers between the sweeps. In this many steps, a thread has 32 values.
_HELD_STEPS = 4

# A layer that cannot saturate memory is bound by latency. A program waits twice for each of its tiles, and up
# to this many cost no more than a second launch.
_FEW_TILES = 3
# A larger layer must fill its tiles, and give half of the SMs a program. A long program must also be one of
# many, since a last wave that is part-filled takes as long as a full one.
_MIN_UTILIZATION = 0.75
_MAX_WARP_TILES = 64  # a program's tiles, times its warps
_MANY_WAVES = 1.5


class WholeGroups(NamedTuple):
    tiling: PlaneTiling
    group_rows: int  # the kernels' GROUPS


def whole_group_tiling(
    tiling: PlaneTiling, group_size: int, moved_bytes: int, gpu: Gpu
) -> WholeGroups | None:
    """`tiling` is the one that the sweep would otherwise take. `moved_bytes` counts each tensor once."""
    tile = tiling.tile
    channel_vector = tile.channel_vector if tile.channels_last else tile.transposed_vector
    unit = math.lcm(group_size, channel_vector or 1)  # A strip must cut no group, and no vector.
    widths = _ADJACENT_CHANNEL_WIDTHS if channel_vector else _NCHW_WIDTHS
    choices = [_with_width(tiling, planes, planes // unit * unit, gpu) for planes in widths if planes >= unit]
    if moved_bytes < gpu.saturation_bytes:
        choices = [choice for choice in choices if _tiles(choice) <= _FEW_TILES]
    else:  # Padded planes would lose their vectors.
        choices = [choice for choice in choices if not tile.padded and _keeps_memory_busy(choice, gpu)]
    choices = [choice for choice in choices if _tiles(choice) <= MAX_MOMENT_TILES[tiling.itemsize]]
    if not choices:
        return None

    best = min(choices, key=lambda choice: (_tiles(choice), -_utilization(choice)))
    rows = max(next_power_of_two(best.strip_planes // group_size), _MIN_GROUP_ROWS)
    return WholeGroups(best, best.tile.planes if group_size == 1 else min(rows, best.tile.planes // 2))


def _with_width(tiling: PlaneTiling, planes: int, strip_planes: int, gpu: Gpu) -> PlaneTiling:
    """Choose the rest of a tile that has this many planes."""
    tile, plane_size = tiling.tile, tiling.x.plane_size
    # float64 has twice the warps in any case.
    is_few = cdiv(tiling.plane_count, strip_planes) < 2 * gpu.sm_count and tiling.itemsize < 8
    steps, pixels = tile.steps, (_WARPS_IF_FEW if is_few else _WARPS) * 32 * VECTOR // planes
    if plane_size <= pixels:
        steps = 1
    elif plane_size <= _HELD_STEPS * pixels and tiling.is_simple:
        steps = _HELD_STEPS
        # In channels_last every thread takes part in the sums of 8 planes, which is half of the work of so
        # short a program. So it keeps to `_WARPS` if it holds only x, in a half type, and thus has the room.
        if is_few and tile.channels_last and tile.steps == _HELD_STEPS:
            steps, pixels = 2 * steps, pixels // 2
    return tiling.with_whole_planes(steps=steps, planes=planes, pixels=pixels, strip_planes=strip_planes)


def _tiles(tiling: PlaneTiling) -> int:
    return tiling.strip_length // (tiling.tile.steps * tiling.tile.pixels)


def _utilization(tiling: PlaneTiling) -> float:
    """Return the share of the tiles' elements that are real."""
    tiled = tiling.strips_across * tiling.tile.planes * tiling.strip_length
    return tiling.plane_count * tiling.length / tiled


def _keeps_memory_busy(tiling: PlaneTiling, gpu: Gpu) -> bool:
    programs = tiling.strips_across
    has_many_waves = programs * tiling.warps >= _MANY_WAVES * RESIDENT_WARPS * gpu.sm_count
    is_short = _tiles(tiling) * tiling.warps <= _MAX_WARP_TILES and 2 * programs >= gpu.sm_count
    return _utilization(tiling) >= _MIN_UTILIZATION and (has_many_waves or is_short)
