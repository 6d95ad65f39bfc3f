"""Divides a view's matrix among programs, and chooses their tile.

A program owns a *strip*: as many of the view's columns as fit in one tile, and a range of rows. It loops down
its strip tile by tile. The strips that lie side by side, and so have the same rows, form a *split*. This is
how an H100 sums bfloat16 channels_last `[64, 2048, 7, 7]`, with tiles of 64 columns and 32 rows:

                 columns 0..63   64..127            1984..2047
                +-------------+------------+- ... -+-------------+
    split 0     | program 0   | program 1  |       | program 31  |   rows 0..255: 8 tiles
                +-------------+------------+- ... -+-------------+
    split 1     | program 32  | program 33 |       | program 63  |   rows 256..511
                :             :            :       :             :
    split 12    | program 384 |            |       | program 415 |   rows 3072..3135: the last is shorter
                +-------------+------------+- ... -+-------------+

With several splits, no program sees a whole channel. Each writes a *partial* for each of its columns, which
is that column's sums over the strip's rows, and a later launch merges them. A channel has
`splits * columns per channel` partials: 13 here. `kernels/partials.py` has their layout.

In PADDED_ROW_MAJOR, each of a strip's columns is a whole padded plane. `views.py` has a table of its units.

`split_tiling` makes enough splits to fill the GPU. `single_launch_tiling` makes just one, so that a program
owns whole channels and needs no partials. A *single-launch layer* is one that gets such a tiling. Most are
*latency-bound*: they move fewer bytes than `Gpu.saturation_bytes`, so their time goes into waiting for loads.
"""

from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, iterations_per_program, round_up
from ..matrix import CHANNELS, PIXELS, VECTOR
from ..planning import (
    MAX_MOMENT_TILES,
    RESIDENT_WARPS,
    best_tile_length,
    channels_last_tile_width,
    needs_int64,
    tile_elements,
)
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

# The warps of a program in `split_tiling`. Every thread repeats the program's set-up, so more warps would
# cost too much where strips are short.
_WARPS = 4
# A single launch cannot split the rows. It takes a larger tile instead, with this many warps or double that.
_SINGLE_LAUNCH_WARPS = 8
# The rows that a view needs for partials to be cheap. In forward, a column's partial is three float32
# values, written and then read: 24 bytes. Each of its elements is read twice and written once: 6 bytes in a
# half type. With 80 rows, the partial adds 24 / (80 * 6) = 5%. The limit applies only to the rows of the
# whole view, and not to those of a strip, so with several splits the partials may add more.
_MIN_ROWS = 80
_MIN_UTILIZATION = 0.85  # the fraction of the tiles' elements that should lie inside the matrix
# Use a single launch only for strips of at most 4 tiles and, in ROW_MAJOR, 2,048 rows. It loops over its
# strip twice, and each iteration waits for memory. In ROW_MAJOR each row is also a separate cache line to
# look up. Beyond these limits, two launches are faster.
_SINGLE_LAUNCH_MAX_TILES, _SINGLE_LAUNCH_MAX_ROWS = 4, 2048
# A launch that merges partials takes about as long as this many more iterations of the loop that sums.
_MERGE_LAUNCH_ITERATIONS = 3


class Loop(NamedTuple):
    """What the tiling needs to know of a kernel's loop."""

    sums: bool  # whether it sums the columns, and so writes partials
    tiles_per_iteration: int
    half_dtype_row_multiplier: int  # In float16 and bfloat16, a tile has this many times the usual rows.
    min_iterations: int  # for a program, so that its set-up stays under about half of its instructions
    crowded: bool = False  # whether the epilogue may take it past 128 registers a thread
    takes_moments: bool = False  # see `MAX_MOMENT_TILES`


