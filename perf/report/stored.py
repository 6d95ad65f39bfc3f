"""Reads whatever results a folder holds."""

from pathlib import Path
from typing import NamedTuple

from ..audit import records as audit_records
from ..bench import results
from ..common.errors import UsageError
from ..host import records as host_records
from ..memory import records as memory_records
from ..traffic import records as traffic_records


class StoredResults(NamedTuple):
    """A field is empty, or None, if the folder has no such results."""

    rows_by_gpu: dict[str, list[results.Row]]  # Rehearsals are left out, because they time nothing.
    audit: audit_records.Audit | None
    host: host_records.HostTimes
    memory: list[memory_records.SavedMemory]
    steps: list[traffic_records.StepTraffic]


def read(folder: Path) -> StoredResults:
    rows = results.read_folder(folder)
    rehearsals = {row.gpu for row in rows if row.status == results.REHEARSED}
    gpus = dict.fromkeys(row.gpu for row in rows if row.gpu not in rehearsals)
    paths = [
        folder / kind.FILE_NAME for kind in (audit_records, host_records, memory_records, traffic_records)
    ]
    audit, host, memory, traffic = paths
    if not (gpus or any(path.exists() for path in paths)):
        raise UsageError(f"{folder} holds no GPU rows and no audit; run `bench` or `audit --update` first")
    return StoredResults(
        rows_by_gpu={gpu: [row for row in rows if row.gpu == gpu] for gpu in gpus},
        audit=audit_records.read(audit) if audit.exists() else None,
        host=host_records.read(host) if host.exists() else host_records.HostTimes(),
        memory=memory_records.read(memory) if memory.exists() else [],
        steps=traffic_records.read(traffic) if traffic.exists() else [],
    )
