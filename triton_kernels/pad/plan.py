"""Plans padding's launches. `resampling.py` chooses the tile and the grid, and this file adds the geometry.

If the left and the right are neither padded nor cropped, rows are copied whole, and loads along them can
vectorize. Otherwise each row is shifted against its copy, NCHW loads are scalar, and backward must also
sum each pixel's copies across. `border.py` says how.
"""

import math

from ..._gpu import Gpu
from ..._plan_tools import cdiv, next_power_of_two
from ..._schedule import Buffer
from .. import unspecialized
from ..division import Divisor
from ..matrix import VECTOR, PixelMatrix
from ..planning import Launch
from ..resampling import FEW_CHANNELS, plan_resampling
from .border import BorderTable, InputDivisors, PadBackwardSizes
from .kernels import PadForwardSizes, backward_kernel, forward_kernel

_MAX_SLOTS = 32  # the most copies of a border pixel, along its row, that backward loads at once
_NO_TABLE = BorderTable(rows=0, slots=0)


def plan_forward(x: Buffer, y: Buffer, *, top: int, left: int, reflect: bool, gpu: Gpu) -> Launch:
    source, result = PixelMatrix.of(x.shape, x.strides), PixelMatrix.of(y.shape, y.strides)
    height, width = x.shape[2:]
    padded_height, padded_width = y.shape[2:]
    if x.shape == y.shape and top == left == 0:
        # In a copy the image's rows do not matter, so each plane is taken as one long row. If the layouts
        # are equal too, then neither do the planes.
        if source == result:
            source = result = _as_flat_memory(source)
        height = padded_height = 1
        width = padded_width = source.plane_size

    copies_whole_rows = left == 0 and width == padded_width
    resampling = plan_resampling(
        source,
        result,
        x.itemsize,
        gpu,
        max_offset=_max_index(x, top, left, reflect) + result.plane_size,
        adjacent_pixels=width if copies_whole_rows else 1,
    )
    sizes = PadForwardSizes(height=height, width=width, padded_height=padded_height, top=top, left=left)
    return resampling.launch(
        forward_kernel,
        REFLECT=reflect,
        sizes=unspecialized.encode(sizes),
        padded_width=unspecialized.encode(Divisor.of(padded_width)),
        interleaved_channels=resampling.interleaved_channels,
    )


def _max_index(x: Buffer, top: int, left: int, reflect: bool) -> int:
    """Return how far an index rule's integers can lie outside the padded image."""
    return max(abs(top), abs(left)) + (2 * max(x.shape[2:]) if reflect else 0)


def _as_flat_memory(dense: PixelMatrix) -> PixelMatrix:
    """View a dense tensor as one image of up to four equal planes, each as well aligned as the whole."""
    numel = dense.channels * dense.pixel_count
    vectors = numel // math.gcd(numel, VECTOR)
    planes = math.gcd(vectors, 4)
    size = numel // planes
    return PixelMatrix(
        images=1, channels=planes, plane_size=size, image_stride=size, channel_stride=size, pixel_stride=1
    )


def plan_backward(
    grad_output: Buffer, grad_input: Buffer, *, top: int, left: int, reflect: bool, gpu: Gpu
) -> Launch:
    source = PixelMatrix.of(grad_output.shape, grad_output.strides)
    result = PixelMatrix.of(grad_input.shape, grad_input.strides)
    height, width = grad_input.shape[2:]
    padded_height, padded_width = grad_output.shape[2:]

    copies_whole_rows = left == 0 and width == padded_width
    resampling = plan_resampling(
        source,
        result,
        grad_input.itemsize,
        gpu,
        max_offset=_max_index(grad_input, top, left, reflect) + source.plane_size,
        adjacent_pixels=width if copies_whole_rows else 1,
        # An RGB image's tile is otherwise so long that reflection's offsets leave an SM only one program.
        shrink_tile_by=4
        if reflect and result.is_dense_channels_last and result.channels <= FEW_CHANNELS
        else 2,
        may_interleave=False,
    )
    max_copies = _max_reflected_copies if reflect else _max_replicated_copies
    max_copies_across = max_copies(width, left, padded_width)
    table, mirrors_across = _NO_TABLE, 0
    if reflect and not copies_whole_rows:
        mirrors_across = max(max_copies_across - 1, 1)  # With 0, the kernel would not crop the rows either.
    elif not copies_whole_rows:
        table = _border_table(resampling.tile.pixels, width, max_copies_across)
    sizes = PadBackwardSizes(
        padded_height=padded_height,
        padded_width=padded_width,
        top=top,
        left=left,
        max_copies_down=max_copies(height, top, padded_height),
        mirrored_rows=max(top, padded_height - height - top, 0),
        table_iterations=cdiv(max_copies_across, max(table.slots, 1)),
    )
    return resampling.launch(
        backward_kernel,
        REFLECT=reflect,
        MIRRORS_ACROSS=mirrors_across,
        TABLE=table,
        sizes=unspecialized.encode(sizes),
        divisors=unspecialized.encode(InputDivisors(height=Divisor.of(height), width=Divisor.of(width))),
    )


def _max_replicated_copies(size: int, before: int, padded_size: int) -> int:
    """Return the most copies that any position has along an axis. Padded by 2 and 1, the first has 3."""
    if size == 1:
        return padded_size
    after = padded_size - size - before
    return min(max(before, after, 0) + 1, padded_size)


def _max_reflected_copies(size: int, before: int, padded_size: int) -> int:
    """As above, but an upper bound. Only a position that both paddings mirror has 3 copies."""
    after = padded_size - size - before
    if before <= 0 and after <= 0:
        return 1
    return 3 if min(before, after) > 0 and before + after >= size - 1 else 2


def _border_table(tile_pixels: int, width: int, max_copies_across: int) -> BorderTable:
    """Give each copy of a border pixel a slot, as far as that keeps the table no larger than the tile."""
    # A tile touches the most rows when its first pixel is the last of a row.
    rows = next_power_of_two(1 + cdiv(tile_pixels - 1, width))
    slots_that_fit = max(tile_pixels // (2 * rows), 1)
    return BorderTable(rows=rows, slots=min(next_power_of_two(max_copies_across), _MAX_SLOTS, slots_that_fit))
