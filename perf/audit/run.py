"""Runs the audit, prints it, and checks or updates the stored one."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_nn2d._backends import triton_backend

from .. import workloads
from ..common.errors import UsageError
from ..emulator import compilers, execution
from ..emulator.cards import H100_CARD, Card
from ..workloads import BACKENDS, DIRECTIONS, LAYOUTS, Workload
from . import (
    byte_checks,
    findings,
    model_layers,
    passes,
    records,
    regressions,
    sampling,
    tables,
    traffic,
    variants,
)
from .records import EXECUTED, Audit, AuditedPass


class AuditSelection(NamedTuple):
    """What to audit. An empty field means the default. Naming workloads leaves out the whole models."""

    patterns: Sequence[str] = ()
    layouts: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    backends: Sequence[str] = ()
    card: Card = H100_CARD


def run(selection: AuditSelection) -> Audit:
    chosen = _workloads(selection.patterns)
    layouts, dtypes = selection.layouts or tuple(LAYOUTS), selection.dtypes or ("bfloat16",)
    names, card = _backends(selection), selection.card
    for backend in names:
        execution.require(backend)

    in_models = [] if selection.patterns else model_layers.load()
    audited = audit_passes([*chosen, *in_models], layouts, dtypes, names, card)
    model_ids = {each.id for each in in_models}
    audit = Audit([each for each in audited if each.workload not in model_ids])
    for backend in names:
        audit.byte_checks |= byte_checks.count(chosen, layouts, dtypes[0], backend)
        if own := [each for each in audited if each.workload in model_ids and each.backend == backend]:
            audit.model_passes[backend] = len(own)
            audit.model_misses[backend] = [each for each in own if each.findings]
    for layout, backend in itertools.product(() if selection.patterns else layouts, names):
        for scenario, count in variants.count(layout, backend, card).items():
            audit.variants.setdefault(scenario, {})[backend] = count
    return audit


def _workloads(patterns: Sequence[str]) -> list[Workload]:
    """The models' batch norms can be named too, by patterns that start as their names do."""
    known = {each.id: each for each in workloads.load()}
    if any(pattern.startswith(model_layers.PREFIX) for pattern in patterns):
        known |= {each.id: each for each in model_layers.load()}
    return [known[name] for name in workloads.matching(patterns, known)]


def _backends(selection: AuditSelection) -> Sequence[str]:
    if divmod(selection.card.capability, 10) >= triton_backend.MIN_CAPABILITY:
        return selection.backends or BACKENDS
    if "triton" in selection.backends:
        raise UsageError(f"Triton does not support the {selection.card.name}")
    return ("cupy",)


def audit_passes(
    chosen: Sequence[Workload],
    layouts: Sequence[str],
    dtypes: Sequence[str],
    names: Sequence[str],
    card: Card = H100_CARD,
) -> list[AuditedPass]:
    cases = list(itertools.product(chosen, layouts, dtypes, names))
    traces = [passes.trace(*case, card) for case in cases]
    launches = [launch for case in traces for trace in case for launch in trace.launches]
    samples = sampling.sample_all(launches, card)
    eager = {(each.id, dtype): traffic.eager(each, dtype) for each in chosen for dtype in dtypes}

    audited = []
    for (workload, layout, dtype, backend), both in zip(cases, traces, strict=True):
        for index, (direction, trace) in enumerate(zip(DIRECTIONS, both, strict=True)):
            steps = [passes.summarize(workload, launch, samples[id(launch)]) for launch in trace.launches]
            found = AuditedPass(
                *(workload.id, workload.group, layout, dtype, backend, direction, compilers.version(backend)),
                workload.input_bytes(dtype),
                workload.floor_bytes(dtype, direction),
                *eager[workload.id, dtype][index],
                trace.torch_ops,
                [step.figures for step in steps],
                method=EXECUTED,
            )
            found.findings = list(findings.find(workload, found, steps, card))
            audited.append(found)
    return audited


def _show(audit: Audit, every_pass: bool) -> None:
    for backend in tables.backends(audit) if every_pass else ():
        own = [each for each in audit.passes if each.backend == backend]
        print(f"{backend}, compiled by {own[0].compiler}", tables.passes(own, True), sep="\n\n", end="\n\n")
        print(tables.misses([*own, *audit.model_misses.get(backend, ())]), end="\n\n")
    summaries = tables.rules(audit, True), tables.targets(audit, True), tables.byte_checks(audit)
    print(*([tables.legend(audit)] if every_pass else []), *summaries, sep="\n\n")


def command(selection: AuditSelection, folder: Path, check: bool, update: bool) -> bool:
    """Return whether the model of bytes holds and, with `check`, no figure is worse than the stored one."""
    if selection.card != H100_CARD and (check or update):
        raise UsageError("the stored audit is an H100's, so --gpu goes with neither --check nor --update")
    path = folder / records.FILE_NAME
    partial = selection.patterns or selection.layouts or selection.dtypes or selection.backends
    merges = update and partial and path.exists()
    stored = records.read(path) if check or merges else Audit()
    audit = run(selection)
    _show(audit, every_pass=not check)
    if update:
        records.write(path, stored.updated(audit))
        print(f"\nWrote {path}")
    worse = list(regressions.find(audit, stored)) if check else []
    if check:
        comparable = {each.compiler for each in stored.passes if each.method == EXECUTED}
        for name in sorted({each.compiler for each in audit.passes} - comparable):
            print(f"\nNothing stored comes from executing the code of {name}, so that is not compared.")
        advice = "\nIf that is intended, run `python -m perf audit --update` and `python -m perf report`."
        print("", *worse, advice if worse else "No figure is worse than the stored one.", sep="\n")
    return not worse and not tables.wrong_models(audit)
