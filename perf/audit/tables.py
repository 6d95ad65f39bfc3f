"""The audit as tables, for the terminal and the report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..common.text import figure, table
from . import findings
from .records import MAX_SAMPLED_BLOCKS, MIN_SAMPLED_BLOCKS, MODELLED, Audit, AuditedPass, LaunchFigures

MAX_VARIANTS = 40
_NEWER_RULES = ("waves", "sectors", "lines", "waits", "banks", "round trips")  # Older files lack the figures.

_LEGEND = f"""\
- **Counted** from the launch plans: launches, programs, kernel variants, and the ops of eager torch.
- **Counted** in the machine code: registers, spilled bytes, the programs resident on an SM, and *waits*.
  Those are the most round trips to memory in a row, in a stretch with no branch, barrier or store.
- **Counted** by executing {MIN_SAMPLED_BLOCKS} to {MAX_SAMPLED_BLOCKS} blocks of each launch as PTX:
  the bytes of one access (*width*), the fraction of the touched sectors that is used, the cache lines looked
  up as a multiple of the fewest possible, bank conflicts for every 128 bytes moved, a program's round trips,
  and instructions per byte. Moves do not count as instructions, and what the assembler makes of the rest is
  not seen. Width and sectors are those of the worst *large tensor*: one about the size of the input or
  the output.
- **Modelled**: bytes. Each tensor argument counts as read or written once, so a single launch that reads
  a norm's input twice comes out below the floor. Eager's bytes are a lower bound, from its ops'
  arguments.
- Squeeze-excite and max-pool are audited on Triton only. CuPy composes them from its other kernels and torch
  ops."""


def legend(audit: Audit) -> str:
    modelled = sum(audited.method == MODELLED for audited in audit.passes)
    older = f"\n- In {modelled} older passes, widths and instructions are **modelled** from the machine code."
    return _LEGEND + older * bool(modelled)


def _per_launch(audited: AuditedPass, cell: Callable[[LaunchFigures], object]) -> str:
    return ", ".join("-" if (value := cell(launch)) is None else str(value) for launch in audited.launches)


def passes(every_pass: Iterable[AuditedPass], aligned: bool = False) -> str:
    """One line for each pass. A cell with several figures has one for each launch."""
    header = (
        *("Workload", "Layout", "Pass", "Launches", "Eager ops", "Bytes / floor", "Eager / bytes"),
        *("Programs", "Resident", "Registers", "Spills", "Load width", "Store width", "Sectors", "Lines"),
        *("Bank conflicts", "Waits", "Round trips", "Instr. / byte"),
    )
    lines = [
        (
            audited.workload if audited.dtype == "bfloat16" else f"{audited.workload} {audited.dtype}",
            audited.layout,
            audited.direction,
            len(audited.launches),
            audited.eager_ops,
            f"{audited.bytes / audited.floor_bytes:.2f}",
            f"{audited.eager_bytes / audited.bytes:.2f}",
            _per_launch(audited, lambda launch: launch.programs),
            _per_launch(audited, lambda launch: launch.resident),
            _per_launch(audited, lambda launch: launch.registers),
            sum(launch.spill_bytes for launch in audited.launches),
            _per_launch(audited, lambda launch: launch.load_width),
            _per_launch(audited, lambda launch: launch.store_width),
            _per_launch(audited, lambda launch: figure(launch.sector_use, "{:.0%}")),
            _per_launch(audited, lambda launch: launch.lines),
            _per_launch(audited, lambda launch: launch.bank_passes),
            _per_launch(audited, lambda launch: launch.waits),
            _per_launch(audited, lambda launch: figure(launch.round_trips, "{:.0f}")),
            _per_launch(audited, lambda launch: figure(launch.per_byte, "{:.1f}")),
        )
        for audited in every_pass
    ]
    return table(header, lines, aligned)


def count_verdicts(rule: str, every_pass: Sequence[AuditedPass]) -> Counter[str] | None:
    """Return how many passes have each verdict on a rule, or None if they lack the figures for that rule."""
    if rule in _NEWER_RULES and any(audited.launches[0].resident is None for audited in every_pass):
        return None
    counts: Counter[str] = Counter()
    for audited in every_pass:
        counts.update({finding.verdict for finding in audited.findings if finding.rule == rule})
    return counts


def rules(audit: Audit, aligned: bool = False) -> str:
    """How many passes miss each rule. Each backend has a column for the workloads, and one for the models."""
    columns = {}
    for backend in audit.backends:
        own = audit.passes_on(backend)
        columns[f"{backend}: {len(own)} passes of the workloads"] = own
        if backend in audit.model_passes:
            title = f"{backend}: {audit.model_passes[backend]} passes of the models"
            columns[title] = audit.model_misses[backend]

    def cell(rule: str, column: Sequence[AuditedPass]) -> str:
        passes_by_verdict = count_verdicts(rule, column)
        if passes_by_verdict is None:
            return "not counted"
        parts = (f"{verdict} in {count}" for verdict, count in sorted(passes_by_verdict.items()))
        return "; ".join(parts) or "holds"

    lines = [
        (text, *(cell(rule, column) for column in columns.values())) for rule, text in findings.RULES.items()
    ]
    return table(("Rule, and the passes that miss it", *columns), lines, aligned)


def misses(every_pass: Sequence[AuditedPass], aligned: bool = False) -> str:
    """Every finding. Workloads that miss the same rule for the same reason are on one line."""
    workloads = defaultdict(list)
    for audited in every_pass:
        for finding in audited.findings:
            key = finding.verdict, finding.rule, finding.kernel, audited.direction, finding.reason
            workloads[key].append(f"{audited.workload} {audited.layout} ({finding.figure})")
    lines = [(*key, ", ".join(dict.fromkeys(names))) for key, names in sorted(workloads.items())]
    header = "Verdict", "Rule", "Kernel", "Pass", "Reason", "Workloads"
    return table(header, lines, aligned) if lines else "Every rule holds."


def variants(audit: Audit, aligned: bool = False) -> str:
    """The kernel variants that each scenario compiles."""

    def cell(count: int | None) -> object:
        return f"{count} (missed)" if count and count > MAX_VARIANTS else count

    lines = [
        (scenario, MAX_VARIANTS, *(cell(counts.get(backend)) for backend in audit.backends))
        for scenario, counts in audit.variants.items()
    ]
    return table(("Kernel variants to compile", "Target", *audit.backends), lines, aligned)


def failed_byte_checks(audit: Audit) -> list[str]:
    return [
        f"{name}: {check.modelled:,} bytes are modelled, but the kernels touch {check.counted:,}"
        for name, check in audit.byte_checks.items()
        if abs(check.modelled - check.counted) > check.allowed
    ]


def byte_checks(audit: Audit) -> str:
    if not audit.byte_checks:
        return "Modelled bytes were not checked."
    failed, checks = failed_byte_checks(audit), audit.byte_checks.values()
    exact = sum(check.modelled == check.counted for check in checks)
    verdict = (
        f"The modelled bytes were compared with what the kernels touch in {len(checks)} small cases: "
        f"{exact} are equal, {len(checks) - exact - len(failed)} differ only by a norm's "
        f"per-channel values, and {len(failed)} are wrong."
    )
    return "\n- ".join((verdict, *failed))
