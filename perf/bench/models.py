"""A whole training step as a benchmark case."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpu_nn2d

from ..workloads import DTYPES, LAYOUTS
from . import verify
from .clock import Rehearsal
from .measure import Contender, Samples

MODELS = ("resnet50", "mobilenet_v3_large", "efficientnet_b0")
CONTENDERS = ("eager", "converted", "fused", "compile")
BATCH, REHEARSAL_BATCH = (128, 3, 224, 224), (8, 3, 64, 64)

_STEPS = 3  # in a row, so that the host can run ahead of the GPU as it does in training
_LOSS_TOLERANCE = 0.05  # The contenders round differently and draw different dropout masks.


def build_model(name: str) -> nn.Module:
    import torchvision

    torch.manual_seed(0)
    return torchvision.models.get_model(name, weights=None)


@dataclass
class ModelCase:
    model: str
    dtype: str
    shape: tuple[int, ...]
    layout = "nhwc"
    kind = "model"

    def names(self) -> list[str]:
        return list(CONTENDERS)

    def columns(self) -> dict[str, Any]:
        return {"workload": self.model, "group": "model", "shape": "x".join(map(str, self.shape))}

    def floors(self, name: str) -> dict[str, int | None]:
        return {"step": None}

    def build(self, names: Sequence[str], clock: Rehearsal) -> tuple[list[Contender], Samples]:
        layout = LAYOUTS[self.layout]
        stock = build_model(self.model).to(clock.device, memory_format=layout)  # type: ignore[call-overload]
        images = torch.randn(self.shape, device=clock.device).contiguous(memory_format=layout)
        labels = torch.arange(self.shape[0], device=clock.device)
        with torch.no_grad():
            expected = self._loss(stock, images, labels)

        def check(results: list[Tensor]) -> None:
            verify.compare(results, [expected], _LOSS_TOLERANCE)

        contenders = [
            Contender(name, self._step(copy.deepcopy(stock), name, clock), check, directions=("step",))
            for name in names
        ]
        return contenders, Samples([(images, labels)] * _STEPS)

    def _loss(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        half = self.dtype != "float32"
        # Autocast's cache of cast weights cannot be captured in a graph.
        with torch.autocast(
            images.device.type, DTYPES[self.dtype] if half else None, half, cache_enabled=False
        ):
            return F.cross_entropy(model(images).float(), labels)

    def _step(self, model: nn.Module, name: str, clock: Rehearsal) -> Callable[[Tensor, Tensor], Tensor]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
        forward: Callable[[Tensor], Tensor] = model
        if name == "compile":
            forward = torch.compile(model, backend=clock.compiler, dynamic=False)
        elif name != "eager":
            (gpu_nn2d.fuse if name == "fused" else gpu_nn2d.convert)(model)

        def step(images: Tensor, labels: Tensor) -> Tensor:
            loss = self._loss(forward, images, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step
