"""`convert`, `fuse` and `revert`, which swap the classes of a model's layers in place."""

import importlib
from typing import NamedTuple, TypeVar

from torch import nn

from . import _fx, modules
from ._fusion import declared_layers
from ._fusion.forward import Fusable
from ._fusion.frozen import Frozen
from ._keep_options import KeepsDtype, KeepsLayout
from ._marks import CONVERTED, FUSED
from ._ops.norm.layers import GroupedLayer
from ._swap import check_model, replaced_code, set_class, swap_class

_Model = TypeVar("_Model", bound=nn.Module)
_Swap = tuple[nn.Module, type[nn.Module]]  # a layer, and its new class

_OURS: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, name): getattr(modules, name) for name in modules.__all__
}


class _Adapters(NamedTuple):
    """Our fusable subclasses of one library's norms. They have the same names as their bases."""

    module: str  # in `_fusion`. It imports the library, so it is loaded only for a model that uses that.
    classes: tuple[str, ...]


# By the module in which the library defines them. `declared_layers` has those of other libraries.
_ADAPTERS = {
    "torchvision.ops.misc": _Adapters("torchvision_layers", ("FrozenBatchNorm2d",)),
    "timm.layers.norm": _Adapters("timm_layers", ("GroupNorm", "GroupNorm1")),
    "timm.layers.norm_act": _Adapters(
        "timm_layers",
        ("BatchNormAct2d", "FrozenBatchNormAct2d", "GroupNorm1Act", "GroupNormAct", "SyncBatchNormAct"),
    ),
}


def convert(model: _Model, *, keep_layout: bool = False, keep_dtype: bool = False) -> _Model:
    """Swap the stock layers of `model` for ours, in place, and return `model`.

    Subclasses of the stock layers are left alone, since they may compute something else. So are layers
    whose code has been patched. timm's group norms are known, and are swapped.

    With `keep_layout`, the swapped layers that would turn channels_last into NCHW keep it. With `keep_dtype`,
    those that would turn half into float32 keep it, and other libraries' frozen batch norms are swapped too.
    """
    check_model(model)
    adapters = _adapters(model, Frozen) if keep_dtype else []
    adapters += _adapters(model, GroupedLayer, nn.GroupNorm)
    return _swap_all(model, adapters, keep_layout, keep_dtype)


def fuse(model: _Model, *, keep_layout: bool = False, keep_dtype: bool = False) -> _Model:
    """`convert` the model, let its norms take in the ops after them, and return it.

    Each call checks whether that is safe, and runs unfused if not. `explain` shows the outcome.
    """
    check_model(model)
    _swap_all(model, _adapters(model, Fusable), keep_layout, keep_dtype)
    for module in model.modules():
        if isinstance(module, Fusable):
            vars(module)[FUSED] = True
    return model


def _swap_all(model: _Model, adapters: list[_Swap], keep_layout: bool, keep_dtype: bool) -> _Model:
    for layer, adapter in adapters:
        swap_class(layer, adapter)
    for module in model.modules():
        if type(module) in _OURS and not replaced_code(module):
            swap_class(module, _OURS[type(module)])
            if isinstance(module, Fusable):
                _fx.mark_leaf(module)
        if CONVERTED in vars(module):
            if keep_layout and isinstance(module, KeepsLayout):
                module.keep_layout = True
            if keep_dtype and isinstance(module, KeepsDtype):
                module.keep_dtype = True
    return model


def _adapters(model: nn.Module, kind: type, stock: type[nn.Module] = nn.Module) -> list[_Swap]:
    """Find our subclasses of this `kind`, for other libraries' layers that derive from `stock`.

    It may raise, so it changes nothing.
    """
    found = []
    for name, layer in model.named_modules():
        if not isinstance(layer, stock):
            continue
        try:
            adapter = adapter_for(layer)
        except ValueError as error:
            if not declared_layers.is_declared(type(layer)):
                continue
            raise ValueError(
                f"{name or 'the model'} is a {type(layer).__name__}, which is declared a frozen batch norm, "
                f"but {error}"
            ) from error
        if adapter is not None and issubclass(adapter, kind):
            found.append((layer, adapter))
    return found


def adapter_for(layer: nn.Module) -> type[nn.Module] | None:
    """Return our subclass of another library's norm, if there is one. Raise if it does not suit."""
    cls = type(layer)
    adapters = _ADAPTERS.get(cls.__module__)
    is_listed = adapters is not None and cls.__qualname__ in adapters.classes
    if is_listed or declared_layers.is_hugging_faces(cls):
        if replaced := replaced_code(layer):
            raise ValueError(f"{replaced} has been replaced")
    elif not declared_layers.is_declared(cls):
        return None
    if adapters is None or not is_listed:
        return declared_layers.subclass_for(layer)
    return getattr(importlib.import_module(f"._fusion.{adapters.module}", __package__), cls.__qualname__)


def revert(model: _Model) -> _Model:
    """Undo `convert` and `fuse`, in place, and return `model`. Layers that were built as ours stay."""
    check_model(model)
    for module in model.modules():
        state = vars(module)
        state.pop(FUSED, None)
        # A class that another tool has derived from ours since, as `fully_shard` does, is that tool's.
        if type(module).__module__.startswith(f"{__package__}.") and state.pop(CONVERTED, False):
            if isinstance(module, KeepsLayout):
                state.pop("keep_layout", None)
            if isinstance(module, KeepsDtype):
                state.pop("keep_dtype", None)
            state.pop(_fx.LEAF_MARK, None)
            set_class(module, type(module).__bases__[-1])  # Each of our classes names the stock one last.
    return model
