"""Puts the report together."""

import functools
from pathlib import Path

from matplotlib.figure import Figure

from ..audit import records, tables
from ..bench import results
from ..common.errors import UsageError
from ..common.text import folded
from ..host import records as host_records
from ..host import tables as host_tables
from . import plots, targets, timed

_NAME = "performance-report"  # of the page, and of the folder of its pictures


def write(folder: Path, output: Path) -> Path:
    """Report on the results in `folder`, and return the page's path."""
    stored = results.read_folder(folder)
    rehearsals = {row.gpu for row in stored if row.status == results.REHEARSED}
    rows = [row for row in stored if row.gpu not in rehearsals]
    audit_path = folder / records.FILE_NAME
    audit = records.read(audit_path) if audit_path.exists() else None
    host_path = folder / host_records.FILE_NAME
    host = host_records.read(host_path) if host_path.exists() else None
    if not rows and audit is None and host is None:
        raise UsageError(f"{folder} holds no GPU rows and no audit; run `bench` or `audit --update` first")

    pictures = output / _NAME
    pictures.mkdir(parents=True, exist_ok=True)

    def show(prefix: str, name: str, figure: Figure) -> str:
        file = f"{prefix}-{name}.png"
        figure.savefig(pictures / file, dpi=100, metadata={"Software": None})
        return f"![{figure.get_suptitle()}]({_NAME}/{file})"

    parts = [
        "# Performance report",
        "Written by `python -m perf report`; docs/performance.md gives the method.",
    ]
    if not rows:
        parts += ["**Nothing has been timed on a GPU.** No figure on this page is a GPU time."]
        parts += [targets.verdicts([], [])]
    for gpu in dict.fromkeys(row.gpu for row in rows):
        own = [row for row in rows if row.gpu == gpu]
        parts += timed.section(gpu, own, functools.partial(show, results.path_for(folder, gpu).stem))
    if host is not None:
        parts += _host_section(host)
    if audit is not None:
        parts += _audit_section(audit, functools.partial(show, "audit"))
    page = output / f"{_NAME}.md"
    page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return page


def _host_section(times: host_records.HostTimes) -> list[str]:
    machines = dict.fromkeys([row.machine for row in times.ratios] + [row.machine for row in times.first_use])
    parts = ["## Host time", f"On {'; '.join(machines)}."]
    if times.ratios:
        parts += [f"{host_tables.LEGEND}\nA group of layers shows its geometric mean and its highest ratio."]
        parts += [
            host_tables.summary(times.ratios),
            folded("Every case", host_tables.every_case(times.ratios)),
        ]
    if times.first_use:
        parts += ["### First use", host_tables.first_use(times.first_use)]
    return parts


def _audit_section(audit: records.Audit, show: timed.Show) -> list[str]:
    def listed(name: str) -> str:
        return ", ".join(dict.fromkeys(getattr(each, name) for each in audit.passes))

    workloads = len({each.workload for each in audit.passes})
    parts = [
        "## Audit",
        f"{workloads} workloads at full size on an H100, in {listed('dtype')}; {listed('layout')}. "
        f"Compilers: {listed('compiler')}.",
        tables.legend(audit),
        tables.rules(audit),
        tables.targets(audit),
        tables.byte_checks(audit),
        show("bytes", plots.traffic(audit.passes)),
        show("instructions", plots.instructions(audit.passes)),
    ]
    for backend in tables.backends(audit):
        own = [each for each in audit.passes if each.backend == backend]
        in_models = audit.model_misses.get(backend, [])
        every = "A cell with several figures has one for each launch.\n\n" + tables.passes(own)
        parts += [f"### Where {backend} misses a tuning point", tables.misses([*own, *in_models])]
        parts += [folded(f"Every pass on {backend}", every)]
    return parts
