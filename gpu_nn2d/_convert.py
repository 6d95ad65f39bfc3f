"""Swaps a model's stock layers for ours, and back.

Only a layer's class changes. The object stays the same, and with it its parameters, buffers, hooks and
every reference to it.
"""

from typing import TypeVar

from torch import nn

from . import modules

_Model = TypeVar("_Model", bound=nn.Module)

_OURS: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, name): getattr(modules, name) for name in modules.__all__
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}

# Set on what `convert` changed. A layer built as ours may be called with `residual=`, so it must stay.
# Pickled models hold this name.
_CONVERTED = "_gpu_nn2d_converted"


def convert(model: _Model, *, keep_layout: bool = False) -> _Model:
    """Swap the stock layers of `model` for ours, in place, and return `model`.

    Subclasses of the stock layers are left alone, since they may compute something else. With
    `keep_layout`, the swapped Softmax2d, ReplicationPad2d and CrossMapLRN2d keep channels_last.
    """
    check_model(model)
    for module in model.modules():
        if type(module) in _OURS:
            module.__class__ = _OURS[type(module)]
            vars(module)[_CONVERTED] = True
        if keep_layout and _CONVERTED in vars(module) and isinstance(module, modules._KeepsLayout):
            module.keep_layout = True
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert`, in place, and return `model`. Layers that were built as ours stay."""
    check_model(model)
    for module in model.modules():
        if type(module) in _STOCK and vars(module).pop(_CONVERTED, False):
            if isinstance(module, modules._KeepsLayout):
                vars(module).pop("keep_layout", None)
            module.__class__ = _STOCK[type(module)]
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
