"""Finds the add and the activation that ran after a norm as ops of their own.

The look-ahead stops at the first code that it cannot read, so it cannot tell whether anything was there to
fuse. Watching the ATen ops can. In `relu(drop_path(bn(x)) + skip)` the result passes through a `mul` into an
`add` and a `relu`: both were missed. In `conv(bn(x))` nothing was.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._torch_private import TorchDispatchMode, tree_leaves

# ATen's names without their underscores. ReLU6 arrives as `hardtanh`.
_ACTIVATIONS = {
    **{name: name for name in ("relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", "hardtanh")},
    **{name: name for name in ("mish", "elu", "celu", "selu", "prelu", "softplus")},
    **{name: name for name in ("sigmoid", "hardsigmoid", "tanh")},
    "prelu_kernel": "prelu",
}
# Gates, layer scale, dropout and casts: elementwise, so the add or the activation after them still follows.
_PASSES = frozenset(
    {"mul", "div", "add_number", "dropout", "native_dropout", "feature_dropout", "to", "to_copy", "clone"}
)
# A squeeze-excite gate reads the result through one of these. Any other op needs the result in memory,
# so an add that comes later, such as a skip connection, could not have been fused.
_READS = frozenset({"mean", "sum", "amax", "adaptive_avg_pool2d", "detach", "view", "empty_like"})


@dataclass
class Trail:
    """What has happened to the result of one call."""

    order: int  # of the call
    has_added: bool  # whether its one add, fused or missed, has been seen
    missed: list[str] = field(default_factory=list)
    is_open: bool = True  # False once no later op could have been fused


class Followers(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._trails = WeakIdKeyDictionary()
        self._count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` and `flex_attention` compile even in an eager model

    def follow(self, result: Tensor, has_added: bool) -> Trail:
        """Start to watch a norm's result."""
        self._count += 1
        trail = self._trails[result] = Trail(self._count, has_added)
        return trail

    def consumed(self, tensor: Tensor) -> None:
        """A kernel of ours, which is no ATen op, has read `tensor`."""
        if tensor in self._trails:
            self._trails[tensor].is_open = False

    def taken_as_residual(self, tensor: Tensor) -> None:
        """Another norm has fused the add, which the torch backend still shows as an op."""
        trail = self._trails.get(tensor)
        if trail is not None:
            trail.missed.clear()
            trail.is_open = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        trails = [trail for trail in map(self._trails.get, operands) if trail is not None and trail.is_open]
        if trails:
            name = func.__name__.partition(".")[0].strip("_")
            self._advance(
                "add_number" if name == "add" and len(operands) == 1 else name, trails, tree_leaves(result)
            )
        return result

    def _advance(self, name: str, trails: list[Trail], results: list[Any]) -> None:
        last = max(trails, key=lambda trail: trail.order)  # Of two norms, one can take the add.
        if name in _PASSES:
            self._trails[results[0]] = last
        elif name not in _READS:
            for trail in trails:
                trail.is_open = False
            if name in _ACTIVATIONS:
                last.missed.append(_ACTIVATIONS[name])
            elif name == "add" and not last.has_added:
                last.missed.append(name)
                last.has_added = last.is_open = True
                self._trails[results[0]] = last
