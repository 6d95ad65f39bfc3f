"""Models the bytes that launches and torch ops move, from the tensors that they are given."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..emulator.ptx.regions import distinct_bytes
from ..workloads import Workload, layers

# Ops that only allocate or rename memory, though their schemas do not mark them as views.
_IDLE_OPS = ("empty", "new_empty", "resize", "_unsafe_view", "lift_fresh")
# Arguments that are passed for their shape, or only to be overwritten.
_UNREAD = {
    "replication_pad2d_backward": (1,),
    "_adaptive_avg_pool2d_backward": (1,),
    "avg_pool3d_backward": (1,),
    "copy_": (0,),
    "zero_": (0,),
    "fill_": (0,),
}


def launch_bytes(tensors: Iterable[Tensor]) -> int:
    """Each tensor that a kernel is given is read or written once, in full."""
    return sum(map(distinct_bytes, {id(tensor): tensor for tensor in tensors}.values()))


class TorchOps(TorchDispatchMode):
    """Collects the name and bytes of each torch op that touches memory."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[tuple[str, int]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not (op.is_view or name.startswith(_IDLE_OPS)):
            read = [each for index, each in enumerate(args) if index not in _UNREAD.get(name, ())]
            # Batch statistics take a pass of their own, in each direction.
            twice = name.startswith("native_batch_norm") and args[7 if name.endswith("backward") else 5]
            moved = tree_leaves((read, read if twice else (), result))
            if tensors := [each for each in moved if isinstance(each, Tensor)]:
                self.ops.append((name, sum(map(distinct_bytes, tensors))))
        return result


def eager(workload: Workload, dtype: str) -> list[tuple[int, int]]:
    """Return the bytes and the number of ops of stock's forward pass, then of its backward pass.

    These are lower bounds: copies, zero-fills and further passes inside an op cannot be seen.
    """
    if workload.layer != "CrossMapLRN2d":
        return _eager(workload, dtype)
    # Its backward loops over images and channels in Python. Both figures are linear in the batch size.
    images, *rest = workload.shape
    none, one = (_eager(replace(workload, shape=(count, *rest)), dtype) for count in (0, 1))
    return [(a + images * (b - a), c + images * (d - c)) for (a, c), (b, d) in zip(none, one, strict=True)]


def _eager(workload: Workload, dtype: str) -> list[tuple[int, int]]:
    function, parameters = layers.stock(workload, "meta")
    inputs = layers.empty_inputs(workload, "nchw", dtype, "meta")
    with TorchOps() as forward:
        output = function(*inputs)
    with TorchOps() as backward:
        torch.autograd.grad(output, (*inputs, *parameters), torch.empty_like(output))
    return [(sum(size for _, size in each.ops), len(each.ops)) for each in (forward, backward)]
