"""A whole training step as a benchmark case."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpu_nn2d

from ..networks import GENERATORS, NETWORKS
from ..workloads import DTYPES, LAYOUTS
from . import verify
from .clock import Clock, Work
from .measure import Contender, InputPool

MODELS = ("resnet50", "mobilenet_v3_large", "efficientnet_b0")
CONTENDERS = ("eager", "converted", "fused", "fused-graph", "compile", "reduce-overhead")
KEEPING = "fused-keep"  # a further contender for the generators, whose stock layers change dtype or layout
COMPILED = ("compile", "reduce-overhead")
BATCH, REHEARSAL_BATCH = (128, 3, 224, 224), (8, 3, 64, 64)
_GENERATOR_REHEARSAL_BATCH = (1, 3, 16, 16)
SMALL_BATCHES = (32, 16)  # The host's work stays the same as the batch shrinks, so these show its cost.
# Stock batch norm uses cuDNN for float16 but never for bfloat16, which alone would flatter us.
HALF_DTYPES = ("bfloat16", "float16")

# What each of our contenders does to the stock model.
_CHANGES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "converted": gpu_nn2d.convert,
    "fused": gpu_nn2d.fuse,
    "fused-graph": gpu_nn2d.fuse,
    KEEPING: functools.partial(gpu_nn2d.fuse, keep_dtype=True, keep_layout=True),
}
_STEPS = 3  # are timed in a row, so that the host can run ahead of the GPU as it does in training
_LOSS_TOLERANCE = 0.05  # The contenders round differently and draw different dropout masks.

TrainingStep = Callable[[Tensor, Tensor], Tensor]  # from images and labels to the loss


def build_model(name: str) -> nn.Module:
    import torchvision

    torch.manual_seed(0)
    return NETWORKS[name].build() if name in NETWORKS else torchvision.models.get_model(name, weights=None)


def cases(
    name: str, dtypes: Sequence[str], layouts: Sequence[str], full_size: bool
) -> list["ModelBenchCase"]:
    """Return a model's cases. A classifier has three batch sizes, and a generator both layouts."""
    if name in GENERATORS:
        shape = NETWORKS[name].shape if full_size else _GENERATOR_REHEARSAL_BATCH
        return [GeneratorBenchCase(name, dtype, shape, layout) for layout in layouts for dtype in dtypes]
    shapes = [(images, *BATCH[1:]) for images in (BATCH[0], *SMALL_BATCHES)]
    return [
        ModelBenchCase(name, dtype, shape)
        for shape in (shapes if full_size else [REHEARSAL_BATCH])
        for dtype in dtypes
        if ModelBenchCase.layout in layouts
    ]


@dataclass
class ModelBenchCase:
    """An SGD step of a torchvision classifier. `LayerBenchCase` explains the methods that the two share."""

    model: str
    dtype: str
    shape: tuple[int, ...]
    layout: str = "nhwc"
    kind = "model"

    def names(self) -> list[str]:
        return list(CONTENDERS)

    def slow_names(self) -> tuple[str, ...]:
        """Inductor takes minutes to compile a whole model."""
        return COMPILED

    def call_once(self, name: str, device: torch.device) -> None:
        """Run a step of one of our contenders, only so that its kernels are compiled."""
        model, images, labels = self._model_and_batch(device)
        self._loss(_CHANGES[name](model), images, labels).backward()

    def columns(self) -> dict[str, Any]:
        return {"workload": self.model, "group": "model", "shape": "x".join(map(str, self.shape))}

    def floors(self, name: str) -> dict[str, int | None]:
        return {"step": None}

    def _model_and_batch(self, device: torch.device) -> tuple[nn.Module, Tensor, Tensor]:
        layout = LAYOUTS[self.layout]
        model = build_model(self.model).to(device, memory_format=layout)  # type: ignore[call-overload]
        images = torch.randn(self.shape, device=device).contiguous(memory_format=layout)
        return model, images, self._labels(images)

    def _labels(self, images: Tensor) -> Tensor:
        return torch.arange(len(images), device=images.device)

    def _criterion(self, output: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(output, labels)

    def build(self, names: Sequence[str], clock: Clock) -> tuple[list[Contender], InputPool]:
        stock, images, labels = self._model_and_batch(clock.device)
        with torch.no_grad():
            expected = self._loss(stock, images, labels)

        def check(results: list[Tensor]) -> None:
            verify.compare(results, [expected], _LOSS_TOLERANCE)

        contenders = [
            Contender(
                name,
                self._step(copy.deepcopy(stock), name, clock),
                check,
                directions=("step",),
                has_graphs=name in ("fused-graph", "reduce-overhead"),
            )
            for name in names
        ]
        return contenders, InputPool([(images, labels)] * _STEPS)

    def _loss(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        half = self.dtype != "float32"
        # Autocast's cache of cast weights cannot be captured in a graph.
        with torch.autocast(
            images.device.type, DTYPES[self.dtype] if half else None, enabled=half, cache_enabled=False
        ):
            return self._criterion(model(images).float(), labels)

    def _step(self, model: nn.Module, name: str, clock: Clock) -> TrainingStep:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
        forward: Callable[[Tensor], Tensor] = model
        if name in COMPILED:
            forward = clock.compile(model, mode=None if name == "compile" else name)
        elif name in _CHANGES:
            _CHANGES[name](model)

        def step(images: Tensor, labels: Tensor) -> Tensor:
            if name == "reduce-overhead":  # Its graphs may now overwrite the last step's tensors.
                torch.compiler.cudagraph_mark_step_begin()
            loss = self._loss(forward, images, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return _GraphedStep(step, model, clock) if name == "fused-graph" else step


class GeneratorBenchCase(ModelBenchCase):
    """An SGD step of an image-to-image model, which learns to reconstruct its input."""

    def names(self) -> list[str]:
        return [*CONTENDERS, KEEPING]

    def _labels(self, images: Tensor) -> Tensor:
        return images

    def _criterion(self, output: Tensor, labels: Tensor) -> Tensor:
        return F.l1_loss(output, labels)


class _GraphedStep:
    """A whole step, optimizer included. Its first call captures a CUDA graph, and each call replays it."""

    def __init__(self, step: TrainingStep, model: nn.Module, clock: Clock) -> None:
        self._step, self._model, self._clock = step, model, clock
        self._replay: Work | None = None

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        self._replay = self._replay or self._capture(images.clone(), labels.clone())
        # A graph reads fixed addresses, so training has to copy each batch there.
        self._images.copy_(images)
        self._labels.copy_(labels)
        self._replay()
        return self._loss

    def _capture(self, images: Tensor, labels: Tensor) -> Work:
        self._images, self._labels = images, labels

        def work() -> None:
            self._loss = self._step(images, labels)

        initial = copy.deepcopy(self._model.state_dict())
        work()  # This compiles kernels and creates the optimizer's state, neither of which can be captured.
        # Undo that step, so that the first replay's loss can be compared with stock's.
        self._model.load_state_dict(initial)
        (replay,) = self._clock.capture([work])
        return replay
