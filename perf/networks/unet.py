"""U-Net as it is trained today: with padded convolutions, and a batch norm after each of them."""

import itertools

import torch
from torch import Tensor, nn

_WIDTHS = (64, 128, 256, 512, 1024)


def _double_conv(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in inputs, outputs:
        conv = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, classes: int = 2) -> None:
        super().__init__()
        steps = list(itertools.pairwise(_WIDTHS))
        self.stem = _double_conv(3, _WIDTHS[0])
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), _double_conv(*step)) for step in steps)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, stride=2) for narrow, wide in steps[::-1])
        self.merge = nn.ModuleList(_double_conv(wide, narrow) for narrow, wide in steps[::-1])
        self.head = nn.Conv2d(_WIDTHS[0], classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.stem(images), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        scores: Tensor = self.head(x)
        return scores
