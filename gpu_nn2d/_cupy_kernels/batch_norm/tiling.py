"""Cuts a batch norm's tensors into tiles. batch_norm_walk.cuh describes the two ways to walk them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import (
    LINE_BYTES,
    SECTOR_BYTES,
    cdiv,
    floor_power_of_two,
    iterations_per_program,
    round_up,
)
from ..._schedule import accumulator
from ..planning import THREADS, WARP, Operand, blocks_per_sm, divisor

_TABLE_VALUES = 5  # as in batch_norm_walk.cuh
_OCTET = 8  # Tiles start on a byte of the ReLU mask.
# Every thread repeats the set-up, so small layers cannot afford larger blocks. Only wide rows get them.
_BLOCK = THREADS // 2
_RESIDENT_THREADS = 512  # on an SM, at the 128 registers that the widest kernels may take
# A single launch loops twice, and waits for memory every four steps forward and every two backward. With
# more steps than these, a second launch is quicker.
FORWARD_WHOLE_STEPS, BACKWARD_WHOLE_STEPS = 8, 6
_MIN_ROWS = 80  # Below this many values to a channel, partial sums would rival the data.
# The fewest steps of a thread that pay for its set-up. A reduction also has to pay for its fold.
_REDUCING_STEPS, _APPLYING_STEPS = 16, 8
_MERGED_PER_THREAD = 16  # partials that a thread of the last launch can add up, in two round trips
_MERGE_STEPS = 8  # A launch that merges partials takes about as long as this many more steps of a reduction.
_GOOD_OCCUPANCY = 0.85  # Above this share of busy threads, the width of a tile matters more.
_TILE_EXTENT = 2**28  # Elements along each axis. Their sum stays below `Strides::room` in numeric.cuh.


class Walk(NamedTuple):
    """The tensors as `images` of `row_slots` slots, each `width` elements wide and `pixels` long."""

    columns: bool
    pack: int
    channels: int
    images: int
    row_slots: int
    width: int
    pixels: int
    strides: tuple[tuple[int, ...], ...]  # of each operand, the dense one first
    threads: int = _BLOCK  # that a block aims for

    @property
    def lanes(self) -> int:
        return self.pack if self.columns else 1

    @property
    def most_images(self) -> int:
        """How many images a tile can span with 32-bit offsets."""
        return _TILE_EXTENT // max(1, *(strides[0] for strides in self.strides)) + 1

    @property
    def most_pixels(self) -> int:
        return _TILE_EXTENT // max(1, *(strides[2] for strides in self.strides)) + 1

    def image_steps(self, pixels: int) -> int:
        """Packs that cover this many pixels of a plane, wherever it starts."""
        if self.columns or self.pack == 1:
            return pixels
        return round_up(pixels + _OCTET - math.gcd(self.pixels, _OCTET), _OCTET) // self.pack

    def row_threads(self, slots: int) -> int:
        return slots * self.width // self.lanes

    def rows(self, slots: int) -> int:
        return max(1, self.threads // self.row_threads(slots))

    def block(self, slots: int) -> int:
        """The threads of a block. Each slot needs one to lead it."""
        return round_up(max(slots, self.rows(slots) * self.row_threads(slots)), WARP)

    def slot_counts(self) -> range:
        """How many slots a block can own."""
        if not self.columns:
            return range(1, 2)
        group = 1 if self.pack == 1 else _OCTET // math.gcd(self.width, _OCTET)
        return range(group, min(self.threads, THREADS * self.pack // self.width, self.row_slots) + 1, group)


class Tiling(NamedTuple):
    walk: Walk
    slots: int
    block_images: int
    block_pixels: int

    @property
    def block(self) -> int:
        return self.walk.block(self.slots)

    @property
    def merged_parts(self) -> int:
        """How many partials of each channel a block can add up for itself."""
        return _MERGED_PER_THREAD * _team(self.slots, self.block)

    @property
    def tiles(self) -> int:
        return cdiv(self.walk.row_slots, self.slots)

    @property
    def pieces(self) -> int:
        return cdiv(self.walk.pixels, self.block_pixels)

    @property
    def grid(self) -> int:
        return self.tiles * self.pieces * cdiv(self.walk.images, self.block_images)

    @property
    def parts(self) -> int:
        """Partials of each channel."""
        return self.grid // self.tiles * self.walk.row_slots // self.walk.channels

    def fields(self, reverse: bool, parts: int) -> tuple[Any, ...]:
        """The fields of `Tiling` in batch_norm_walk.cuh, then the other operands' strides."""
        walk = self.walk
        return (
            divisor(walk.channels),
            (walk.row_slots, walk.images, walk.pixels, self.block_images, self.block_pixels),
            divisor(self.tiles),
            divisor(self.pieces),
            divisor(walk.image_steps(self.block_pixels)),
            divisor(walk.row_threads(self.slots)),
            parts,
            reverse,
            fold(self.slots, walk.rows(self.slots), walk.width, self.block),
            walk.strides,
        )


