"""`convert`, `fuse` and `revert`, which swap the classes of a model's layers in place."""

import importlib
from typing import NamedTuple, TypeVar

from torch import nn

from . import _fx, modules
from ._fusion.forward import Fusable
from ._marks import CONVERTED, FUSED
from ._swap import check_model, replaced_code, set_class, swap_class

_Model = TypeVar("_Model", bound=nn.Module)

_OURS: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, name): getattr(modules, name) for name in modules.__all__
}


class _Adapters(NamedTuple):
    """Our fusable subclasses of one library's batch norms. They have the same names as their bases."""

    module: str  # in `_fusion`. It imports the library, so it is loaded only for a model that uses that.
    classes: tuple[str, ...]


# By the module in which the library defines them. Only `fuse` swaps these.
_ADAPTERS = {
    "torchvision.ops.misc": _Adapters("torchvision_layers", ("FrozenBatchNorm2d",)),
    "timm.layers.norm_act": _Adapters(
        "timm_layers", ("BatchNormAct2d", "FrozenBatchNormAct2d", "SyncBatchNormAct")
    ),
}


def convert(model: _Model, *, keep_layout: bool = False) -> _Model:
    """Swap the stock layers of `model` for ours, in place, and return `model`.

    Subclasses of the stock layers are left alone, since they may compute something else. So are layers
    whose code has been patched. With `keep_layout`, the swapped Softmax2d, ReplicationPad2d and
    CrossMapLRN2d keep channels_last.
    """
    check_model(model)
    for module in model.modules():
        if type(module) in _OURS and not replaced_code(module):
            swap_class(module, _OURS[type(module)])
            if isinstance(module, Fusable):
                _fx.mark_leaf(module)
        if keep_layout and CONVERTED in vars(module) and isinstance(module, modules._KeepsLayout):
            module.keep_layout = True
    return model


def fuse(model: _Model, *, keep_layout: bool = False) -> _Model:
    """`convert` the model, let its batch norms take in the add and the activation after them, and return it.

    Each call checks whether that is safe, and runs unfused if not. `explain` shows the outcome.
    """
    convert(model, keep_layout=keep_layout)
    for module in model.modules():
        if has_adapter(module) and not replaced_code(module):
            home = importlib.import_module(
                f"._fusion.{_ADAPTERS[type(module).__module__].module}", __package__
            )
            swap_class(module, getattr(home, type(module).__qualname__))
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
        if type(module).__module__.startswith(f"{__package__}.") and state.pop(CONVERTED, False):
            if isinstance(module, modules._KeepsLayout):
                state.pop("keep_layout", None)
            state.pop(_fx.LEAF_MARK, None)
            set_class(module, type(module).__bases__[-1])  # Each of our classes names the stock one last.
    return model


def has_adapter(module: nn.Module) -> bool:
    """Whether this is another library's batch norm that `fuse` would swap."""
    cls = type(module)
    return cls.__module__ in _ADAPTERS and cls.__qualname__ in _ADAPTERS[cls.__module__].classes
