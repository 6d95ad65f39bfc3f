"""Makes `torch.fx` treat a batch norm of ours as it treats stock's.

fx keeps a module as one node if `module.__module__` starts with "torch.nn". Otherwise it steps inside, which
would fix `training` for good and run hooks on proxies. It reads that name from the instance, whereas pickle
reads it from the class.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

LEAF_MARK = "__module__"


def mark_leaf(module: nn.Module) -> None:
    vars(module)[LEAF_MARK] = nn.BatchNorm2d.__module__


def leaf_init(stock: type[nn.Module]) -> Callable[..., None]:
    """Return the constructor of `stock`, extended to mark our subclass's instances but not a user's."""

    @functools.wraps(stock.__init__)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock.__init__(self, *args, **kwargs)
        if vars(type(self)).get("__init__") is __init__:
            mark_leaf(self)

    return __init__
