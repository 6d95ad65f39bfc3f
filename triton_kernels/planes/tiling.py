"""Divides a tensor's planes among programs, and chooses their tile.

Planes are numbered through the whole batch, `image * C + channel`, in either layout. A program owns a
*strip*: the same range of pixels in several consecutive planes, which may belong to more than one image. If
there are planes enough to fill the GPU, that range is the whole plane, and the program's sums are final.
Otherwise the pixels are cut into *splits*. Each leaves a partial of every plane, for a later launch to add.

                 planes 0..63    64..127
                +-------------+------------+- ...
    split 0     | program 0   | program 1  |        pixels 0..1023
                +-------------+------------+- ...
    split 1     | program n   |            |        pixels 1024..2047

A tile is `[steps, planes, pixels]`. One *step* is a vector for each thread, and the next step has the next
pixels of the same planes. So a thread keeps to the same planes, and holds only their factors and sums.

Adding up across threads costs shuffles, and each thread loads its planes' factors. Both happen once in a
strip, which for a 7x7 plane is often. So a small plane is shared by only a few threads of a single warp:

    channels_last, 7x7     a step is 64 planes of 4 pixels      4 threads share each vector of 8 planes
    NCHW, 7x7              a step is 16 planes of 16 pixels     2 threads share each plane

An NCHW plane whose size is no multiple of 8 is *padded*, as `../batch_norm/views.py` draws it. It is read as
all the vectors that it touches, and sums leave out the neighbours' elements. A vector that spans two planes
is written with the first, and its last elements take the factors of the second.
"""

import math
from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import SECTOR_BYTES, cdiv, iterations_per_program, round_up
from ..._schedule import Buffer
from .. import unspecialized
from ..division import Divisor
from ..matrix import CHANNELS, VECTOR, PixelMatrix
from ..planning import MAX_MOMENT_TILES, RESIDENT_WARPS, Launch, best_tile_length, needs_int64
from .arguments import ImageStrides, PlaneDivisors, PlaneSizes, PlaneTile

_WARP_ELEMENTS = 32 * VECTOR  # in one step
_SETUP_STEPS = 2  # A thread's work before and after its loop takes about as many instructions as these.
_HIGH_EFFICIENCY = 0.85  # see `Loop.min_efficiency`
# Planes that already make this many waves of programs are not split for a sum. A fuller last wave would gain
# less than the launch that adds up the partials costs.
_UNSPLIT_WAVES = 1.5


class Loop(NamedTuple):
    """What the tiling needs to know of a kernel's loop."""

    sums: int  # how many it takes of each plane
    half_dtype_steps: int  # of a tile in float16 and bfloat16. Larger types take as many bytes, or one step.
    min_steps: int  # for a program of a plane that is split
    # The fraction of the instructions that should go to the plane's own pixels, and not to the set-up or to
    # the empty part of a tile. It is high for a loop that has few instructions to spare.
    min_efficiency: float
    resident_warps: int = RESIDENT_WARPS  # that an SM is assumed to hold, given the loop's registers
    takes_moments: bool = False  # see `MAX_MOMENT_TILES`


class _Step(NamedTuple):
    planes: int
    pixels: int

    @property
    def warps(self) -> int:
        return self.planes * self.pixels // _WARP_ELEMENTS


