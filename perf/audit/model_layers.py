"""Every batch norm of the benchmark's models, at each of the benchmark's batch sizes, as a workload."""

from collections.abc import Iterator

import torch

import gpu_nn2d

from ..bench.models import BATCH, MODELS, SMALL_BATCHES
from ..emulator import models
from ..workloads import Workload

PREFIX = "model_bn_"  # of these workloads' names
BATCHES = tuple(sorted((*SMALL_BATCHES, BATCH[0])))


def load() -> list[Workload]:
    """Return each distinct batch norm as `fuse` runs it, named like `model_bn_32x64x56x56_add_relu`."""
    norms = sorted({norm for name in MODELS for norm in _batch_norms(name)})
    return [_workload((images, *shape), fused) for images in BATCHES for shape, fused in norms]


def _batch_norms(name: str) -> Iterator[tuple[tuple[int, ...], tuple[str, ...]]]:
    """Yield each batch norm's shape for one image, and the names of the ops that are fused with it."""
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
        activation=next((op for op in fused if op != "add"), None),
        residual="add" in fused,
    )
