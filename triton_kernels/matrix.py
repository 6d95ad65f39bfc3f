"""Describes a tensor as the kernels see it: a matrix of `[channels, pixels]`, whatever its layout.

Pixels are numbered through the whole batch, so pixel `p` is in image `p // plane_size`. Its offset is

    channel * channel_stride + p * pixel_stride + image * image_gap

For a tensor of shape `[2, 3, 4, 5]`, with 20 pixels in each plane:

    layout           channel_stride   pixel_stride   image_gap
    NCHW             20               1              40   (the image's other two planes)
    channels_last    1                3              0

The CuPy backend's `ImageBatch` describes the same tensors, but keeps the images as a third axis.
"""

import math
from typing import NamedTuple

from .._plan_tools import round_up
from .._schedule import Shape
from . import unspecialized
from .annotations import Int

# The most elements in one access: 16 bytes of a 16-bit type, or one byte of a bit mask. Triton cuts a vector
# of a larger type into several 16-byte accesses.
VECTOR = 8

# The values of `Access.contiguous_axis`.
NEITHER, PIXELS, CHANNELS = range(3)


class Access(NamedTuple):
    """What the compiler may assume about one tensor. A kernel takes it at compile time."""

    contiguous_axis: int  # the axis with stride 1
    vector: int  # the elements of a vector along that axis. Each vector's offset is a multiple of this.
    gapless: bool  # whether `image_gap` is 0, so that offsets need no division by the plane's size


class Strides(NamedTuple):
    """A tensor's strides in elements. A kernel takes them at run time."""

    channel: Int
    pixel: Int
    image_gap: Int


class PixelMatrix(NamedTuple):
    images: int
    channels: int
    plane_size: int
    image_stride: int
    channel_stride: int
    pixel_stride: int

    @classmethod
    def of(cls, shape: Shape, strides: Shape) -> "PixelMatrix":
        """Describe a 4D tensor whose pixels are evenly spaced within each plane.

        Torch leaves the stride of a dimension of size 1 arbitrary. Here it gets the value that makes the
        matrix simplest: a single image, for example, is given no gap.
        """
        images, channels, height, width = shape
        image_stride, channel_stride, row_stride, column_stride = strides
        plane_size = height * width
        pixel_stride = column_stride if width > 1 else row_stride if height > 1 else image_stride
        if images == 1:
            pixel_stride = pixel_stride if plane_size > 1 else channels * channel_stride
            image_stride = plane_size * pixel_stride
        if channels == 1:
            channel_stride = images * plane_size
        return cls(images, channels, plane_size, image_stride, channel_stride, pixel_stride)

    @property
    def pixel_count(self) -> int:
        return self.images * self.plane_size

    @property
    def padded_plane_size(self) -> int:
        """The most elements that a dense NCHW plane spans, once both its ends are rounded out to vectors."""
        # Planes start at multiples of their size, so at most this far into a vector: 7 for 7x7, 4 for 14x14.
        max_leading_padding = VECTOR - math.gcd(self.plane_size, VECTOR)
        return round_up(max_leading_padding + self.plane_size, VECTOR)

    @property
    def image_gap(self) -> int:
        """The distance from the end of one image's pixels to the start of the next one's."""
        return self.image_stride - self.plane_size * self.pixel_stride

    @property
    def encoded_strides(self) -> Strides:
        """The kernel argument, which `tiles.decode_strides` reads."""
        return unspecialized.encode(Strides(self.channel_stride, self.pixel_stride, self.image_gap))

    @property
    def access(self) -> Access:
        """The longest vector that divides the contiguous axis and every other stride."""
        gapless = self.image_gap == 0
        if self.channel_stride == 1 and self.channels > 1:
            vector = math.gcd(VECTOR, self.channels, self.pixel_stride, self.image_gap)
            return Access(CHANNELS, vector, gapless)
        if self.pixel_stride == 1:
            adjacent_pixels = self.pixel_count if gapless else self.plane_size
            vector = math.gcd(VECTOR, adjacent_pixels, self.channel_stride, self.image_gap)
            return Access(PIXELS, vector, gapless)
        return Access(NEITHER, 1, gapless)

    @property
    def max_offset(self) -> int:
        """A bound on every index and offset, and on each term of an offset."""
        plane_start = (self.channels - 1) * self.channel_stride + self.images * abs(self.image_gap)
        last_plane = (self.images - 1) * self.image_stride + (self.channels - 1) * self.channel_stride
        return max(
            last_plane + self.plane_size * self.pixel_stride,
            self.pixel_count * self.channels,
            self.pixel_count * self.pixel_stride,
            plane_start + self.plane_size * self.pixel_stride,
        )

    @property
    def is_dense_channels_last(self) -> bool:
        return (
            self.access.contiguous_axis == CHANNELS
            and self.pixel_stride == self.channels
            and self.image_gap == 0
        )

    def as_one_channel(self) -> "PixelMatrix":
        """See each image of a dense tensor as a single plane, which holds its elements in memory order."""
        size = self.plane_size * self.channels
        return self._replace(
            channels=1, plane_size=size, image_stride=size, channel_stride=self.images * size, pixel_stride=1
        )

    def can_merge_planes(self) -> bool:
        """Whether the planes of all images and channels form one evenly spaced sequence, as in NCHW."""
        if self.access.contiguous_axis == CHANNELS and self.plane_size > 1:
            return False
        return 1 in (self.images, self.channels) or self.image_stride == self.channels * self.channel_stride

    def merge_planes(self, group: int = 1) -> "PixelMatrix":
        """View each `group` consecutive planes as one channel, for ops that treat all planes alike.

        The planes of a group count as the view's images. NCHW `[4, 6, 7, 7]` has 24 planes, so with `group=8`
        it becomes 3 channels of 8 images. A group's 392 adjacent pixels vectorize, where a plane's 49 do not.
        """
        plane_stride = self.channel_stride if self.channels > 1 else self.image_stride
        pixel_stride = self.pixel_stride if self.plane_size > 1 else plane_stride
        return PixelMatrix(
            images=group,
            channels=self.images * self.channels // group,
            plane_size=self.plane_size,
            image_stride=plane_stride if group > 1 else self.plane_size * pixel_stride,
            channel_stride=group * plane_stride,
            pixel_stride=pixel_stride,
        )
