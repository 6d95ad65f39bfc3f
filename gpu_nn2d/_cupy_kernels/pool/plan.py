"""Plans adaptive average pooling.

For each pass, the first case that fits decides. `common/gather.cuh` defines source, result and window.

| Pass | Case | Kernels |
|---|---|---|
| Forward | Large windows, or vectorized channels_last | `pool_reduce`, and `pool_merge` if it is split |
| Forward | Otherwise | `pool_forward`, a gather |
| Backward | The output is much larger than the input, and neither axis shrank | `pool_reduce`, as above |
| Backward | Global pooling, if it vectorizes: see `_can_broadcast` | `pool_broadcast` |
| Backward | Otherwise | `pool_backward`, a gather |

kernels.cu explains the runs, parts and teams of `pool_reduce`, with diagrams.
"""

import math
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import LINE_BYTES, SECTOR_BYTES, cdiv, floor_power_of_two, next_power_of_two, round_up
from ..._schedule import Buffer
from ..common.gather_plan import Axis, AxisSizes, plan_gather
from ..planning import (
    INT32_LIMIT,
    MAX_THREADS,
    TARGET_THREADS_PER_SM,
    WARP,
    Divisor,
    ImageBatch,
    Launch,
    Strides,
    clamp,
)
from ..source import instantiate

_FILE = "pool/kernels.cu"
_LARGE_WINDOW = 32  # Pixels. In a smaller window, a team's set-up costs more than its sum.
_FORWARD_STRIP_CHANNELS = 4  # `PoolForwardRule::STRIP_CHANNELS` in kernels.cu
_REDUCE_UNROLL = 4  # the loads that a thread of `pool_reduce` has in flight
# Splitting a window leaves each thread at least this many accesses. The partials then add at most a few
# percent.
_MIN_SPLIT_ACCESSES = 8
# A thread with more accesses than this takes longer than a second launch does, however small the tensor is.
_MAX_UNSPLIT_ACCESSES = 32
# Limits the parts of one window. It gives every SM enough warps, and one warp few enough partials to merge.
_MAX_PARTS_PER_SM = 12
_MAX_PART_ACCESSES = 2**24  # so that positions within a part fit in 32 bits
_MAX_BROADCAST_ITERATIONS = 8  # This many stores pay for starting a thread.


class PoolPlan(NamedTuple):
    first: Launch
    merge: Launch | None = None
    parts: int = 0  # of each window, if `first` is `pool_reduce`


class ReduceIntegers(NamedTuple):
    """Mirrors the end of `ReduceArgs` in pool/kernels.cu."""

    rows: Axis
    columns: Axis
    channel_groups: Divisor
    images: Divisor
    pieces: Divisor
    accesses_per_piece: Divisor
    parts: int
    runs_per_part: int
    piece_length: int
    single_run: bool
    backward: bool
    int32_indices: bool
    team_size: int
    lane_stride: int
    source_strides: Strides
    result_strides: Strides


class MergeIntegers(NamedTuple):
    """Mirrors the end of `MergeArgs` in pool/kernels.cu."""

    results: int
    parts: int
    team_size: int


class BroadcastIntegers(NamedTuple):
    """Mirrors the end of `BroadcastArgs` in pool/kernels.cu."""

    numel: int
    iterations: int
    channels_last: bool
    plane_size: Divisor
    vectors_per_pixel: Divisor


def forward(x: Buffer, y: Buffer, gpu: Gpu) -> PoolPlan:
    source, result = ImageBatch.of(x), ImageBatch.of(y)
    min_reduced_area = 2 if _vectorizes_across_channels(source, result) else _LARGE_WINDOW
    if _max_window_area(source, result) >= min_reduced_area:
        return _reduction(source, result, backward=False, gpu=gpu)
    kernel = instantiate(_FILE, "pool_forward", source.dtype)
    return PoolPlan(
        plan_gather(
            kernel, source, result, gpu, source_extent=_max_overlap, strip_channels=_FORWARD_STRIP_CHANNELS
        )
    )


def backward(grad_output: Buffer, grad_input: Buffer, gpu: Gpu) -> PoolPlan:
    source, result = ImageBatch.of(grad_output), ImageBatch.of(grad_input)
    upsampled = source.height >= result.height and source.width >= result.width
    if upsampled and _max_window_area(source, result) >= _LARGE_WINDOW:
        return _reduction(source, result, backward=True, gpu=gpu)
    if _can_broadcast(source, result):
        return PoolPlan(_broadcast(result, gpu))
    kernel = instantiate(_FILE, "pool_backward", source.dtype)
    return PoolPlan(plan_gather(kernel, source, result, gpu, source_extent=_max_overlap))


