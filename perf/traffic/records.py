"""The bytes that training steps move, and the JSON file that stores them.

The file is a stored format, under the rules that `bench.results` gives for `FORMAT`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..common import model_file

FORMAT = 1
FILE_NAME = "traffic.json"


@dataclass
class StepTraffic:
    """The bytes of one model's forward and backward pass, outside its convolutions."""

    model: str  # a name that `models.build` takes
    part: str  # of the model that was counted, in words
    shape: str  # of the input, such as "128x3x224x224"
    layout: str
    stock_bytes: int
    fused_bytes: int
    keep_dtype_bytes: int  # after `fuse(model, keep_dtype=True)`
    keep_both_bytes: int | None = None  # with `keep_layout=True` as well. Older files lack it.

    @property
    def case(self) -> tuple[str, str, str]:
        return self.model, self.shape, self.layout

    def removed(self, keep_dtype: bool = False) -> float:
        """Return the share of stock's bytes that `fuse` removes."""
        return 1 - (self.keep_dtype_bytes if keep_dtype else self.fused_bytes) / self.stock_bytes


def read(path: Path) -> list[StepTraffic]:
    return model_file.read(path, StepTraffic, FORMAT)


def write(path: Path, steps: Iterable[StepTraffic]) -> None:
    model_file.write(path, steps, FORMAT)
