"""Every batch norm of the benchmark's models, at each of the benchmark's batch sizes, as a workload."""

from collections.abc import Iterator

import torch

import gpu_nn2d

from ..bench.models import BATCH, MODELS, SMALL_BATCHES
from ..emulator import models
from ..workloads import Workload

PREFIX = "model_bn_"  # of these workloads' names
BATCHES = tuple(sorted((*SMALL_BATCHES, BATCH[0])))

# The names that `explain` gives to the fused steps, other than activations.
_EXCITE, _SCALE, _ADD, _POOL = _STEPS = "squeeze_excite", "scale", "add", "max_pool"
_STEM_POOL = {"kernel_size": 3, "stride": 2, "padding": 1}  # ResNet's, which is the only one in these models
_DROP_PATH = 0.1  # No launch depends on the probability.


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
    activation = next((step for step in fused if step not in _STEPS), None)
    return Workload(
        id=PREFIX + "_".join(("x".join(map(str, shape)), *fused)),
        layer="BatchNorm2d",
        shape=shape,
        args={"num_features": shape[1]},
        training=True,
        activation=activation,
        residual=_ADD in fused,
        activation_first=activation is not None and fused[-1] not in (activation, _POOL),
        excite=_EXCITE in fused,
        drop_path=_DROP_PATH if _SCALE in fused else 0.0,
        pool=_STEM_POOL if _POOL in fused else None,
    )
