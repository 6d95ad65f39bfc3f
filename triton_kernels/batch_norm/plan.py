"""Chooses the tiles and programs with which batch norm's kernels walk the matrix that `cuts` describes."""

from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, iterations_per_program, round_up
from ..matrix import CHANNELS, PIXELS, VECTOR, Access, PixelMatrix
from ..planning import RESIDENT_WARPS, best_tile_length, needs_int64, register_limit, tile_elements
from ..positional import divisors, opaque
from .cuts import GROUPED, LINE, PLANES, ROUNDED, ROWS, SMALL_PLANE, Cut, Problem, plain_cut, vector_cut

_WARPS = 4  # Every thread repeats the set-up, so small layers cannot afford more.
# Each column of a strip costs 24 bytes of partial sums. With this many rows that is 5% of the traffic.
_MIN_ROWS = 80
_BUSY_LANES = 0.85  # the share of a tile's lanes that should have an element
# A single launch loops twice, and each turn waits for memory. Longer loops, or more rows than this to look
# up one line at a time, take longer than a second launch.
_SINGLE_LAUNCH_TILES, _SINGLE_LAUNCH_ROWS = 4, 2048
# A launch that merges partial sums takes as long as about this many more turns of the summing loop.
_MERGE_TURNS = 3


class Work(NamedTuple):
    """What a kernel does with each tile, as far as its plan depends on that."""

    sums: bool
    tiles_per_turn: int  # of its loop
    tile_scale: int  # Half-precision tiles are this many times the usual size.
    min_turns: int  # for a program, so that its set-up stays under about half of its instructions


# A kernel that reads one tensor needs twice as many of its bytes in flight as one that reads two.
MOMENTS = Work(sums=True, tiles_per_turn=2, tile_scale=1, min_turns=2)
NORMALIZE = Work(sums=False, tiles_per_turn=1, tile_scale=2, min_turns=2)
GRADIENT_SUMS = Work(sums=True, tiles_per_turn=1, tile_scale=1, min_turns=4)
GRADIENT = Work(sums=False, tiles_per_turn=1, tile_scale=1, min_turns=3)


class View(NamedTuple):
    """The compile-time part of a walk."""

    kind: int
    row_major: bool  # whether memory runs along a row, as in ROWS and GROUPED
    columns: int  # of a tile
    rows: int
    table: int  # how many channels' statistics a program holds
    plane_vectors: int  # for GROUPED, a bound on the vectors of a widened plane
    column_vector: int  # a known factor of the number of columns
    row_vector: int  # and of a plane's rows
    channel_vector: int  # runs of this many columns are consecutive channels
    merged_slots: int  # partial sums of each column that a program can merge for itself, in one round trip
    ragged: bool  # the tensor's last vector is incomplete
    wide: bool

    @property
    def owns_mask_bytes(self) -> bool:
        """Whether the eight elements of each mask byte fall in one tile."""
        return (self.column_vector if self.row_major else self.row_vector) == VECTOR


class Walk(NamedTuple):
    programs: int
    warps: int
    registers: int  # the limit for each thread
    slots: int  # partial sums per channel; 0 if each program owns whole channels
    view: View
    # For the kernels: the sizes, then each other tensor's strides, the view, and each one's access.
    # Strides and access are None for a tensor that is absent or laid out like x.
    arguments: tuple[object, ...]


