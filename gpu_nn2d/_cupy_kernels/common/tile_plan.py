"""Lays tiles out in shared memory, for tile.cuh."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import SECTOR_BYTES, cdiv, round_up
from ..planning import PACK_BYTES, THREADS, Operand, divisor

# Six blocks of this size fit on an H100's processor, and keep over 64 KB of its loads in flight.
_PREFERRED_BYTES = 36 * 1024
_CROWDING_BYTES = 48 * 1024  # So few larger blocks fit that each needs all its warps.
_LEAST_BYTES = 4 * 1024  # one pack for each thread
_THREAD_ELEMENTS = 36  # A thread spends some 200 instructions on finding its tiles, whatever their size.

# Neighbouring lanes that take neighbouring channels of a pixel. With 8 pixels, an odd number of packs
# apart, a warp then reaches all 32 banks.
CONFLICT_FREE_TEAM = 4


class Tile(NamedTuple):
    operand: Operand
    channels: int
    pixels: int
    pixel_grain: int  # The tile's first pixel is a multiple of this.


class Layout(NamedTuple):
    stagings: tuple[Any, ...]  # the fields of each tile's `Staging`
    shared_bytes: int


def preferred_bytes(operands: Iterable[Operand], gpu: Gpu) -> int:
    """Return how much shared memory a block should take: less, where that is needed to fill the device."""
    total = sum(operand.size * operand.dtype.itemsize for operand in operands)
    share = max(_LEAST_BYTES, total // (2 * gpu.sm_count))
    return min(_PREFERRED_BYTES, gpu.block_shared_bytes, share)


def block_threads(elements: int, shared_bytes: int) -> int:
    """Return the size of a block whose tiles have about this many elements each."""
    full = elements >= _THREAD_ELEMENTS * THREADS or shared_bytes > _CROWDING_BYTES
    return THREADS if full else THREADS // 2


def lay_out(*tiles: Tile) -> Layout:
    stagings, offset = [], 0
    for operand, channels, pixels, pixel_grain in tiles:
        pack, itemsize = operand.pack, operand.dtype.itemsize
        if operand.by_pixel:
            runs, length, stride, step = pixels, channels, operand.pixel_stride, operand.channel_stride
            grain = channels if channels < operand.channels else 0
        else:
            runs, length, stride, step = channels, pixels, operand.channel_stride, operand.pixel_stride
            grain = pixel_grain if pixels < operand.pixels else 0
        # The furthest that a run can start past a pack.
        granule = math.gcd(operand.image_stride, stride, grain, pack) if operand.aligned else 1
        slack = pack - granule if step == 1 else 0
        # Runs that are an even number of packs long are kept apart, to spread them over the banks.
        joined = step == 1 and stride == length and length * itemsize % SECTOR_BYTES != 0
        if joined:
            pitch, packs = stride, cdiv(runs * length + slack, pack)
        else:
            pitch = length + slack + ((stride if step == 1 else 0) - length - slack) % pack
            pitch += pack if pitch // pack % 2 == 0 and length > pack else 0
            packs = cdiv(length + slack, pack)
        byte_strides = (itemsize, pitch * itemsize)[:: 1 if operand.by_pixel else -1]
        fields = stride - pitch, step, operand.by_pixel, joined, pitch, offset, byte_strides
        stagings.append((operand.strides, fields, divisor(packs)))
        offset += round_up((runs * pitch + pack) * itemsize, PACK_BYTES)
    return Layout(tuple(stagings), offset)
