"""The audit's figures, and the JSON file that stores them.

The file is a stored format, under the rules that `bench.results` gives for `FORMAT`. So the fields of the
classes here must keep their names.
"""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from ..common.errors import UsageError

FORMAT = 2
FILE_NAME = "audit.json"
ELEMENT_BYTES = 4  # the traffic of a half-precision element that is read once and written once
# How many blocks of each launch are executed, for the figures that come from execution.
MIN_SAMPLED_BLOCKS, MAX_SAMPLED_BLOCKS = 2, 8

# The verdicts of a finding. In a pass whose method is MODELLED, the verdict may also be "uncertain".
MISSED, UNALIGNED = "missed", "prevented by alignment"
# The methods by which a pass's access widths and instruction counts were found. EXECUTED: by executing the
# PTX. MODELLED, in older files: from a model of the machine code's loops. The two cannot be compared.
EXECUTED, MODELLED = "executed", "modelled"


@dataclass
class LaunchFigures:
    """What the audit found out about one launch."""

    kernel: str
    programs: int  # the size of the grid: Triton's programs, or CuPy's blocks
    bytes: int  # modelled: every tensor argument is read or written once
    # The bytes of one access to an image. None if the launch reads no image, or writes none.
    load_width: int | None
    store_width: int | None
    registers: int  # of a thread
    spill_bytes: int  # of a thread
    instructions: int  # in the PTX, however often each is executed
    # Instructions executed for every `ELEMENT_BYTES` moved. None if the launch touches no image.
    per_element: float | None

    # The remaining figures are None in files that were written before the audit counted them.
    resident: int | None = None  # how many programs fit on an SM at once
    round_trips: float | None = None  # how often a program waits for global memory, one wait after another
    waits: int | None = None  # the most such waits in a straight stretch of machine code; 1 is ideal

    # These three are also None if the launch touches no image.
    # How much of the 32-byte sectors that a block touches it uses, as a fraction, in the worst image.
    sector_use: float | None = None
    # The 128-byte lines that L1 looks up, as a multiple of the fewest lines that would hold the bytes.
    lines: float | None = None
    # The extra passes through shared memory that bank conflicts cause, for every 128 bytes moved.
    bank_passes: float | None = None

    @property
    def per_byte(self) -> float | None:
        """Instructions executed for each byte moved."""
        return None if self.per_element is None else self.per_element / ELEMENT_BYTES


@dataclass
class Finding:
    """A rule that a pass does not keep."""

    rule: str  # a key of `findings.RULES`
    kernel: str
    figure: str  # what was found, such as "2-byte loads"
    reason: str
    verdict: str = MISSED


@dataclass
class AuditedPass:
    """One direction of one workload on one backend."""

    workload: str
    group: str
    layout: str
    dtype: str
    backend: str
    direction: str
    compiler: str
    input_bytes: int
    floor_bytes: int  # see `Workload.floor_bytes`
    eager_bytes: int  # a lower bound on what the stock layer moves
    eager_ops: int  # how many torch ops the stock layer runs
    torch_ops: list[str]  # the torch ops that our layer runs besides its own launches; there should be none
    launches: list[LaunchFigures]
    findings: list[Finding] = field(default_factory=list)
    method: str = MODELLED
    host_us: float | None = None  # format 1 only

    @property
    def label(self) -> str:
        return f"{self.workload} {self.layout} {self.dtype} {self.backend} {self.direction}"

    @property
    def bytes(self) -> int:
        return sum(launch.bytes for launch in self.launches)


class ByteCheck(NamedTuple):
    """The model of bytes against the emulator's count, for one small workload. It is stored as a list."""

    modelled: int
    counted: int
    allowed: int  # the largest difference between the two that is no error


@dataclass
class Audit:
    """Everything that one audit found, or that the stored file holds."""

    passes: list[AuditedPass] = field(default_factory=list)
    # How many kernel variants are compiled: by scenario, such as "ResNet-50 step, nhwc", and then by backend.
    variants: dict[str, dict[str, int]] = field(default_factory=dict)
    # Format 1 only. Its host times left out the launch, so they are kept but not reported.
    host_ratios: dict[str, dict[str, float]] = field(default_factory=dict)
    # By "workload layout backend".
    byte_checks: dict[str, ByteCheck] = field(default_factory=dict)
    # The batch norms of the models are too many to store in full. So for each backend the file has only how
    # many of their passes were audited, and the passes that miss a rule.
    model_passes: dict[str, int] = field(default_factory=dict)
    model_misses: dict[str, list[AuditedPass]] = field(default_factory=dict)

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(audited.backend for audited in self.passes))

    def passes_on(self, backend: str) -> list[AuditedPass]:
        return [audited for audited in self.passes if audited.backend == backend]

    def updated(self, newer: "Audit") -> "Audit":
        """Return this audit, with the figures of `newer` in place of its own wherever `newer` has any."""
        passes = {audited.label: audited for audited in (*self.passes, *newer.passes)}
        return Audit(
            passes=list(passes.values()),
            variants=_merged(self.variants, newer.variants),
            host_ratios=_merged(self.host_ratios, newer.host_ratios),
            byte_checks=self.byte_checks | newer.byte_checks,
            model_passes=self.model_passes | newer.model_passes,
            model_misses=self.model_misses | newer.model_misses,
        )


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {name: old.get(name, {}) | new.get(name, {}) for name in old | new}


def _known(kind: Any, record: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that are fields of the dataclass `kind`. A later release may have added others."""
    names = {known.name for known in fields(kind)}
    return {name: value for name, value in record.items() if name in names}


def _read_pass(record: dict[str, Any]) -> AuditedPass:
    launches = [LaunchFigures(**_known(LaunchFigures, launch)) for launch in record["launches"]]
    findings = [Finding(**_known(Finding, finding)) for finding in record["findings"]]
    return AuditedPass(**_known(AuditedPass, record | {"launches": launches, "findings": findings}))


def read(path: Path) -> Audit:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"{path} has format {stored['format']}, which needs a newer gpu_nn2d")
        stored["passes"] = list(map(_read_pass, stored["passes"]))
        misses = stored.get("model_misses", {})
        stored["model_misses"] = {backend: list(map(_read_pass, own)) for backend, own in misses.items()}
        checks = stored.get("byte_checks", {})
        stored["byte_checks"] = {name: ByteCheck(*check) for name, check in checks.items()}
        return Audit(**_known(Audit, stored))
    except FileNotFoundError as error:
        raise UsageError(f"{path} does not exist; `python -m perf audit --update` writes it") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error!r}") from error


def write(path: Path, audit: Audit) -> None:
    """Write one pass to a line, so that a diff shows which passes changed."""
    stored = {"format": FORMAT, **asdict(audit)}
    for record in stored["passes"]:
        if record["host_us"] is None:
            del record["host_us"]
    if not audit.host_ratios:
        del stored["host_ratios"]
    passes = ",\n".join(json.dumps(record, separators=(",", ":")) for record in stored.pop("passes"))
    head = "".join(f"{json.dumps(name)}: {json.dumps(value)},\n" for name, value in stored.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{\n{head}"passes": [\n{passes}\n]}}\n', encoding="utf-8")
