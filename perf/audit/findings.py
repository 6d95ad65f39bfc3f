"""Holds each pass against the tuning points, and gives a reason for each one that it misses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from ..emulator.cards import H100_CARD, Card
from ..workloads import LARGE_BYTES, Workload
from . import passes, waves
from .causes import CAUSES
from .records import MISSED, UNALIGNED, AuditedPass, Finding, LaunchFigures

WIDE_BYTES = 16
BYTES_LIMIT = 1.1
TUNED_BYTES = 2_000_000  # A launch that moves less is over before the card is busy.
# For each byte at full bandwidth, an H100 can issue about 9 instructions and look up about 10 times the
# fewest lines. These limits leave some of both to spare.
INSTRUCTION_BUDGET, LINES_LIMIT = 7, 5
BANK_PASSES = 5  # for each line moved. One takes a cycle of the same unit that looks up lines.
SECTOR_USE, LAST_WAVE_COST = 0.85, 0.1
WAITS = 2  # The assembler may leave a load or two for later, to save registers.
# Round trips in a row. A launch may take two more for each `Card.round_trip_bytes` that it moves.
FREE_ROUND_TRIPS = 8
_FEW_BYTES = 128  # for a thread: eight wide accesses

RULES = {
    "bytes": f"Inputs from 8 MB: bytes are within {BYTES_LIMIT - 1:.0%} of the floor",
    "width": f"Inputs from 8 MB: image-sized tensors move {WIDE_BYTES} bytes at a time",
    "programs": "Launches from 2 MB: at least half of the SMs have a program",
    "waves": f"Launches from 2 MB: a last, part-filled wave costs under {LAST_WAVE_COST:.0%}",
    "sectors": f"Launches from 2 MB: a block uses {SECTOR_USE:.0%} of the sectors that it touches in images",
    "lines": f"Launches from 2 MB: at most {LINES_LIMIT} times the fewest line look-ups",
    "instructions": f"Launches from 2 MB: at most {INSTRUCTION_BUDGET} instructions a byte",
    "waits": "Launches from 2 MB: a tile's loads are issued together",
    "banks": f"Launches from 2 MB: at most {BANK_PASSES} bank conflicts for each 128 bytes moved",
    "round trips": "No long chain of round trips to memory",
    "launches": "No more launches than the floor's",
    "torch ops": "No hidden copy, cast or zero-fill",
    "spills": "No register spills",
    "atomics": "No float atomics",  # The executor refuses them, which stops the audit.
}


def find(
    workload: Workload, audited: AuditedPass, steps: Sequence[passes.SampledLaunch], card: Card = H100_CARD
) -> Iterator[Finding]:
    large = audited.input_bytes >= LARGE_BYTES
    kernels = " + ".join(launch.kernel for launch in audited.launches)
    if large and audited.bytes > BYTES_LIMIT * audited.floor_bytes:
        images = sum(tensor.nbytes for step in steps for tensor in (*step.read, *step.written))
        cause = "an extra pass over an image" if images > audited.floor_bytes else "partial results"
        yield Finding("bytes", kernels, f"{audited.bytes / audited.floor_bytes:.2f}x the floor", cause)
    most = workload.most_launches(audited.direction)
    if len(audited.launches) > most:
        reason = f"the plan splits the work of a {audited.input_bytes / 1e6:.1f} MB input"
        yield Finding("launches", kernels, f"{len(audited.launches)}, not {most}", reason)
    if audited.torch_ops:
        yield Finding("torch ops", kernels, ", ".join(audited.torch_ops), "they run besides the kernels")

    for step in steps:
        launch = step.figures
        if launch.spill_bytes:
            reason = f"the compiler stopped at {launch.registers} registers"
            yield Finding("spills", launch.kernel, f"{launch.spill_bytes} bytes", reason)
        yield from _round_trips(launch, card)
        if large:
            yield from _widths(workload, step)
        if launch.bytes >= TUNED_BYTES:
            for found in (
                *_filling(launch, card),
                *_accesses(workload, step),
                *_instructions(workload, step),
            ):
                yield replace(found, reason=CAUSES.get((found.kernel, found.rule), found.reason))


def _round_trips(launch: LaunchFigures, card: Card) -> Iterator[Finding]:
    trips = waves.serial_round_trips(launch, card)
    if trips > FREE_ROUND_TRIPS + 2 * launch.bytes / card.round_trip_bytes:
        reason = "too few loads are in flight at a time"
        yield Finding("round trips", launch.kernel, f"{trips:.0f} for {launch.bytes / 1e6:.1f} MB", reason)


def _widths(workload: Workload, step: passes.SampledLaunch) -> Iterator[Finding]:
    launch = step.figures
    for verb, width, tensors in (
        ("loads", launch.load_width, step.read),
        ("stores", launch.store_width, step.written),
    ):
        if width is not None and width < WIDE_BYTES:
            obstacle = _obstacle(workload, tensors, verb == "loads")
            reason = obstacle or CAUSES.get((launch.kernel, "width"), "alignment allows wider ones")
            verdict = UNALIGNED if obstacle else MISSED
            yield Finding("width", launch.kernel, f"{width}-byte {verb}", reason, verdict)


def _filling(launch: LaunchFigures, card: Card) -> Iterator[Finding]:
    if 2 * launch.programs < card.sm_count:
        reason = "the plan does not split the work further"
        yield Finding("programs", launch.kernel, str(launch.programs), reason)
    if (cost := waves.last_wave_cost(launch, card)) >= LAST_WAVE_COST:
        reason = "a plan is made before the compiler decides how many programs fit on an SM"
        yield Finding("waves", launch.kernel, f"{cost:.0%} at {waves.count(launch, card):.2f} waves", reason)


def _accesses(workload: Workload, step: passes.SampledLaunch) -> Iterator[Finding]:
    launch = step.figures
    obstacle = _obstacle(workload, step.read, loads=True) or _obstacle(workload, step.written, loads=False)
    if launch.sector_use is not None and launch.sector_use < SECTOR_USE:
        reason = "a block's runs are short" + (f", and {obstacle}" if obstacle else "")
        yield Finding("sectors", launch.kernel, f"{launch.sector_use:.0%}", reason)
    if launch.lines is not None and launch.lines > LINES_LIMIT:
        reason = obstacle or "a warp's accesses are scattered"
        yield Finding("lines", launch.kernel, f"{launch.lines:.1f}x", reason)
    if launch.waits is not None and launch.waits > WAITS:
        reason = "the assembler uses some loads before it issues the rest"
        yield Finding("waits", launch.kernel, f"{launch.waits} in a row", reason)
    if launch.bank_passes is not None and launch.bank_passes > BANK_PASSES:
        reason = "a tile is rearranged in shared memory with a stride that meets the same banks"
        yield Finding("banks", launch.kernel, f"{launch.bank_passes:.1f}", reason)


def _instructions(workload: Workload, step: passes.SampledLaunch) -> Iterator[Finding]:
    launch = step.figures
    if launch.per_byte is None or launch.per_byte <= INSTRUCTION_BUDGET:
        return
    causes = []
    if min(filter(None, (launch.load_width, launch.store_width))) < WIDE_BYTES:
        causes.append("its accesses are narrow")
    if workload.activation in ("silu", "gelu", "hardswish") and len(step.read) + len(step.written) > 1:
        causes.append(f"{workload.activation} is computed for each element")
    if launch.bytes / (launch.programs * step.threads) < _FEW_BYTES:
        causes.append(f"a thread spreads its set-up over under {_FEW_BYTES} bytes")
    if workload.is_batch_norm and not (causes or step.written):
        causes.append("filling the SMs leaves each thread few steps to pay for adding up the block's sums")
    reason = "; ".join(causes) or "its accesses are wide, so the cost is in its arithmetic and indexing"
    yield Finding("instructions", launch.kernel, f"{launch.per_byte:.1f}", reason)


def _obstacle(workload: Workload, tensors: Sequence[Tensor], loads: bool) -> str | None:
    """Say what keeps a kernel that addresses these tensors by channel and pixel from aligned vectors."""
    if workload.is_batch_norm:  # It can walk any dense tensor as flat memory.
        return None
    resamples = workload.output_shape != workload.shape
    for tensor in tensors:
        _, channels, height, width = tensor.shape
        if not tensor.is_contiguous():
            if channels * tensor.itemsize % WIDE_BYTES:
                return f"pixels of {channels} channels start off 16-byte bounds"
            if loads and workload.group == "LRN":
                return "neighbouring channels are loaded shifted, from cache"
        elif workload.group == "global pooling" or (
            workload.group == "padding" and not (loads and resamples)
        ):
            continue  # flat memory again
        elif not resamples and height * width * tensor.itemsize % WIDE_BYTES:
            return f"planes of {height}x{width} start off 16-byte bounds"
        elif resamples and width * tensor.itemsize % WIDE_BYTES:
            return f"rows of {width} start off 16-byte bounds"
        elif workload.group == "padding" and workload.output_shape[3] != workload.shape[3]:
            return "side padding shifts source rows against the rows written"
    return None
