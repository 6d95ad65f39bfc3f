"""Holds each pass against the rules, and gives a reason for each rule that the pass misses.

A kernel can move the fewest possible bytes and still be slow: it may leave SMs idle, scatter its accesses, or
run out of instruction slots. Each rule guards against one such thing. The rules for launches of `TUNED_BYTES`
and more are the *tuning points* of docs/performance.md. A missed rule is a *finding*. Its reason comes from
the figures where they show one, and from `causes` where it lies in the kernel's design.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from ..emulator.cards import H100_CARD, Card
from ..workloads import LARGE_BYTES, Workload
from . import waves
from .causes import CAUSES
from .passes import SampledLaunch
from .records import MISSED, UNALIGNED, AuditedPass, Finding, LaunchFigures

VECTOR_BYTES = 16  # the largest access that a thread can make
MAX_BYTES_OVER_FLOOR = 1.1
TUNED_BYTES = 2_000_000  # A launch that moves less ends before it has saturated the GPU.
# At full bandwidth, an H100 can issue about 9 instructions for each byte, and its L1 can look up about 10
# times as many lines as the bytes would fill. These two limits leave some of both to spare.
MAX_INSTRUCTIONS_PER_BYTE, MAX_LINES_OVER_IDEAL = 7, 5
# For every 128 bytes moved. A bank conflict takes one cycle of the same unit that looks up lines.
MAX_BANK_CONFLICTS = 5
MIN_SECTOR_USE = 0.85
MAX_LAST_WAVE_COST = 0.1
MAX_WAITS = 2  # The ideal is 1, but the assembler may issue a load or two late, to save registers.
FREE_ROUND_TRIPS = 8  # Any launch may wait for memory this often in a row; see `_round_trips`.
# A thread that moves less than these eight vectors spends much of its time on set-up.
_FEW_BYTES_PER_THREAD = 128
_COSTLY_ACTIVATIONS = ("silu", "gelu", "hardswish", "mish")
_UNALIGNED = f"do not start at multiples of {VECTOR_BYTES} bytes"

# The keys are stored in `Finding.rule`.
RULES = {
    "bytes": f"Inputs from 8 MB: bytes are within {MAX_BYTES_OVER_FLOOR - 1:.0%} of the floor",
    "width": f"Inputs from 8 MB: large tensors are loaded and stored {VECTOR_BYTES} bytes at a time",
    "programs": "Launches from 2 MB: at least half of the SMs have a program",
    "waves": f"Launches from 2 MB: a last, partly filled wave costs under {MAX_LAST_WAVE_COST:.0%}",
    "sectors": (
        f"Launches from 2 MB: in each large tensor, a block uses {MIN_SECTOR_USE:.0%} of the bytes of the "
        "sectors that it touches"
    ),
    "lines": f"Launches from 2 MB: at most {MAX_LINES_OVER_IDEAL} times the fewest cache-line look-ups",
    "instructions": f"Launches from 2 MB: at most {MAX_INSTRUCTIONS_PER_BYTE} instructions per byte",
    "waits": "Launches from 2 MB: a tile's loads are issued together",
    "banks": f"Launches from 2 MB: at most {MAX_BANK_CONFLICTS} bank conflicts for every 128 bytes moved",
    "round trips": (
        f"A launch waits for memory at most {FREE_ROUND_TRIPS} times in a row, plus twice for every "
        f"{H100_CARD.round_trip_bytes / 1e6} MB that it moves on an H100"
    ),
    "launches": (
        "One launch for a pass, but up to 2 for pooling, for cross-entropy's forward and for batch norm's "
        "backward in eval, and up to 3 for a norm in training. Squeeze-excite may add 2"
    ),
    "torch ops": "No hidden copy, cast or zero-fill",
    "spills": "No register spills",
    "atomics": "No float atomics",  # This is never a finding: the emulator refuses them, and the audit stops.
}


def find(
    workload: Workload,
    audited: AuditedPass,
    sampled_launches: Sequence[SampledLaunch],
    card: Card = H100_CARD,
) -> Iterator[Finding]:
    """Yield a finding for each rule that the pass, or one of its launches, misses."""
    yield from _whole_pass(workload, audited, sampled_launches)
    for sampled in sampled_launches:
        launch = sampled.figures
        if launch.spill_bytes:
            reason = f"the compiler stopped at {launch.registers} registers"
            yield Finding("spills", launch.kernel, f"{launch.spill_bytes} bytes", reason)
        yield from _round_trips(launch, card)
        if audited.input_bytes >= LARGE_BYTES:
            yield from _widths(workload, sampled)
        if launch.bytes >= TUNED_BYTES:
            missed = (
                *_occupancy(launch, card),
                *_accesses(workload, sampled),
                *_instructions(workload, sampled),
            )
            for finding in missed:
                yield replace(finding, reason=CAUSES.get((finding.kernel, finding.rule), finding.reason))


def _whole_pass(
    workload: Workload, audited: AuditedPass, sampled_launches: Sequence[SampledLaunch]
) -> Iterator[Finding]:
    """Check the bytes, the launches and the torch ops of the pass as a whole."""
    kernels = " + ".join(launch.kernel for launch in audited.launches)
    if audited.input_bytes >= LARGE_BYTES and audited.bytes > MAX_BYTES_OVER_FLOOR * audited.floor_bytes:
        image_bytes = sum(
            image.nbytes for sampled in sampled_launches for image in (*sampled.read, *sampled.written)
        )
        reason = "an extra pass over an image" if image_bytes > audited.floor_bytes else "partial results"
        yield Finding("bytes", kernels, f"{audited.bytes / audited.floor_bytes:.2f}x the floor", reason)
    max_launches = workload.max_launches(audited.direction)
    if len(audited.launches) > max_launches:
        reason = f"the plan splits the work of a {audited.input_bytes / 1e6:.1f} MB input"
        yield Finding("launches", kernels, f"{len(audited.launches)}, not {max_launches}", reason)
    if audited.torch_ops:
        yield Finding("torch ops", kernels, ", ".join(audited.torch_ops), "they run besides the kernels")


def _round_trips(launch: LaunchFigures, card: Card) -> Iterator[Finding]:
    """Check that the launch is limited by bandwidth, and not by waiting for one load after another.

    Beyond the free round trips, its waits may add up to twice the time that its bytes take. An H100 moves
    1.65 MB during one round trip, so a launch of 16.5 MB may make 8 + 2 * 10 round trips in a row.
    """
    trips = waves.serial_round_trips(launch, card)
    if trips > FREE_ROUND_TRIPS + 2 * launch.bytes / card.round_trip_bytes:
        reason = "too few loads are in flight at a time"
        yield Finding("round trips", launch.kernel, f"{trips:.0f} for {launch.bytes / 1e6:.1f} MB", reason)


def _widths(workload: Workload, sampled: SampledLaunch) -> Iterator[Finding]:
    """Check that images are loaded and stored as whole vectors. Bad alignment gives a verdict of its own."""
    launch = sampled.figures
    for verb, width, tensors in (
        ("loads", launch.load_width, sampled.read),
        ("stores", launch.store_width, sampled.written),
    ):
        if width is not None and width < VECTOR_BYTES:
            obstacle = _obstacle(workload, tensors, loads=verb == "loads")
            reason = obstacle or CAUSES.get((launch.kernel, "width"), "the alignment would allow vectors")
            verdict = UNALIGNED if obstacle else MISSED
            yield Finding("width", launch.kernel, f"{width}-byte {verb}", reason, verdict=verdict)


def _occupancy(launch: LaunchFigures, card: Card) -> Iterator[Finding]:
    """Check that the grid gives enough SMs a program, and loses little to its last wave."""
    if 2 * launch.programs < card.sm_count:
        reason = "the plan does not split the work further"
        yield Finding("programs", launch.kernel, str(launch.programs), reason)
    if (cost := waves.last_wave_cost(launch, card)) >= MAX_LAST_WAVE_COST:
        reason = "a plan is made before the compiler decides how many programs fit on an SM"
        yield Finding("waves", launch.kernel, f"{cost:.0%} at {waves.count(launch, card):.2f} waves", reason)


def _accesses(workload: Workload, sampled: SampledLaunch) -> Iterator[Finding]:
    """Check how the launch uses memory: its sectors, its cache lines, its waits for loads, and its banks."""
    launch = sampled.figures
    obstacle = _obstacle(workload, sampled.read, loads=True) or _obstacle(
        workload, sampled.written, loads=False
    )
    if launch.sector_use is not None and launch.sector_use < MIN_SECTOR_USE:
        reason = "a block touches only short contiguous ranges" + (f", and {obstacle}" if obstacle else "")
        yield Finding("sectors", launch.kernel, f"{launch.sector_use:.0%}", reason)
    if launch.lines is not None and launch.lines > MAX_LINES_OVER_IDEAL:
        reason = obstacle or "a warp's accesses are scattered"
        yield Finding("lines", launch.kernel, f"{launch.lines:.1f}x", reason)
    if launch.waits is not None and launch.waits > MAX_WAITS:
        reason = "the assembler uses some loads before it issues the rest"
        yield Finding("waits", launch.kernel, f"{launch.waits} in a row", reason)
    if launch.bank_passes is not None and launch.bank_passes > MAX_BANK_CONFLICTS:
        reason = "a tile is rearranged in shared memory with a stride that keeps hitting the same banks"
        yield Finding("banks", launch.kernel, f"{launch.bank_passes:.1f}", reason)


def _instructions(workload: Workload, sampled: SampledLaunch) -> Iterator[Finding]:
    """Check the instructions per byte. The reason lists each of the usual causes that applies."""
    launch = sampled.figures
    if launch.per_byte is None or launch.per_byte <= MAX_INSTRUCTIONS_PER_BYTE:
        return
    causes = []
    if min(filter(None, (launch.load_width, launch.store_width))) < VECTOR_BYTES:
        causes.append("its accesses are not whole vectors")
    if workload.activation in _COSTLY_ACTIVATIONS and len(sampled.read) + len(sampled.written) > 1:
        causes.append(f"{workload.activation} is computed for each element")
    if launch.bytes / (launch.programs * sampled.threads) < _FEW_BYTES_PER_THREAD:
        causes.append(f"a thread spreads its set-up over under {_FEW_BYTES_PER_THREAD} bytes")
    if workload.is_norm and not (causes or sampled.written):
        causes.append(
            "filling the SMs leaves each thread few iterations, so adding up the block's sums weighs more"
        )
    reason = "; ".join(causes) or "its accesses are vectorized, so the cost is in its arithmetic and indexing"
    yield Finding("instructions", launch.kernel, f"{launch.per_byte:.1f}", reason)


def _obstacle(workload: Workload, images: Sequence[Tensor], loads: bool) -> str | None:
    """Say what keeps a kernel from loading, or storing, these images as aligned vectors, if anything does.

    A vector must start at a multiple of 16 bytes. A kernel that walks a tensor as flat memory can always
    arrange that. A kernel that addresses it by pixel, plane or row can do so only if each of those starts at
    such a multiple. A 7x7 plane of bfloat16 has 98 bytes, so most such planes do not.
    """
    if workload.is_batch_norm and not workload.pool:  # Its kernels can walk any dense tensor as flat memory.
        return None
    changes_shape = workload.output_shape != workload.shape and not workload.is_loss
    # In NCHW, global pooling is flat too. So is padding, except that it loads row by row if it pads at all.
    is_flat = workload.group == "global pooling" or (
        workload.group == "padding" and not (loads and changes_shape)
    )
    for image in images:
        _, channels, height, width = image.shape
        if not image.is_contiguous():  # channels_last
            if channels * image.itemsize % VECTOR_BYTES:
                return f"pixels of {channels} channels {_UNALIGNED}"
            if loads and workload.group == "LRN":
                return "neighbouring channels are loaded shifted, from cache"
        elif is_flat:
            continue
        elif not changes_shape and height * width * image.itemsize % VECTOR_BYTES:
            return f"planes of {height}x{width} {_UNALIGNED}"
        elif changes_shape and width * image.itemsize % VECTOR_BYTES:
            return f"rows of {width} {_UNALIGNED}"
        elif workload.group == "padding" and workload.output_shape[-1] != workload.shape[-1]:
            return "padding at the sides shifts the rows that are read against the rows that are written"
    return None
