"""A detector with the layers of YOLOv8s: a cross-stage backbone, a path-aggregation neck and split heads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BOX_BINS = 64  # A box's four sides are each a distribution over 16 distances.


class _Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs, eps=1e-3, momentum=0.03)
        self.activation = nn.SiLU(inplace=True)

    def forward(self, x: Tensor) -> Any:
        return self.activation(self.norm(self.conv(x)))


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, has_skip: bool) -> None:
        super().__init__()
        self.first, self.second = _Conv(channels, channels, 3), _Conv(channels, channels, 3)
        self.has_skip = has_skip

    def forward(self, x: Tensor) -> Any:
        return x + self.second(self.first(x)) if self.has_skip else self.second(self.first(x))


class _CrossStage(nn.Module):
    """Sends half of the channels through a chain of bottlenecks, and joins the results of all its links."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, has_skips: bool = False) -> None:
        super().__init__()
        half = outputs // 2
        self.split, self.join = _Conv(inputs, outputs), _Conv((2 + depth) * half, outputs)
        self.chain = nn.ModuleList(_Bottleneck(half, has_skips) for _ in range(depth))

    def forward(self, x: Tensor) -> Any:
        parts = list(self.split(x).chunk(2, 1))
        for bottleneck in self.chain:
            parts.append(bottleneck(parts[-1]))
        return self.join(torch.cat(parts, 1))


class _PyramidPool(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.narrow, self.join = _Conv(channels, channels // 2), _Conv(2 * channels, channels)
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)

    def forward(self, x: Tensor) -> Any:
        parts = [self.narrow(x)]
        for _ in range(3):
            parts.append(self.pool(parts[-1]))
        return self.join(torch.cat(parts, 1))


def _stage(outputs: int, depth: int) -> nn.Sequential:
    halve = _Conv(outputs // 2, outputs, 3, stride=2)
    return nn.Sequential(halve, _CrossStage(outputs, outputs, depth, has_skips=True))


def _head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(_Conv(inputs, hidden, 3), _Conv(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1))


class Yolo(nn.Module):
    """The numbers in its names are strides: `x8` has an eighth of the image's height and width."""

    def __init__(self, classes: int = 80) -> None:
        super().__init__()
        self.to8 = nn.Sequential(_Conv(3, 32, 3, stride=2), _stage(64, depth=1), _stage(128, depth=2))
        self.to16 = _stage(256, depth=2)
        self.to32 = nn.Sequential(_stage(512, depth=1), _PyramidPool(512))
        self.up16, self.up8 = _CrossStage(512 + 256, 256), _CrossStage(256 + 128, 128)
        self.halve8, self.halve16 = _Conv(128, 128, 3, stride=2), _Conv(256, 256, 3, stride=2)
        self.down16, self.down32 = _CrossStage(128 + 256, 256), _CrossStage(256 + 512, 512)
        self.boxes = nn.ModuleList(_head(channels, 64, _BOX_BINS) for channels in (128, 256, 512))
        self.classes = nn.ModuleList(_head(channels, 128, classes) for channels in (128, 256, 512))

    def forward(self, images: Tensor) -> list[Tensor]:
        x8 = self.to8(images)
        x16 = self.to16(x8)
        x32 = self.to32(x16)
        x16 = self.up16(torch.cat([F.interpolate(x32, scale_factor=2), x16], 1))
        x8 = self.up8(torch.cat([F.interpolate(x16, scale_factor=2), x8], 1))
        x16 = self.down16(torch.cat([self.halve8(x8), x16], 1))
        x32 = self.down32(torch.cat([self.halve16(x16), x32], 1))
        levels = zip((x8, x16, x32), self.boxes, self.classes, strict=True)
        return [torch.cat([boxes(x), classes(x)], 1) for x, boxes, classes in levels]
