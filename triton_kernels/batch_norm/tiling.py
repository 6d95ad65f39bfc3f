"""Divides a view's matrix among programs, and chooses their tile.

A program owns a *strip*: one tile's width of columns, and a range of rows. It loops down its strip tile by
tile. The strips that lie side by side, and so have the same rows, form a *split*. This is how an H100 sums
bfloat16 channels_last `[64, 2048, 7, 7]`, with tiles of 64 columns and 32 rows:

                 columns 0..63   64..127            1984..2047
                +-------------+------------+- ... -+-------------+
    split 0     | program 0   | program 1  |       | program 31  |   rows 0..255: 8 tiles
                +-------------+------------+- ... -+-------------+
    split 1     | program 32  | program 33 |       | program 63  |   rows 256..511
                :             :            :       :             :
    split 12    | program 384 |            |       | program 415 |   rows 3072..3135: the last is shorter
                +-------------+------------+- ... -+-------------+

No program sees a whole channel. Each writes a *partial* for each of its columns, which is that column's sums
over the strip's rows, and a later launch merges them. A channel has `splits * columns per channel` partials:
13 here. `kernels/partials.py` has their layout.

`split_tiling` makes enough splits to fill the GPU. `single_launch_tiling` makes just one, so that a program
owns whole channels and needs no partials.
"""

from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, iterations_per_program, round_up
from ..matrix import CHANNELS, PIXELS, VECTOR
from ..planning import RESIDENT_WARPS, best_tile_length, needs_int64, tile_elements
from .arguments import StripTile
from .views import (
    COLUMN_MAJOR,
    LINE_ELEMENTS,
    PADDED_COLUMN_MAJOR,
    PADDED_ROW_MAJOR,
    ROW_MAJOR,
    SMALL_PLANE,
    Layouts,
    View,
    simple_view,
    vectorized_view,
)

_WARPS = 4  # Every thread repeats the program's set-up, so small layers cannot afford more.
# Each column of a strip costs 24 bytes of partials, written and read. With this many rows that is 5% of the
# traffic.
_MIN_ROWS = 80
_MIN_UTILIZATION = 0.85  # the fraction of the tiles' elements that should lie inside the matrix
# A single launch loops twice, and each iteration waits for memory. A second launch is faster than a loop of
# more tiles than this, or than more rows than this if each row is a separate cache line to look up.
_SINGLE_LAUNCH_MAX_TILES, _SINGLE_LAUNCH_MAX_ROWS = 4, 2048
# A launch that merges partials takes about as long as this many more iterations of the loop that sums.
_MERGE_LAUNCH_ITERATIONS = 3


class Loop(NamedTuple):
    """What the tiling needs to know of a kernel's loop."""

    sums: bool  # whether it sums the columns, and so writes partials
    tiles_per_iteration: int
    half_tile_scale: int  # Tiles of a half type have this many times the usual rows.
    min_iterations: int  # for a program, so that its set-up stays under about half of its instructions


# The forward kernels read one tensor where the backward ones read two. To keep as many bytes in flight, they
# load two tiles at once, or a larger one.
MOMENTS_LOOP = Loop(sums=True, tiles_per_iteration=2, half_tile_scale=1, min_iterations=2)
NORMALIZE_LOOP = Loop(sums=False, tiles_per_iteration=1, half_tile_scale=2, min_iterations=2)
GRADIENT_SUMS_LOOP = Loop(sums=True, tiles_per_iteration=1, half_tile_scale=1, min_iterations=4)
GRADIENT_LOOP = Loop(sums=False, tiles_per_iteration=1, half_tile_scale=1, min_iterations=3)


