"""Compares an audit with the stored one, for `--check`.

Launches, torch ops, bytes and idle SMs follow from the plans alone, so they are always compared. The other
figures depend on the compiler too, so they are compared only under the compiler version that was stored.
"""

import itertools
from collections.abc import Iterable, Iterator

from ..emulator.cards import H100_CARD
from .records import Audit, AuditedPass, Finding


def _costs(audited: AuditedPass, same_compiler: bool) -> dict[str, float]:
    """Return the figures that must not rise, each in a form in which lower is better."""
    launches = audited.launches
    with_images = [launch for launch in launches if launch.load_width or launch.store_width]
    idle_sms = (max(H100_CARD.sm_count - launch.programs, 0) for launch in with_images)
    costs: dict[str, float] = {
        "launches": len(launches),
        "torch ops": len(audited.torch_ops),
        "bytes": audited.bytes,
        "idle SMs": max(idle_sms, default=0),
    }
    if not same_compiler:
        return costs

    def stored_values(name: str) -> list[float]:
        """Return this figure of each launch that has it."""
        return [value for launch in launches if (value := getattr(launch, name)) is not None]

    for name in ("registers", "spill_bytes", "instructions"):
        costs[name] = sum(stored_values(name))
    costs["instructions per element"] = round(sum(stored_values("per_element")), 1)
    for name in ("round_trips", "waits", "bank_passes", "lines"):
        if values := stored_values(name):
            costs[name.replace("_", " ")] = round(sum(values), 1)
    if sector_uses := stored_values("sector_use"):
        costs["unused fraction of sectors"] = round(1 - min(sector_uses), 2)
    for access in ("load", "store"):
        costs[f"{access}s per 16 bytes"] = sum(16 // width for width in stored_values(f"{access}_width"))
    return costs


def _new_misses(audited: AuditedPass, stored_findings: Iterable[Finding]) -> Iterator[str]:
    known = {(finding.rule, finding.kernel) for finding in stored_findings}
    for finding in audited.findings:
        if (finding.rule, finding.kernel) not in known:
            miss = f"{finding.kernel} now misses the point on {finding.rule} ({finding.figure})"
            yield f"{audited.label}: {miss}"


def _worse_passes(audit: Audit, stored: Audit) -> Iterator[str]:
    stored_passes = {before.label: before for before in stored.passes}
    for audited in audit.passes:
        before = stored_passes.get(audited.label)
        if before is None:
            yield f"{audited.label}: no stored figures"
            continue
        same_compiler = (audited.compiler, audited.method) == (before.compiler, before.method)
        old_costs = _costs(before, same_compiler)
        for name, cost in _costs(audited, same_compiler).items():
            if cost > old_costs.get(name, cost):  # A figure that the stored file lacks is not compared.
                yield f"{audited.label}: {name} rose from {old_costs[name]:,} to {cost:,}"
        if same_compiler:
            yield from _new_misses(audited, before.findings)


def _worse_model_layers(audit: Audit, stored: Audit) -> Iterator[str]:
    """Only the misses of the models' batch norms are stored, so only a new miss can be detected."""
    stored_compilers = {before.compiler for before in stored.passes}
    stored_findings = {
        before.label: before.findings for before in itertools.chain(*stored.model_misses.values())
    }
    for audited in itertools.chain(*audit.model_misses.values()):
        if audited.compiler in stored_compilers:
            yield from _new_misses(audited, stored_findings.get(audited.label, ()))


def find(audit: Audit, stored: Audit) -> Iterator[str]:
    """Yield a line for each figure that is worse than the stored one, and for each pass not yet stored."""
    yield from _worse_passes(audit, stored)
    yield from _worse_model_layers(audit, stored)
    for scenario, counts in audit.variants.items():
        for backend, count in counts.items():
            stored_count = stored.variants.get(scenario, {}).get(backend, 0)
            if count > stored_count:
                yield f"{scenario}, {backend}: variants rose from {stored_count} to {count}"
