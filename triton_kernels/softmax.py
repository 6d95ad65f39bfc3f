"""Softmax over channels."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._gpu import Gpu
from .._plan_tools import SECTOR_BYTES, cdiv, floor_power_of_two, next_power_of_two
from .._schedule import Buffer, Schedule, Shape
from . import tiles, unspecialized
from .matrix import CHANNELS, VECTOR, Access, PixelMatrix
from .planning import (
    RESIDENT_WARPS,
    Launch,
    best_tile_length,
    make_tile,
    needs_int64,
    register_limit,
    split_loops,
)
from .positional import Value, divisors, opaque

_WARPS = 4
# Values of each tensor that a thread holds. Backward holds two tensors, in about 128 registers.
_PER_THREAD = 48
# A tile of NCHW data needs this many pixels to use whole 32-byte sectors.
_MIN_PIXELS = 16
# Unrolled chunks of channels. Each costs compile time, and 8 leave at most an eighth of the lanes idle.
_MAX_CHUNKS = 8
# Bytes of a plane that a program takes where runs are not aligned. It then uses 89% of their sectors.
_STRADDLING_RUN_BYTES = 256
# Below this many waves, a part-filled last one would cost more than a loop that makes them one.
_FEW_WAVES = 4
# Up to here, odd channels_last rows are moved as flat memory. Longer ones fill whole warps by themselves.
_MAX_PACKED = 32


class Chunks(NamedTuple):
    held: int  # tiles that hold all channels; 0 if there are too many channels for registers
    packed: int  # the channel count, if dense channels_last tensors are moved as flat memory; else 0
    loops: bool = False  # whether a program takes more than one block of pixels


@triton.jit
def _flat(block: Value, pixel_count: Value, TILE: tl.constexpr, C: tl.constexpr) -> Value:
    """Return the flat offsets of a block of packed pixels, and their masks as `tiles.load_ragged` wants."""
    index = tl.arange(0, TILE.channels * TILE.pixels)
    where = block * (TILE.pixels * C) + index
    return (
        where,
        index < TILE.pixels * C,
        where < pixel_count * C,
        pixel_count - block * TILE.pixels <= TILE.pixels,
    )


@triton.jit
def _blocks(sizes: Value, TILE: tl.constexpr, CHUNKS: tl.constexpr) -> Value:
    """Return the channel count, the pixel count, and the first and the number of a program's blocks."""
    channel_count, pixel_count, blocks, span = unspecialized.decode_ints(sizes, TILE.int64_offsets)
    if CHUNKS.packed > 0:  # The compiler then drops the work of lanes beyond the last channel.
        channel_count = tl.full((), CHUNKS.packed, span.dtype)
    first = tl.program_id(0).to(span.dtype) * span
    # A loop of one constant turn vanishes, and with it the registers that it would hold on to.
    return channel_count, pixel_count, first, tl.minimum(span, blocks - first) if CHUNKS.loops else 1


@triton.jit
def _strides(own: Value, first: Value, TILE: tl.constexpr) -> Value:
    """A tensor that is laid out like the first has no strides of its own, and so shares its offsets."""
    return tiles.decode_strides(first if own is None else own, TILE.int64_offsets)


@triton.jit
def _load(
    tensor: Value,
    channels: Value,
    pixels: Value,
    TILE: tl.constexpr,
    CHUNKS: tl.constexpr,
    ACCESS: tl.constexpr,
    other: Value = 0.0,
) -> Value:
    """Like `tiles.load`. Rows of 19 channels are never aligned, but a run of 8 such rows is."""
    pointer, strides, block, pixel_count = tensor
    if CHUNKS.packed > 0 and ACCESS.contiguous_axis == tiles.CHANNELS:
        where, vectors, elements, at_end = _flat(block, pixel_count, TILE, CHUNKS.packed)
        flat = tiles.load_ragged(pointer + where, vectors, elements, at_end)
        index = tl.arange(0, TILE.channels * TILE.pixels)
        source = index % TILE.pixels * CHUNKS.packed + index // TILE.pixels
        tile = tiles.to_accumulator(tl.gather(flat, source, 0)).reshape(TILE.channels, TILE.pixels)
        tile = tl.where((tl.arange(0, TILE.channels) < CHUNKS.packed)[:, None], tile, other)
    else:
        tile = tiles.to_accumulator(tiles.load_raw(pointer, strides, channels, pixels, ACCESS, other))
    return tile


