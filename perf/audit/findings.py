"""Holds each pass against the tuning points, and gives a reason for each one that it misses."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..workloads import LARGE_BYTES, Workload
from . import passes
from .records import MISSED, UNALIGNED, Finding, Pass

PROCESSORS = 132  # of an H100
WIDE_BYTES = 16
# What an H100 can issue for each half element read and written, at full bandwidth.
INSTRUCTION_BUDGET = 39
BYTES_LIMIT = 1.1
_FEW_BYTES = 128  # for a thread: eight wide accesses

# Why a kernel is narrow although its tensor, seen as flat memory, would allow more.
_WIDTH_CAUSES = {
    "pad.forward": (
        "it transposes, and output planes start off 16-byte bounds; a Triton tile cannot give each channel "
        "a start of its own and still load channels as vectors"
    ),
    "pad.backward": (
        "rows start off 16-byte bounds, and a program owns part of one row so that only borders loop"
    ),
}

RULES = {
    "bytes": f"From 8 MB, bytes are within {BYTES_LIMIT - 1:.0%} of the floor",
    "launches": "No more launches than the floor's; below 8 MB, batch norm in training takes one each way",
    "torch ops": "No hidden copy, cast or zero-fill",
    "programs": f"From 8 MB, each pass over the data has at least {PROCESSORS} programs",
    "width": f"From 8 MB, image-sized tensors move {WIDE_BYTES} bytes at a time",
    "instructions": f"From 8 MB, at most {INSTRUCTION_BUDGET} instructions per element",
    "spills": "No register spills",
    "atomics": "No float atomics",  # The executor refuses them, which stops the audit.
}


def find(workload: Workload, audited: Pass, steps: Sequence[passes.Step]) -> Iterator[Finding]:
    large = audited.input_bytes >= LARGE_BYTES
    kernels = " + ".join(launch.kernel for launch in audited.launches)
    if large and audited.bytes > BYTES_LIMIT * audited.floor_bytes:
        images = sum(tensor.nbytes for step in steps for tensor in (*step.read, *step.written))
        cause = "an extra pass over an image" if images > audited.floor_bytes else "partial results"
        yield Finding("bytes", kernels, f"{audited.bytes / audited.floor_bytes:.2f}x the floor", cause)
    most = workload.most_launches(audited.dtype, audited.direction)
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
        if large and (step.read or step.written):
            yield from _of_data_pass(workload, step)


def _of_data_pass(workload: Workload, step: passes.Step) -> Iterator[Finding]:
    launch = step.figures
    if launch.programs < PROCESSORS:
        reason = f"each takes {launch.bytes / launch.programs / 1e3:.0f} kB"
        yield Finding("programs", launch.kernel, str(launch.programs), reason)

    narrow = []
    for verb, width, tensors in (
        ("loads", launch.load_width, step.read),
        ("stores", launch.store_width, step.written),
    ):
        if width is not None and width < WIDE_BYTES:
            narrow.append(f"{width}-byte {verb}")
            obstacle = _obstacle(workload, tensors, verb == "loads")
            reason = obstacle or _WIDTH_CAUSES.get(launch.kernel, "alignment allows wider ones")
            yield Finding("width", launch.kernel, narrow[-1], reason, UNALIGNED if obstacle else MISSED)

    if launch.per_element and round(launch.per_element) > INSTRUCTION_BUDGET:
        causes = list(narrow)
        if workload.activation in ("silu", "gelu") and len(step.read) + len(step.written) > 1:
            causes.append(f"{workload.activation} is computed for each element")
        if (share := launch.bytes / (launch.programs * step.threads)) < _FEW_BYTES:
            causes.append(f"a thread spreads its set-up over only {share:.0f} bytes")
        reason = "; ".join(causes) or "its accesses are wide, so the cost is in its arithmetic and indexing"
        yield Finding("instructions", launch.kernel, f"{launch.per_element:.0f}", reason)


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
