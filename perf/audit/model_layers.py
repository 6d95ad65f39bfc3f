"""Every batch norm of the benchmark's models, at each of its batch sizes, as workloads."""

from collections.abc import Iterator

import torch

import gpu_nn2d

from ..bench.models import BATCH, MODELS, SMALL_BATCHES
from ..emulator import models
from ..workloads import Workload

PREFIX = "model_bn_"  # of their names
BATCHES = tuple(sorted((*SMALL_BATCHES, BATCH[0])))


def load() -> list[Workload]:
    """Return each distinct one, fused as `fuse` does, under a name like `model_bn_32x64x56x56_add_relu`."""
    calls = sorted({call for name in MODELS for call in _calls(name)})
    return [_workload((images, *shape), fused) for images in BATCHES for shape, fused in calls]


def _calls(name: str) -> Iterator[tuple[tuple[int, ...], tuple[str, ...]]]:
    """Yield each batch norm's shape for one image, and what is fused with it."""
    model = gpu_nn2d.fuse(models.allocating(name, torch.contiguous_format, "meta"))
    for row in gpu_nn2d.explain(model, torch.empty(BATCH, device="meta")):
        if "BatchNorm" in row.kind:
            yield row.shape[1:], row.fused


def _workload(shape: tuple[int, ...], fused: tuple[str, ...]) -> Workload:
    return Workload(
        id=PREFIX + "_".join(("x".join(map(str, shape)), *fused)),
        layer="BatchNorm2d",
        shape=shape,
        args={"num_features": shape[1]},
        training=True,
        activation=next((step for step in fused if step != "add"), None),
        residual="add" in fused,
    )
