"""What our subclasses of other libraries' batch norms share."""

from types import FunctionType
from typing import Any

from torch import nn


def stock_forward(stock: type[nn.Module]) -> Any:
    """Return a copy of `stock.forward` named `_stock_forward`, since TorchScript has no `super()`."""
    forward: Any = stock.forward
    renamed = FunctionType(
        forward.__code__, forward.__globals__, "_stock_forward", closure=forward.__closure__
    )
    renamed.__annotations__ = forward.__annotations__
    return renamed