def plan_single_launch(problem: Problem, tensors: int, gpu: Gpu) -> Walk | None:
    """Give each program whole channels, if that beats a second launch. `tensors` are read or written."""
    x, cut, elements = problem.x, plain_cut(problem), tile_elements(problem.itemsize)
    small = tensors * x.channels * x.pixel_count * problem.itemsize < gpu.saturation_bytes
    few_rows = cut.rows < _MIN_ROWS  # Partial sums would rival the data.
    warps = 2 * _WARPS
    if cut.kind == PLANES:
        rows = best_tile_length(
            cut.rows,
            (elements, elements // 8, elements // 64),
            min_utilization=0.25 if small else _BUSY_LANES,
        )
        columns = elements // rows
    elif small:
        # The narrowest strips that have 16-byte accesses, to use as many SMs as possible. Each loop turn
        # waits for memory, so tiles are doubled where twice the warps have the registers for it.
        doubled = (
            problem.itemsize == 2 and cut.columns % VECTOR == 0 and not (problem.wide or any(cut.others))
        )
        columns, rows, warps = VECTOR, elements // VECTOR * (1 + doubled), warps * (1 + doubled)
    else:
        columns, rows = LINE, elements // LINE

    tiles, programs = cdiv(cut.rows, rows), cdiv(cut.columns, columns)
    short = tiles <= _SINGLE_LAUNCH_TILES and (cut.kind == PLANES or cut.rows <= _SINGLE_LAUNCH_ROWS)
    aligned = (
        x.channels % VECTOR == 0 if cut.kind == ROWS else x.plane_size % VECTOR == 0 and x.plane_size >= LINE
    )
    efficient = aligned and cut.rows >= _BUSY_LANES * tiles * rows
    one_wave = gpu.sm_count / 2 <= programs <= gpu.sm_count * (RESIDENT_WARPS // warps)
    if short and (small or few_rows or (efficient and one_wave)):
        return _walk(problem, cut, columns, rows, warps, tiles, single_launch=True)
    return None


def plan_walk(problem: Problem, work: Work, gpu: Gpu) -> Walk:
    """Split the rows over enough programs to fill the GPU."""
    cut = vector_cut(problem, _MIN_ROWS if work.sums else _MIN_ROWS // 2) or plain_cut(problem)
    elements = tile_elements(problem.itemsize) // 2
    columns = _tile_columns(problem.x, cut, elements)
    rows = max(elements // columns, 1) * (work.tile_scale if problem.itemsize == 2 else 1)
    turns, blocks = cdiv(cut.rows, rows * work.tiles_per_turn), cdiv(cut.columns, cut.block_columns(columns))
    # Sums cost more to set up where each column has to find its channel, and more to take where they mask.
    costly = cut.kind == ROUNDED or (cut.kind == ROWS and (cut.inner > 1 or problem.x.channels % VECTOR != 0))
    min_turns = work.min_turns + (work.sums and costly)
    resident = range(RESIDENT_WARPS // _WARPS, 2 * RESIDENT_WARPS // _WARPS + 1)  # at 128 to 64 registers
    span = iterations_per_program(
        turns, blocks, sm_count=gpu.sm_count, resident=resident, min_iterations=min_turns
    )

    def walk(span: int) -> Walk:
        return _walk(problem, cut, columns, rows, _WARPS, span * work.tiles_per_turn, single_launch=False)

    best = walk(span)
    # Slightly longer programs may leave so few partial sums that the next kernel can merge them itself.
    few_splits = best.view.merged_slots // (cut.columns // problem.x.channels)
    if work.sums and few_splits and span < cdiv(turns, few_splits) <= span + _MERGE_TURNS:
        longer = walk(cdiv(turns, few_splits))
        if 2 * longer.programs >= min(gpu.sm_count, 2 * best.programs):
            return longer
    return best


def _tile_columns(x: PixelMatrix, cut: Cut, elements: int) -> int:
    """There are few widths, so that a new image size rarely compiles a kernel."""
    if cut.kind == GROUPED:
        return 32 * _WARPS * VECTOR  # a vector for each thread
    if cut.kind == ROWS or any(other and other.access.contiguous_axis == CHANNELS for other in cut.others):
        return LINE
    # Small planes need their neighbours in the tile, even at the cost of more idle lanes.
    widths, enough = ((1, 8, 64), _BUSY_LANES) if x.plane_size >= SMALL_PLANE else ((8, 64, 1), 0.6)

    def busy_lanes(columns: int) -> float:
        padded = round_up(cut.columns, columns) * round_up(cut.rows, 2 * elements // columns)
        return min(cut.columns * cut.rows / padded, enough)

    return max(widths, key=busy_lanes)


def _access(other: PixelMatrix | None) -> Access | None:
    if other is None:
        return None
    # Vectors of 2 and 4, and single images, would each be one more variant to compile.
    unit, vector, linear = other.access
    if unit == PIXELS:
        return Access(unit, VECTOR if vector == VECTOR and other.plane_size % VECTOR == 0 else 1, False)
    return Access(unit, VECTOR if vector == VECTOR else 1, linear)


def _walk(
    problem: Problem, cut: Cut, columns: int, rows: int, warps: int, tiles: int, single_launch: bool
) -> Walk:
    x = problem.x
    numel = x.channels * x.pixel_count
    splits = cdiv(cut.rows, tiles * rows)
    slots = 0 if single_launch else splits * cut.columns // x.channels
    wide = problem.wide or needs_int64(
        cut.rows, 3 * x.channels * max(slots, 1)
    )  # A slot has three statistics.
    accesses = [_access(other) for other in cut.others]
    units = {access.contiguous_axis for access in accesses if access}
    whole_columns = cut.kind == GROUPED or (
        cut.columns % VECTOR == 0 and (cut.kind == ROWS or CHANNELS in units)
    )
    whole_rows = cut.kind == ROUNDED or (
        x.plane_size % VECTOR == 0 and (cut.kind == PLANES or PIXELS in units)
    )
    ragged = numel % VECTOR != 0 and (cut.kind == ROUNDED or (cut.kind == ROWS and whole_columns))
    whole_channels = cut.kind == ROWS and cut.inner == 1 and x.channels % VECTOR == 0
    view = View(
        kind=cut.kind,
        row_major=cut.kind in (ROWS, GROUPED),
        columns=columns,
        rows=rows,
        table=cut.table(columns),
        plane_vectors=cut.plane_vectors,
        column_vector=VECTOR if whole_columns else 1,
        row_vector=VECTOR if whole_rows else 1,
        channel_vector=VECTOR if whole_channels else 1,
        # Four accesses for each thread, of 16 bytes if the channels allow it.
        merged_slots=min(max((2048 if whole_channels else 512) // cut.table(columns), 8), 128),
        ragged=ragged,
        wide=wide,
    )

    blocks = cdiv(cut.columns, cut.block_columns(columns))
    image_rows = cut.rows // x.images if cut.kind == ROUNDED else x.plane_size
    counts = opaque(
        x.plane_size,
        numel,
        cut.columns,
        cut.rows,
        tiles,
        cut.columns // x.channels,
        cut.block_columns(columns),
    )
    sizes = counts, divisors(blocks, x.channels, cut.inner, image_rows)
    strides = [other and other.strides for other in cut.others]
    # With no limit, ptxas may take a few more registers, and fewer programs than planned would fit on an SM.
    plain = view.owns_mask_bytes and not (ragged or any(cut.others) or problem.crowded)
    limit = register_limit(problem.itemsize, int64_offsets=wide, fits_128=plain)
    return Walk(blocks * splits, warps, limit, slots, view, (sizes, *strides, view, *accesses))