@triton.jit
def _store(
    tensor: Value,
    channels: Value,
    pixels: Value,
    tile: Value,
    TILE: tl.constexpr,
    CHUNKS: tl.constexpr,
    ACCESS: tl.constexpr,
) -> None:
    pointer, strides, block, pixel_count = tensor
    if CHUNKS.packed > 0 and ACCESS.contiguous_axis == tiles.CHANNELS:
        SIZE: tl.constexpr = TILE.channels * TILE.pixels
        index = tl.arange(0, SIZE)
        if CHUNKS.packed >= 8:  # One division serves a vector, which reaches at most into the next pixel.
            first = index // 8 * 8
            channel = first % CHUNKS.packed + index % 8
            to_next = tl.where(channel < CHUNKS.packed, 0, 1 - CHUNKS.packed * TILE.pixels)
            source = channel * TILE.pixels + first // CHUNKS.packed + to_next
        else:
            source = index % CHUNKS.packed * TILE.pixels + index // CHUNKS.packed
        # Idle lanes all read one address, which causes no bank conflict.
        source = tl.where(index < CHUNKS.packed * TILE.pixels, source, 0)
        flat = tl.gather(tile.to(pointer.dtype.element_ty).reshape(SIZE), source, 0)
        where, vectors, elements, at_end = _flat(block, pixel_count, TILE, CHUNKS.packed)
        tiles.store_ragged(pointer + where, flat, vectors, elements, at_end)
    else:
        tiles.store(pointer, strides, channels, pixels, tile, ACCESS)


@triton.jit
def _scores(
    x: Value, channels: Value, pixels: Value, TILE: tl.constexpr, CHUNKS: tl.constexpr, X: tl.constexpr
) -> Value:
    """A `where` on each load's result would make ptxas wait for one load before it issues the next."""
    return _load(x, channels, pixels, TILE, CHUNKS, X, float("-inf"))


@triton.jit
def _weight(score: Value, peak: Value, y_pointer: Value) -> Value:
    """Return `exp(score - peak)`, times a constant that depends on the output's type."""
    if y_pointer.dtype.element_ty.primitive_bitwidth == 16:
        # `tl.exp2` takes three instructions fewer, but gives 0 below 2^-126. bfloat16 ends at 2^-133.
        weight = tl.exp2((score - peak) * tiles.LOG2_E + 8)
    else:
        weight = tl.exp(score - peak)
    return weight


@triton.jit
def _forward(
    x: Value,
    y: Value,
    pixels: Value,
    channel_count: Value,
    TILE: tl.constexpr,
    CHUNKS: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
) -> None:
    """Write the softmax of one block of pixels."""
    COUNT: tl.constexpr = CHUNKS.held
    x_pointer, y_pointer = x[0], y[0]
    if COUNT > 0:
        chunks = ()
        for i in tl.static_range(COUNT):
            chunks += (tiles.channels_at(i * TILE.channels, channel_count, TILE),)
        scores = [_scores(x, chunk, pixels, TILE, CHUNKS, X) for chunk in chunks]
        highest = scores[0]
        for i in tl.static_range(1, COUNT):
            highest = tl.maximum(highest, scores[i])
        peak = tl.max(highest, 0)[None, :]
        weights = [_weight(score, peak, y_pointer) for score in scores]
        if CHUNKS.packed > 0:  # They are zero already, but the compiler has to know it.
            weights = [tl.where(chunks[0][1][:, None], weights[0], 0.0)]
        total = weights[0]
        for i in tl.static_range(1, COUNT):
            total += weights[i]
        scale = (1 / tl.sum(total, 0))[None, :]
        for i in tl.static_range(COUNT):
            _store(y, chunks[i], pixels, weights[i] * scale, TILE, CHUNKS, Y)
    else:
        # Each lane keeps its own running maximum, and a sum relative to it.
        total = tiles.zeros(x_pointer, TILE.channels, TILE.pixels)
        highest = total - float("inf")
        for first in range(0, channel_count, TILE.channels):
            score = _scores(x, tiles.channels_at(first, channel_count, TILE), pixels, TILE, CHUNKS, X)
            rises = score > highest
            ratio = tl.where(score == float("-inf"), 0.0, tl.exp(-tl.abs(score - highest)))
            total = tl.where(rises, total * ratio + 1, total + ratio)
            highest = tl.where(rises, score, highest)
        peak = tl.max(highest, 0)[None, :]
        scale = (1 / tl.sum(total * tl.exp(highest - peak), 0))[None, :]
        for first in range(0, channel_count, TILE.channels):
            chunk = tiles.channels_at(first, channel_count, TILE)
            weight = tl.exp(_load(x, chunk, pixels, TILE, CHUNKS, X) - peak)
            _store(y, chunk, pixels, weight * scale, TILE, CHUNKS, Y)


