"""The 2D nnU-Net for 512x512 patches, with the layers of MONAI's DynUNet and no deep supervision."""

import itertools

import torch
from torch import Tensor, nn

_WIDTHS = (32, 64, 128, 256, 512, 512, 512, 512)


def _stage(inputs: int, outputs: int, inplace: bool, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels, step in (inputs, stride), (outputs, 1):
        conv = nn.Conv2d(channels, outputs, 3, step, padding=1, bias=False)
        layers += conv, nn.InstanceNorm2d(outputs, affine=True), nn.LeakyReLU(inplace=inplace)
    return nn.Sequential(*layers)


class NnUNet(nn.Module):
    """Its leaky ReLUs work in place, as the published model's do, unless `inplace` is off."""

    def __init__(self, classes: int = 3, inplace: bool = True) -> None:
        super().__init__()
        steps = list(itertools.pairwise(_WIDTHS))
        self.stem = _stage(1, _WIDTHS[0], inplace)
        self.down = nn.ModuleList(_stage(narrow, wide, inplace, stride=2) for narrow, wide in steps)
        steps.reverse()
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2, bias=False) for narrow, wide in steps)
        self.merge = nn.ModuleList(_stage(2 * narrow, narrow, inplace) for narrow, _ in steps)
        self.head = nn.Conv2d(_WIDTHS[0], classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        *skips, x = itertools.accumulate(self.down, lambda x, stage: stage(x), initial=self.stem(images))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        scores: Tensor = self.head(x)
        return scores
