"""Which of a model's layers get a row, and why a layer runs its stock code."""

import re

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from .. import modules
from .._convert import adapter_for
from .._fusion.forward import Fusable
from .._swap import replaced_code

OURS = (Fusable, *(getattr(modules, name) for name in modules.__all__))

_STOCK = tuple(getattr(nn, name) for name in modules.__all__)
_TORCH_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_NORM_NAME = re.compile("Norm(?!al)")  # as in DetrFrozenBatchNorm2d, and not in Normalize


def listed(model: nn.Module) -> list[nn.Module]:
    """Return the layers of the kinds that gpu_nn2d offers, and all other norm layers."""
    of_weights = {  # `weight_norm` and `spectral_norm` are modules too
        id(inner)
        for module in model.modules()
        if isinstance(module, ParametrizationList)
        for inner in module.modules()
    }
    return [
        module
        for module in model.modules()
        if isinstance(module, (*OURS, *_STOCK)) or (id(module) not in of_weights and _is_norm(module))
    ]


def _is_norm(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
        return False
    if isinstance(module, _TORCH_NORMS):
        return True
    # A block such as Conv2dNormActivation has layers with state inside it.
    has_layers = any(inner._parameters or inner._buffers for inner in module.modules() if inner is not module)
    return not has_layers and any(_NORM_NAME.search(cls.__name__) for cls in type(module).__mro__)


def why_stock(layer: nn.Module) -> str:
    if type(layer) in _STOCK:
        replaced = replaced_code(layer)
        return f"{replaced} has been replaced" if replaced else "convert has not been called on it"
    try:
        if adapter_for(layer) is not None:
            return "fuse has not been called on it"
    except ValueError as error:
        return str(error)
    if "Frozen" in type(layer).__name__:
        return "gpu_nn2d does not know this class; see declare_frozen_batch_norm"
    if isinstance(layer, _STOCK):
        return "gpu_nn2d has no layer for this exact class, which may compute something else"
    return "gpu_nn2d cannot convert this kind of norm"