@triton.jit
def forward_kernel(
    x_pointer: Value,
    y_pointer: Value,
    sizes: Value,
    divisors: Value,
    x_strides: Value,
    y_strides: Value,
    TILE: tl.constexpr,
    CHUNKS: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
) -> None:
    """A program owns all channels of some pixels. It reads them once if they fit in registers, else twice.

    NaN needs no care: whatever the maximum makes of it, it reaches the sum, as does `inf - inf`.
    """
    channel_count, pixel_count, first, count = _blocks(sizes, TILE, CHUNKS)
    (plane,) = unspecialized.decode_divisors(divisors, TILE.int64_offsets)
    for step in tl.range(0, count, disable_licm=True):
        block = first + step
        pixels, _ = tiles.pixels_at(block, pixel_count, plane, TILE)
        x = x_pointer, tiles.decode_strides(x_strides, TILE.int64_offsets), block, pixel_count
        y = y_pointer, _strides(y_strides, x_strides, TILE), block, pixel_count
        _forward(x, y, pixels, channel_count, TILE, CHUNKS, X, Y)


@triton.jit
def _backward(
    grad: Value,
    y: Value,
    grad_input: Value,
    pixels: Value,
    channel_count: Value,
    TILE: tl.constexpr,
    CHUNKS: tl.constexpr,
    GRAD: tl.constexpr,
    Y: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
) -> None:
    """Write the gradient of one block of pixels."""
    COUNT: tl.constexpr = CHUNKS.held
    y_pointer = y[0]
    products = tiles.zeros(y_pointer, TILE.channels, TILE.pixels)
    if COUNT > 0:
        chunks = ()
        for i in tl.static_range(COUNT):
            chunks += (tiles.channels_at(i * TILE.channels, channel_count, TILE),)
        grads = [_load(grad, chunk, pixels, TILE, CHUNKS, GRAD) for chunk in chunks]
        ys = [_load(y, chunk, pixels, TILE, CHUNKS, Y) for chunk in chunks]
        for i in tl.static_range(COUNT):
            products += grads[i] * ys[i]
        dot = tl.sum(products, 0)[None, :]
        for i in tl.static_range(COUNT):
            _store(grad_input, chunks[i], pixels, ys[i] * (grads[i] - dot), TILE, CHUNKS, GRAD_INPUT)
    else:
        for first in range(0, channel_count, TILE.channels):
            chunk = tiles.channels_at(first, channel_count, TILE)
            products += _load(grad, chunk, pixels, TILE, CHUNKS, GRAD) * _load(
                y, chunk, pixels, TILE, CHUNKS, Y
            )
        dot = tl.sum(products, 0)[None, :]
        for first in range(0, channel_count, TILE.channels):
            chunk = tiles.channels_at(first, channel_count, TILE)
            centred = _load(grad, chunk, pixels, TILE, CHUNKS, GRAD) - dot
            result = _load(y, chunk, pixels, TILE, CHUNKS, Y) * centred
            _store(grad_input, chunk, pixels, result, TILE, CHUNKS, GRAD_INPUT)


@triton.jit
def backward_kernel(
    grad_pointer: Value,
    y_pointer: Value,
    grad_input_pointer: Value,
    sizes: Value,
    divisors: Value,
    grad_strides: Value,
    y_strides: Value,
    grad_input_strides: Value,
    TILE: tl.constexpr,
    CHUNKS: tl.constexpr,
    GRAD: tl.constexpr,
    Y: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
) -> None:
    """Writes `y * (grad - sum(grad * y))`. A program owns and reads what it does in the forward pass."""
    channel_count, pixel_count, first, count = _blocks(sizes, TILE, CHUNKS)
    (plane,) = unspecialized.decode_divisors(divisors, TILE.int64_offsets)
    for step in tl.range(0, count, disable_licm=True):
        block = first + step
        pixels, _ = tiles.pixels_at(block, pixel_count, plane, TILE)
        grad = grad_pointer, tiles.decode_strides(grad_strides, TILE.int64_offsets), block, pixel_count
        y = y_pointer, _strides(y_strides, grad_strides, TILE), block, pixel_count
        grad_input = grad_input_pointer, _strides(grad_input_strides, grad_strides, TILE), block, pixel_count
        _backward(grad, y, grad_input, pixels, channel_count, TILE, CHUNKS, GRAD, Y, GRAD_INPUT)