def shared_bytes(dense: Operand, block: int, folded_values: int) -> int:
    """Return what a block takes for its table, and for a fold of so many values from each thread."""
    return (block * _TABLE_VALUES + (block + 1) * folded_values) * accumulator(dense.dtype).itemsize


def _team(slots: int, block: int) -> int:
    return min(WARP, floor_power_of_two(block // slots))


def fold(slots: int, rows: int, width: int, block: int) -> tuple[Any, ...]:
    """The fields of `Fold` in batch_norm_walk.cuh."""
    return slots, rows, _team(slots, block), divisor(width)


def whole(operands: Sequence[Operand], tensors: int, most_steps: int, gpu: Gpu) -> Tiling | None:
    """Give each block whole channels, if that beats a second launch. `tensors` are read or written."""
    dense = operands[0]
    small = tensors * dense.size * dense.dtype.itemsize < gpu.saturation_bytes
    if not small and dense.images * dense.pixels >= _MIN_ROWS:
        return None
    for walk in (each._replace(threads=THREADS) for each in _walks(operands)):
        reachable = walk.images <= walk.most_images and walk.pixels <= walk.most_pixels
        if not (reachable and walk.row_slots == walk.channels and (small or walk.pack > 1)):
            continue
        # The widest strips that give every SM a block, or else the narrowest, which have the fewest steps.
        counts = walk.slot_counts()
        filling = [slots for slots in counts if cdiv(walk.row_slots, slots) >= gpu.sm_count]
        steps = walk.images * walk.image_steps(walk.pixels)
        for slots in (*reversed(filling), *counts[:1]):
            if steps <= most_steps * walk.rows(slots):
                return Tiling(walk, slots, walk.images, walk.pixels)
    return None


def split(operands: Sequence[Operand], gpu: Gpu, total_values: int = 0, merged_parts: int = 0) -> Tiling:
    """Return a tiling that fills the device, if possible in one wave.

    A reduction's totals have `total_values` fields. If slightly longer blocks would leave at most
    `merged_parts` partials of each channel, it takes those.
    """
    dense = operands[0]
    walk = next(_walks(operands))

    min_iterations = _REDUCING_STEPS if total_values else _APPLYING_STEPS

    def steps_with(slots: int) -> int:
        return cdiv(walk.images * walk.image_steps(walk.pixels), walk.rows(slots))

    def merit(slots: int) -> tuple[float, float, float]:
        """Busy threads come first, then enough steps for each, and then few partials."""
        lengths = steps_with(slots) / min_iterations
        fills = 2 * cdiv(walk.row_slots, slots) * max(1, int(lengths)) >= gpu.sm_count
        row_bytes = slots * walk.width * dense.dtype.itemsize
        busy = walk.row_threads(slots) * min(walk.rows(slots), walk.images * walk.pixels) / walk.block(slots)
        busy *= walk.row_slots / round_up(walk.row_slots, slots)
        if slots < walk.row_slots:
            busy *= min(1, row_bytes / LINE_BYTES) * row_bytes / round_up(row_bytes, SECTOR_BYTES)
        return min(busy, _GOOD_OCCUPANCY), fills * min(lengths, 1), -abs(math.log(row_bytes / LINE_BYTES))

    slots = max(walk.slot_counts(), key=merit)
    steps, tiles, block = steps_with(slots), cdiv(walk.row_slots, slots), walk.block(slots)
    resident = min(
        _RESIDENT_THREADS // block, blocks_per_sm(gpu, shared_bytes(dense, block, walk.lanes * total_values))
    )
    span = iterations_per_program(
        steps,
        tiles,
        sm_count=gpu.sm_count,
        resident=range(resident, 2 * resident),
        min_iterations=min_iterations,
        setup_iterations=4,
    )
    splits = cdiv(steps, span)
    best = _cut(walk, slots, splits)
    if 2 * best.grid < gpu.sm_count <= 2 * tiles * splits:  # Rounding to images has lost some splits.
        best = _cut(walk, slots, round_up(splits, walk.images) if splits > walk.images else 2 * splits)
    few_splits = merged_parts // (walk.row_slots // walk.channels)
    if best.parts > merged_parts and few_splits and cdiv(steps, few_splits) <= span + _MERGE_STEPS:
        longer = _cut(walk, slots, few_splits)
        if 2 * longer.grid >= min(gpu.sm_count, 2 * best.grid):
            return longer
    return best


def _cut(walk: Walk, slots: int, splits: int) -> Tiling:
    """Cut each channel into about `splits` runs of whole images, or else pieces of a plane."""
    if splits < 2 * walk.images and walk.pixels <= walk.most_pixels:
        return Tiling(walk, slots, min(cdiv(walk.images, splits), walk.most_images), walk.pixels)
    pixels = min(walk.most_pixels, cdiv(walk.pixels, max(1, splits // walk.images)))
    return Tiling(walk, slots, 1, pixels if walk.pack == 1 else round_up(pixels, _OCTET))


def _walks(operands: Sequence[Operand]) -> Iterator[Walk]:
    """Yield the walks that suit all operands, best first. The last takes one element at a time."""
    dense = operands[0]
    images, channels, pixels, pack = dense.images, dense.channels, dense.pixels, dense.pack
    strides = tuple(operand.strides for operand in operands)
    if all(operand.aligned for operand in operands):
        # Planes waste lanes at their ends, and threads where a whole channel is only a few steps.
        short = pixels % _OCTET or pixels < 64 or images * pixels < 4 * _BLOCK * pack
        matrix = _matrix(operands) if dense.by_pixel or short else None
        if matrix is not None and matrix.slot_counts():
            yield matrix
        if not dense.by_pixel and all(_planes_line_up(operand, dense) for operand in operands):
            yield Walk(False, pack, channels, images, channels, 1, pixels, strides)
    yield Walk(dense.by_pixel, 1, channels, images, channels, 1, pixels, strides)


def _planes_line_up(operand: Operand, dense: Operand) -> bool:
    gaps = operand.image_stride - dense.image_stride, operand.channel_stride - dense.channel_stride
    return operand.pixel_stride == 1 and not math.gcd(*gaps) % dense.pack


def _matrix(operands: Sequence[Operand]) -> Walk | None:
    """Return the wide walk by columns, if each operand's lines (pixels, or else images) are contiguous."""
    dense = operands[0]
    width = 1 if dense.by_pixel else dense.pixels
    line = dense.channels * width
    lines_per_row = _OCTET // math.gcd(line, _OCTET)
    strides = []
    for operand in operands:
        image, channel, pixel, span = operand.strides
        if dense.by_pixel and dense.pixels > 1:
            stride, contiguous = pixel, channel == 1 and image == dense.pixels * pixel
        else:
            stride, contiguous = image, channel == width and (pixel == 1 or width == 1)
        if not contiguous or (stride != line and (lines_per_row > 1 or stride % dense.pack)):
            return None
        strides.append((stride * lines_per_row, 1, 0, span))
    rows = cdiv(dense.size, line * lines_per_row)
    return Walk(
        True, dense.pack, dense.channels, rows, dense.channels * lines_per_row, width, 1, tuple(strides)
    )
