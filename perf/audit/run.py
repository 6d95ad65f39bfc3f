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
    backends, card = _backends(selection), selection.card
    for backend in backends:
        execution.require(backend)

    in_models = [] if selection.patterns else model_layers.load()
    every_pass = _audit_passes(
        [*chosen, *in_models], layouts=layouts, dtypes=dtypes, backends=backends, card=card
    )
    model_ids = {workload.id for workload in in_models}
    audit = Audit([audited for audited in every_pass if audited.workload not in model_ids])
    for backend in backends:
        audit.byte_checks |= byte_checks.count(chosen, layouts, dtypes[0], backend)
        of_models = [
            audited for audited in every_pass if audited.workload in model_ids and audited.backend == backend
        ]
        if of_models:
            audit.model_passes[backend] = len(of_models)
            audit.model_misses[backend] = [audited for audited in of_models if audited.findings]
    if not selection.patterns:
        for layout, backend in itertools.product(layouts, backends):
            for scenario, count in variants.count(layout, backend, card).items():
                audit.variants.setdefault(scenario, {})[backend] = count
    return audit


def _workloads(patterns: Sequence[str]) -> list[Workload]:
    """Return the matching workloads. Only a pattern that starts with "model_bn_" adds the models' layers."""
    known = {workload.id: workload for workload in workloads.load()}
    if any(pattern.startswith(model_layers.PREFIX) for pattern in patterns):
        known |= {workload.id: workload for workload in model_layers.load()}
    return [known[name] for name in workloads.matching(patterns, known)]


def _backends(selection: AuditSelection) -> Sequence[str]:
    if divmod(selection.card.capability, 10) >= triton_backend.MIN_CAPABILITY:
        return selection.backends or BACKENDS
    if "triton" in selection.backends:
        raise UsageError(f"Triton does not support the {selection.card.name}")
    return ("cupy",)


def _audit_passes(
    chosen: Sequence[Workload],
    layouts: Sequence[str],
    dtypes: Sequence[str],
    backends: Sequence[str],
    card: Card,
) -> list[AuditedPass]:
    """Audit both passes of every combination. All launches are caught first, to be sampled in parallel."""
    cases = [
        (workload, layout, dtype, backend)
        for workload, layout, dtype, backend in itertools.product(chosen, layouts, dtypes, backends)
        if backend in workload.kernel_backends
    ]
    if not cases:
        raise UsageError(
            "CuPy has no kernels of its own for squeeze-excite or max-pool, so nothing is left to audit"
        )
    traces_by_case = [passes.trace(*case, card) for case in cases]
    launches = [launch for traces in traces_by_case for trace in traces for launch in trace.launches]
    samples = sampling.sample_all(launches, card)
    eager_costs = {
        (workload.id, dtype): traffic.eager(workload, dtype) for workload in chosen for dtype in dtypes
    }

    every_pass = []
    for (workload, layout, dtype, backend), traces in zip(cases, traces_by_case, strict=True):
        for direction, trace, eager in zip(DIRECTIONS, traces, eager_costs[workload.id, dtype], strict=True):
            sampled_launches = [
                passes.summarize(workload, launch, samples[id(launch)]) for launch in trace.launches
            ]
            audited = AuditedPass(
                workload=workload.id,
                group=workload.group,
                layout=layout,
                dtype=dtype,
                backend=backend,
                direction=direction,
                compiler=compilers.version(backend),
                input_bytes=workload.input_bytes(dtype),
                floor_bytes=workload.floor_bytes(dtype, direction),
                eager_bytes=eager.bytes,
                eager_ops=eager.ops,
                torch_ops=trace.torch_ops,
                launches=[sampled.figures for sampled in sampled_launches],
                method=EXECUTED,
            )
            audited.findings = list(findings.find(workload, audited, sampled_launches, card))
            every_pass.append(audited)
    return every_pass


def _show(audit: Audit, every_pass: bool) -> None:
    if every_pass:
        for backend in audit.backends:
            own = audit.passes_on(backend)
            print(f"{backend}, compiled by {own[0].compiler}", end="\n\n")
            print(tables.passes(own, aligned=True), end="\n\n")
            print(tables.misses([*own, *audit.model_misses.get(backend, ())]), end="\n\n")
        print(tables.legend(audit), end="\n\n")
    print(tables.rules(audit, aligned=True), end="\n\n")
    print(tables.variants(audit, aligned=True), end="\n\n")
    print(tables.byte_checks(audit))


def command(selection: AuditSelection, folder: Path, check: bool, update: bool) -> bool:
    """Return whether the model of bytes holds and, with `check`, no figure is worse than the stored one."""
    if selection.card != H100_CARD and (check or update):
        raise UsageError("the stored audit is an H100's, so --gpu goes with neither --check nor --update")
    path = folder / records.FILE_NAME
    # An update of the whole audit replaces the file. An update of a part keeps the rest of the file.
    is_part = selection.patterns or selection.layouts or selection.dtypes or selection.backends
    merges = update and is_part and path.exists()
    stored = records.read(path) if check or merges else Audit()
    audit = run(selection)
    _show(audit, every_pass=not check)
    if update:
        records.write(path, stored.updated(audit))
        print(f"\nWrote {path}")
    worse = list(regressions.find(audit, stored)) if check else []
    if check:
        comparable = {audited.compiler for audited in stored.passes if audited.method == EXECUTED}
        for name in sorted({audited.compiler for audited in audit.passes} - comparable):
            print(f"\nNothing stored comes from executing the code of {name}, so that is not compared.")
        advice = "\nIf that is intended, run `python -m perf audit --update` and `python -m perf report`."
        print("", *worse, advice if worse else "No figure is worse than the stored one.", sep="\n")
    return not worse and not tables.failed_byte_checks(audit)
