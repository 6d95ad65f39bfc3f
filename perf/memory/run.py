"""Counts the bytes that a training step keeps for backward, in a stock model and in a fused one.

What autograd keeps depends only on shapes. So no GPU is needed: the models run on meta tensors, and Triton's
launches are dropped.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import gpu_nn2d

from ..emulator.launches import collecting
from . import records
from .records import SavedMemory

MODELS = ("resnet50", "densenet121", "mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0")
SHAPE = (32, 3, 224, 224)
_SHAPE_TEXT = "x".join(map(str, SHAPE))


def saved_bytes(model: nn.Module, x: Tensor) -> int:
    """Return the size of the distinct storages that autograd saves, other than the model's own."""
    storages = {}

    def note_saved(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage

    with torch.autograd.graph.saved_tensors_hooks(note_saved, lambda _: x):
        model(x)
    for tensor in (*model.parameters(), *model.buffers()):
        storages.pop(id(tensor.untyped_storage()), None)
    return sum(storage.nbytes() for storage in storages.values())


def measure(name: str) -> SavedMemory:
    """Count what the torchvision model of this name keeps."""
    import torchvision

    model, x = torchvision.models.get_model(name).to("meta"), torch.empty(SHAPE, device="meta")
    stock_bytes = saved_bytes(model, x)
    with collecting("triton"):
        fused_bytes = saved_bytes(gpu_nn2d.fuse(model), x)
    return SavedMemory(
        name, shape=_SHAPE_TEXT, dtype="float32", stock_bytes=stock_bytes, fused_bytes=fused_bytes
    )


def command(names: Sequence[str], folder: Path, update: bool) -> None:
    """Print a line for each model. With `update`, also store the figures in `folder`."""
    path = folder / records.FILE_NAME
    by_model = {row.model: row for row in records.read(path)} if update and path.exists() else {}
    print(f"float32 input of {_SHAPE_TEXT}")
    print(f"{'model':20}{'stock MB':>10}{'fused MB':>10}{'change':>8}")
    for name in names or MODELS:
        row = by_model[name] = measure(name)
        print(f"{name:20}{row.stock_bytes / 1e6:10.0f}{row.fused_bytes / 1e6:10.0f}{row.change:+8.1%}")
    if update:
        records.write(path, by_model.values())
        print(f"\nWrote {path}")
