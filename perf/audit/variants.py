"""Counts the kernel variants that whole training steps would compile. Nothing is compiled or computed.

Every variant costs the user a compilation at first use, so a model should need few of them, and a new image
size should seldom need more.
"""

from collections.abc import Hashable
from contextlib import nullcontext

import torch
from torch import nn

import gpu_nn2d

from ..bench.models import BATCH
from ..common import like_cuda
from ..emulator import compilers, models
from ..emulator.cards import H100_CARD, Card
from ..emulator.launches import collecting
from ..networks import GENERATORS, NETWORKS
from ..networks.allocating import allocating
from ..workloads import LAYOUTS

_MODELS = {"resnet50": "ResNet-50", "densenet121": "DenseNet-121"}
_GENERATORS = {"vae": "VAE", "cyclegan": "CycleGAN"}
# Twenty sizes, odd and even, whose planes have every alignment.
_OTHER_SIZES = range(128, 428, 15)


def _variants_of_step(
    model: nn.Module, shape: tuple[int, ...], backend: str, card: Card, autocast: bool = False
) -> set[Hashable]:
    images = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    with collecting(backend, card.gpu) as launches:
        with like_cuda.autocast() if autocast else nullcontext():
            output = model(images)
        output.backward(torch.empty_like(output))
    model.zero_grad()
    return set(map(compilers.variant, launches))


def count(layout: str, backend: str, card: Card = H100_CARD) -> dict[str, int]:
    """Return the number of variants in each scenario, for fused models."""
    counts = {}
    for name, title in _MODELS.items():
        model = gpu_nn2d.fuse(models.allocating(name, LAYOUTS[layout], "meta"))
        first = _variants_of_step(model, BATCH, backend, card)
        counts[f"{title} step, {layout}"] = len(first)
        if name == "resnet50":
            shapes = ((*BATCH[:2], size, size) for size in _OTHER_SIZES)
            others = set().union(*(_variants_of_step(model, shape, backend, card) for shape in shapes))
            counts[f"{title}, added by {len(_OTHER_SIZES)} image sizes, {layout}"] = len(others - first)
    for name in GENERATORS:
        model = gpu_nn2d.fuse(allocating(name, LAYOUTS[layout], "meta"))
        first = _variants_of_step(model, NETWORKS[name].shape, backend, card, autocast=True)
        counts[f"{_GENERATORS[name]} step, {layout}"] = len(first)
    return counts
