"""The report's sections on what is known without a GPU. Each function returns a list of Markdown blocks."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean

from ..audit import tables as audit_tables
from ..audit.records import Audit, AuditedPass
from ..common.text import table
from ..host import tables as host_tables
from ..host.records import FirstUse, Ratio
from ..memory.records import SavedMemory
from ..traffic import tables as traffic_tables
from ..traffic.records import StepTraffic
from ..workloads import LARGE_BYTES
from . import plots, targets
from .output import Output
from .stored import StoredResults

# What the stored names of these groups stand for.
GROUP_NAMES = {
    "fused BN": "batch norm with its add or activation",
    "plain BN": "batch norm alone",
    "frozen BN": "frozen batch norm from half to float32",
    "squeeze-excite BN": "batch norm with squeeze-excite",
    "max-pool BN": "batch norm with ReLU and max-pool",
    "group norm": "group norm with its activation, under autocast",
    "instance norm": "instance norm with its activation",
}


def traffic_ratios(audit: Audit) -> dict[str, dict[str, list[float]]]:
    """Return our bytes divided by eager's, over both passes of each large case: by group and by backend."""
    cases: dict[tuple[str, ...], list[AuditedPass]] = defaultdict(list)
    for audited in audit.passes:
        if audited.input_bytes >= LARGE_BYTES:
            cases[audited.group, audited.backend, audited.workload, audited.layout, audited.dtype].append(
                audited
            )
    ratios: dict[str, dict[str, list[float]]] = {}
    for (group, backend, *_), passes in cases.items():
        ours, eager = sum(audited.bytes for audited in passes), sum(audited.eager_bytes for audited in passes)
        ratios.setdefault(group, {}).setdefault(backend, []).append(ours / eager)
    return ratios


def _percent_change(ratio: float) -> str:
    percent = round(100 * (ratio - 1))
    return f"{percent:+}%" if percent else "0%"


def step_traffic(steps: Sequence[StepTraffic]) -> list[str]:
    blocks = [
        "## Traffic of whole steps",
        "**Counted from shapes, not timed.** The table has the bytes that a forward and a backward pass move "
        "under bfloat16 autocast, and the share of them that `fuse` removes with Triton's kernels. "
        "Convolutions, matrix products, attention and the optimizer are left out, as is the loss unless the "
        "model's name says otherwise. They cost the same with `fuse`, so a whole step gains less than this "
        "share. Each row's shares are of stock's bytes in that row's layout.",
        traffic_tables.summary(steps),
        traffic_tables.parts(steps),
    ]
    return list(filter(None, blocks))


def traffic(audit: Audit, output: Output) -> list[str]:
    def cell(ratios: Sequence[float]) -> str | None:
        if not ratios:
            return None
        mean, low, high = map(_percent_change, (geometric_mean(ratios), min(ratios), max(ratios)))
        return mean if low == high else f"{mean} ({low} to {high})"

    lines = [
        (
            f"{group}: {GROUP_NAMES[group]}" if group in GROUP_NAMES else group,
            *(cell(by_backend.get(backend, ())) for backend in audit.backends),
        )
        for group, by_backend in traffic_ratios(audit).items()
    ]
    if not lines:
        return []
    return [
        "## Memory traffic",
        "**Modelled, not timed.** These layers are bound by memory, so what they can save is bytes moved. "
        "The table has the change in bytes from eager to ours, over forward and backward, for inputs of 8 MB "
        "and more: the geometric mean of the workloads, and their range.",
        table(("Bytes moved, against eager", *audit.backends), lines),
        "Eager's bytes are a lower bound. They come from the arguments and results of its ops, so they leave "
        "out most of what happens inside an op. Stock softmax sweeps over its inputs several times. Like "
        "stock's group norm, instance norm, loss and reflection padding, it first copies a channels_last "
        "tensor. Stock pooling zero-fills the gradient in backward, and then adds to it with atomics. The "
        "speed targets of these layers count on avoiding that work, so they can be well above 1x where this "
        "table shows 0%. Only a timing can tell whether they are met.",
        "The *floor* is what a pass has to read and write if nothing stays in cache. Each dot is one pass "
        "of one workload in one layout.",
        output.picture("audit-bytes", plots.traffic(audit.passes)),
    ]


def memory(models: Sequence[SavedMemory]) -> list[str]:
    lines = [
        (
            row.model,
            f"{row.shape} {row.dtype}",
            f"{row.stock_bytes / 1e6:.0f}",
            f"{row.fused_bytes / 1e6:.0f}",
            f"{row.change:+.1%}",
        )
        for row in sorted(models, key=lambda row: row.change)
    ]
    return [
        "## Memory kept for backward",
        "**Counted from shapes.** These are the tensors that autograd holds after a forward pass, and not "
        "the peak on a GPU. Stock keeps a second tensor for each activation other than ReLU, which our "
        "kernels recompute. Nor do we keep the tensor that a squeeze-excite gate multiplies, or the "
        "one that a fused max-pool reads. So a model that has only ReLU saves little beyond its stem, and "
        "each fused add with ReLU keeps a mask of one bit for every element.",
        table(("Model", "Input", "Stock (MB)", "Fused (MB)", "Change"), lines),
    ]


