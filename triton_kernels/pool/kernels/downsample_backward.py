"""The backward pass of a pooling that enlarged neither axis. It follows the outline in `resampling.py`.

"Input" and "output" mean those of the forward pass. As `windows.py` explains, each input sums
`grad_output / area` from the outputs whose windows hold it. With no more outputs than inputs, those are at
most two along an axis, however large the windows are. So the kernel needs no loop over a window. It works out
up to 2x2 offsets and weights for each pixel, and keeps them in registers for all channels.

Take 10 inputs and 3 outputs, whose windows are inputs 0-3, 3-6 and 6-9, and whose gradients are g0, g1 and
g2. Each window has 4 inputs, so input 3 gets g0/4 + g1/4. Input 0 is in one window only, and takes its g0/4
as g0/8 twice. All inputs then have two terms along the axis, and the loads need no mask for each term:

    input         0     1     2     3     4     5     6     7     8     9
    first term    g0/8  g0/8  g0/8  g0/4  g1/8  g1/8  g1/4  g2/8  g2/8  g2/8
    second term   g0/8  g0/8  g0/8  g1/4  g1/8  g1/8  g2/4  g2/8  g2/8  g2/8

Inputs 0, 1 and 2 get the same gradient, and larger windows have longer such runs. `zones.py` describes the
table with which the kernel computes each distinct gradient only once.

In NCHW, "channel" and "image" here and in `zones.py` are those of the merged planes that `resampling.py`
describes. `[32, 256, 65, 65]` is seen as 1,024 channels, each with 8 planes as its images.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Fields, Indices, Pointer
from ...channel_loop import GridDivisors, GridSizes, program_region
from ...division import divide
from ...matrix import Strides
from ...resampling import deinterleave, look_up, table_indices
from ...tiles import Pixels
from ..windows import window, window_length
from .zones import InputPixels, PoolAxis, zone_table

# The kinds of axis. The first two give each input a single term, and need less arithmetic.
SINGLE = tl.constexpr(0)  # There is one output, as from 10 to 1.
DISJOINT = tl.constexpr(1)  # The windows are equal and side by side, as from 10 to 5.
OVERLAPPING = tl.constexpr(2)  # Some inputs are in two windows, as from 10 to 3.


class _AxisTerms(NamedTuple):
    """The terms of the inputs' gradients along one axis. Each field has one or two items, one for a term."""

    outputs: Fields  # the output whose gradient the term takes
    denominators: Fields  # the length of that output's window, doubled if the term comes twice


@triton.jit
def _axis_terms(index: Indices, axis: PoolAxis, KIND: tl.constexpr) -> _AxisTerms:
    if KIND == SINGLE:
        terms = _AxisTerms(outputs=(tl.zeros_like(index),), denominators=(axis.inputs.size,))
    else:
        first = divide(index * axis.outputs.size, axis.inputs).quotient
        if KIND == DISJOINT:
            length = divide(axis.inputs.size, axis.outputs).quotient
            terms = _AxisTerms(outputs=(first,), denominators=(length,))
        else:
            length = window_length(first, count=axis.outputs, length=axis.inputs)
            next_window = window(first + 1, count=axis.outputs, length=axis.inputs)
            in_both = next_window.start <= index
            first_denominator = tl.where(in_both, length, 2 * length)
            second = first + in_both
            second_denominator = tl.where(in_both, next_window.stop - next_window.start, 2 * length)
            terms = _AxisTerms(outputs=(first, second), denominators=(first_denominator, second_denominator))
    return terms


@triton.jit
def downsample_backward_kernel(
    grad_output: Pointer,
    grad_input: Pointer,
    VERTICAL_KIND: tl.constexpr,
    HORIZONTAL_KIND: tl.constexpr,
    TABLE_ENTRIES: tl.constexpr,
    vertical: PoolAxis,
    horizontal: PoolAxis,
    interleaved_channels: Fields,
    grid_sizes: GridSizes,
    grid_divisors: GridDivisors,
    source_strides: Strides,
    result_strides: Strides,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    RESULT: tl.constexpr,
) -> None:
    """A program writes a tile of `grad_input`'s pixels in a range of channels, once.

    Each gradient that it computes takes 1, 2 or 4 loads. If `TABLE_ENTRIES` is 0, it computes one for every
    pixel. Otherwise it computes one for every entry of the table, and the pixels look theirs up.
    """
    vertical = PoolAxis(*unspecialized.decode_divisors(vertical, TILE.int64_offsets))
    horizontal = PoolAxis(*unspecialized.decode_divisors(horizontal, TILE.int64_offsets))
    source_strides = tiles.decode_strides(source_strides, TILE.int64_offsets)
    result_strides = tiles.decode_strides(result_strides, TILE.int64_offsets)
    region = program_region(grid_sizes, grid_divisors, TILE)
    pixels = region.pixels

    # Choose the inputs whose gradients to compute: the tile's own pixels, or one for each entry of the table.
    position = deinterleave(region.in_plane, interleaved_channels, TILE.int64_offsets)
    row, column = divide(position.pixel, horizontal.inputs)
    computed = InputPixels(image=pixels.image, row=row, column=column, mask=pixels.mask)
    if TABLE_ENTRIES > 0:
        table = zone_table(computed, vertical, horizontal, TABLE_ENTRIES)
        computed = table.representatives
        indices = table_indices(table.entry_of_pixel, TABLE_ENTRIES, TILE)

    # Pair each term of the rows with each term of the columns.
    rows = _axis_terms(computed.row, vertical, VERTICAL_KIND)
    columns = _axis_terms(computed.column, horizontal, HORIZONTAL_KIND)
    one = tiles.zeros(grad_output, 1, computed.row.shape[0]) + 1  # It gives the weights their type and shape.
    outputs = ()
    weights = ()
    for i in tl.static_range(len(rows.outputs)):
        for j in tl.static_range(len(columns.outputs)):
            batch_row = computed.image * vertical.outputs.size + rows.outputs[i]
            output_pixel = batch_row * horizontal.outputs.size + columns.outputs[j]
            weights += (one / (one * rows.denominators[i] * columns.denominators[j]),)
            outputs += (output_pixel * position.channel_count + position.channel,)

    for first_channel in range(region.channel_start, region.channel_stop, TILE.channels):
        channels = tiles.channels_at(first_channel, region.channel_count, TILE)
        clamped = tiles.clamp_channels(channels, region.channel_count, SOURCE)
        for term in tl.static_range(len(outputs)):
            loaded = Pixels(outputs[term], computed.image, computed.mask)
            weighted = tiles.load(grad_output, source_strides, clamped, loaded, SOURCE) * weights[term]
            if term == 0:
                gradients = weighted
            else:
                gradients += weighted
        if TABLE_ENTRIES > 0:
            distinct = gradients.to(grad_input.dtype.element_ty).reshape(TILE.channels * TABLE_ENTRIES)
            gradients = look_up(distinct, indices, TILE)
        tiles.store(grad_input, result_strides, channels, pixels, gradients, RESULT)
