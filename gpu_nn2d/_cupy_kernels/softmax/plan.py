"""Plans softmax. Each pass is one launch, whose tiles `common/per_pixel_plan.py` chooses."""

from ..._gpu import Gpu
from ..._schedule import Buffer
from ..common.per_pixel_plan import plan_per_pixel
from ..planning import Launch
from ..source import Kernel, instantiate

_FILE = "softmax/kernels.cu"
MIN_THREAD_CHANNELS = 4  # With fewer, the team's shuffles outweigh a thread's own work.
MAX_THREAD_CHANNELS = 40  # MAX_REGISTER_CHANNELS in exponentials.cuh


def forward(x: Buffer, y: Buffer, gpu: Gpu) -> Launch:
    kernel = instantiate(_FILE, "softmax_forward", x.dtype, y.dtype)
    return _plan(kernel, inputs=(x,), output=y, gpu=gpu)


def backward(grad_output: Buffer, y: Buffer, grad_input: Buffer, gpu: Gpu) -> Launch:
    kernel = instantiate(_FILE, "softmax_backward", grad_input.dtype, grad_output.dtype)
    return _plan(kernel, inputs=(grad_output, y), output=grad_input, gpu=gpu)


def _plan(kernel: Kernel, inputs: tuple[Buffer, ...], output: Buffer, gpu: Gpu) -> Launch:
    plan = plan_per_pixel(
        inputs,
        output,
        gpu,
        min_thread_channels=MIN_THREAD_CHANNELS,
        max_thread_channels=MAX_THREAD_CHANNELS,
    )
    return Launch.of(
        kernel, grid=plan.grid, block=plan.block, shared_bytes=plan.shared_bytes, integers=plan.tiling
    )
