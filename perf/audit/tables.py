"""The audit as tables, for the terminal and the report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..common.text import figure, table
from . import findings
from .records import MODELLED, SAMPLED_BLOCKS, Audit, AuditedPass

VARIANT_LIMIT = 40
_NEWER_RULES = ("waves", "sectors", "lines", "waits", "banks", "round trips")  # Older files lack the figures.

_LEGEND = f"""\
- **Counted** from the launch plans: launches, programs, kernel variants, and eager's ops.
- **Counted** in the machine code: registers, spilled bytes, programs resident on an SM, and waits, the most
  round trips to memory in a stretch with no branch, barrier or store.
- **Counted** by executing {SAMPLED_BLOCKS[0]} to {SAMPLED_BLOCKS[1]} blocks of each launch as PTX: access
  width, sectors used, lines looked up against the fewest, bank conflicts for each 128 bytes moved,
  a program's round trips, and instructions a byte. Moves are left out, and what the assembler makes of the
  rest is not seen. Width and sectors are those of the image that does worst.
- **Modelled**: bytes, as each tensor argument read or written once, so one launch that makes both of batch
  norm's passes falls below the floor. Eager's bytes are a lower bound, from its ops' arguments."""


def legend(audit: Audit) -> str:
    modelled = sum(each.method == MODELLED for each in audit.passes)
    older = f"\n- In {modelled} older passes, widths and instructions are **modelled** from the machine code."
    return _LEGEND + older * bool(modelled)


def _each(audited: AuditedPass, cell: Callable[[Any], object]) -> str:
    return ", ".join("-" if (value := cell(launch)) is None else str(value) for launch in audited.launches)


def passes(audited: Iterable[AuditedPass], aligned: bool = False) -> str:
    """One line for each pass. A cell with several figures has one for each launch."""
    header = (
        *("Workload", "Layout", "Pass", "Launches", "Eager ops", "Bytes / floor", "Eager / bytes"),
        *("Programs", "Resident", "Registers", "Spills", "Load width", "Store width", "Sectors", "Lines"),
        *("Bank conflicts", "Waits", "Round trips", "Instr. / byte"),
    )
    lines = [
        (
            each.workload if each.dtype == "bfloat16" else f"{each.workload} {each.dtype}",
            each.layout,
            each.direction,
            len(each.launches),
            each.eager_ops,
            f"{each.bytes / each.floor_bytes:.2f}",
            f"{each.eager_bytes / each.bytes:.2f}",
            _each(each, lambda launch: launch.programs),
            _each(each, lambda launch: launch.resident),
            _each(each, lambda launch: launch.registers),
            sum(launch.spill_bytes for launch in each.launches),
            _each(each, lambda launch: launch.load_width),
            _each(each, lambda launch: launch.store_width),
            _each(each, lambda launch: figure(launch.sector_use, "{:.0%}")),
            _each(each, lambda launch: launch.lines),
            _each(each, lambda launch: launch.bank_passes),
            _each(each, lambda launch: launch.waits),
            _each(each, lambda launch: figure(launch.round_trips, "{:.0f}")),
            _each(each, lambda launch: figure(launch.per_byte, "{:.1f}")),
        )
        for each in audited
    ]
    return table(header, lines, aligned)


def backends(audit: Audit) -> list[str]:
    return list(dict.fromkeys(each.backend for each in audit.passes))


def rules(audit: Audit, aligned: bool = False) -> str:
    """How many passes miss each tuning point, of the workloads' and of those of the models' batch norms."""
    columns = {}
    for backend in backends(audit):
        own = [each for each in audit.passes if each.backend == backend]
        columns[f"{backend}: {len(own)} of the workloads"] = own
        if backend in audit.model_passes:
            columns[f"{backend}: {audit.model_passes[backend]} of the models"] = audit.model_misses[backend]

    def verdict(rule: str, audited: Sequence[AuditedPass]) -> str:
        if rule in _NEWER_RULES and any(each.launches[0].resident is None for each in audited):
            return "not counted"
        found = ({each.verdict for each in one.findings if each.rule == rule} for one in audited)
        counts = Counter(name for names in found for name in names)
        return "; ".join(f"{name} in {count}" for name, count in sorted(counts.items())) or "holds"

    lines = [
        (text, *(verdict(rule, own) for own in columns.values())) for rule, text in findings.RULES.items()
    ]
    return table(("Tuning point, and passes that miss it", *columns), lines, aligned)


def misses(audited: Sequence[AuditedPass], aligned: bool = False) -> str:
    """Every finding. Workloads that share one are on one line."""
    places = defaultdict(list)
    for each in audited:
        for found in each.findings:
            key = found.verdict, found.rule, found.kernel, each.direction, found.reason
            places[key].append(f"{each.workload} {each.layout} ({found.figure})")
    lines = [(*key, ", ".join(dict.fromkeys(found))) for key, found in sorted(places.items())]
    header = "Verdict", "Point", "Kernel", "Pass", "Reason", "Workloads"
    return table(header, lines, aligned) if lines else "Every tuning point holds."


def targets(audit: Audit, aligned: bool = False) -> str:
    def line(name: str, figures: dict[str, Any], limit: float) -> tuple[object, ...]:
        found = (figures.get(backend) for backend in backends(audit))
        return name, limit, *(f"{each} (missed)" if each and each > limit else each for each in found)

    lines = [line(f"Variants: {name}", each, VARIANT_LIMIT) for name, each in audit.variants.items()]
    return table(("Target", "At most", *backends(audit)), lines, aligned)


def wrong_models(audit: Audit) -> list[str]:
    return [
        f"{name}: {modelled:,} bytes are modelled, but the kernels touch {counted:,}"
        for name, (modelled, counted, allowed) in audit.byte_checks.items()
        if abs(modelled - counted) > allowed
    ]


def byte_checks(audit: Audit) -> str:
    if not audit.byte_checks:
        return "Modelled bytes were not checked."
    wrong, checks = wrong_models(audit), audit.byte_checks.values()
    exact = sum(modelled == counted for modelled, counted, _ in checks)
    verdict = (
        f"Modelled bytes against what the kernels touch in {len(checks)} small cases: "
        f"{exact} equal, {len(checks) - exact - len(wrong)} within batch norm's per-channel vectors, "
        f"{len(wrong)} wrong."
    )
    return "\n- ".join((verdict, *wrong))
