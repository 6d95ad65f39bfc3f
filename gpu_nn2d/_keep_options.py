"""The bases of the layers that take `keep_layout` or `keep_dtype`."""

from typing import Any

import torch
from torch import Tensor, nn


class KeepsDtype(nn.Module):
    """For the layers whose stock form turns half input into float32."""

    # Whether half input gives half output. A class default, so that a stock layer needs only a new class.
    keep_dtype: bool = False

    def _in_kept_dtype(self, y: Tensor, x: Tensor) -> Tensor:
        """Apply `keep_dtype` to the result of stock's code. TorchScript does not see the class default."""
        if hasattr(self, "keep_dtype"):
            if not torch.jit.is_scripting():  # noqa: SIM102
                if self.keep_dtype and isinstance(x, torch.fx.Proxy):  # fx cannot branch on its dtype.
                    return y.to(x.dtype)
            if self.keep_dtype and x.is_floating_point():
                return y.to(x.dtype)
        return y


class KeepsLayout(nn.Module):
    """For the layers whose stock form turns channels_last into NCHW."""

    # A class default, so that a stock module becomes one of ours by changing class alone.
    keep_layout: bool = False

    def __init__(self, *args: Any, keep_layout: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if keep_layout:
            self.keep_layout = True

    def extra_repr(self) -> str:
        stock = super().extra_repr()
        return ", ".join(filter(None, [stock, "keep_layout=True"])) if self.keep_layout else stock


class TakesKeepDtype(KeepsDtype):
    """For those that do so under autocast. Their constructor takes the option, and their `repr` shows it."""

    def __init__(self, *args: Any, keep_dtype: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if keep_dtype:
            self.keep_dtype = True

    def extra_repr(self) -> str:
        stock = super().extra_repr()
        return ", ".join(filter(None, [stock, "keep_dtype=True"])) if self.keep_dtype else stock
