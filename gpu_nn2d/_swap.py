"""Changes one layer's class between stock's and ours.

The object stays the same, and with it its parameters, buffers, hooks and every reference to it.
"""

from types import MethodType

import torch
import torch.nn.functional as F
from torch import nn

from ._marks import CONVERTED
from ._originals import is_original

# What each stock `forward` calls in `torch.nn.functional`. The other layers call nothing there.
_FUNCTIONS: dict[type[nn.Module], str] = {
    nn.AdaptiveAvgPool2d: "adaptive_avg_pool2d",
    nn.BatchNorm1d: "batch_norm",
    nn.BatchNorm2d: "batch_norm",
    nn.BatchNorm3d: "batch_norm",
    nn.CrossEntropyLoss: "cross_entropy",
    nn.GroupNorm: "group_norm",
    nn.InstanceNorm1d: "instance_norm",
    nn.InstanceNorm2d: "instance_norm",
    nn.InstanceNorm3d: "instance_norm",
    nn.LocalResponseNorm: "local_response_norm",
    nn.ReflectionPad2d: "pad",
    nn.ReplicationPad2d: "pad",
    nn.Softmax2d: "softmax",
    nn.SyncBatchNorm: "batch_norm",
}
_ALSO_IN_TORCH = "batch_norm", "group_norm", "instance_norm"  # Each calls `torch`'s of the same name.
_NORM_METHODS = "_check_input_dim", "_apply_instance_norm", "_handle_no_batch_input"


def replaced_code(module: nn.Module) -> str:
    """Return the name of a patched function that this stock layer runs and ours would skip, or ""."""
    cls = type(module)
    if not is_original(cls.forward, "forward", cls.__module__.partition(".")[0]):
        return f"{cls.__name__}.forward"
    for method in _NORM_METHODS if isinstance(module, nn.modules.batchnorm._NormBase) else ():
        if hasattr(cls, method) and not is_original(getattr(cls, method), method):
            return f"{cls.__name__}.{method}"
    for stock, name in _FUNCTIONS.items():
        if not isinstance(module, stock):
            continue
        if name in _ALSO_IN_TORCH and not is_original(getattr(torch, name), name):
            return f"torch.{name}"
        if not is_original(getattr(F, name), name):
            return f"torch.nn.functional.{name}"
    return ""


def swap_class(module: nn.Module, ours: type[nn.Module]) -> None:
    set_class(module, ours)
    vars(module)[CONVERTED] = True


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Change the class, and with it any bound `forward` that the instance holds, as accelerate's hooks do."""
    old_forward, state = module.__class__.forward, vars(module)
    module.__class__ = cls
    for name, value in state.items():
        if type(value) is MethodType and value.__self__ is module and value.__func__ is old_forward:
            state[name] = MethodType(cls.forward, module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
