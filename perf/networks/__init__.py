"""The whole models that torchvision, timm and transformers do not build by name. Each takes only images."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from . import cyclegan, diffusion, nnunet, unet, yolo


class Network(NamedTuple):
    build: Callable[..., nn.Module]
    shape: tuple[int, ...]  # of one GPU's batch, as the model is usually trained
    library: str = "torch"  # the package that it needs


NETWORKS = {
    "yolo": Network(yolo.Yolo, (16, 3, 640, 640)),
    "unet": Network(unet.UNet, (8, 3, 512, 512)),
    "nnunet": Network(nnunet.NnUNet, (12, 1, 512, 512)),
    "cyclegan": Network(cyclegan.generator, (1, 3, 256, 256)),
    "vae": Network(diffusion.Vae, (8, 3, 256, 256), "diffusers"),
    "ddpm": Network(diffusion.DdpmUNet, (8, 3, 256, 256), "diffusers"),
}

# The image-to-image models whose steps are timed: one with instance norms, and one with group norms if
# diffusers is installed.
GENERATORS = tuple(name for name in ("cyclegan", "vae") if importlib.util.find_spec(NETWORKS[name].library))