class PlaneTiling(NamedTuple):
    x: PixelMatrix
    itemsize: int
    tile: PlaneTile
    length: int  # of a plane, with any padding
    strip_length: int
    strip_planes: int  # the tile's planes, or fewer; see `with_whole_planes`
    has_strided_input: bool  # whether another tensor has strides of its own
    aligned: bool  # whether every input starts on a 16-byte boundary. If not, its loads are narrow.

    @property
    def warps(self) -> int:
        return _Step(self.tile.planes, self.tile.pixels).warps

    @property
    def plane_count(self) -> int:
        return self.x.images * self.x.channels

    @property
    def strips_across(self) -> int:
        return cdiv(self.plane_count, self.strip_planes)

    @property
    def splits(self) -> int:
        return cdiv(self.length, self.strip_length)

    @property
    def vectorized(self) -> bool:
        """Whether tiles are made of whole vectors of x. Only then can a launch write a bit mask."""
        return VECTOR in (self.tile.channel_vector, self.tile.pixel_vector)

    @property
    def is_simple(self) -> bool:
        """Whether accesses are vectors, and values and offsets have 32 bits. That takes fewest registers."""
        return self.vectorized and self.aligned and not self.tile.int64_offsets and self.itemsize < 8

    def with_whole_planes(self, *, steps: int, planes: int, pixels: int, strip_planes: int) -> "PlaneTiling":
        """Return a tiling with this tile, whose strips are `strip_planes` whole planes, without padding."""
        length = self.x.plane_size
        tile = self.tile._replace(
            steps=steps, planes=planes, pixels=pixels, one_tile=length <= steps * pixels
        )
        if tile.padded:
            tile = tile._replace(padded=False, pixel_vector=1)
        strip_length = round_up(length, steps * pixels)
        return self._replace(tile=tile, length=length, strip_length=strip_length, strip_planes=strip_planes)

    def strides_of(self, other: Buffer | None) -> ImageStrides | None:
        """Return the kernel argument for another tensor of x's shape: None if x's offsets serve for it."""
        matrix = _if_different(other, self.x)
        if matrix is None:
            return None
        return unspecialized.encode(
            ImageStrides(image=matrix.image_stride, channel=matrix.channel_stride, pixel=matrix.pixel_stride)
        )

    def launch(self, kernel: Any, *, registers: int, **arguments: Any) -> Launch:
        """Plan one program for each strip.

        The kernel's last parameters are these `arguments`, `sizes`, `divisors` and TILE.
        """
        tile = self.tile
        tile_length = tile.steps * tile.pixels
        sizes = PlaneSizes(
            plane_count=self.plane_count,
            plane_size=self.x.plane_size,
            tiles_per_plane=cdiv(self.length, tile_length),
            tiles_per_strip=self.strip_length // tile_length,
            split_count=self.splits,
        )
        divisors = PlaneDivisors(Divisor.of(self.strips_across), Divisor.of(self.x.channels))
        return Launch.of(
            kernel,
            programs=self.splits * self.strips_across,
            # A whole vector of float64 in each thread would spill, with an activation as long as Mish.
            warps=self.warps * (2 if self.itemsize == 8 else 1),
            arguments=dict(
                arguments,
                sizes=unspecialized.encode(sizes),
                divisors=unspecialized.encode(divisors),
                TILE=tile,
            ),
            registers=registers,
        )


class Sweep(NamedTuple):
    launch: Launch
    tiling: PlaneTiling


def is_channels_last(x: Buffer) -> bool:
    """Whether a dense tensor's channels are adjacent, as they also are for NCHW planes of 1x1."""
    return PixelMatrix.of(x.shape, x.strides).access.contiguous_axis == CHANNELS


