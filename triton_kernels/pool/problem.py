"""What pooling's plans are given, and what they return."""

from typing import NamedTuple

from ..._gpu import Gpu
from ..._schedule import Buffer
from ..division import Divisor
from ..matrix import PixelMatrix
from ..planning import Launch
from .windows import AxisDivisors, max_window_length

LARGE_WINDOW_AREA = 64  # Both the choice of kernel and `band_kernel`'s tile change at about this many pixels.


class PoolProblem(NamedTuple):
    """One pass. Forward its source is `x` and its result `y`; backward, `grad_output` and `grad_input`."""

    source: PixelMatrix
    source_height: int
    source_width: int
    result: PixelMatrix
    result_height: int
    result_width: int
    backward: bool
    itemsize: int
    gpu: Gpu

    @classmethod
    def of(cls, source: Buffer, result: Buffer, gpu: Gpu, *, backward: bool) -> "PoolProblem":
        source_height, source_width = source.shape[2:]
        result_height, result_width = result.shape[2:]
        return cls(
            source=PixelMatrix.of(source.shape, source.strides),
            source_height=source_height,
            source_width=source_width,
            result=PixelMatrix.of(result.shape, result.strides),
            result_height=result_height,
            result_width=result_width,
            backward=backward,
            itemsize=(result if backward else source).itemsize,
            gpu=gpu,
        )

    @property
    def axis_divisors(self) -> AxisDivisors:
        return AxisDivisors(
            source_height=Divisor.of(self.source_height),
            source_width=Divisor.of(self.source_width),
            result_height=Divisor.of(self.result_height),
            result_width=Divisor.of(self.result_width),
        )

    @property
    def window_height(self) -> int:
        """The most source rows that one result pixel sums."""
        return max_window_length(count=self.result_height, length=self.source_height)

    @property
    def window_width(self) -> int:
        return max_window_length(count=self.result_width, length=self.source_width)

    @property
    def window_area(self) -> int:
        return self.window_height * self.window_width

    @property
    def max_window_product(self) -> int:
        """A bound on the products in `windows.window`. They too can call for 64-bit integers."""
        return max(
            (self.source_height + 2) * (self.result_height + 2),
            (self.source_width + 2) * (self.result_width + 2),
        )


class PoolPlan(NamedTuple):
    """One launch, or two if windows are split: `main` then writes partials, and `finish` adds them."""

    main: Launch
    splits: int = 1  # the partials of each result
    finish: Launch | None = None
