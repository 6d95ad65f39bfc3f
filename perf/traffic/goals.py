"""The models that are counted by default, and the share of their bytes that `fuse` should remove."""

from typing import NamedTuple

from .records import StepTraffic


class Goal(NamedTuple):
    title: str
    share: float | None = None  # None: the model is only watched.
    keep_dtype: bool = False  # whether the share is asked of `fuse(model, keep_dtype=True)`
    layouts: tuple[str, ...] = ("nhwc",)  # in which it is counted. The share is asked of each.

    def is_missed(self, step: StepTraffic) -> bool:
        """The tables show whole tenths of a per cent, and a verdict agrees with what they show."""
        return self.share is not None and round(step.removed(self.keep_dtype), 3) < self.share


# Stock's group norm, instance norm and padding have only NCHW kernels, so these models often stay in NCHW.
_BOTH = ("nchw", "nhwc")

GOALS = {
    "resnet50": Goal("ResNet-50", 0.33),
    "timm/resnet50:drop_path_rate=0.05": Goal("ResNet-50 with drop path", 0.37),
    "timm/seresnet50:drop_path_rate=0.05": Goal("SE-ResNet-50 with drop path", 0.35),
    "efficientnet_b0": Goal("EfficientNet-B0", 0.52),
    "maskrcnn_resnet50_fpn": Goal("Mask R-CNN", 0.70, keep_dtype=True),
    "retinanet_resnet50_fpn": Goal("RetinaNet", 0.70, keep_dtype=True),
    "hf/detr": Goal("DETR", 0.70, keep_dtype=True),
    "hf/rt_detr": Goal("RT-DETR", 0.60, keep_dtype=True),
    "yolo": Goal("YOLOv8s-style"),
    "unet": Goal("U-Net"),
    "deeplabv3_resnet50": Goal("DeepLabV3"),
    "loss/deeplabv3_resnet50": Goal("DeepLabV3 with its loss"),
    "loss/lraspp_mobilenet_v3_large": Goal("LR-ASPP with its loss"),
    "vae": Goal("Stable Diffusion's VAE", 0.50, keep_dtype=True, layouts=_BOTH),
    "ddpm": Goal("DDPM's U-Net", layouts=_BOTH),
    "cyclegan": Goal("CycleGAN's generator", 0.25, layouts=_BOTH),
    # Stock's instance norm returns a view. To write to that in place costs 9X more in backward.
    "cyclegan:inplace=False": Goal("CycleGAN's generator with no in-place ReLU", layouts=("nchw",)),
    "nnunet": Goal("2D nnU-Net", layouts=_BOTH),
    "convnext_tiny": Goal("ConvNeXt-T"),
    "vit_b_16": Goal("ViT-B/16"),
}


def goal_for(name: str) -> Goal:
    return GOALS.get(name, Goal(name))


def goal_of(step: StepTraffic) -> Goal:
    return goal_for(step.model)


def label(step: StepTraffic) -> str:
    """Return the model's title, with the layout if it is counted in several."""
    goal = goal_of(step)
    return goal.title if len(goal.layouts) == 1 else f"{goal.title} in {step.layout}"
