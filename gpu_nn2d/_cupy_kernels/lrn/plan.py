"""Plans LRN. Each pass is one launch, whose tiles `common/per_pixel_plan.py` chooses."""

from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv
from ..._schedule import Buffer
from ..common.per_pixel_plan import PixelTiling, plan_per_pixel
from ..planning import INT32_LIMIT, VECTOR_BYTES, Launch
from ..source import Kernel, instantiate

_FILE = "lrn/kernels.cu"
# Besides its own range of channels, a thread reads a halo, which does not shrink with the range. With the
# usual window of 5 that is 4 more channels in forward, and 8 in backward. In a shorter range than this, most
# of backward's reads of x would be halo.
_MIN_THREAD_CHANNELS = 8
_MAX_THREAD_CHANNELS = INT32_LIMIT  # A thread's registers hold only a window, so there is no limit.
_BANK_BYTES = 4  # of shared memory


class WindowShape(NamedTuple):
    """Channel c sums the channels `c - before` to `c + after`, and with `keep_first` also channel 0."""

    before: int
    after: int
    keep_first: bool


class SettingsIntegers(NamedTuple):
    """Mirrors the end of `LrnSettings` in lrn/kernels.cu."""

    before: int
    after: int
    keep_first: bool
    thread_channels: int


class LrnIntegers(NamedTuple):
    """Mirrors the end of `LrnForwardArgs` and `LrnBackwardArgs` in lrn/kernels.cu."""

    settings: SettingsIntegers
    tiling: PixelTiling


def forward(x: Buffer, y: Buffer, window: WindowShape, gpu: Gpu) -> Launch:
    kernel = instantiate(_FILE, "lrn_forward", x.dtype, y.dtype)
    return _plan(kernel, inputs=(x,), output=y, window=window, gpu=gpu)


def backward(grad_output: Buffer, x: Buffer, grad_input: Buffer, window: WindowShape, gpu: Gpu) -> Launch:
    kernel = instantiate(_FILE, "lrn_backward", grad_input.dtype, grad_output.dtype)
    return _plan(kernel, inputs=(grad_output, x), output=grad_input, window=window, gpu=gpu)


def _plan(
    kernel: Kernel, inputs: tuple[Buffer, ...], output: Buffer, window: WindowShape, gpu: Gpu
) -> Launch:
    plan = plan_per_pixel(
        inputs,
        output,
        gpu,
        min_thread_channels=_MIN_THREAD_CHANNELS,
        max_thread_channels=_MAX_THREAD_CHANNELS,
    )
    x, team_size = inputs[-1], plan.tiling.team_size
    thread_channels = cdiv(plan.tiling.channels, team_size)
    # In a channels_last tile, ranges of a whole number of vectors would make a team's threads conflict in the
    # banks of shared memory. Ranges that are one bank longer avoid that.
    if plan.any_channels_last and team_size > 1 and thread_channels * x.itemsize % VECTOR_BYTES == 0:
        thread_channels += cdiv(_BANK_BYTES, x.itemsize)
    return Launch.of(
        kernel,
        grid=plan.grid,
        block=plan.block,
        shared_bytes=plan.shared_bytes,
        integers=LrnIntegers(SettingsIntegers(*window, thread_channels), plan.tiling),
    )
