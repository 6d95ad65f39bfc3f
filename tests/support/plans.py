"""Finds the launches of a call without running them. On meta tensors, that shows its plans at any size."""

import torch

from perf.emulator import launches


def meta_image(shape, dtype, layout):
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout).requires_grad_()


def passes(backend, function, gpu=None):
    """Call `function`, and return the launches of its forward pass and those of a backward pass."""
    with launches.collecting(backend, gpu) as found:
        y = function()
        count = len(found)
        y.backward(torch.empty_like(y))
    return found[:count], found[count:]


def step(backend, function, gpu=None):
    """As `passes`, in one list."""
    forward, backward = passes(backend, function, gpu)
    return forward + backward