class Tiling(NamedTuple):
    """A view, divided into strips. The first fields are the choices, and the properties follow from them."""

    layouts: Layouts
    view: View
    tile_columns: int
    tile_rows: int
    warps: int
    tiles_per_strip: int = 1

    @property
    def columns_per_strip(self) -> int:
        if self.view.kind != PADDED_ROW_MAJOR:
            return self.tile_columns
        # This view counts in planes. 1,024 columns hold 18 padded 7x7 planes, and the other 16 stay empty.
        planes_in_tile = self.tile_columns // (VECTOR * self.view.channel_width)
        return min(planes_in_tile, self._factor_count - 1)

    @property
    def strips_across(self) -> int:
        return cdiv(self.view.columns, self.columns_per_strip)

    @property
    def splits(self) -> int:
        return cdiv(self.view.rows, self.tiles_per_strip * self.tile_rows)

    @property
    def programs(self) -> int:
        return self.splits * self.strips_across

    @property
    def columns_per_channel(self) -> int:
        return self.view.columns // self.layouts.x.channels

    @property
    def partial_count(self) -> int:
        """How many partials of each channel a kernel that sums would write."""
        return self.splits * self.columns_per_channel

    @property
    def owns_mask_bytes(self) -> bool:
        """Whether the eight elements of each byte of the ReLU mask fall in one tile."""
        tile = self.tile
        return (tile.column_vector if tile.contiguous_rows else tile.row_vector) == VECTOR

    @property
    def tile(self) -> StripTile:
        """The kernel's compile-time argument."""
        x, view = self.layouts.x, self.view
        # Claim a factor of an axis only if x, or another input, is contiguous along it and so can vectorize.
        other_axes = {other.access.contiguous_axis for other in view.others.strided}
        vectors_along_rows = view.kind == PADDED_ROW_MAJOR or (
            view.columns % VECTOR == 0 and (view.kind == ROW_MAJOR or CHANNELS in other_axes)
        )
        vectors_down_columns = view.kind == PADDED_COLUMN_MAJOR or (
            x.plane_size % VECTOR == 0 and (view.kind == COLUMN_MAJOR or PIXELS in other_axes)
        )
        vectors_of_channels = view.kind == ROW_MAJOR and view.channel_width == 1 and x.channels % VECTOR == 0
        may_overrun = view.kind == PADDED_COLUMN_MAJOR or (view.kind == ROW_MAJOR and vectors_along_rows)
        # Each of 128 threads can make four loads of partials: of 16 bytes if the channels allow it, or of 4.
        loaded_at_once = 2048 if vectors_of_channels else 512
        partials_size = 3 * x.channels * self.partial_count  # Forward's partials have three fields.
        return StripTile(
            view=view.kind,
            contiguous_rows=view.kind in (ROW_MAJOR, PADDED_ROW_MAJOR),
            columns=self.tile_columns,
            rows=self.tile_rows,
            factor_count=self._factor_count,
            max_plane_vectors=self._max_plane_vectors,
            column_vector=VECTOR if vectors_along_rows else 1,
            row_vector=VECTOR if vectors_down_columns else 1,
            channel_vector=VECTOR if vectors_of_channels else 1,
            max_partials=min(max(loaded_at_once // self._factor_count, 8), 128),
            ragged=may_overrun and self.layouts.numel % VECTOR != 0,
            int64_offsets=self.layouts.int64_offsets or needs_int64(view.rows, partials_size),
        )

    @property
    def _max_plane_vectors(self) -> int:
        """There are only two bounds, to keep the compiled variants few."""
        if self.view.kind != PADDED_ROW_MAJOR:
            return 0
        return 8 if self.view.channel_width <= 8 else SMALL_PLANE // VECTOR

    @property
    def _factor_count(self) -> int:
        """A power of two. A strip of a padded view also needs the factors of the channel after its last."""
        if self.view.kind == PADDED_ROW_MAJOR:
            return 32 if self.view.channel_width <= 8 else 16
        return 2 * self.tile_columns if self.view.kind == PADDED_COLUMN_MAJOR else self.tile_columns


def single_launch_tiling(layouts: Layouts, gpu: Gpu, *, tensor_count: int) -> Tiling | None:
    """Give each program whole channels, or return None if splitting them over two launches is faster.

    `tensor_count` is how many tensors of x's size the launch would read or write. The strips must be short,
    and one of these must hold: the layer is too small to saturate DRAM, it has too few rows to pay for
    partials, or its strips happen to make one efficient wave.
    """
    x = layouts.x
    latency_bound = tensor_count * layouts.numel * layouts.itemsize < gpu.saturation_bytes
    tiling = _whole_channel_tiling(layouts, latency_bound=latency_bound)
    view = tiling.view
    if tiling.tiles_per_strip > _SINGLE_LAUNCH_MAX_TILES:
        return None
    if view.kind == ROW_MAJOR and view.rows > _SINGLE_LAUNCH_MAX_ROWS:
        return None
    if latency_bound or view.rows < _MIN_ROWS:
        return tiling

    if view.kind == ROW_MAJOR:
        vectorized = x.channels % VECTOR == 0
    else:
        vectorized = x.plane_size % VECTOR == 0 and x.plane_size >= LINE_ELEMENTS
    full_tiles = view.rows >= _MIN_UTILIZATION * tiling.tiles_per_strip * tiling.tile_rows
    one_wave = gpu.sm_count / 2 <= tiling.programs <= gpu.sm_count * (RESIDENT_WARPS // tiling.warps)
    return tiling if vectorized and full_tiles and one_wave else None


def _whole_channel_tiling(layouts: Layouts, *, latency_bound: bool) -> Tiling:
    view, elements, warps = simple_view(layouts), tile_elements(layouts.itemsize), 2 * _WARPS
    if view.kind == COLUMN_MAJOR:
        # A tile has 1, 8 or 64 columns. Fewer columns make more programs, so a small layer takes them
        # even if its tiles are then mostly empty.
        rows = best_tile_length(
            view.rows,
            (elements, elements // 8, elements // 64),
            min_utilization=0.25 if latency_bound else _MIN_UTILIZATION,
        )
        columns = elements // rows
    elif latency_bound:
        # Strips of a single vector use as many SMs as vectorized accesses can. Each iteration waits for
        # memory, so the tile and the warps are doubled where that many threads have enough registers.
        columns, rows = VECTOR, elements // VECTOR
        needs_few_registers = layouts.itemsize == 2 and not (layouts.int64_offsets or view.others.strided)
        if needs_few_registers and view.columns % VECTOR == 0:
            rows, warps = 2 * rows, 2 * warps
    else:
        columns, rows = LINE_ELEMENTS, elements // LINE_ELEMENTS
    tiles = cdiv(view.rows, rows)
    return Tiling(layouts, view, tile_columns=columns, tile_rows=rows, warps=warps, tiles_per_strip=tiles)


def split_tiling(layouts: Layouts, loop: Loop, gpu: Gpu) -> Tiling:
    """Split the rows over enough programs to fill the GPU.

    Two launches over one tensor may get different tilings, and even different views. They can, because
    partials are stored by channel, and the ReLU mask by offset in x.
    """
    view = vectorized_view(layouts, min_rows=_MIN_ROWS if loop.sums else _MIN_ROWS // 2)
    elements = tile_elements(layouts.itemsize) // 2  # That function's tile is for 8 warps.
    columns = _tile_columns(layouts, view, elements)
    rows = max(elements // columns, 1) * (loop.half_tile_scale if layouts.itemsize == 2 else 1)
    tiling = Tiling(layouts, view, tile_columns=columns, tile_rows=rows, warps=_WARPS)

    # Sums cost more to set up if each column has to work out its channel, and more to take if they must mask
    # padding. Programs then get one more iteration.
    columns_find_channels = view.kind == ROW_MAJOR and tiling.tile.channel_vector == 1
    costly_sums = loop.sums and (columns_find_channels or view.kind == PADDED_COLUMN_MAJOR)
    column_iterations = cdiv(view.rows, rows * loop.tiles_per_iteration)  # to cover all the rows
    iterations = iterations_per_program(
        column_iterations,
        loops=tiling.strips_across,
        sm_count=gpu.sm_count,
        resident=range(RESIDENT_WARPS // _WARPS, 2 * RESIDENT_WARPS // _WARPS + 1),  # at 128 to 64 registers
        min_iterations=loop.min_iterations + costly_sums,
    )
    tiling = tiling._replace(tiles_per_strip=iterations * loop.tiles_per_iteration)

    # Slightly longer strips may leave so few partials that the next kernel can merge them itself. That saves
    # a launch. It must leave programs for half of the SMs, or at least as many programs as before.
    max_splits = tiling.tile.max_partials // tiling.columns_per_channel
    if loop.sums and max_splits > 0:
        more_iterations = cdiv(column_iterations, max_splits)
        if iterations < more_iterations <= iterations + _MERGE_LAUNCH_ITERATIONS:
            longer = tiling._replace(tiles_per_strip=more_iterations * loop.tiles_per_iteration)
            if longer.programs >= min(gpu.sm_count / 2, tiling.programs):
                return longer
    return tiling


def _tile_columns(layouts: Layouts, view: View, elements: int) -> int:
    """Choose the width of a tile of `elements`. There are few widths, so a new image size rarely compiles."""
    if view.kind == PADDED_ROW_MAJOR:
        return 32 * _WARPS * VECTOR  # Each thread keeps to one vector of a row.
    reads_channels_last = any(other.access.contiguous_axis == CHANNELS for other in view.others.strided)
    if view.kind == ROW_MAJOR or reads_channels_last:
        return LINE_ELEMENTS

    if layouts.x.plane_size >= SMALL_PLANE:
        widths, min_utilization = (1, 8, 64), _MIN_UTILIZATION
    else:  # Small planes need their neighbours in the same tile, even if that leaves it emptier.
        widths, min_utilization = (8, 64, 1), 0.6

    def utilization(columns: int) -> float:
        rows = 2 * elements // columns  # The forward kernels take twice `elements` in an iteration.
        return view.columns * view.rows / (round_up(view.columns, columns) * round_up(view.rows, rows))

    # The first width that is full enough wins, or else the fullest.
    return max(widths, key=lambda columns: min(utilization(columns), min_utilization))