def _shape(images: list[PixelMatrix], itemsize: int, gpu: Gpu) -> tuple[int, int, int, Chunks]:
    """Return a tile's channels and pixels, the warps, and the chunks."""
    channels, pixels = images[0].channels, images[0].pixel_count
    accesses: list[Access] = [image.access for image in images]
    rows = [image for image in images if image.access.contiguous_axis == CHANNELS]
    per_thread = _PER_THREAD // 2 if itemsize == 8 else _PER_THREAD
    busy = len(images) * channels * pixels * itemsize >= gpu.saturation_bytes
    most_pixels = floor_power_of_two(2 * pixels // gpu.sm_count) if busy else 2**30

    dense_rows = all(image.is_dense_channels_last for image in rows)
    if rows and dense_rows and channels % VECTOR and channels <= _MAX_PACKED:
        block = next_power_of_two(channels)
        return block, floor_power_of_two(32 * _WARPS * per_thread // block), _WARPS, Chunks(1, channels)

    fewest_pixels = min(1 if len(rows) == len(images) else _MIN_PIXELS, most_pixels)
    # Backward holds two tensors, and a narrow access takes a register and an address for every value.
    narrow = any(unit != CHANNELS and vector * itemsize < 16 for unit, vector, _ in accesses)
    held = per_thread // 2 if narrow and len(images) == 3 else per_thread
    for warps in (_WARPS, 2 * _WARPS):
        fitting_pixels = 32 * warps * held // channels
        block_pixels = min(floor_power_of_two(fitting_pixels), most_pixels)
        if fitting_pixels and block_pixels >= (4 * fewest_pixels if warps == _WARPS else fewest_pixels):
            # A chunk smaller than one access by every thread would be held twice.
            vector = min(max(access.vector for access in accesses), 16 // itemsize)
            block = max(32 * warps * vector // block_pixels, next_power_of_two(cdiv(channels, _MAX_CHUNKS)))
            row_block = (
                best_tile_length(channels, (4 * VECTOR, 2 * VECTOR), min_utilization=0.75) if rows else 1
            )
            block = min(max(block, row_block), next_power_of_two(channels))
            return block, block_pixels, warps, Chunks(cdiv(channels, block), 0)
    block_pixels = min(2 * fewest_pixels, most_pixels)
    return (
        floor_power_of_two(32 * _WARPS * per_thread) // block_pixels,
        block_pixels,
        2 * _WARPS,
        Chunks(0, 0),
    )


def _plan(kernel: object, shape: Shape, strides: tuple[Shape, ...], itemsize: int, gpu: Gpu) -> Launch:
    images = [PixelMatrix.of(shape, each) for each in strides]
    accesses = [image.access for image in images]
    block, block_pixels, warps, chunks = _shape(images, itemsize, gpu)
    tile = make_tile(block, block_pixels, accesses, needs_int64(*(image.max_offset for image in images)))
    first = images[0]
    blocks = cdiv(first.pixel_count, block_pixels)
    # A run that starts partway through a sector shares it with the block before. Neighbouring blocks then go
    # to one program, which finds that sector in L1.
    straddles = any(
        image.access.contiguous_axis != CHANNELS and image.plane_size * itemsize % SECTOR_BYTES
        for image in images
    )
    fewest = cdiv(_STRADDLING_RUN_BYTES, block_pixels * itemsize) if straddles and chunks.held else 1
    resident = RESIDENT_WARPS // warps
    blocks_each = fewest
    if chunks.held and blocks < _FEW_WAVES * fewest * resident * gpu.sm_count:
        blocks_each = split_loops(blocks, 1, gpu, resident=resident, min_iterations=fewest)
    chunks = chunks._replace(loops=blocks_each > 1)
    sizes = opaque(first.channels, first.pixel_count, blocks, blocks_each), divisors(first.plane_size)
    other_strides = (None if image == first else image.strides for image in images[1:])
    arguments = (*sizes, first.strides, *other_strides, tile, chunks, *accesses)
    limit = register_limit(
        itemsize, int64_offsets=tile.int64_offsets, fits_128=itemsize == 2 and warps > _WARPS
    )
    return Launch(kernel, cdiv(blocks, blocks_each), warps, arguments, limit)


def softmax_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    plan = _plan(forward_kernel, x.shape, (x.strides, y.strides), x.itemsize, schedule.gpu)
    schedule.launch(plan, x, y)


def softmax_backward(schedule: Schedule, grad_output: Buffer, y: Buffer, grad_input: Buffer) -> None:
    strides = grad_output.strides, y.strides, grad_input.strides
    plan = _plan(backward_kernel, y.shape, strides, grad_input.itemsize, schedule.gpu)
    schedule.launch(plan, grad_output, y, grad_input)
