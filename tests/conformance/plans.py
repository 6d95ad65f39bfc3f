"""Triton's launches for a forward and a backward pass, found without running them."""

import torch

from tests.triton_kernels.plans import planning_only


def triton_launches(function):
    with planning_only() as launches:
        y = function()
        y.backward(torch.empty_like(y))
    return launches
