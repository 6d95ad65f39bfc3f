"""The bytes that models keep for backward, and the JSON file that stores them.

The file is a stored format, under the rules that `bench.results` gives for `FORMAT`.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from ..common.errors import UsageError

FORMAT = 1
FILE_NAME = "memory.json"


@dataclass
class SavedMemory:
    """What autograd holds after one model's forward pass, apart from the parameters and buffers."""

    model: str
    shape: str  # of the input, such as "32x3x224x224"
    dtype: str
    stock_bytes: int
    fused_bytes: int

    @property
    def change(self) -> float:
        """The effect of `fuse`: -0.3 means that the fused model keeps 30% less."""
        return self.fused_bytes / self.stock_bytes - 1


def read(path: Path) -> list[SavedMemory]:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"{path} has format {stored['format']}, which needs a newer gpu_nn2d")
        names = [field.name for field in fields(SavedMemory)]
        return [SavedMemory(**{name: row[name] for name in names}) for row in stored["models"]]
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error!r}") from error


def write(path: Path, models: Iterable[SavedMemory]) -> None:
    """Write one model to a line, so that a diff shows which models changed."""
    lines = ",\n".join(json.dumps(asdict(model)) for model in models)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{\n"format": {FORMAT},\n"models": [\n{lines}\n]\n}}\n', encoding="utf-8")