# The forward kernels read one tensor where the backward ones read two. To keep as many bytes in flight, they
# load two tiles at once, or a larger one.
MOMENTS_LOOP = Loop(
    sums=True, tiles_per_iteration=2, half_dtype_row_multiplier=1, min_iterations=2, takes_moments=True
)
NORMALIZE_LOOP = Loop(sums=False, tiles_per_iteration=1, half_dtype_row_multiplier=2, min_iterations=2)
GRADIENT_SUMS_LOOP = Loop(sums=True, tiles_per_iteration=1, half_dtype_row_multiplier=1, min_iterations=4)
GRADIENT_LOOP = Loop(sums=False, tiles_per_iteration=1, half_dtype_row_multiplier=1, min_iterations=3)


class Tiling(NamedTuple):
    """A view, divided into strips. The first fields are the choices, and the properties follow from them."""

    layouts: Layouts
    view: View
    tile_columns: int  # in elements, in every view
    tile_rows: int
    warps: int
    tiles_per_strip: int = 1

    @property
    def planes_per_strip(self) -> int:
        """Only for PADDED_ROW_MAJOR. A tile 1,024 elements across holds 18 padded 7x7 planes of 56."""
        planes_in_tile = self.tile_columns // (VECTOR * self.view.vectors_per_plane)
        return min(planes_in_tile, self._factor_count - 1)  # One entry is for the channel after the last.

    @property
    def columns_per_strip(self) -> int:
        """In the unit of `View.columns`."""
        return self.planes_per_strip if self.view.kind == PADDED_ROW_MAJOR else self.tile_columns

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
    def vectorized(self) -> bool:
        """Whether tiles are made of whole vectors of x. Only then can a launch write the ReLU mask."""
        tile = self.tile
        return (tile.vector_along_row if tile.contiguous_rows else tile.vector_down_column) == VECTOR

    @property
    def tile(self) -> StripTile:
        """The kernel's compile-time argument."""
        x, view = self.layouts.x, self.view
        # Promise a multiple of 8 along an axis only if x, or another input, is contiguous along that axis.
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
        partials_size = 3 * x.channels * self.partial_count  # Partials have up to three fields.
        return StripTile(
            view=view.kind,
            contiguous_rows=view.kind in (ROW_MAJOR, PADDED_ROW_MAJOR),
            columns=self.tile_columns,
            rows=self.tile_rows,
            factor_count=self._factor_count,
            max_plane_vectors=self._max_plane_vectors,
            vector_along_row=VECTOR if vectors_along_rows else 1,
            vector_down_column=VECTOR if vectors_down_columns else 1,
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
        return 8 if self.view.vectors_per_plane <= 8 else SMALL_PLANE // VECTOR

    @property
    def _factor_count(self) -> int:
        """A power of two. A strip of a padded view also needs the factors of the channel after its last."""
        if self.view.kind == PADDED_ROW_MAJOR:
            return 32 if self.view.vectors_per_plane <= 8 else 16
        return 2 * self.tile_columns if self.view.kind == PADDED_COLUMN_MAJOR else self.tile_columns


def single_launch_tiling(layouts: Layouts, gpu: Gpu, *, tensor_count: int) -> Tiling | None:
    """Give each program whole channels, or return None if splitting them over two launches is faster.

    `tensor_count` is how many tensors of x's size the launch would read or write. The strips must be short,
    and one of these must hold: the layer is latency-bound, it has too few rows to pay for partials, or its
    strips happen to make one efficient wave.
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
        efficient_accesses = x.channels % VECTOR == 0
    else:
        # A column is contiguous in memory only within a plane, so a plane should fill at least a cache line.
        efficient_accesses = x.plane_size % VECTOR == 0 and x.plane_size >= LINE_ELEMENTS
    full_tiles = view.rows >= _MIN_UTILIZATION * tiling.tiles_per_strip * tiling.tile_rows
    one_wave = gpu.sm_count / 2 <= tiling.programs <= gpu.sm_count * (RESIDENT_WARPS // tiling.warps)
    return tiling if efficient_accesses and full_tiles and one_wave else None


def _whole_channel_tiling(layouts: Layouts, *, latency_bound: bool) -> Tiling:
    view, elements, warps = simple_view(layouts), tile_elements(layouts.itemsize), _SINGLE_LAUNCH_WARPS
    if view.kind == COLUMN_MAJOR:
        # A tile has 1, 8 or 64 columns. Fewer columns make more programs, so a latency-bound layer takes
        # them even if its tiles are then mostly empty.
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
    # A loop that writes no partials can do with fewer rows. That it is half as many is only a tuned choice.
    view = vectorized_view(layouts, min_rows=_MIN_ROWS if loop.sums else _MIN_ROWS // 2)
    elements = tile_elements(layouts.itemsize) // 2  # That function's tile is for 8 warps.
    if loop.crowded and layouts.int64_offsets:  # Offsets of two registers each would make it spill.
        elements //= 2
    columns = _tile_columns(layouts, view, elements)
    rows = max(elements // columns, 1)
    # An image scale and a strided residual both find each row's image, which would spill with more rows.
    if layouts.itemsize == 2 and not (layouts.scale_stride is not None and view.others.strided):
        rows *= loop.half_dtype_row_multiplier
    tiling = Tiling(layouts, view, tile_columns=columns, tile_rows=rows, warps=_WARPS)

    # Sums cost more to set up if each column has to work out its channel, and more to take if they must mask
    # padding. Programs then get one more iteration.
    columns_find_channels = view.kind == ROW_MAJOR and tiling.tile.channel_vector == 1
    costly_sums = loop.sums and (columns_find_channels or view.kind == PADDED_COLUMN_MAJOR)
    column_iterations = cdiv(view.rows, rows * loop.tiles_per_iteration)  # to cover all the rows
    resident = RESIDENT_WARPS // _WARPS  # programs on an SM, at 128 registers a thread
    max_iterations = column_iterations
    if loop.takes_moments:
        max_iterations = MAX_MOMENT_TILES[layouts.itemsize] // loop.tiles_per_iteration
    iterations = iterations_per_program(
        column_iterations,
        loops=tiling.strips_across,
        sm_count=gpu.sm_count,
        resident=range(resident - loop.crowded, 2 * resident + 1),  # from 128 registers, or 168, to 64
        min_iterations=loop.min_iterations + costly_sums,
        max_iterations=max_iterations,
    )
    tiling = tiling._replace(tiles_per_strip=iterations * loop.tiles_per_iteration)

    # Slightly longer strips may leave so few partials that the next kernel can merge them itself. That saves
    # a launch. It must leave programs for half of the SMs, or at least as many programs as before.
    # The limit here is an estimate: it is this tile's `max_partials`, while `plan.py` decides by the next
    # kernel's. They can differ. For bfloat16 NCHW `[72, 1024, 3, 3]` they are 16 and 8, so its 9 partials
    # look few enough here, and still take a merging launch.
    max_splits = tiling.tile.max_partials // tiling.columns_per_channel
    if loop.sums and max_splits > 0:
        more_iterations = cdiv(column_iterations, max_splits)
        if iterations < more_iterations <= min(iterations + _MERGE_LAUNCH_ITERATIONS, max_iterations):
            longer = tiling._replace(tiles_per_strip=more_iterations * loop.tiles_per_iteration)
            if longer.programs >= min(gpu.sm_count / 2, tiling.programs):
                return longer
    return tiling


def _tile_columns(layouts: Layouts, view: View, elements: int) -> int:
    """Choose the width of a tile of `elements`. There are few widths, so a new image size rarely compiles."""
    if view.kind == PADDED_ROW_MAJOR:
        return 32 * _WARPS * VECTOR  # Each thread keeps to one vector of a row.
    reads_channels_last = any(other.access.contiguous_axis == CHANNELS for other in view.others.strided)
    if view.kind == ROW_MAJOR and reads_channels_last and layouts.reads_skip_slices:
        return channels_last_tile_width(view.columns)  # A row is one pixel, of as few as 16 channels.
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
