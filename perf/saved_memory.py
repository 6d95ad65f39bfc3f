"""Counts the bytes that a training step keeps for backward, stock against fused.

    python -m perf.saved_memory [MODEL ...]

It needs no GPU. What is kept depends only on shapes, so the models run on meta tensors, and Triton's launches
are dropped.
"""

import argparse

import torch
from torch import Tensor, nn

import gpu_nn2d

from .emulator.launches import collecting

MODELS = ("resnet50", "densenet121", "mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0")
SHAPE = (32, 3, 224, 224)


def saved_bytes(model: nn.Module, x: Tensor) -> int:
    """Return the size of the distinct storages that autograd saves, other than the model's own."""
    storages = {}

    def pack(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: x):
        model(x)
    for tensor in (*model.parameters(), *model.buffers()):
        storages.pop(id(tensor.untyped_storage()), None)
    return sum(storage.nbytes() for storage in storages.values())


def measure(name: str) -> tuple[int, int]:
    """Return the bytes that a torchvision model keeps, stock and fused."""
    import torchvision

    model, x = torchvision.models.get_model(name).to("meta"), torch.empty(SHAPE, device="meta")
    stock = saved_bytes(model, x)
    with collecting("triton"):
        return stock, saved_bytes(gpu_nn2d.fuse(model), x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS, help="names in torchvision.models")
    names = parser.parse_args().models
    print(f"float32 input of {'x'.join(map(str, SHAPE))}")
    print(f"{'model':20}{'stock MB':>10}{'fused MB':>10}{'change':>8}")
    for name in names:
        stock, fused = measure(name)
        print(f"{name:20}{stock / 1e6:10.0f}{fused / 1e6:10.0f}{fused / stock - 1:+8.1%}")


if __name__ == "__main__":
    main()
