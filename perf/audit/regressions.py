"""Compares an audit with the stored one."""

import itertools
from collections.abc import Iterable, Iterator

from ..emulator.cards import H100_CARD
from .records import Audit, AuditedPass, Finding


def _costs(audited: AuditedPass, compiled: bool) -> dict[str, float]:
    """Return the figures that must not rise. With `compiled`, also those that depend on the compiler."""
    costs: dict[str, float] = {
        "launches": len(audited.launches),
        "torch ops": len(audited.torch_ops),
        "bytes": audited.bytes,
    }
    data = [launch for launch in audited.launches if launch.load_width or launch.store_width]
    costs["idle processors"] = max(
        (max(H100_CARD.sm_count - launch.programs, 0) for launch in data), default=0
    )
    if compiled:
        for name in ("registers", "spill_bytes", "instructions"):
            costs[name] = sum(getattr(launch, name) for launch in audited.launches)
        costs["instructions per element"] = round(
            sum(launch.per_element or 0 for launch in audited.launches), 1
        )
        for name in ("round_trips", "waits", "bank_passes", "lines", "sector_use"):
            if counted := [
                value for launch in audited.launches if (value := getattr(launch, name)) is not None
            ]:
                if name == "sector_use":
                    costs["unused share of sectors"] = round(1 - min(counted), 2)
                else:
                    costs[name.replace("_", " ")] = round(sum(counted), 1)
        for name in ("load_width", "store_width"):
            widths = filter(None, (getattr(launch, name) for launch in data))
            costs[f"{name.removesuffix('_width')}s per 16 bytes"] = sum(16 // width for width in widths)
    return costs


def _new_misses(now: AuditedPass, before: Iterable[Finding]) -> Iterator[str]:
    known = {(each.rule, each.kernel) for each in before}
    for each in now.findings:
        if (each.rule, each.kernel) not in known:
            yield f"{now.label}: {each.kernel} now misses the point on {each.rule} ({each.figure})"


def find(audit: Audit, stored: Audit) -> Iterator[str]:
    """Yield a line for each figure that is worse than the stored one, or has none to be held against."""
    earlier = {each.label: each for each in stored.passes}
    for now in audit.passes:
        before = earlier.get(now.label)
        if before is None:
            yield f"{now.label}: no stored figures"
            continue
        compiled = (now.compiler, now.method) == (before.compiler, before.method)
        old = _costs(before, compiled)
        for name, cost in _costs(now, compiled).items():
            if cost > old.get(name, cost):
                yield f"{now.label}: {name} rose from {old[name]:,} to {cost:,}"
        if compiled:
            yield from _new_misses(now, before.findings)
    compilers = {each.compiler for each in stored.passes}
    missed = {each.label: each.findings for own in stored.model_misses.values() for each in own}
    for now in itertools.chain(*audit.model_misses.values()):
        if now.compiler in compilers:
            yield from _new_misses(now, missed.get(now.label, ()))
    for scenario, counts in audit.variants.items():
        for backend, count in counts.items():
            if count > (most := stored.variants.get(scenario, {}).get(backend, 0)):
                yield f"{scenario}, {backend}: variants rose from {most} to {count}"