def _machines(rows: Sequence[Ratio] | Sequence[FirstUse]) -> str:
    return "; ".join(dict.fromkeys(row.machine for row in rows))


def host_time(ratios: Sequence[Ratio], output: Output) -> list[str]:
    machine = f"The machine: {_machines(ratios)}."
    details = output.details(
        "host-time", "Host time of every case", [host_tables.LEGEND, machine, host_tables.every_case(ratios)]
    )
    return [
        "## Host time",
        "Host time is what the CPU spends on a call before the GPU sees it. It slows a model down only if "
        "the GPU has to wait for the CPU, as it often does at small batches. A CUDA graph removes it.",
        host_tables.LEGEND,
        host_tables.summary(ratios),
        f"A group shows its geometric mean and its highest ratio. [Every case]({details}) is on a page of "
        f"its own. {machine}",
    ]


def first_use(first_uses: Sequence[FirstUse]) -> list[str]:
    return [
        "## First use",
        "**Timed on a CPU.** Kernels compile when they are first needed. They then stay in a cache on "
        f"disk, where later processes find them. The machine: {_machines(first_uses)}.",
        host_tables.first_use(first_uses),
    ]


def targets_without_gpu(results: StoredResults, output: Output) -> list[str]:
    blocks = ["## Targets that need no GPU"]
    if audit := results.audit:
        blocks += [
            "A kernel can move few bytes and still be slow, so the audit checks every launch against limits. "
            "A *pass* is the forward or backward direction of one workload in one layout. A target counts as "
            "missed if even a single pass breaks its limit. What a miss costs in time is not known. "
            f"[The audit's page]({_audit_page(audit, output)}) has the reason for each miss, and the figures "
            "of each workload.",
            _audit_scope(audit),
            "A *large tensor* is one about the size of the input or the output. *Prevented by alignment* "
            "means that its pixels, rows or planes do not start at multiples of 16 bytes, or are read "
            "shifted. That does not count as a miss.",
        ]
    return [*blocks, targets.table_without_gpu(targets.without_gpu(results))]


def listed(audit: Audit, field: str) -> str:
    """Return the distinct values that this field has in the audit's passes, such as "nhwc, nchw"."""
    return ", ".join(dict.fromkeys(getattr(audited, field) for audited in audit.passes))


def _audit_scope(audit: Audit) -> str:
    counts = []
    for backend in audit.backends:
        own, of_models = audit.passes_on(backend), audit.model_passes.get(backend, 0)
        batch_norms = of_models + sum(audited.group.endswith("BN") for audited in own)
        counts.append(f"On {backend} it has {len(own) + of_models} passes, {batch_norms} of them batch norm.")
    return (
        f"**The audit covers only an H100, in {listed(audit, 'dtype')}.** {' '.join(counts)} CuPy composes "
        "squeeze-excite and max-pool from its other kernels and torch ops, so those are audited on Triton "
        "only. The compilers "
        f"are {listed(audit, 'compiler')}. The verdicts say nothing of other cards, dtypes or compilers. For "
        "example, `CrossMapLRN2d`'s NCHW forward is known to spill 16 bytes on sm_100 under Triton 3.6."
    )


def _audit_page(audit: Audit, output: Output) -> str:
    """Write the page with all the audit's figures, and return its address."""
    workloads = len({audited.workload for audited in audit.passes})
    blocks = [
        f"**No figure on this page is a time, and none comes from a GPU.** {workloads} workloads were "
        f"planned and compiled at full size for an H100. Dtypes: {listed(audit, 'dtype')}. Layouts: "
        f"{listed(audit, 'layout')}. Compilers: {listed(audit, 'compiler')}.",
        audit_tables.legend(audit),
        audit_tables.byte_checks(audit),
        "## Rules",
        'The "models" are the batch norms of the benchmark\'s models, at each of its batch sizes.',
        audit_tables.rules(audit),
        audit_tables.variants(audit),
        output.picture("audit-instructions", plots.instructions(audit.passes), on_main_page=False),
    ]
    for backend in audit.backends:
        every_pass = [*audit.passes_on(backend), *audit.model_misses.get(backend, [])]
        blocks += [f"## Where {backend} misses a rule", audit_tables.misses(every_pass)]
    for backend in audit.backends:
        blocks += [
            f"## Every pass on {backend}",
            "A cell with several figures has one for each launch.",
            audit_tables.passes(audit.passes_on(backend)),
        ]
    return output.details("audit", "The audit's figures", blocks)
