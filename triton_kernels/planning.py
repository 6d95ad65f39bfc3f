"""What all launch plans share: how a tensor is described to a kernel, and how tiles are chosen."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._gpu import Gpu
from .._plan_tools import cdiv, iterations_per_program, next_power_of_two, round_up

# Elements per access that kernels are told they may use: 16 bytes of a half type, and a byte of bit mask.
VECTOR = 8
# Elements that a program holds at once. With 8 warps that is two 16-byte accesses per thread and tensor.
TILE_ELEMENTS = 4096
# Warps that an SM is sure to hold, at 128 registers a thread.
RESIDENT_WARPS = 16
_MANY_WAVES = 16  # From here on, the last one costs little however empty it is.
# 32-bit offsets up to here. The margin is for lanes that a last tile has beyond the end.
_NARROW_LIMIT = 2**31 - 2**20

# Which axis of a tensor has stride 1.
NEITHER, PIXELS, CHANNELS = range(3)

Shape = tuple[int, ...]


_REGISTERS_PER_PROCESSOR = 65536
# Limits per thread. The first keeps 512 threads on a processor, enough to hide memory's latency. The second
# is the hardware's, under which nothing spills. Most kernels stay below the first unasked.
FEW_REGISTERS, ALL_REGISTERS = 128, 255

MAX_PROGRAMS = 2**31 - 1  # in one launch


class Launch(NamedTuple):
    kernel: Any
    programs: int
    warps: int
    arguments: tuple[Any, ...]  # the kernel's last arguments, which depend on the plan alone
    registers: int = ALL_REGISTERS

    def by_name(self, **named: Any) -> list[Any]:
        """Return the kernel's first arguments in order, with None for each one that is not named."""
        names = self.kernel.arg_names[: len(self.kernel.arg_names) - len(self.arguments)]
        if unknown := named.keys() - names:
            raise TypeError(f"{self.kernel.__name__} has no parameter {min(unknown)}")
        return [named.get(name) for name in names]


