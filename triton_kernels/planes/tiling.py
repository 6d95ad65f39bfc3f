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
from ..._plan_tools import cdiv, iterations_per_program, round_up
from ..._schedule import Buffer
from .. import unspecialized
from ..division import Divisor
from ..matrix import CHANNELS, VECTOR, PixelMatrix
from ..planning import RESIDENT_WARPS, Launch, best_tile_length, needs_int64, register_limit
from .arguments import ImageStrides, PlaneDivisors, PlaneSizes, PlaneTile, TableSizes, TableTile

_WARP_ELEMENTS = 32 * VECTOR  # in one step
_MIN_UTILIZATION = 0.85  # the fraction of the tiles' pixels that should lie inside the plane
# The tiles that add up a table, as columns and rows: for many rows, and for few. Both give each thread eight.
_TALL_TABLE_TILE, _WIDE_TABLE_TILE, _TABLE_WARPS = (8, 128), (128, 8), 4


class Loop(NamedTuple):
    """What the tiling needs to know of a kernel's loop."""

    sums: int  # how many it takes of each plane
    half_dtype_steps: int  # of a tile in float16 and bfloat16. Larger types take as many bytes, or one step.
    min_steps: int  # for a program, so that its set-up stays well under half of its instructions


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

    @property
    def plane_count(self) -> int:
        return self.x.images * self.x.channels

    @property
    def strips_across(self) -> int:
        return cdiv(self.plane_count, self.tile.planes)

    @property
    def splits(self) -> int:
        return cdiv(self.length, self.strip_length)

    @property
    def vectorized(self) -> bool:
        """Whether tiles are made of whole vectors of x. Only then can a launch write a bit mask."""
        return VECTOR in (self.tile.channel_vector, self.tile.pixel_vector)

    def strides_of(self, other: Buffer | None) -> ImageStrides | None:
        """Return the kernel argument for another input of x's shape: None if x's offsets serve for it."""
        matrix = _if_different(other, self.x)
        if matrix is None:
            return None
        return unspecialized.encode(
            ImageStrides(image=matrix.image_stride, channel=matrix.channel_stride, pixel=matrix.pixel_stride)
        )

    def launch(self, kernel: Any, *, fits_128: bool) -> Launch:
        """Plan one program for each strip. The kernel's last parameters are `sizes`, `divisors` and TILE."""
        tile = self.tile
        sizes = PlaneSizes(self.plane_count, self.x.plane_size, self.length, self.strip_length, self.splits)
        divisors = PlaneDivisors(Divisor.of(self.strips_across), Divisor.of(self.x.channels))
        return Launch.of(
            kernel,
            programs=self.splits * self.strips_across,
            warps=_Step(tile.planes, tile.pixels).warps,
            arguments=dict(
                sizes=unspecialized.encode(sizes), divisors=unspecialized.encode(divisors), TILE=tile
            ),
            registers=register_limit(
                self.itemsize, int64_offsets=tile.int64_offsets, fits_128=fits_128 and self.vectorized
            ),
        )


def plane_tiling(x: Buffer, loop: Loop, gpu: Gpu, *others: Buffer | None) -> PlaneTiling:
    """Tile a dense `x`. `others` are the inputs that have its shape, and may have strides of their own."""
    matrix = PixelMatrix.of(x.shape, x.strides)
    strided = [found for other in others if (found := _if_different(other, matrix))]
    plane_count, plane_size = matrix.images * matrix.channels, matrix.plane_size
    channels_last = matrix.access.contiguous_axis == CHANNELS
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
    shapes = _channels_last_steps(plane_count) if channels_last else _NCHW_STEPS
    step = _choose_step(shapes, length, steps, loop)
    tile_length = steps * step.pixels
    resident = RESIDENT_WARPS // step.warps
    iterations = iterations_per_program(
        cdiv(length, tile_length),
        loops=cdiv(plane_count, step.planes),
        sm_count=gpu.sm_count,
        resident=range(resident, 2 * resident + 1),  # at 128 to 64 registers
        min_iterations=cdiv(loop.min_steps, steps),
    )
    partials_size = loop.sums * plane_count * cdiv(length, iterations * tile_length)
    tile = PlaneTile(
        steps=steps,
        planes=step.planes,
        pixels=step.pixels,
        channels_last=channels_last,
        padded=padded,
        channel_vector=math.gcd(matrix.channels, VECTOR) if channels_last else 1,
        pixel_vector=VECTOR if not channels_last and length % VECTOR == 0 else 1,
        int64_offsets=needs_int64(x.numel, partials_size, *(other.max_offset for other in strided)),
    )
    return PlaneTiling(matrix, x.itemsize, tile, length, strip_length=iterations * tile_length)


def _if_different(other: Buffer | None, x: PixelMatrix) -> PixelMatrix | None:
    matrix = other and PixelMatrix.of(other.shape, other.strides)
    return None if matrix == x else matrix


# From the most threads on a plane to the fewest. There are few shapes, so a new image size rarely compiles.
_NCHW_STEPS = _Step(planes=4, pixels=256), _Step(planes=16, pixels=64), _Step(planes=16, pixels=16)


def _channels_last_steps(plane_count: int) -> tuple[_Step, ...]:
    planes = best_tile_length(plane_count, (64, 32, 16), min_utilization=0.7)
    return tuple(_Step(planes, pixels=warps * _WARP_ELEMENTS // planes) for warps in (4, 1))


def _choose_step(shapes: tuple[_Step, ...], length: int, steps: int, loop: Loop) -> _Step:
    """Put as many threads on a plane as have enough steps to take, in tiles that are full enough."""
    for step in shapes[:-1]:
        utilization = length / round_up(length, steps * step.pixels)
        if length >= loop.min_steps * step.pixels and utilization >= _MIN_UTILIZATION:
            return step
    return shapes[-1]


def table_launch(kernel: Any, *, columns: int, rows: int, fields: int) -> Launch:
    """Plan a kernel whose programs each add up all the rows of some columns, in `fields` tables."""
    tile = _WIDE_TABLE_TILE if rows <= 2 * _WIDE_TABLE_TILE[1] else _TALL_TABLE_TILE
    return Launch.of(
        kernel,
        programs=cdiv(columns, tile[0]),
        warps=_TABLE_WARPS,
        arguments=dict(
            sizes=unspecialized.encode(TableSizes(columns, rows)),
            TILE=TableTile(*tile, int64_offsets=needs_int64(fields * rows * columns)),
        ),
    )
