"""Chooses pooling's kernel. `windows.py` defines window, source and result.

For each pass, the first case that fits decides. The examples are NCHW bfloat16 tensors of 32 images and 256
channels, on an H100. An output of the input's own size never gets here, since `launch.py` makes it a copy.

    Case and kernel          When                                    Why
    Forward
    1  planes_kernel         The output is 1x1, and the input is     The input is one flat array, so it loads
                             dense NCHW. Example: 7x7 to 1x1         in vectors whatever the plane's size.

    2  band_kernel, with     NCHW rows of 64 or more pixels divide   Case 4 would load NCHW in scalars. This
       a fixed width         into windows of exactly 2, 4 or 8       loads vectors, and one reshape sums all
                             columns and up to 8 rows.               the windows of a tile.
                             64x64 to 32x32

    3  band_kernel           Windows have 8 or more columns, or the  A whole program sums each window, so its
                             output is 1x1, or case 4 would leave    threads read adjacent elements, and a
                             SMs idle. 65x65 to 6x6                  window can be split over programs.

    4  gather_kernel         Otherwise. 13x13 to 6x6                 One thread can sum a small window.

    Backward, by the sizes of the forward pass
    5  downsample_backward_  Neither axis grew, `grad_input` is      Many pixels of a tile then have the same
       kernel, with a table  NCHW, some windows overlap, and its     gradient. Each is computed once, which
                             tiles have 1,024 pixels but need at     saves up to four scalar loads for
                             most 256 entries: `_table_entries`.     every element.
                             65x65 to 6x6, 32x32 to 7x7

    6  downsample_backward_  Neither axis grew. 7x7 to 1x1,          An input is in at most 2x2 windows, so
       kernel                64x64 to 32x32, 13x13 to 6x6            there is no loop over a window.

    7  band_kernel           An axis grew, and an input feeds 8 or   The backward pass of enlarging is a
                             more outputs along a row, or case 8     reduction, as in case 3.
                             would leave SMs idle. 4x4 to 64x64

    8  gather_kernel         An axis grew. 5x5 to 7x7                As in case 4.

A *band* is the source rows that make one row of the result. `kernels/zones.py` draws the *table* of distinct
gradients, and its entries.

`planes_kernel` and `band_kernel` are reductions, and `plan_reductions.py` sizes them. If their windows are
too few to fill the GPU, it splits each over several programs and adds a launch of `finish_kernel`. The other
two are resampling kernels, and `resampling.py` chooses their tiles.
"""

from ..._gpu import Gpu
from ..._plan_tools import cdiv
from ..._schedule import Buffer
from .. import unspecialized
from ..division import Divisor
from ..matrix import PIXELS
from ..planning import MAX_PROGRAMS, Launch
from ..resampling import MAX_TILE_PIXELS, Resampling, plan_resampling
from .kernels.downsample_backward import DISJOINT, OVERLAPPING, SINGLE, downsample_backward_kernel
from .kernels.gather import MaxWindow, Taps, gather_kernel
from .kernels.zones import PoolAxis
from .plan_reductions import plan_band, plan_planes
from .problem import LARGE_WINDOW_AREA, PoolPlan, PoolProblem

