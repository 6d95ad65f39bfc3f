"""Cuts a batch norm's tensors into tiles. batch_norm_walk.cuh describes the two ways to walk them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._plan_tools import cdiv, floor_power_of_two, round_up
from .plan import LINE_BYTES, SECTOR_BYTES, THREADS, WARP, Device, Operand, clamp, divisor

_OCTET = 8  # Tiles start on a byte of the ReLU mask.
# One launch is worth it while a thread makes at most this many steps: the block's 256 KB then stay in
# L2 for the second pass, and the passes take about as long as two more launches would.
_WHOLE_STEPS = 64
_WHOLE_BYTES = 256 * 1024
# A block that owns part of a sector moves all of it. This many times `small_bytes` of such traffic stay in
# L2, and take about as long as the host needs for two more launches.
_SECTOR_TRAFFIC = 3
# The steps of a thread, least and most. A reduction needs more of them to pay for its fold.
REDUCING_STEPS = 8, 64
APPLYING_STEPS = 4, 32
_BLOCKS_PER_PROCESSOR = 8  # With several waves of blocks, the last one's idle processors matter little.
_GOOD_OCCUPANCY = 0.9  # Above this share of busy threads, the width of a tile matters more.
_BEST_ROW_BYTES = 2 * LINE_BYTES  # Wider tiles only write more partials.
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
        return THREADS // self.row_threads(slots)

    def slot_counts(self) -> range:
        """How many slots a block can own."""
        if not self.columns:
            return range(1, 2)
        group = 1 if self.pack == 1 else _OCTET // math.gcd(self.width, _OCTET)
        return range(group, min(THREADS, THREADS * self.pack // self.width, self.row_slots) + 1, group)


class Tiling(NamedTuple):
    walk: Walk
    slots: int
    block_images: int
    block_pixels: int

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

    def fields(self, reverse: bool) -> tuple[Any, ...]:
        """The fields of `Tiling` in batch_norm_walk.cuh, then the other operands' strides."""
        walk = self.walk
        return (
            divisor(walk.channels),
            (walk.row_slots, walk.images, walk.pixels, self.block_images, self.block_pixels),
            divisor(self.tiles),
            divisor(self.pieces),
            divisor(walk.image_steps(self.block_pixels)),
            divisor(walk.row_threads(self.slots)),
            reverse,
            fold(self.slots, walk.rows(self.slots), walk.width),
            walk.strides,
        )


def fold(slots: int, rows: int, width: int) -> tuple[Any, ...]:
    """The fields of `Fold` in batch_norm_walk.cuh."""
    return slots, rows, min(WARP, floor_power_of_two(THREADS // slots)), divisor(width)


def whole(operands: Sequence[Operand], device: Device) -> Tiling | None:
    """Return a tiling in which a block owns entire channels, if one launch would be quicker than three."""
    dense = operands[0]
    itemsize = dense.dtype.itemsize
    small = dense.size * itemsize < device.small_bytes
    for walk in _walks(operands):
        reachable = walk.images <= walk.most_images and walk.pixels <= walk.most_pixels
        if reachable and walk.row_slots == walk.channels and (small or walk.pack > 1):
            shortest = min(SECTOR_BYTES if small else LINE_BYTES, walk.row_slots * walk.width * itemsize)
            counts = [
                n for n in walk.slot_counts() if not walk.columns or n * walk.width * itemsize >= shortest
            ]
            filling = [n for n in counts if cdiv(walk.row_slots, n) >= device.processors]
            steps = walk.images * walk.image_steps(walk.pixels)
            for slots in [*reversed(filling), *(counts[:1] if small else ())]:
                if steps <= _WHOLE_STEPS * walk.rows(slots) and (small or steps >= 4 * walk.rows(slots)):
                    return Tiling(walk, slots, walk.images, walk.pixels)
            if walk.columns and walk.pack == 1 and steps * SECTOR_BYTES <= _WHOLE_BYTES:
                # A narrower block has more rows, and so fewer steps.
                slots = floor_power_of_two(THREADS // cdiv(steps, _WHOLE_STEPS))
                traffic = steps * SECTOR_BYTES * cdiv(walk.channels, slots)
                if traffic <= _SECTOR_TRAFFIC * device.small_bytes:
                    return Tiling(walk, slots, walk.images, walk.pixels)
    return None


def split(operands: Sequence[Operand], device: Device, step_limits: tuple[int, int]) -> Tiling:
    """Return a tiling that fills the device."""
    dense = operands[0]
    walk = next(_walks(operands))

    def merit(slots: int) -> tuple[float, float]:
        row_bytes = slots * walk.width * dense.dtype.itemsize
        busy = walk.row_threads(slots) * min(walk.rows(slots), walk.images * walk.pixels) / THREADS
        busy *= walk.row_slots / round_up(walk.row_slots, slots)
        if slots < walk.row_slots:
            busy *= min(1, row_bytes / LINE_BYTES) * row_bytes / round_up(row_bytes, SECTOR_BYTES)
        return min(busy, _GOOD_OCCUPANCY), -abs(math.log(row_bytes / _BEST_ROW_BYTES))

    slots = max(walk.slot_counts(), key=merit)
    blocks = device.processors * _BLOCKS_PER_PROCESSOR
    steps = clamp(floor_power_of_two(dense.size // (walk.pack * THREADS * blocks)), *step_limits)
    block_steps, image_steps = steps * walk.rows(slots), walk.image_steps(walk.pixels)
    if image_steps <= block_steps and walk.pixels <= walk.most_pixels:
        images = min(walk.images, walk.most_images, block_steps // image_steps)
        return Tiling(walk, slots, images, walk.pixels)
    pixels = min(walk.most_pixels, cdiv(walk.pixels, cdiv(image_steps, block_steps)))
    return Tiling(walk, slots, 1, pixels if walk.pack == 1 else round_up(pixels, _OCTET))


def _walks(operands: Sequence[Operand]) -> Iterator[Walk]:
    """Yield the walks that suit all operands, best first. The last takes one element at a time."""
    dense = operands[0]
    images, channels, pixels, pack = dense.images, dense.channels, dense.pixels, dense.pack
    strides = tuple(operand.strides for operand in operands)
    if all(operand.aligned for operand in operands):
        # Planes waste lanes at their ends, and threads where a whole channel is only a few steps.
        short = pixels % _OCTET or pixels < 64 or images * pixels < 4 * THREADS * pack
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