def _max_overlap(axis: AxisSizes, results: int) -> int:
    """Return the largest number of source positions that this many consecutive results overlap.

    Measure the axis in units that make a source position `axis.result` long, and a result `axis.source` long.
    Results then start at multiples of the two sizes' gcd, and the worst one starts that far before a source
    position's end. From 5 positions to 3, a result is 5 units long, and can start 2 units into a source
    position that is 3 units long. So it overlaps up to ceil(7 / 3) = 3 of them.
    """
    latest_start = axis.result - math.gcd(axis.source, axis.result)
    return min(axis.source, cdiv(latest_start + results * axis.source, axis.result))


def _max_window(source_size: int, result_size: int) -> int:
    return _max_overlap(AxisSizes(source_size, result_size), results=1)


def _max_window_area(source: ImageBatch, result: ImageBatch) -> int:
    return _max_window(source.height, result.height) * _max_window(source.width, result.width)


def _vectorizes_across_channels(source: ImageBatch, result: ImageBatch) -> bool:
    """Whether both are channels_last, and each source pixel is a whole number of aligned vectors."""
    pixel_multiple = math.gcd(source.channels, source.image_stride, source.pixel_stride)
    aligned = source.aligned and pixel_multiple % source.vector_size == 0
    return aligned and source.channel_stride == result.channel_stride == 1


class _WindowReads(NamedTuple):
    """How `pool_reduce` reads the largest window."""

    single_run: bool
    runs: int
    run_length: int  # pixels
    across_channels: bool
    vector_size: int
    max_misalignment: int = 0  # the pixels by which a run can start past an aligned vector

    @property
    def access_pixels(self) -> int:
        return 1 if self.across_channels else self.vector_size

    @property
    def access_channels(self) -> int:
        return self.vector_size if self.across_channels else 1

    def run_accesses(self, pixels: int) -> int:
        """Return the accesses that cover this many pixels of a run, wherever they start."""
        return cdiv(pixels + self.max_misalignment, self.access_pixels)


def _window_reads(source: ImageBatch, result: ImageBatch, backward: bool) -> _WindowReads:
    height, width = _max_window(source.height, result.height), _max_window(source.width, result.width)
    # A window of the plane's full width is one run. But the gradient halves a row that straddles two windows,
    # so if there are such rows it has to tell the rows apart.
    single_run = result.width == 1 and not (backward and source.height % result.height)
    runs, run_length = (1, height * width) if single_run else (height, width)
    # The scalar kernel, for any layout, is the one across channels with a vector of one element.
    scalar = _WindowReads(single_run, runs, run_length, across_channels=True, vector_size=1)
    if _vectorizes_across_channels(source, result):
        return scalar._replace(vector_size=source.vector_size)
    if source.pixel_stride != 1 or run_length < source.vector_size // 2:
        return scalar  # Vectors along a run would be mostly waste.
    row_stride = source.width if result.height > 1 else 0
    start_multiple = math.gcd(source.image_stride, source.channel_stride, row_stride)
    runs_aligned = source.aligned and single_run and start_multiple % source.vector_size == 0
    return scalar._replace(
        across_channels=False,
        vector_size=source.vector_size,
        max_misalignment=0 if runs_aligned else source.vector_size - 1,
    )


class _Teams(NamedTuple):
    size: int
    lane_stride: int
    per_window: int  # the parts to aim for