@functools.cache
def options(warps: int, registers: int) -> dict[str, int]:
    """Return the compiler's options.

    Left to choose its own register limit, ptxas sometimes spills to fit one more program on a processor.
    """
    limit = min(registers, _REGISTERS_PER_PROCESSOR // (32 * warps))
    return {
        "num_warps": warps,
        "maxnreg": limit,
        "enable_fp_fusion": True,  # It is not the default after Triton 3.9.
        "sanitize_overflow": False,  # Triton would build these checks and then, outside debugging, drop them.
    }


class Access(NamedTuple):
    """What the compiler may assume of one tensor."""

    unit: int  # NEITHER, PIXELS or CHANNELS
    vector: int  # runs of this many elements along `unit` start at offsets that are multiples of it
    linear: bool  # whether each image continues the pixels of the last, so that no division is needed


class Tile(NamedTuple):
    channels: int
    pixels: int
    # Known factors of the channel count, the pixel count and the plane's size.
    channel_vector: int
    pixel_vector: int
    plane_vector: int
    wide: bool  # 64-bit offsets


class Image(NamedTuple):
    """A tensor as `[images, channels, plane]`, with its strides."""

    images: int
    channels: int
    plane: int
    image_stride: int
    channel_stride: int
    pixel_stride: int

    @classmethod
    def of(cls, shape: Shape, strides: Shape) -> "Image":
        """Describe a 4D tensor. Strides of dimensions of size 1 are arbitrary, so useful ones are chosen."""
        images, channels, height, width = shape
        image_stride, channel_stride, row_stride, column_stride = strides
        plane = height * width
        pixel_stride = column_stride if width > 1 else row_stride if height > 1 else image_stride
        if images == 1:
            pixel_stride = pixel_stride if plane > 1 else channels * channel_stride
            image_stride = plane * pixel_stride
        if channels == 1:
            channel_stride = images * plane
        return cls(images, channels, plane, image_stride, channel_stride, pixel_stride)

    @property
    def pixels(self) -> int:
        return self.images * self.plane

    @property
    def skip(self) -> int:
        """The gap from the end of one image's pixels to the start of the next one's."""
        return self.image_stride - self.plane * self.pixel_stride

    @property
    def strides(self) -> Shape:
        """As the kernels take them."""
        return opaque(self.channel_stride, self.pixel_stride, self.skip)

    @property
    def access(self) -> Access:
        linear = self.skip == 0
        if self.channel_stride == 1 and self.channels > 1:
            return Access(CHANNELS, math.gcd(VECTOR, self.channels, self.pixel_stride, self.skip), linear)
        if self.pixel_stride == 1:
            run = self.pixels if linear else self.plane
            return Access(PIXELS, math.gcd(VECTOR, run, self.channel_stride, self.skip), linear)
        return Access(NEITHER, 1, linear)

    @property
    def reach(self) -> int:
        """A bound on every index and offset, and on each term of an offset."""
        offsets = (self.channels - 1) * self.channel_stride + self.images * abs(self.skip)
        return max(
            self.pixels * self.channels,
            self.pixels * self.pixel_stride,
            offsets + self.plane * self.pixel_stride,
        )

    @property
    def is_dense_by_pixel(self) -> bool:
        """Whether it is channels_last with no gaps."""
        return self.access.unit == CHANNELS and self.pixel_stride == self.channels and self.skip == 0

    def as_one_plane(self) -> "Image":
        size = self.plane * self.channels
        return Image(self.images, 1, size, size, self.images * size, 1)

    def can_merge_planes(self) -> bool:
        """Whether the planes of all images and channels form one evenly spaced sequence."""
        if self.access.unit == CHANNELS and self.plane > 1:
            return False
        return 1 in (self.images, self.channels) or self.image_stride == self.channels * self.channel_stride

    def merge_planes(self, group: int = 1) -> "Image":
        """See each `group` consecutive planes as the images of one channel."""
        stride = self.channel_stride if self.channels > 1 else self.image_stride
        pixel_stride = self.pixel_stride if self.plane > 1 else stride
        image_stride = stride if group > 1 else self.plane * pixel_stride
        channels = self.images * self.channels // group
        return Image(group, channels, self.plane, image_stride, group * stride, pixel_stride)


def opaque(*values: int) -> Shape:
    """Encode run-time integers for `tiles.reveal`.

    Triton compiles a kernel again when an integer turns 1 or a multiple of 16, and `do_not_specialize`
    does not reach into tuples. `4 * value + 3` is never either, so sizes cause no recompilation.
    """
    return tuple(4 * value + 3 for value in values)


def divisors(*values: int) -> tuple[Shape, ...]:
    """Encode run-time divisors for `tiles.reveal_divisors`, each with its multiplier and shift.

    A division costs 25 instructions, and `(n * multiplier) >> (31 + shift)` costs 3. With the multiplier
    rounded up, they agree for all `n < 2**31` (Granlund and Montgomery).
    """

    def encode(value: int) -> Shape:
        shift = (value - 1).bit_length()
        return opaque(value, (2 ** (31 + shift) // value + 1) * 64 + shift)

    return tuple(map(encode, values))


def is_wide(*reaches: int) -> bool:
    return max(reaches) >= _NARROW_LIMIT


def best_block(size: int, blocks: Sequence[int], enough: float = 0.85) -> int:
    """Return the first block that keeps `enough` of its lanes busy over `size`, or else the busiest."""
    return max(blocks, key=lambda block: min(size / round_up(size, block), enough))


def tile_elements(itemsize: int) -> int:
    return TILE_ELEMENTS // 2 if itemsize == 8 else TILE_ELEMENTS  # float64 takes two registers


def registers(itemsize: int, wide: bool, plain: bool) -> int:
    """Return the register limit of a kernel whose `plain` variants are known to fit in few.

    64-bit values and offsets take two each.
    """
    return FEW_REGISTERS if plain and not wide and itemsize < 8 else ALL_REGISTERS


def make_tile(channels: int, pixels: int, accesses: Iterable[Access], wide: bool) -> Tile:
    """Return a tile whose masks leave the vectors of all these accesses whole."""
    channel_vector = pixel_vector = plane_vector = 1
    for unit, vector, linear in accesses:
        if unit == CHANNELS:
            channel_vector = max(channel_vector, vector)
        elif unit == PIXELS:
            pixel_vector = max(pixel_vector, vector)
            plane_vector = plane_vector if linear else max(plane_vector, vector)
    return Tile(channels, pixels, channel_vector, pixel_vector, plane_vector, wide)


def channel_block(channels: int) -> int:
    """Return a tile's width over adjacent channels: a 128-byte line of halves, unless that wastes lanes."""
    return next_power_of_two(channels) if channels <= 32 else best_block(channels, (64, 32), enough=0.8)


def span(steps: int, programs: int, gpu: Gpu, resident: int, at_least: int = 1) -> int:
    """Return how many of its `steps` a program takes, so that `programs` times the splits fill the GPU.

    An SM should hold `resident` programs, and may hold three times as many. Give each program `at_least`
    so many steps, to spread its set-up cost, unless that leaves half of the SMs without one.
    """
    many = _MANY_WAVES * resident * gpu.sm_count
    if programs * (steps // at_least) >= many:  # Then short programs balance best.
        return cdiv(steps, min(cdiv(many, programs), steps // at_least))
    return iterations_per_program(
        steps,
        programs,
        sm_count=gpu.sm_count,
        resident=range(resident, 3 * resident + 1),
        min_iterations=at_least,
    )


def shares(image: Image, tile: Tile, steps: int) -> tuple[int, Shape, tuple[Shape, ...]]:
    """Give each program a tile of pixels and `steps` tiles of channels.

    Return the number of programs, and the sizes and divisors that `tiles.share_of` takes.
    """
    blocks = cdiv(image.pixels, tile.pixels)
    programs = blocks * cdiv(image.channels, steps * tile.channels)
    return programs, opaque(image.channels, image.pixels, steps), divisors(blocks, image.plane)
