"""The base of the objects that take a tensor's place between a norm and the op that follows it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._torch_private import tree_map_only


class StandIn:
    """Any use that a subclass does not handle goes to the real tensor: attributes, operators, functions."""

    __slots__ = ()

    def _tensor(self, reason: str = "") -> Tensor:
        """Return the tensor that this stands for. `reason` is for `explain`."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        reason = f"no kernel for this call of {getattr(function, '__name__', function)}"
        tensors, keywords = tree_map_only(StandIn, lambda leaf: leaf._tensor(reason), (args, kwargs or {}))
        return function(*tensors, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not hasattr(Tensor, name):  # a probe for some protocol
            raise AttributeError(name)
        return getattr(self._tensor(), name)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._tensor(), name)(*args, **kwargs)


# Python looks these up on the class, without `__getattr__`.
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor".split()  # noqa: SIM905
_OTHERS = (
    "lt le eq ne gt ge neg pos abs invert bool int float len iter reversed contains getitem setitem "
    "repr format dir reduce_ex"
)
for _name in [side + name for name in _BINARY for side in ("", "r", "i")] + _OTHERS.split():
    if hasattr(Tensor, f"__{_name}__"):
        setattr(StandIn, f"__{_name}__", _forwarded(f"__{_name}__"))
