"""Local response normalisation's plans and launches."""

from types import ModuleType

import torch
from torch import Tensor

from .. import device
from ..device import Device, Launch
from ..planning import (
    CHANNELS,
    Access,
    Image,
    Shape,
    cached,
    cdiv,
    channel_block,
    is_wide,
    make_tile,
    opaque,
    power_of_two,
    span,
)
from . import long_windows, runs, walk
from .formulas import Window

# The longest windows, less their centre, that each kernel holds without spilling registers.
_WALK_REACH = 6
_RUNS_REACH = 16
# A walk over part of the channels reloads its window, so it covers this many windows where it can.
_WALK_WINDOWS = 6


def _walk_tile(vector: int, itemsize: int) -> tuple[int, int, int]:
    """Return channels per turn, pixels and warps. A thread has 32 to 64 bytes of a tensor in flight."""
    per_thread = min(vector, 16 // itemsize)
    return (4 if per_thread > 2 else 8), 128 * max(per_thread, 4 // itemsize, 1), 4


def _plan_tile(
    x: Image, accesses: list[Access], reach: int, all_channels: bool, itemsize: int, gpu: Device
) -> tuple[ModuleType, int, int, int]:
    """Return the kernels, and their tile's channels, pixels and warps."""
    # Programs that own all channels can only fill the GPU by taking fewer pixels each.
    most_pixels = max(1, x.pixels // gpu.processors) if all_channels else x.pixels * 2**20
    large = x.channels * x.pixels * itemsize >= gpu.large_bytes
    if reach <= _WALK_REACH and all(access.unit != CHANNELS for access in accesses):
        block, pixels, warps = _walk_tile(max(access.vector for access in accesses), itemsize)
        while pixels > max(most_pixels, 32):
            pixels, warps = pixels // 2, max(warps // 2, 1)
        if pixels <= most_pixels or not large:
            return walk, block, pixels, warps

    elements = 2048 if reach > _WALK_REACH or itemsize > 2 else 4096
    block = max(channel_block(x.channels), runs.RUN.value)
    while large and elements // block > most_pixels and block < min(elements, power_of_two(x.channels)):
        block *= 2
    return (runs if reach <= _RUNS_REACH else long_windows), block, elements // block, 8


@cached
def _plan(
    shape: Shape, strides: tuple[Shape, ...], window: Window, backward: bool, itemsize: int, gpu: Device
) -> Launch:
    images = [Image.of(shape, each) for each in strides]
    accesses = [image.access for image in images]
    x, reach = images[-1], window.before + window.after
    all_channels = backward and (window.keep_first or reach > _RUNS_REACH)
    kernels, block, pixels, warps = _plan_tile(x, accesses, reach, all_channels, itemsize, gpu)

    pixel_blocks, channel_blocks = cdiv(x.pixels, pixels), cdiv(x.channels, block)
    fewest = cdiv(_WALK_WINDOWS * reach, block) if kernels is walk else 1
    fewest = max(1, min(fewest, pixel_blocks * channel_blocks // gpu.processors))
    steps = channel_blocks if all_channels else span(channel_blocks, pixel_blocks, gpu, at_least=fewest)
    tile = make_tile(block, pixels, accesses, is_wide(*(image.reach for image in images)))
    leading: tuple[Shape, ...] = ()
    if kernels is long_windows:
        leading, window = (opaque(window.before, window.after),), window._replace(before=0, after=0)
    sizes = opaque(x.channels, x.pixels, x.plane, steps)
    arguments = (*leading, sizes, *(image.strides for image in images), tile, window, *accesses)
    kernel = kernels.backward_kernel if backward else kernels.forward_kernel
    return Launch(kernel, pixel_blocks * cdiv(channel_blocks, steps), warps, arguments)


def lrn_forward(
    x: Tensor, y: Tensor, before: int, after: int, keep_first: bool, coefficient: float, beta: float, k: float
) -> None:
    index = x.get_device()
    window = Window(before, after, keep_first, beta == 0.75)
    plan = _plan(x.shape, (x.stride(), y.stride()), window, False, x.itemsize, device.describe(index))
    device.launch(plan, index, x, y, coefficient, beta, k)


def lrn_backward(
    grad_output: Tensor,
    x: Tensor,
    grad_input: Tensor,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
) -> None:
    index = x.get_device()
    window = Window(before, after, keep_first, beta == 0.75)
    strides = grad_output.stride(), x.stride(), grad_input.stride()
    plan = _plan(x.shape, strides, window, True, x.itemsize, device.describe(index))
    tensors: tuple[Tensor, ...] = grad_output, x, grad_input
    if plan.kernel is long_windows.backward_kernel:
        tensors += (torch.empty_like(grad_input, dtype=torch.promote_types(x.dtype, torch.float32)),)
    device.launch(plan, index, *tensors, coefficient, beta, k)