def plane_tiling(x: Buffer, loop: Loop, gpu: Gpu, *others: Buffer | None) -> PlaneTiling:
    """Tile a dense `x`. `others` are the tensors that have its shape, and may have strides of their own."""
    matrix = PixelMatrix.of(x.shape, x.strides)
    strided = [found for other in others if (found := _if_different(other, matrix))]
    plane_count, plane_size = matrix.images * matrix.channels, matrix.plane_size
    channels_last = is_channels_last(x)
    # A padded plane's vectors must span at most two planes, lie inside the tensor, and suit every input.
    padded = (
        not channels_last
        and plane_size % VECTOR != 0
        and plane_size > VECTOR
        and x.numel % VECTOR == 0
        and not strided
    )
    length = matrix.padded_plane_size if padded else plane_size

    steps = max(loop.half_dtype_steps * 2 // x.itemsize, 1)
    if padded and not loop.sums:  # Each element selects its factors, which takes registers.
        steps = min(steps, 2)
    shapes = _channels_last_steps(matrix, x.itemsize) if channels_last else _NCHW_STEPS
    transposed_vector = min((_transposed_vector(other, channels_last) for other in strided), default=0)
    if transposed_vector:  # The tile must be long along both axes, to fill the sectors of every tensor.
        shapes = shapes[:1] if channels_last else (_NCHW_TRANSPOSING_STEP,)
    choices = [(step, steps) for step in shapes]
    # A small plane fills a shorter tile better. A single step keeps few loads in flight, and pays only where
    # it saves a wave: in channels_last it takes fewer registers, so that more programs fit.
    saves_wave = channels_last and plane_count > shapes[-1].planes * loop.resident_warps * gpu.sm_count
    if loop.sums and (steps > 2 or saves_wave):
        choices.append((shapes[-1], cdiv(steps, 2)))
    # More threads on a plane save partials and, in NCHW, cache lines. Otherwise they are worth no set-up.
    enough = loop.min_efficiency if loop.sums or not channels_last else _HIGH_EFFICIENCY
    step, steps = max(choices, key=lambda choice: min(_efficiency(length, *choice), enough))

    max_tiles = MAX_MOMENT_TILES[x.itemsize] if loop.takes_moments else None
    strip_length = _strip_length(length, cdiv(plane_count, step.planes), step, steps, loop, gpu, max_tiles)
    partials_size = loop.sums * plane_count * cdiv(length, strip_length)
    tile = PlaneTile(
        steps=steps,
        planes=step.planes,
        pixels=step.pixels,
        one_tile=False,
        channels_last=channels_last,
        padded=padded,
        channel_vector=math.gcd(matrix.channels, VECTOR) if channels_last else 1,
        pixel_vector=VECTOR if not channels_last and length % VECTOR == 0 else 1,
        transposed_vector=transposed_vector,
        int64_offsets=needs_int64(x.numel, partials_size, *(other.max_offset for other in strided)),
    )
    aligned = all(each.aligned for each in (x, *others) if each is not None)
    return PlaneTiling(
        matrix,
        x.itemsize,
        tile,
        length,
        strip_length,
        strip_planes=step.planes,
        has_strided_input=bool(strided),
        aligned=aligned,
    )


def _strip_length(
    length: int, strips_across: int, step: _Step, steps: int, loop: Loop, gpu: Gpu, max_tiles: int | None
) -> int:
    """Split the planes as far as is needed to fill the GPU, and to keep within `max_tiles`."""
    tile_length, resident = steps * step.pixels, loop.resident_warps // step.warps
    tiles = cdiv(length, tile_length)
    may_stay_whole = max_tiles is None or tiles <= max_tiles
    if loop.sums and may_stay_whole and strips_across >= _UNSPLIT_WAVES * resident * gpu.sm_count:
        return tiles * tile_length
    return tile_length * iterations_per_program(
        tiles,
        loops=strips_across,
        sm_count=gpu.sm_count,
        resident=range(resident, 2 * resident + 1),  # The kernel may take as few as half the registers.
        min_iterations=cdiv(loop.min_steps, steps),
        max_iterations=max_tiles,
    )


def _if_different(other: Buffer | None, x: PixelMatrix) -> PixelMatrix | None:
    matrix = other and PixelMatrix.of(other.shape, other.strides)
    return None if matrix == x else matrix


def _transposed_vector(other: PixelMatrix, channels_last: bool) -> int:
    """See `PlaneTile.transposed_vector`. `channels_last` is x's layout."""
    if channels_last and other.pixel_stride == 1:
        return math.gcd(VECTOR, other.plane_size, other.channel_stride, other.image_stride)
    if not channels_last and other.channel_stride == 1:
        return math.gcd(VECTOR, other.channels, other.pixel_stride, other.image_stride)
    return 0


# From the most threads on a plane to the fewest. There are few shapes, so a new image size rarely compiles.
_NCHW_STEPS = (
    _Step(planes=4, pixels=256),
    _Step(planes=4, pixels=64),
    _Step(planes=8, pixels=32),
    _Step(planes=16, pixels=16),
)
_NCHW_TRANSPOSING_STEP = _Step(planes=32, pixels=32)


def _channels_last_steps(x: PixelMatrix, itemsize: int) -> tuple[_Step, ...]:
    # 64 planes of a half type fill a cache line. If pixels do not start on sectors, as with 72 channels, each
    # end of a tile's row wastes part of one, so the tile is wider.
    widths = (128, 64, 16) if x.channels * itemsize % SECTOR_BYTES else (64, 32, 16)
    planes = best_tile_length(x.images * x.channels, widths, min_utilization=0.7)
    return tuple(_Step(planes, pixels=warps * _WARP_ELEMENTS // planes) for warps in (4, 1))


def _efficiency(length: int, step: _Step, steps: int) -> float:
    """See `Loop.min_efficiency`. The first choice that has enough wins, or else the one with the most."""
    return length / (round_up(length, steps * step.pixels) + _SETUP_STEPS * step.pixels)
