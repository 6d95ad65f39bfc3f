"""Builds the model of a name on the meta device, with no download, and says which part of it is counted.

resnet50                                any name in torchvision.models
timm/resnet50:drop_path_rate=0.05       any name in timm. Arguments follow a colon, with commas between
hf/detr                                 any object detector's `model_type` in Hugging Face's transformers
loss/fcn_resnet50                       a segmenter of torchvision's, with its cross-entropy loss
vae, cyclegan, yolo                     any name in `perf.networks`
"""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from ..common.errors import UsageError
from ..networks import NETWORKS

# One GPU's batch, as these models are usually trained.
_CLASSIFIER_BATCH = 128
_DETECTOR_SHAPE = (2, 3, 800, 1216)
_REAL_TIME_DETECTOR_SHAPE = (16, 3, 640, 640)
_SEGMENTER_SHAPE = (8, 3, 513, 513)
_VIDEO_SHAPE = (16, 3, 16, 112, 112)

WHOLE = "the whole model"


class Subject(NamedTuple):
    """What is counted."""

    model: nn.Module  # takes a batch of images, and returns the tensors that a loss would be made from
    shape: tuple[int, ...]
    part: str = WHOLE


class _DensePart(nn.Module):
    """A torchvision detector up to its scores for every anchor. What follows depends on their values."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> Any:
        return self.head(list(self.backbone(images).values()))


class _Predictions(nn.Module):
    """A Hugging Face detector's scores and boxes. Its output also holds tensors that no loss reads."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self.detector(images)
        return output.logits, output.pred_boxes


class _WithLoss(nn.Module):
    """A torchvision segmenter and the loss of each of its heads, with a label at each pixel."""

    def __init__(self, segmenter: nn.Module) -> None:
        super().__init__()
        self.segmenter, self.loss = segmenter, nn.CrossEntropyLoss(ignore_index=255)

    def forward(self, images: Tensor) -> list[Tensor]:
        labels = images.new_empty(images[:, 0].shape, dtype=torch.int64)
        return [self.loss(logits, labels) for logits in self.segmenter(images).values()]


def _from_torchvision(name: str, **arguments: Any) -> Subject:
    from torchvision import models

    # Only with a pretrained backbone does a detector get frozen norms and frozen first stages. So the model
    # is built as if the weights had been downloaded and loaded.
    with (
        mock.patch.object(models.WeightsEnum, "get_state_dict"),
        mock.patch.object(nn.Module, "load_state_dict"),
    ):
        model = models.get_model(name, **arguments)
    if name in models.list_models(models.detection):
        if hasattr(model, "rpn"):
            part = (
                "backbone, feature pyramid and proposal head; not the proposals or the heads that take them"
            )
            return Subject(_DensePart(model.backbone, model.rpn.head), _DETECTOR_SHAPE, part)
        part = "backbone with any feature pyramid, and heads; not the matching of anchors"
        return Subject(_DensePart(model.backbone, model.head), _DETECTOR_SHAPE, part)
    if name in models.list_models(models.segmentation):
        return Subject(model, _SEGMENTER_SHAPE)
    if name in models.list_models(models.video):
        return Subject(model, _VIDEO_SHAPE)
    (size,) = models.get_model_weights(name).DEFAULT.transforms().crop_size
    return Subject(model, (_CLASSIFIER_BATCH, 3, size, size))


def _from_timm(name: str, **arguments: Any) -> Subject:
    import timm

    model = timm.create_model(name, **arguments)
    return Subject(model, (_CLASSIFIER_BATCH, *model.pretrained_cfg["input_size"]))


def _from_hugging_face(name: str, **arguments: Any) -> Subject:
    from transformers import AutoConfig, AutoModelForObjectDetection

    detector = AutoModelForObjectDetection.from_config(AutoConfig.for_model(name, **arguments))
    shape = _REAL_TIME_DETECTOR_SHAPE if name.startswith(("rt_detr", "d_fine")) else _DETECTOR_SHAPE
    part = "up to the last decoder layer's scores and boxes; not the matching, nor what needs labels"
    return Subject(_Predictions(detector), shape, part)


def _from_here_or_torchvision(name: str, **arguments: Any) -> Subject:
    if name in NETWORKS:
        return Subject(NETWORKS[name].build(**arguments), NETWORKS[name].shape)
    return _from_torchvision(name, **arguments)


def _with_loss(name: str, **arguments: Any) -> Subject:
    from torchvision import models

    if name not in models.list_models(models.segmentation):
        raise ValueError(f"{name} is not one of torchvision's segmenters")
    segmenter, shape, _ = _from_torchvision(name, **arguments)
    return Subject(_WithLoss(segmenter), shape)


_LIBRARIES: dict[str, Callable[..., Subject]] = {
    "": _from_here_or_torchvision,
    "timm": _from_timm,
    "hf": _from_hugging_face,
    "loss": _with_loss,
}


def _arguments(text: str) -> dict[str, Any]:
    try:
        pairs = (argument.split("=") for argument in text.split(",") if argument)
        return {name: ast.literal_eval(value) for name, value in pairs}
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{text!r} is no list of arguments such as 'drop_path_rate=0.1'") from error


def build(full_name: str) -> Subject:
    path, _, argument_text = full_name.partition(":")
    library, _, name = path.rpartition("/")
    if library not in _LIBRARIES:
        raise UsageError(f"{full_name!r} names no library; a name may start with 'timm/', 'hf/' or 'loss/'")
    builder, arguments = _LIBRARIES[library], _arguments(argument_text)
    try:
        try:
            with torch.device("meta"):
                subject = builder(name, **arguments)
        except (
            NotImplementedError,
            RuntimeError,
        ):  # Some models, such as RegNet, compute their widths in torch.
            subject = builder(name, **arguments)
    except ModuleNotFoundError as error:
        raise UsageError(f"{full_name} needs {error.name}: pip install {error.name}") from error
    except (RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"cannot build {full_name}: {str(error).partition('. ')[0]}") from error
    subject.model.to("meta")
    return subject
