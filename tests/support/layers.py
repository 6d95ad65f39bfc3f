"""One instance of each layer, for the tests of what all layers share."""

import torch
from torch import nn

import gpu_nn2d

SHAPE = (2, 8, 5, 6)

ARGUMENTS = {
    "BatchNorm2d": (SHAPE[1],),
    "CrossMapLRN2d": (3, 0.8, 0.75, 1.5),
    "LocalResponseNorm": (4, 0.8, 0.6, 1.5),
    "Softmax2d": (),
    "ReplicationPad2d": ((1, 2, -1, 3),),
    "AdaptiveAvgPool2d": ((3, 4),),
    "ReflectionPad2d": ((1, 3, 0, 2),),
    "GroupNorm": (2, SHAPE[1]),
    "InstanceNorm2d": (SHAPE[1],),
}
NAMES = tuple(ARGUMENTS)
# Stock CrossMapLRN2d has a wrong gradient and supports no transform.
SOUND_IN_STOCK = tuple(name for name in NAMES if name != "CrossMapLRN2d")
# The layers whose stock form gives NCHW, and those whose stock form gives float32 under autocast.
KEEP_LAYOUT = (
    "CrossMapLRN2d",
    "GroupNorm",
    "InstanceNorm2d",
    "ReflectionPad2d",
    "ReplicationPad2d",
    "Softmax2d",
)
KEEP_DTYPE = ("GroupNorm", "LocalResponseNorm", "Softmax2d")


def backward_launches(name):
    """At SHAPE. A second launch adds up the images' parts of the gradients of group norm's parameters."""
    return 2 if name == "GroupNorm" else 1


def ours(name, device="cpu", dtype=torch.float32):
    return getattr(gpu_nn2d, name)(*ARGUMENTS[name]).to(device, dtype)


def stock(name, device="cpu", dtype=torch.float32):
    return getattr(nn, name)(*ARGUMENTS[name]).to(device, dtype)
