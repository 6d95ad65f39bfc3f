"""Decides whether a program can own whole groups, so that one launch does both sweeps of a pass.

That saves two launches and the partials, and the second sweep finds its data in cache. But the planes cannot
be split then, so it suits layers with short planes, or with groups enough to fill the GPU.

A strip holds as many whole groups as fit in its tile. With 40 channels in a group, a tile of 128 planes holds
three, and its last 8 planes stay empty.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import next_power_of_two
from ..planes.tiling import PlaneTiling
from ..planning import RESIDENT_WARPS, tile_elements

# The planes of a tile. There are few choices, so that a model compiles few variants. Where a tensor's
# channels are adjacent, a tile needs enough of them to fill its sectors.
_NCHW_WIDTHS, _ADJACENT_CHANNEL_WIDTHS = (4, 32, 128), (32, 128)
# A strip of a single tile is loaded only once, and stays in registers between the sweeps. This many steps are
# 32 values of each tensor in a thread.
_HELD_STEPS = 4
_MIN_ROWS = 8  # of the table in `kernels/groups.py`. Strips with fewer groups share a variant.

_MIN_UTILIZATION = 0.75  # the share of the tiles' elements that are real, if the layer can saturate memory
# A program waits for memory twice for each tile, at about 0.6 us. Up to `_FEW_TILES`, that takes less than the
# two launches that it saves. Up to `_MAX_TILES` it does if half of the SMs have a program.
_FEW_TILES, _MAX_TILES = 3, 8
_MANY_WAVES = 1.5  # With this many, a program may have any length: splitting it would gain little.


class WholeGroups(NamedTuple):
    tiling: PlaneTiling
    rows: int  # the kernels' GROUPS


def whole_group_tiling(
    tiling: PlaneTiling, group_size: int, moved_bytes: int, gpu: Gpu
) -> WholeGroups | None:
    """`tiling` is the one that the sweep would otherwise take. `moved_bytes` counts each tensor once."""
    choices = list(_choices(tiling, group_size))
    if moved_bytes < gpu.saturation_bytes:  # Only latency matters.
        choices = [choice for choice in choices if _tiles(choice) <= _FEW_TILES]
    elif tiling.tile.padded:  # Without their padding, these planes would lose their vectors.
        return None
    else:
        choices = [choice for choice in choices if _keeps_memory_busy(choice, gpu)]
    if not choices:
        return None
    best = min(choices, key=lambda choice: (_tiles(choice), -_utilization(choice)))
    planes = best.tile.planes
    rows = max(next_power_of_two(best.strip_planes // group_size), _MIN_ROWS)
    return WholeGroups(best, rows=planes if group_size == 1 else min(rows, planes // 2))


def _choices(tiling: PlaneTiling, group_size: int) -> Iterator[PlaneTiling]:
    tile = tiling.tile
    channel_vector = tile.channel_vector if tile.channels_last else tile.transposed_vector
    unit = math.lcm(group_size, channel_vector or 1)  # A strip must cut no group, and no vector.
    for planes in _ADJACENT_CHANNEL_WIDTHS if channel_vector else _NCHW_WIDTHS:
        if unit > planes:
            continue
        steps, pixels = tile.steps, tile_elements(tiling.itemsize) // 2 // planes
        if tiling.x.plane_size <= pixels:
            steps = 1
        elif tiling.x.plane_size <= _HELD_STEPS * pixels:
            # In channels_last each thread takes part in the sums of 8 planes, which is most of the work of so
            # short a program. Half as many threads do it where a whole tile of the loop is only one half tensor.
            doubles = tile.channels_last and tiling.vectorized and tile.steps == _HELD_STEPS
            steps, pixels = (2 * _HELD_STEPS, pixels // 2) if doubles else (_HELD_STEPS, pixels)
        strip_planes = planes // unit * unit
        yield tiling.with_whole_planes(steps=steps, planes=planes, pixels=pixels, strip_planes=strip_planes)


def _tiles(tiling: PlaneTiling) -> int:
    return tiling.strip_length // (tiling.tile.steps * tiling.tile.pixels)


def _utilization(tiling: PlaneTiling) -> float:
    return (
        tiling.plane_count * tiling.length / (tiling.strips_across * tiling.tile.planes * tiling.strip_length)
    )


def _keeps_memory_busy(tiling: PlaneTiling, gpu: Gpu) -> bool:
    programs = tiling.strips_across
    has_many_waves = programs * tiling.warps >= _MANY_WAVES * RESIDENT_WARPS * gpu.sm_count
    is_short = _tiles(tiling) <= _MAX_TILES and 2 * programs >= gpu.sm_count
    return _utilization(tiling) >= _MIN_UTILIZATION and (has_many_waves or is_short)
