"""Calls one of a backend's functions on tensors that the test has allocated, outputs included."""

import dataclasses

import torch

from gpu_nn2d._ops.runner import runner
from gpu_nn2d._schedule import Schedule, signature_of


def run(kernels, name, *arguments, **options):
    """Tensors may be among the arguments, or in groups such as `Affine`."""
    tensors, schedule = [], Schedule(arguments[0].device)

    def planned(value):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return schedule.input(signature_of(value))
        if dataclasses.is_dataclass(value):
            return type(value)(*(planned(getattr(value, each.name)) for each in dataclasses.fields(value)))
        return value

    arguments, options = [*map(planned, arguments)], {key: planned(value) for key, value in options.items()}
    getattr(kernels, name)(schedule, *arguments, **options)
    runner(schedule, kernels)(*tensors)
