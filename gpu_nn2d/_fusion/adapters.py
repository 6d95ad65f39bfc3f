"""What our subclasses of other libraries' norms share."""

import inspect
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


def forward_like(stock: type[nn.Module], forward: Any) -> Any:
    """Return a copy of our `forward(self, x)` whose input has stock's name, for callers that use the name."""
    _, name = inspect.signature(stock.forward).parameters
    code = forward.__code__
    renamed = code.replace(co_varnames=("self", name, *code.co_varnames[2:]))
    function = FunctionType(renamed, forward.__globals__)
    function.__annotations__ = forward.__annotations__
    return function
