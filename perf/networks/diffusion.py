"""Two models of diffusers, built from their published configurations. Nothing is downloaded."""

from typing import Any

import torch
from torch import Tensor, nn


class Vae(nn.Module):
    """Stable Diffusion's autoencoder. It encodes images, and decodes the mean of their latents."""

    def __init__(self, widths: tuple[int, ...] = (128, 256, 512, 512)) -> None:
        from diffusers import AutoencoderKL

        super().__init__()
        self.autoencoder: Any = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * len(widths),
            up_block_types=("UpDecoderBlock2D",) * len(widths),
            block_out_channels=widths,
            layers_per_block=2,
        )

    def forward(self, images: Tensor) -> Tensor:
        decoded: Tensor = self.autoencoder(images).sample
        return decoded


class DdpmUNet(nn.Module):
    """DDPM's U-Net for 256x256 images, which has attention at 16x16. It predicts the noise in its input."""

    def __init__(self) -> None:
        from diffusers import UNet2DModel

        super().__init__()
        self.unet: Any = UNet2DModel(
            down_block_types=(*["DownBlock2D"] * 4, "AttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "AttnUpBlock2D", *["UpBlock2D"] * 4),
            block_out_channels=(128, 128, 256, 256, 512, 512),
            attention_head_dim=None,  # one head
            downsample_padding=0,
            norm_eps=1e-6,
        )

    def forward(self, images: Tensor) -> Tensor:
        timesteps = torch.arange(len(images), device=images.device)
        noise: Tensor = self.unet(images, timesteps).sample
        return noise
