"""`SyncBatchNorm.convert_sync_batchnorm`."""

from typing import Any

from torch import nn

from . import _fx
from ._fusion.forward import Fusable
from ._marks import CONVERTED, FUSED
from ._swap import check_model, replaced_code, swap_class


def convert_to_sync(model: nn.Module, process_group: Any, ours: type[nn.Module]) -> nn.Module:
    """Run stock's conversion, give each new layer the class `ours`, and mark it as the old layer was."""
    check_model(model)
    layers = model.named_modules(remove_duplicate=False)
    old_layers = {name: layer for name, layer in layers if isinstance(layer, nn.modules.batchnorm._BatchNorm)}
    for name, old in old_layers.items():
        if isinstance(getattr(old, "act", None), nn.Module):
            raise TypeError(
                f"{name or 'the model'} is a {type(old).__name__}, which would lose its activation; "
                "call timm.layers.convert_sync_batchnorm, and then gpu_nn2d.fuse"
            )
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model, process_group)
    for name, old in old_layers.items():
        new = model.get_submodule(name)
        # A layer with two names has been swapped under the first. Patched code stays stock, as in `convert`.
        if type(new) is not nn.SyncBatchNorm or replaced_code(new):
            continue
        swap_class(new, ours)
        _fx.mark_leaf(new)
        if isinstance(old, Fusable) and CONVERTED not in vars(old):  # It was built as ours.
            del vars(new)[CONVERTED]
        if FUSED in vars(old):
            vars(new)[FUSED] = True
    return model
