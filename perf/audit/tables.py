"""The audit as tables, for the terminal and the report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..text import figure, table
from . import findings
from .records import MODELLED, SAMPLED_BLOCKS, Audit, Pass

VARIANT_LIMIT = 40

_LEGEND = f"""\
- **Counted** from the launch plans, made for an H100: launches, programs, kernel variants, and eager's ops.
- **Counted** in the machine code for sm_90: registers and spilled bytes.
- **Counted** by executing {SAMPLED_BLOCKS} blocks of each launch as PTX: instructions per element, and
  access width. An element is four bytes of traffic. Moves are left out, and what the assembler makes of the
  rest is not seen. The width is the one that moves most bytes of the image with the narrowest accesses.
- **Modelled**: bytes, as each tensor argument read or written once, so one launch that makes both of batch
  norm's passes falls below the floor. Eager's bytes are a lower bound, from its ops' arguments."""


def legend(audit: Audit) -> str:
    modelled = sum(each.method == MODELLED for each in audit.passes)
    older = f"\n- In {modelled} older passes, widths and instructions are **modelled** from the machine code."
    return _LEGEND + older * bool(modelled)


def _each(audited: Pass, cell: Callable[[Any], object]) -> str:
    return ", ".join("-" if (value := cell(launch)) is None else str(value) for launch in audited.launches)


def passes(audited: Iterable[Pass], aligned: bool = False) -> str:
    """One line for each pass. A cell with several figures has one for each launch."""
    header = (
        *(
            "Workload",
            "Layout",
            "Pass",
            "Launches",
            "Eager ops",
            "Programs",
            "Bytes / floor",
            "Eager / bytes",
        ),
        *("Load width", "Store width", "Registers", "Spills", "Instr. / element"),
    )
    lines = [
        (
            each.workload if each.dtype == "bfloat16" else f"{each.workload} {each.dtype}",
            each.layout,
            each.direction,
            len(each.launches),
            each.eager_ops,
            _each(each, lambda launch: launch.programs),
            f"{each.bytes / each.floor_bytes:.2f}",
            f"{each.eager_bytes / each.bytes:.2f}",
            _each(each, lambda launch: launch.load_width),
            _each(each, lambda launch: launch.store_width),
            _each(each, lambda launch: launch.registers),
            sum(launch.spill_bytes for launch in each.launches),
            _each(each, lambda launch: figure(launch.per_element, "{:.0f}")),
        )
        for each in audited
    ]
    return table(header, lines, aligned)


def backends(audit: Audit) -> list[str]:
    return list(dict.fromkeys(each.backend for each in audit.passes))


def rules(audit: Audit, aligned: bool = False) -> str:
    """How many passes miss each tuning point."""

    def verdict(rule: str, backend: str) -> str:
        own = (each.findings for each in audit.passes if each.backend == backend)
        counts = Counter(v for found in own for v in {each.verdict for each in found if each.rule == rule})
        return "; ".join(f"{name} in {count}" for name, count in sorted(counts.items())) or "holds"

    lines = [
        (text, *(verdict(rule, each) for each in backends(audit))) for rule, text in findings.RULES.items()
    ]
    return table(("Tuning point, and passes that miss it", *backends(audit)), lines, aligned)


def misses(audited: Sequence[Pass], aligned: bool = False) -> str:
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