def _choose_teams(source: ImageBatch, reads: _WindowReads, windows: int, gpu: Gpu) -> _Teams:
    """Choose how many lanes sum a window. `windows` counts the channels of one access as one window."""
    accesses = reads.runs * reads.run_accesses(reads.run_length)
    access_bytes = reads.vector_size * source.itemsize
    wave_threads = gpu.sm_count * TARGET_THREADS_PER_SM

    lane_stride = 1
    if reads.across_channels:  # Interleave enough teams to read a cache line of each pixel, or all of it.
        channel_groups = source.channels // reads.access_channels
        lane_stride = min(WARP, LINE_BYTES // access_bytes, next_power_of_two(channel_groups))
    # Larger teams coalesce better, but every lane pays for finding its window. So a thread keeps several
    # accesses, and more of them where the windows alone come near to filling the GPU.
    min_thread_accesses = _REDUCE_UNROLL if windows < wave_threads // 4 else _MIN_SPLIT_ACCESSES
    size = min(WARP // lane_stride, floor_power_of_two(accesses // min_thread_accesses))

    # Split the windows until they make one wave, if the launch is long enough to pay for a merge.
    parts = cdiv(accesses, _MAX_PART_ACCESSES)
    is_long = source.nbytes >= gpu.saturation_bytes // 2 or accesses > _MAX_UNSPLIT_ACCESSES * size
    if is_long and 2 * windows * size <= wave_threads:
        max_parts = min(accesses // (size * _MIN_SPLIT_ACCESSES), gpu.sm_count * _MAX_PARTS_PER_SM)
        parts = clamp(wave_threads // (windows * size), parts, max_parts)

    # If half of the SMs would still have no block, double the teams. Once the interleaved teams fill a warp,
    # that means interleaving fewer of them, which stops when a warp reads only one sector of each pixel.
    while is_long and 2 * parts * windows * size < gpu.sm_count * MAX_THREADS and 2 * size <= accesses:
        if size * lane_stride == WARP:
            if lane_stride * access_bytes <= SECTOR_BYTES:
                break
            lane_stride //= 2
        size *= 2
    return _Teams(size, lane_stride, per_window=parts)


def _reduction(source: ImageBatch, result: ImageBatch, *, backward: bool, gpu: Gpu) -> PoolPlan:
    """Give each window of the source, or each part of one, to a team of lanes."""
    reads = _window_reads(source, result, backward)
    channel_groups = source.channels // reads.access_channels
    windows = source.images * channel_groups * result.plane_size
    teams = _choose_teams(source, reads, windows, gpu)

    # A part is some whole runs. If more parts are wanted than there are runs, it is a piece of one run.
    runs_per_part = cdiv(reads.runs, teams.per_window)
    wanted_pieces = cdiv(teams.per_window, reads.runs)
    piece_length = round_up(cdiv(reads.run_length, wanted_pieces), reads.access_pixels)
    piece_length = min(piece_length, reads.run_length)
    pieces = cdiv(reads.run_length, piece_length)
    parts = pieces * cdiv(reads.runs, runs_per_part)

    rows, columns = AxisSizes(source.height, result.height), AxisSizes(source.width, result.width)
    threads = parts * windows * teams.size
    reduce = Launch.of(
        instantiate(_FILE, "pool_reduce", source.dtype, reads.vector_size, reads.across_channels),
        grid=cdiv(threads, MAX_THREADS),
        integers=ReduceIntegers(
            rows=rows.for_kernel(),
            columns=columns.for_kernel(),
            channel_groups=Divisor.of(channel_groups),
            images=Divisor.of(source.images),
            pieces=Divisor.of(pieces),
            accesses_per_piece=Divisor.of(reads.run_accesses(piece_length)),
            parts=parts,
            runs_per_part=runs_per_part,
            piece_length=piece_length,
            single_run=reads.single_run,
            backward=backward,
            int32_indices=rows.fits_int32 and columns.fits_int32 and threads + teams.size < INT32_LIMIT // 2,
            team_size=teams.size,
            lane_stride=teams.lane_stride,
            source_strides=source.strides,
            result_strides=result.strides,
        ),
    )
    return PoolPlan(reduce, merge=_merge(result, parts) if parts > 1 else None, parts=parts)


def _merge(result: ImageBatch, parts: int) -> Launch:
    """Give each result the largest team that leaves every lane several partials to load at once."""
    team_size = min(WARP, floor_power_of_two(parts // _REDUCE_UNROLL))
    return Launch.of(
        instantiate(_FILE, "pool_merge", result.dtype),
        grid=cdiv(result.numel * team_size, MAX_THREADS),
        integers=MergeIntegers(results=result.numel, parts=parts, team_size=team_size),
    )


def _can_broadcast(grad_output: ImageBatch, grad_input: ImageBatch) -> bool:
    """Whether this is global pooling, on tensors that suit `pool_broadcast`."""
    dense = grad_output.image_stride == grad_output.channels and grad_output.channel_stride == 1
    if grad_input.channels_last:  # A vector must lie within one pixel.
        vectorizes = grad_output.aligned and grad_input.channels % grad_input.vector_size == 0
    else:  # A vector must lie within two planes.
        vectorizes = grad_input.plane_size >= grad_input.vector_size
    return grad_output.plane_size == 1 and dense and vectorizes and grad_input.numel < INT32_LIMIT


def _broadcast(grad_input: ImageBatch, gpu: Gpu) -> Launch:
    vectors = cdiv(grad_input.numel, grad_input.vector_size)
    wave_threads = gpu.sm_count * TARGET_THREADS_PER_SM
    iterations = clamp(vectors // wave_threads, 1, _MAX_BROADCAST_ITERATIONS)
    return Launch.of(
        instantiate(_FILE, "pool_broadcast", grad_input.dtype),
        grid=cdiv(vectors, iterations * MAX_THREADS),
        integers=BroadcastIntegers(
            numel=grad_input.numel,
            iterations=iterations,
            channels_last=grad_input.channels_last,
            plane_size=Divisor.of(grad_input.plane_size),
            vectors_per_pixel=Divisor.of(cdiv(grad_input.channels, grad_input.vector_size)),
        ),
    )
