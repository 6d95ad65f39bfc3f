"""Which launches adaptive average pooling makes."""

import math
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import LINE_BYTES, SECTOR_BYTES, cdiv, floor_power_of_two, next_power_of_two, round_up
from ..._schedule import Buffer
from ..common.gather_plan import Axis, gather
from ..planning import (
    INT32_LIMIT,
    THREADS,
    THREADS_PER_PROCESSOR,
    WARP,
    Launch,
    Operand,
    clamp,
    divisor,
)
from ..source import instantiate

_FILE = "pool/kernels.cu"
_LARGE_WINDOW = 32  # Pixels. Below this, setting up a team costs more than its share of the sum.
_AVERAGE_BATCH = 4  # as in pool.cu
_BATCH = 4  # loads that a thread has in flight, as in `pool_reduce`
# Steps that a thread keeps when a window is split. Its partials then add at most a few percent.
_SPLIT_STEPS = 8
_LONG_STEPS = 32  # A thread that would take more is slower than a second launch, however small the tensor.
_PARTS_PER_PROCESSOR = 12  # of one window: enough warps for every processor, and few for one warp to merge
_MOST_STEPS = 2**24  # in a part, so that positions within it take 32 bits
_BROADCAST_STEPS = 8  # stores for each thread, to pay for starting it


class Plan(NamedTuple):
    first: Launch
    merge: Launch | None = None
    parts: int = 0  # of each window; 0 where `first` is no reduction


def forward(source: Buffer, target: Buffer, gpu: Gpu) -> Plan:
    x, y = Operand.of(source), Operand.of(target)
    rows, columns = Axis(x.height, y.height), Axis(x.width, y.width)
    height, width = _reach(rows, 1), _reach(columns, 1)
    if height * width < (2 if _is_wide_across(x, y) else _LARGE_WINDOW):
        return Plan(
            gather(instantiate(_FILE, "pool_forward", x.dtype), x, y, _reach, gpu, batch=_AVERAGE_BATCH)
        )
    return _reduction(x, y, backward=False, gpu=gpu)


def _is_wide_across(x: Operand, y: Operand) -> bool:
    """Whether packs can lie across channels."""
    aligned = x.aligned and not math.gcd(x.channels, x.image_stride, x.pixel_stride) % x.pack
    return aligned and x.channel_stride == y.channel_stride == 1


def _reduction(x: Operand, y: Operand, backward: bool, gpu: Gpu) -> Plan:
    """Give each of y's windows, or each part of one, to a team of lanes."""
    rows, columns = Axis(x.height, y.height), Axis(x.width, y.width)
    height, width = _reach(rows, 1), _reach(columns, 1)
    # Backward weighs a row that two windows share, so it has to tell the rows apart.
    joined = y.width == 1 and not (backward and x.height % y.height)
    runs, length = (1, height * width) if joined else (height, width)
    wide_across = _is_wide_across(x, y)
    across = wide_across or x.pixel_stride != 1 or length < x.pack // 2
    pack = x.pack if wide_across or not across else 1
    if across:
        units, slack = x.channels // pack, 0
        line = LINE_BYTES // (pack * x.dtype.itemsize)
        spread = min(WARP, line, next_power_of_two(units))
    else:
        row_starts = x.width if y.height > 1 else 0
        on_packs = x.aligned and joined and not math.gcd(x.image_stride, x.channel_stride, row_starts) % pack
        units, slack, spread = x.channels, 0 if on_packs else pack - 1, 1
    along = 1 if across else pack
    steps, windows = runs * cdiv(length + slack, along), x.images * units * y.pixels
    threads = gpu.sm_count * THREADS_PER_PROCESSOR
    # Larger teams coalesce better, but each lane pays for finding its window.
    team = min(
        WARP // spread, floor_power_of_two(steps // (_BATCH if windows < threads // 4 else _SPLIT_STEPS))
    )
    parts = cdiv(steps, _MOST_STEPS)
    is_long = x.size * x.dtype.itemsize >= gpu.saturation_bytes // 2 or steps > _LONG_STEPS * team
    if 2 * windows * team <= threads and is_long:
        most = min(steps // (team * _SPLIT_STEPS), gpu.sm_count * _PARTS_PER_PROCESSOR)
        parts = clamp(threads // (windows * team), parts, most)  # one wave
    # Where half of the SMs would still have no block, teams grow, down to a sector of each pixel for a warp.
    while is_long and 2 * parts * windows * team < gpu.sm_count * THREADS and 2 * team <= steps:
        if team * spread == WARP:
            if spread * pack * x.dtype.itemsize <= SECTOR_BYTES:
                break
            spread //= 2
        team *= 2
    # A part is a band of the window's runs, or a piece of one.
    band_runs = cdiv(runs, parts)
    piece_length = min(length, round_up(cdiv(length, cdiv(parts, runs)), along))
    pieces = cdiv(length, piece_length)
    parts = pieces * cdiv(runs, band_runs)
    fits = rows.fits_32_bits and columns.fits_32_bits and (parts * windows + 1) * team < INT32_LIMIT // 2

    first = Launch.of(
        instantiate(_FILE, "pool_reduce", x.dtype, pack, across),
        cdiv(parts * windows * team, THREADS),
        0,
        (rows.fields, columns.fields, divisor(units), divisor(x.images), divisor(pieces)),
        divisor(cdiv(piece_length + slack, along)),
        (parts, band_runs, piece_length, joined, backward, fits, team, spread, x.strides, y.strides),
    )
    if parts == 1:
        return Plan(first, None, 1)
    team = min(WARP, floor_power_of_two(parts // _BATCH))
    grid = cdiv(y.size * team, THREADS)
    return Plan(
        first, Launch.of(instantiate(_FILE, "pool_merge", x.dtype), grid, 0, y.size, parts, team), parts
    )


def backward(grad_output: Buffer, grad_input: Buffer, gpu: Gpu) -> Plan:
    source, target = Operand.of(grad_output), Operand.of(grad_input)
    if source.height >= target.height and source.width >= target.width:
        height, width = (
            _reach(Axis(source.height, target.height), 1),
            _reach(Axis(source.width, target.width), 1),
        )
        if height * width >= _LARGE_WINDOW:
            return _reduction(source, target, backward=True, gpu=gpu)
    return Plan(_spreading(source, target, gpu))


def _spreading(source: Operand, target: Operand, gpu: Gpu) -> Launch:
    dense = source.strides[:2] == (source.channels, 1)
    if target.by_pixel:
        in_packs = source.aligned and target.channels % target.pack == 0
    else:
        in_packs = target.pixels >= target.pack
    if not (source.pixels == 1 and dense and in_packs and target.size < INT32_LIMIT):
        return gather(instantiate(_FILE, "pool_backward", source.dtype), source, target, _reach, gpu)

    packs = cdiv(target.size, target.pack)
    steps = clamp(packs // (gpu.sm_count * THREADS_PER_PROCESSOR), 1, _BROADCAST_STEPS)
    return Launch.of(
        instantiate(_FILE, "pool_broadcast", source.dtype),
        cdiv(packs, steps * THREADS),
        0,
        (target.size, steps, target.by_pixel),
        (divisor(target.pixels), divisor(cdiv(target.channels, target.pack))),
    )


def _reach(axis: Axis, outputs: int) -> int:
    """The most input positions that this many consecutive outputs overlap."""
    latest_start = axis.output - math.gcd(axis.input, axis.output)
    return min(axis.input, cdiv(latest_start + outputs * axis.input, axis.output))
