"""Swaps a model's stock layers for ours, and back.

Only a layer's class changes. The object stays the same, and with it its parameters, buffers, hooks and
every reference to it.
"""

import importlib
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from . import _fx, modules
from ._fusion.layer import FUSED, Fusable
from ._originals import is_original

_Model = TypeVar("_Model", bound=nn.Module)

_OURS: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, name): getattr(modules, name) for name in modules.__all__
}
# Other libraries' batch norms, which only `fuse` swaps: where they are defined, where our subclasses of the
# same names are, and those names. A library is imported only if the model already uses it.
_ADAPTERS = {
    "torchvision.ops.misc": ("torchvision_layers", ("FrozenBatchNorm2d",)),
    "timm.layers.norm_act": ("timm_layers", ("BatchNormAct2d", "FrozenBatchNormAct2d", "SyncBatchNormAct")),
}
# What each stock `forward` calls in `torch.nn.functional`. The other layers call nothing there.
_FUNCTIONS: dict[type[nn.Module], str] = {
    nn.AdaptiveAvgPool2d: "adaptive_avg_pool2d",
    nn.BatchNorm2d: "batch_norm",
    nn.LocalResponseNorm: "local_response_norm",
    nn.ReplicationPad2d: "pad",
    nn.Softmax2d: "softmax",
    nn.SyncBatchNorm: "batch_norm",
}

# Set on what `convert` changed. A layer built as ours may be called with `residual=`, so it must stay.
# Pickled models hold this name.
_CONVERTED = "_gpu_nn2d_converted"


def convert(model: _Model, *, keep_layout: bool = False) -> _Model:
    """Swap the stock layers of `model` for ours, in place, and return `model`.

    Subclasses of the stock layers are left alone, since they may compute something else. So are layers
    whose code has been patched. With `keep_layout`, the swapped Softmax2d, ReplicationPad2d and
    CrossMapLRN2d keep channels_last.
    """
    check_model(model)
    for module in model.modules():
        if type(module) in _OURS and not replaced_code(module):
            _swap(module, _OURS[type(module)])
            if isinstance(module, Fusable):
                _fx.mark_leaf(module)
        if keep_layout and _CONVERTED in vars(module) and isinstance(module, modules._KeepsLayout):
            module.keep_layout = True
    return model


def fuse(model: _Model, *, keep_layout: bool = False) -> _Model:
    """`convert` the model, let its batch norms take in the add and the activation after them, and return it.

    Each call decides afresh whether that is safe, and runs unfused if not. `explain` shows the outcome.
    """
    convert(model, keep_layout=keep_layout)
    for module in model.modules():
        if has_adapter(module) and not replaced_code(module):
            home = importlib.import_module(f"._fusion.{_ADAPTERS[type(module).__module__][0]}", __package__)
            _swap(module, getattr(home, type(module).__qualname__))
        if isinstance(module, Fusable):
            vars(module)[FUSED] = True
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert` and `fuse`, in place, and return `model`. Layers that were built as ours stay."""
    check_model(model)
    for module in model.modules():
        state = vars(module)
        state.pop(FUSED, None)
        # A class that another tool has derived from ours since, as `fully_shard` does, is that tool's.
        if type(module).__module__.startswith(f"{__package__}.") and state.pop(_CONVERTED, False):
            if isinstance(module, modules._KeepsLayout):
                state.pop("keep_layout", None)
            state.pop(_fx.LEAF_MARK, None)
            _set_class(module, type(module).__bases__[-1])  # Each of our classes names the stock one last.
    return model


def synchronize(model: nn.Module, process_group: Any) -> nn.Module:
    """`SyncBatchNorm.convert_sync_batchnorm`: stock's, with each new layer marked as the old one was."""
    check_model(model)
    layers = model.named_modules(remove_duplicate=False)
    old = {name: layer for name, layer in layers if isinstance(layer, nn.modules.batchnorm._BatchNorm)}
    for name, layer in old.items():
        if isinstance(getattr(layer, "act", None), nn.Module):
            raise TypeError(
                f"{name or 'the model'} is a {type(layer).__name__}, which would lose its activation; "
                "call timm.layers.convert_sync_batchnorm, and then gpu_nn2d.fuse"
            )
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model, process_group)
    for name, layer in old.items():
        new = model.get_submodule(name)
        if type(new) is not nn.SyncBatchNorm:  # another name for a layer that is already handled
            continue
        convert(new)
        if isinstance(layer, Fusable) and _CONVERTED not in vars(layer):
            del vars(new)[_CONVERTED]
        if FUSED in vars(layer):
            vars(new)[FUSED] = True
    return model


def has_adapter(module: nn.Module) -> bool:
    """Whether this is another library's batch norm that `fuse` would swap."""
    kind = type(module)
    return kind.__module__ in _ADAPTERS and kind.__qualname__ in _ADAPTERS[kind.__module__][1]


def replaced_code(module: nn.Module) -> str:
    """Return the name of a patched function that this stock layer runs and ours would skip, or ""."""
    kind = type(module)
    if not is_original(kind.forward, "forward", kind.__module__.partition(".")[0]):
        return f"{kind.__name__}.forward"
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        if not is_original(type(module)._check_input_dim, "_check_input_dim"):
            return f"{kind.__name__}._check_input_dim"
        if not is_original(torch.batch_norm, "batch_norm"):
            return "torch.batch_norm"
    for stock, name in _FUNCTIONS.items():
        if isinstance(module, stock) and not is_original(getattr(F, name), name):
            return f"torch.nn.functional.{name}"
    return ""


def _swap(module: nn.Module, ours: type[nn.Module]) -> None:
    _set_class(module, ours)
    vars(module)[_CONVERTED] = True


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Change the class, and with it any bound `forward` that the instance holds, as accelerate's hooks do."""
    old_forward, state = module.__class__.forward, vars(module)
    module.__class__ = kind
    for name, value in state.items():
        if type(value) is MethodType and value.__self__ is module and value.__func__ is old_forward:
            state[name] = MethodType(kind.forward, module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
