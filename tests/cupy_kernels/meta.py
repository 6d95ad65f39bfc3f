"""Walks the launchers on meta tensors, which shows their plans at any size."""

import json
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import gpu_nn2d
import perf
from gpu_nn2d import _cupy_kernels
from gpu_nn2d._backends import choice
from gpu_nn2d._cupy_kernels import runtime
from gpu_nn2d._cupy_kernels.plan import H100, Launch

WORKLOADS = json.loads((Path(perf.__file__).parent / "workloads.json").read_text())


class Planned(NamedTuple):
    plan: Launch
    tensors: tuple
    scalars: tuple

    @property
    def bytes(self):
        """Each tensor that a launch is given counts once."""
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)


def walk(function, device=H100):
    """Call `function`, and return the launches of its forward pass and those of a backward pass."""
    launches = []

    def launch(_, plan, tensors, scalars=()):
        launches.append(Planned(plan, tensors, scalars))

    with (
        mock.patch.multiple(runtime, launch=launch, describe=lambda _: device),
        mock.patch.object(choice, "resolve", lambda *_: choice.Backend("cupy", _cupy_kernels)),
    ):
        y = function()
        count = len(launches)
        y.backward(torch.empty_like(y))
    return launches[:count], launches[count:]


def image(shape, dtype, layout):
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout).requires_grad_()


def walk_workload(workload, dtype, layout, device=H100):
    x = image(workload["shape"], dtype, layout)
    layer = getattr(gpu_nn2d, workload["layer"])(**workload["args"]).to("meta")
    if workload["layer"] != "BatchNorm2d":
        return walk(lambda: layer(x), device)
    layer.train(workload["training"])
    residual = image(x.shape, dtype, layout) if workload["residual"] else None
    return walk(lambda: layer(x, residual, workload["activation"]), device)
