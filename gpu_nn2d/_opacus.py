"""Makes Opacus refuse and replace our batch norms as it does stock's.

Batch norm mixes the samples of a batch, which voids differential privacy. Opacus finds it by exact type, so
it would pass a subclass. It may be imported before or after gpu_nn2d, and takes seconds to import. But it
always asks a module for its parameters just before it looks up the type, and that is when ours registers.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


class KnownToOpacus(nn.Module):
    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        if not torch.compiler.is_compiling():
            _register(type(self))
        return super().named_parameters(*args, **kwargs)


def _register(cls: type) -> None:
    validator = getattr(sys.modules.get("opacus.validators.module_validator"), "ModuleValidator", None)
    if validator is None or KnownToOpacus not in cls.__bases__:  # Opacus passes users' subclasses anyway.
        return
    stock = cls.__bases__[-1]
    for table in (validator.VALIDATORS, validator.FIXERS):
        if stock in table:
            table[cls] = table[stock]
