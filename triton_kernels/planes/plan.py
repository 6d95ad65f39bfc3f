"""Plans the launches that do not depend on the op: the planes' moments, and adding up a table."""

from collections.abc import Sequence
from typing import Any

from ..._gpu import Gpu
from ..._plan_tools import cdiv
from ..._schedule import Buffer
from .. import unspecialized
from ..planning import MAX_REGISTERS, Launch, needs_int64
from .arguments import TableSizes, TableTile
from .moments import plane_moments_kernel
from .tiling import Loop, Sweep, plane_tiling

_MOMENTS_LOOP = Loop(sums=3, half_dtype_steps=4, min_steps=12, min_efficiency=0.8, takes_moments=True)
# The tiles that add up a table, as columns and rows. Each serves tables of up to twice its rows, and the last
# one any number.
TABLE_TILES, TABLE_WARPS = ((512, 1), (128, 8), (8, 128)), 4


def plan_moments(x: Buffer, gpu: Gpu) -> Sweep:
    tiling = plane_tiling(x, _MOMENTS_LOOP, gpu)
    return Sweep(tiling.launch(plane_moments_kernel, registers=MAX_REGISTERS), tiling)


def table_tile(
    sizes: TableSizes, *, fields: int, shapes: Sequence[tuple[int, int]] = TABLE_TILES
) -> TableTile:
    shape = next((shape for shape in shapes if sizes.rows <= 2 * shape[1]), shapes[-1])
    return TableTile(*shape, int64_offsets=needs_int64(fields * sizes.rows * sizes.columns))


def table_launch(
    kernel: Any, *, columns: int, rows: int, fields: int, shapes: Sequence[tuple[int, int]] = TABLE_TILES
) -> Launch:
    """Plan a kernel whose programs each add up all the rows of some columns, in `fields` tables."""
    sizes = TableSizes(columns, rows)
    tile = table_tile(sizes, fields=fields, shapes=shapes)
    arguments = dict(sizes=unspecialized.encode(sizes), TILE=tile)
    return Launch.of(kernel, programs=cdiv(columns, tile.columns), warps=TABLE_WARPS, arguments=arguments)
