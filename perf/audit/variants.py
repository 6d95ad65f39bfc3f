"""Counts the kernel variants that whole training steps would compile. Nothing is compiled or computed.

Every variant costs the user a compilation at first use, so a model should need few of them, and a new image
size should seldom need more.
"""

from collections.abc import Hashable

import torch
from torch import nn

import gpu_nn2d

from ..bench.models import BATCH
from ..emulator import compilers, models
from ..emulator.cards import H100_CARD, Card
from ..emulator.launches import collecting
from ..workloads import LAYOUTS

_MODELS = {"resnet50": "ResNet-50", "densenet121": "DenseNet-121"}
# Twenty sizes, odd and even, whose planes have every alignment.
_OTHER_SIZES = range(128, 428, 15)


def _variants_of_step(model: nn.Module, size: int, backend: str, card: Card) -> set[Hashable]:
    batch_size, channels, _, _ = BATCH
    images = torch.empty((batch_size, channels, size, size), dtype=torch.bfloat16, device="meta")
    with collecting(backend, card.gpu) as launches:
        scores = model(images)
        scores.backward(torch.empty_like(scores))
    model.zero_grad()
    return set(map(compilers.variant, launches))


def count(layout: str, backend: str, card: Card = H100_CARD) -> dict[str, int]:
    """Return the number of variants in each scenario, for fused models."""
    counts = {}
    for name, title in _MODELS.items():
        model = gpu_nn2d.fuse(models.allocating(name, LAYOUTS[layout], "meta"))
        first = _variants_of_step(model, BATCH[-1], backend, card)
        counts[f"{title} step, {layout}"] = len(first)
        if name == "resnet50":
            others = set().union(*(_variants_of_step(model, size, backend, card) for size in _OTHER_SIZES))
            counts[f"{title}, added by {len(_OTHER_SIZES)} image sizes, {layout}"] = len(others - first)
    return counts