_MIN_BAND_WINDOW_WIDTH = 8  # From this many columns, a window is summed by a program and not by a thread.
# The limits of case 2.
_MIN_FIXED_WIDTH_ROW = 64  # Its tiles have at least this many columns, which a shorter row would not fill.
_FIXED_WIDTHS = (2, 4, 8)
_MAX_FIXED_WIDTH_WINDOW_HEIGHT = 8
# `gather_kernel` loads a window of up to 9 pixels all at once, and a larger one 4 pixels of a row at a time.
_MAX_WINDOW_TAPS = 9
_MAX_ROW_TAPS = 4
# The entries that a table of distinct gradients may have. More would cost about as much as the tile itself.
_TABLE_SIZES = (MAX_TILE_PIXELS // 8, MAX_TILE_PIXELS // 4)


def plan_forward(x: Buffer, y: Buffer, gpu: Gpu) -> PoolPlan:
    problem = PoolProblem.of(x, y, gpu, backward=False)
    source = problem.source
    if source.access.contiguous_axis == PIXELS:
        is_dense = source.can_merge_planes() and source.merge_planes().channel_stride == source.plane_size
        if problem.result.plane_size == 1 and is_dense:
            return plan_planes(problem)
        if _has_fixed_width_windows(problem):
            return plan_band(problem, fixed_width=problem.window_width)
    return _plan_band_or_gather(problem)


def plan_backward(grad_output: Buffer, grad_input: Buffer, gpu: Gpu) -> PoolPlan:
    problem = PoolProblem.of(grad_output, grad_input, gpu, backward=True)
    an_axis_grew = (
        problem.source_height > problem.result_height or problem.source_width > problem.result_width
    )
    if an_axis_grew:
        return _plan_band_or_gather(problem)
    return PoolPlan(_plan_downsample_backward(problem))


def _has_fixed_width_windows(problem: PoolProblem) -> bool:
    return (
        problem.source_width >= _MIN_FIXED_WIDTH_ROW
        and problem.window_width in _FIXED_WIDTHS
        and problem.window_width * problem.result_width == problem.source_width
        and problem.window_height <= _MAX_FIXED_WIDTH_WINDOW_HEIGHT
    )


def _plan_band_or_gather(problem: PoolProblem) -> PoolPlan:
    """Sum each window by a thread or, if windows are large or few, by a program."""
    gather = _plan_gather(problem)
    is_global = problem.result.plane_size == 1 and not problem.backward
    if problem.window_width >= _MIN_BAND_WINDOW_WIDTH or is_global or _leaves_sms_idle(gather, problem):
        band = plan_band(problem)
        if band.main.programs <= MAX_PROGRAMS:  # More programs than that would each have a tiny window.
            return band
    return PoolPlan(gather)


def _leaves_sms_idle(gather: Launch, problem: PoolProblem) -> bool:
    """Whether `gather_kernel` has too few programs for its work. It cannot split a window to make more."""
    gpu = problem.gpu
    source_bytes = problem.source.channels * problem.source.pixel_count * problem.itemsize
    if source_bytes >= gpu.saturation_bytes and 2 * gather.programs < gpu.sm_count:
        return True
    return problem.window_area >= LARGE_WINDOW_AREA and gather.programs < gpu.sm_count


def _plan_resampling(problem: PoolProblem, *, shrink_tile_by: int) -> Resampling:
    return plan_resampling(
        problem.source,
        problem.result,
        problem.itemsize,
        problem.gpu,
        max_offset=problem.max_window_product,
        shrink_tile_by=shrink_tile_by,
    )


def _plan_gather(problem: PoolProblem) -> Launch:
    if problem.window_area <= _MAX_WINDOW_TAPS:
        taps = Taps(rows=problem.window_height, columns=problem.window_width, whole_window=True)
    else:
        taps = Taps(rows=1, columns=min(problem.window_width, _MAX_ROW_TAPS), whole_window=False)
    # Each tap holds a tile in registers.
    resampling = _plan_resampling(
        problem, shrink_tile_by=4 if taps.rows * taps.columns > _MAX_ROW_TAPS else 2
    )
    return resampling.launch(
        gather_kernel,
        BACKWARD=problem.backward,
        TAPS=taps,
        max_window=unspecialized.encode(MaxWindow(height=problem.window_height, width=problem.window_width)),
        axes=unspecialized.encode(problem.axis_divisors),
        interleaved_channels=resampling.interleaved_channels,
    )


def _plan_downsample_backward(problem: PoolProblem) -> Launch:
    # The axes are named as in the forward pass, whose input has the shape of this pass's result.
    vertical = PoolAxis(inputs=Divisor.of(problem.result_height), outputs=Divisor.of(problem.source_height))
    horizontal = PoolAxis(inputs=Divisor.of(problem.result_width), outputs=Divisor.of(problem.source_width))
    vertical_kind, horizontal_kind = _axis_kind(vertical), _axis_kind(horizontal)
    overlaps = OVERLAPPING.value in (vertical_kind, horizontal_kind)

    # Overlap takes up to four loads for each result. In channels_last each of them serves a whole vector of
    # channels. In NCHW each serves one element, and a table is worth having. The table's size is worked
    # out for the longest tile, so a plan with any other tile goes without one.
    table_entries = 0
    resampling = _plan_resampling(problem, shrink_tile_by=1)
    is_nchw = problem.result.access.contiguous_axis == PIXELS
    if overlaps and is_nchw and resampling.tile.pixels == MAX_TILE_PIXELS:
        table_entries = _table_entries(vertical, horizontal)
    if overlaps and not table_entries:  # Then every pixel of the tile holds several offsets and weights.
        resampling = _plan_resampling(problem, shrink_tile_by=2)

    return resampling.launch(
        downsample_backward_kernel,
        VERTICAL_KIND=vertical_kind,
        HORIZONTAL_KIND=horizontal_kind,
        TABLE_ENTRIES=table_entries,
        vertical=unspecialized.encode(vertical),
        horizontal=unspecialized.encode(horizontal),
        interleaved_channels=resampling.interleaved_channels,
    )


def _axis_kind(axis: PoolAxis) -> int:
    if axis.outputs.size == 1:
        return SINGLE.value
    return OVERLAPPING.value if axis.inputs.size % axis.outputs.size else DISJOINT.value


def _table_entries(vertical: PoolAxis, horizontal: PoolAxis) -> int:
    """Return the size of a table that serves any tile of `MAX_TILE_PIXELS`, or 0 if none is large enough.

    `kernels/zones.py` defines zones, of which each output has two. From 65x65 to 6x6, a tile ends at most 16
    rows below its first. That passes at most 2 more output rows, so the tile touches at most 6 row zones.
    With 12 column zones each, they need 72 entries, and get 128.
    """
    further_rows = cdiv(MAX_TILE_PIXELS - 1, horizontal.inputs.size)
    further_output_rows = cdiv(further_rows * vertical.outputs.size, vertical.inputs.size)
    row_zones = 2 * (1 + further_output_rows)
    column_zones = 2 * horizontal.outputs.size
    return next((size for size in _TABLE_SIZES if size >= row_zones * column_zones), 0)
