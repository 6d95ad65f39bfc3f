"""Makes `torch.fx` treat a norm of ours as it treats stock's.

fx keeps a module as one node if `module.__module__` starts with "torch.nn". Otherwise it steps inside, which
would fix `training` for good and run hooks on proxies. It reads that name from the instance, whereas pickle
reads it from the class.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

LEAF_MARK = "__module__"


def mark_leaf(module: nn.Module) -> None:
    vars(module)[LEAF_MARK] = nn.BatchNorm2d.__module__


def leaf_init(stock: type[nn.Module], *options: str) -> Callable[..., None]:
    """Return the constructor of `stock`, extended to mark our subclass's instances but not a user's.

    It also takes `options`, such as "keep_layout", as keywords that default to False.
    """

    @functools.wraps(stock.__init__)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        chosen = {name: True for name in options if kwargs.pop(name, False)}
        stock.__init__(self, *args, **kwargs)
        vars(self).update(chosen)
        if vars(type(self)).get("__init__") is __init__:
            mark_leaf(self)

    signature = inspect.signature(stock.__init__)
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=False) for name in options]
    vars(__init__)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), *added])
    return __init__
