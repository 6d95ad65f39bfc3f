"""The table of distinct gradients, with which `downsample_backward_kernel` avoids most of its loads.

Inputs that lie in the same windows get the same gradient. Along one axis, such a run of inputs is a *zone*.
Zone `2 * o` is the inputs in window `o` alone, and zone `2 * o + 1` is the input that windows `o` and `o + 1`
have in common. With 10 inputs and 3 outputs:

    input       0  1  2  3  4  5  6  7  8  9
    window 0    x  x  x  x
    window 1             x  x  x  x
    window 2                      x  x  x  x
    zone        0  0  0  1  2  2  3  4  4  4

An axis has two zone numbers for each output, and some zones are empty. Here only zone 5 is, for want of a
window 3. From 10 to 4, zone 3 is empty too, because windows 1 and 2 do not overlap. From 4 to 3 the inputs
are in zones 0, 1, 3 and 4, because window 1 has no input to itself.

In two dimensions, a pixel's gradient depends only on its row zone and its column zone. A tile has the same
run of consecutive pixels in each of its channels, so it touches a few consecutive row zones. Its *table* has,
for each channel, an *entry* for each of those row zones with each column zone:

    entry = (row zone - the tile's first row zone) * column zones + column zone

Pooling 10x10 to 3x3, a tile that held rows 2 to 5 would touch row zones 0 to 2. In every channel, its 40
pixels have these entries:

    column               0  1  2  3  4  5  6  7  8  9
    row 2, in zone 0     0  0  0  1  2  2  3  4  4  4
    row 3, in zone 1     6  6  6  7  8  8  9 10 10 10
    row 4, in zone 2    12 12 12 13 14 14 15 16 16 16
    row 5, in zone 2    12 12 12 13 14 14 15 16 16 16

Each entry has a *representative*: the pixel in the first row and the first column of its two zones. That of
entry 14 is row 4, column 4. It may lie outside the tile, as that of entry 0 does. The kernel computes the
gradients of the representatives just as it would those of any pixels, and then every pixel of the tile looks
up its entry. Real tiles and windows are larger: from 65x65 to 6x6, 128 entries serve 1,024 pixels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...annotations import Indices, Mask
from ...division import Divisor, divide
from ..windows import window


class PoolAxis(NamedTuple):
    """The sizes of one axis before and after the forward pass."""

    inputs: Divisor
    outputs: Divisor


class InputPixels(NamedTuple):
    """Pixels of `grad_input`, by their coordinates."""

    image: Indices
    row: Indices
    column: Indices
    mask: Mask


class ZoneTable(NamedTuple):
    representatives: InputPixels  # one for each entry, masked beyond the last entry that a pixel takes
    entry_of_pixel: Indices  # one for each pixel of the tile


@triton.jit
def zone_table(
    pixels: InputPixels, vertical: PoolAxis, horizontal: PoolAxis, ENTRIES: tl.constexpr
) -> ZoneTable:
    """Lay out the table for a tile's pixels. The plan has made sure that `ENTRIES` suffices."""
    # From pixels to entries. A tile may run on into the next image, which with merged planes is the group's
    # next plane. So row zones count on through all images.
    row_zones_per_image = 2 * vertical.outputs.size
    pixel_row_zone = pixels.image * row_zones_per_image + _zone_of(pixels.row, vertical)
    first_row_zone = tl.min(pixel_row_zone, 0)
    row_zone_in_tile = pixel_row_zone - first_row_zone
    column_zones = 2 * horizontal.outputs.size
    entry_of_pixel = row_zone_in_tile * column_zones + _zone_of(pixels.column, horizontal)

    # From entries back to zones, and to their representatives. To divide by a count of zones, halve and then
    # divide by the count of outputs, for which there is a `Divisor`.
    entry = tl.arange(0, ENTRIES)
    row_zone = first_row_zone + divide(entry >> 1, horizontal.outputs).quotient
    image = divide(row_zone >> 1, vertical.outputs).quotient
    row = _first_input_of(row_zone - image * row_zones_per_image, vertical)
    column = _first_input_of(entry - (row_zone - first_row_zone) * column_zones, horizontal)
    last_entry = tl.max(tl.where(pixels.mask, entry_of_pixel, 0), 0)
    representatives = InputPixels(image=image, row=row, column=column, mask=entry <= last_entry)
    return ZoneTable(representatives, entry_of_pixel.to(tl.int32))


@triton.jit
def _zone_of(index: Indices, axis: PoolAxis) -> Indices:
    """An input's zone is the sum of the first and the last output whose windows hold it."""
    outputs = window(index, count=axis.inputs, length=axis.outputs)
    return outputs.start + outputs.stop - 1


@triton.jit
def _first_input_of(zone: Indices, axis: PoolAxis) -> Indices:
    """Return a zone's first input. For an empty zone, whose entries no pixel takes, return any valid input.

    Before rounding, window `o` begins at `o * inputs / outputs`. Rounded up, that is where zone `2 * o`
    starts. Rounded down, it is the one input of zone `2 * o - 1`, unless it was whole and that zone is empty.
    From 10 to 3, window 1 begins at 3.33, so zone 1 is input 3 and zone 2 starts at input 4.
    """
    output = (zone + 1) >> 1
    scaled = output * axis.inputs.size + tl.where((zone & 1) == 0, axis.outputs.size - 1, 0)
    return tl.minimum(divide(scaled, axis.outputs).quotient, axis.inputs.size - 1)
