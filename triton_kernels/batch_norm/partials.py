"""The partial sums that one launch leaves for the next, as `partials[fields, slots, C]`.

A channel has a slot for each column and range of rows that its sum was cut into.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import tiles, unspecialized
from ..positional import Value


@triton.jit
def store(partials: Value, slots: Value, strip: Value, fields: Value, VIEW: tl.constexpr) -> None:
    """Write a strip's sums."""
    (slot_count,) = unspecialized.decode_ints(slots, VIEW.wide)
    for field in tl.static_range(len(fields)):
        tl.store(partials + field * slot_count * strip.channels + strip.partial, fields[field], strip.exists)


@triton.jit
def load(partials: Value, slots: Value, strip: Value, FIELDS: tl.constexpr, VIEW: tl.constexpr) -> Value:
    """Return all the slots of the channels in a strip's table: a `[channels, slots]` tile for each field."""
    (slot_count,) = unspecialized.decode_ints(slots, VIEW.wide)
    slot = tl.arange(0, VIEW.merged_slots)
    where = strip.table[:, None] + (slot * strip.channels)[None, :]
    if VIEW.channel_vector == 1 and strip.table.shape[0] > 1:
        # Lay lanes along channels; see `tiles.offsets`.
        where = tl.max_contiguous(tl.multiple_of(where, (1, 1)), (2, 1))
    fields = ()
    for field in tl.static_range(FIELDS):
        first = partials + field * slot_count * strip.channels
        fields += (tl.load(first + where, (slot < slot_count)[None, :], other=0.0),)
    return fields


class Share(NamedTuple):
    """What one program of a merging launch takes: a run of slots of a few channels."""

    channels: Value
    slots: Value
    parts: Value  # the runs of each channel
    part: Value
    channel: Value
    exists: Value
    start: Value  # its range of slots
    stop: Value


@triton.jit
def share_of(sizes: Value, TILE: tl.constexpr) -> Value:
    channels, slots, parts, part_slots = unspecialized.decode_ints(sizes, TILE.int64_offsets)
    block, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    channel, exists = tiles.channels_at(block * TILE.channels, channels, TILE)
    start = part * part_slots
    return Share(channels, slots, parts, part, channel, exists, start, tl.minimum(start + part_slots, slots))
