"""The bytes that models keep for backward, and the JSON file that stores them.

The file is a stored format, under the rules that `bench.results` gives for `FORMAT`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..common import model_file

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
    return model_file.read(path, SavedMemory, FORMAT)


def write(path: Path, models: Iterable[SavedMemory]) -> None:
    model_file.write(path, models, FORMAT)
