"""CycleGAN's generator for 256x256 images: nine residual blocks between two halvings and two doublings."""

from torch import Tensor, nn

_WIDTHS = (64, 128, 256)
_BLOCKS = 9


def _mirrored_conv(inputs: int, outputs: int, size: int) -> list[nn.Module]:
    return [nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size)]


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, inplace: bool) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_mirrored_conv(channels, channels, 3),
            nn.InstanceNorm2d(channels),
            nn.ReLU(inplace),
            *_mirrored_conv(channels, channels, 3),
            nn.InstanceNorm2d(channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = x + self.branch(x)
        return y


def generator(inplace: bool = True) -> nn.Sequential:
    """Return the generator. Its ReLUs work in place, as the published model's do, unless `inplace` is off."""

    def norm_and_relu(channels: int) -> list[nn.Module]:
        return [nn.InstanceNorm2d(channels), nn.ReLU(inplace)]

    layers = [*_mirrored_conv(3, _WIDTHS[0], 7), *norm_and_relu(_WIDTHS[0])]
    for width in _WIDTHS[1:]:
        layers += nn.Conv2d(width // 2, width, 3, stride=2, padding=1), *norm_and_relu(width)
    layers += (_ResidualBlock(_WIDTHS[-1], inplace) for _ in range(_BLOCKS))
    for width in _WIDTHS[-2::-1]:
        doubling = nn.ConvTranspose2d(2 * width, width, 3, stride=2, padding=1, output_padding=1)
        layers += doubling, *norm_and_relu(width)
    return nn.Sequential(*layers, *_mirrored_conv(_WIDTHS[0], 3, 7), nn.Tanh())
